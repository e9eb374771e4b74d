//! Counts the events that satisfy a matcher, and turns the count into a verdict.

use foldhash::{HashMap, HashSet};
use hookproof_proto::{
    limits::MAX_RESPONSE_BYTES,
    text::{escape_controls, format_count, quote_text},
    v1::{self, EventIdSource},
};
use prost::Message;

use super::{
    differences::Differences,
    matcher::{MatchResult, RequestMatcher},
};
use crate::{
    inbox::BODY_PREVIEW_BYTES,
    record::{Attempt, Disposition, EventId},
};

const MAX_LISTED_MATCHES: usize = 100;
const MAX_REPORTED_MATCHES: usize = 10;
/// More than one miss is retained, because a retry can turn the closest one's event into a match.
const MAX_RETAINED_MISSES: usize = 16;
/// A request of the named event is closer than one of any other event.
const EVENT_ID_WEIGHT: usize = 1 << 30;

struct Miss {
    event_id: EventId,
    attempt: Attempt,
    differences: Differences,
}

pub struct Tally {
    matcher: RequestMatcher,
    /// Empty if any event can match.
    event_id: String,
    /// The inbox's id for `event_id`, if that is the followed sender's.
    pub alias: String,
    /// `None` for at least one.
    expected_count: Option<usize>,
    matched_ids: HashSet<EventId>,
    /// The unmatched events that have a request whose body was evicted.
    undecided_ids: HashSet<EventId>,
    /// Why each unmatched event that satisfies the matcher was rejected.
    rejections: HashMap<EventId, String>,
    /// The events that have no id of their own, and have had a successful request.
    acknowledged_ids: HashSet<EventId>,
    /// Why the number of events is unknown.
    ambiguity: Option<&'static str>,
    matches: Vec<(EventId, Attempt)>,
    /// Closest first, and newest first among equals.
    misses: Vec<Miss>,
}

/// What the caller knows about a finished wait.
pub struct WaitSummary {
    pub inbox_name: String,
    /// The duration of the call, formatted.
    pub elapsed: String,
    /// An event that the followed sender has yet to send to the inbox.
    pub pending_event_id: Option<String>,
    pub notes: Vec<String>,
}

impl Tally {
    pub fn new(matcher: RequestMatcher, event_id: String, expected_count: Option<u32>) -> Self {
        Self {
            matcher,
            event_id,
            alias: String::new(),
            rejections: HashMap::default(),
            acknowledged_ids: HashSet::default(),
            ambiguity: None,
            expected_count: expected_count.map(|count| count as usize),
            matched_ids: HashSet::default(),
            undecided_ids: HashSet::default(),
            matches: Vec::new(),
            misses: Vec::new(),
        }
    }

    pub fn add_request(&mut self, event_id: EventId, attempt: Attempt) {
        self.detect_ambiguity(&event_id, &attempt);
        if self.matched_ids.contains(&event_id) {
            return;
        }
        let is_selected = self.event_id.is_empty()
            || *self.event_id == *event_id
            || !self.alias.is_empty() && *self.alias == *event_id;
        let is_eligible = is_selected && attempt.is_scripted();
        let mut differences = match self.matcher.match_request(&attempt.request) {
            MatchResult::Matched if is_eligible => return self.add_match(event_id, attempt),
            MatchResult::Matched if is_selected && attempt.disposition == Disposition::Rejected => {
                self.rejections.insert(event_id.clone(), escape_controls(&attempt.detail));
                Differences::default()
            }
            MatchResult::BodyEvicted if is_eligible => {
                self.undecided_ids.insert(event_id);
                return;
            }
            MatchResult::Mismatched(differences) => differences,
            MatchResult::Matched | MatchResult::BodyEvicted => Differences::default(),
        };
        if !is_selected {
            differences.add_difference(EVENT_ID_WEIGHT, || {
                let expected = quote_text(&self.event_id);
                format!("event id: expected {expected}, got {}", quote_text(&event_id))
            });
        }
        if !attempt.is_scripted() {
            differences.add_difference(1, || {
                format!("the inbox did not accept it: {}", escape_controls(&attempt.detail))
            });
        }
        let index =
            self.misses.partition_point(|miss| miss.differences.distance < differences.distance);
        self.misses.insert(index, Miss { event_id, attempt, differences });
        self.misses.truncate(MAX_RETAINED_MISSES);
    }

    fn detect_ambiguity(&mut self, event_id: &EventId, attempt: &Attempt) {
        let Some(origin) = attempt.id_origin.as_ref().filter(|_| attempt.is_scripted()) else {
            return;
        };
        if origin.source == EventIdSource::JsonPointer
            && origin.location.split('/').any(|key| key == "*")
        {
            self.ambiguity = Some(
                "a request with a batch is recorded as one of its events; assert on its body instead",
            );
        } else if origin.source == EventIdSource::RequestHash {
            if self.matched_ids.contains(event_id) && self.acknowledged_ids.contains(event_id) {
                self.ambiguity = Some(
                    "a request with no event id was repeated after a success, so it may be a \
                     second event; send an id, or give the inbox an event_id",
                );
            }
            if attempt.get_success().is_some() {
                self.acknowledged_ids.insert(event_id.clone());
            }
        }
    }

    fn add_match(&mut self, event_id: EventId, attempt: Attempt) {
        self.misses.retain(|miss| miss.event_id != event_id);
        self.undecided_ids.remove(&event_id);
        self.rejections.remove(&event_id);
        self.matched_ids.insert(event_id.clone());
        if self.matches.len() < MAX_LISTED_MATCHES {
            self.matches.push((event_id, attempt));
        }
    }

    pub fn has_too_few_matches(&self) -> bool {
        self.matched_ids.len() < self.expected_count.unwrap_or(1)
    }

    /// Whether no further request can change the verdict.
    pub fn is_final(&self) -> bool {
        self.matched_ids.len() > self.expected_count.unwrap_or(0)
    }

    /// Whether the sender may be the cause of too few matches, because no request explains them.
    pub fn needs_diagnosis(&self) -> bool {
        let is_explained = |miss: &Miss| miss.differences.distance < EVENT_ID_WEIGHT;
        self.has_too_few_matches() && !self.misses.first().is_some_and(is_explained)
    }

    /// Leaves `cursor` empty.
    pub fn build_response(&self, wait: &WaitSummary) -> v1::MatchEventsResponse {
        let count = self.matched_ids.len();
        let unsettled_reason = self.find_unsettled_reason(wait);
        let passed = unsettled_reason.is_none()
            && self.expected_count.map_or(count > 0, |expected| count == expected);
        let closest = self.misses.first().filter(|_| self.has_too_few_matches());
        let closest_proto =
            closest.map(|miss| miss.attempt.to_proto(&miss.event_id, BODY_PREVIEW_BYTES));
        let reserved_bytes = closest_proto.as_ref().map_or(0, Message::encoded_len);
        v1::MatchEventsResponse {
            passed,
            inconclusive: unsettled_reason.is_some(),
            report: self.format_report(wait, passed, unsettled_reason.as_deref(), closest),
            count: count as u32,
            matches: self.list_matches(MAX_RESPONSE_BYTES.saturating_sub(reserved_bytes)),
            closest: closest_proto,
            differences: closest.map(|miss| miss.differences.lines.clone()).unwrap_or_default(),
            cursor: String::new(),
        }
    }

    fn find_unsettled_reason(&self, wait: &WaitSummary) -> Option<String> {
        if self.is_final() {
            return None;
        }
        if !self.undecided_ids.is_empty() {
            let events = format_count(self.undecided_ids.len(), "event");
            return Some(format!("the body of {events} was evicted; raise --max-memory"));
        }
        if let Some(ambiguity) = self.ambiguity {
            return Some(ambiguity.into());
        }
        // With too few matches, a rejected request is reported as the closest one.
        if let Some(cause) = self.rejections.values().next().filter(|_| !self.has_too_few_matches())
        {
            return Some(format!(
                "the inbox rejected a request that would otherwise match: {cause}"
            ));
        }
        let event_id = quote_text(wait.pending_event_id.as_ref()?);
        Some(format!("the followed sender has accepted event {event_id}, which has yet to arrive"))
    }

    /// The first match is listed even if it exceeds `max_bytes`.
    fn list_matches(&self, max_bytes: usize) -> Vec<v1::ReceivedAttempt> {
        let mut matches = Vec::new();
        let mut total_bytes = 0;
        for (event_id, attempt) in &self.matches {
            let attempt = attempt.to_proto(event_id, usize::MAX);
            total_bytes += attempt.encoded_len();
            if total_bytes > max_bytes && !matches.is_empty() {
                break;
            }
            matches.push(attempt);
        }
        matches
    }

    fn format_report(
        &self,
        wait: &WaitSummary,
        passed: bool,
        unsettled_reason: Option<&str>,
        closest: Option<&Miss>,
    ) -> String {
        let verdict = match (passed, unsettled_reason) {
            (true, _) => "PASSED",
            (false, Some(_)) => "INCONCLUSIVE",
            (false, None) => "FAILED",
        };
        let expected = match self.expected_count {
            None => "at least 1 event".into(),
            Some(0) => "no event".into(),
            Some(count) => format!("exactly {}", format_count(count, "event")),
        };
        let mut report = format!(
            "{verdict}: expected {expected} in inbox {}, and {} matched in {}\n",
            quote_text(&wait.inbox_name),
            self.matched_ids.len(),
            wait.elapsed
        );
        let mut conditions = self.matcher.list_conditions();
        if !self.event_id.is_empty() {
            conditions.insert(0, format!("event id {}", quote_text(&self.event_id)));
        }
        report += &format_section("Expected:", &conditions);
        if passed {
            return report;
        }
        let mut matches: Vec<_> = (self.matches.iter().take(MAX_REPORTED_MATCHES))
            .map(|(event_id, attempt)| self.describe_attempt(event_id, attempt))
            .collect();
        if self.matched_ids.len() > matches.len() {
            matches.push(format!("… and {} more", self.matched_ids.len() - matches.len()));
        }
        report += &format_section("Matched:", &matches);
        if let Some(miss) = closest {
            let request = self.describe_attempt(&miss.event_id, &miss.attempt);
            report += &format_section("Closest:", &[request + &miss.differences.format_list()]);
        }
        report += &format_section("Unsettled:", unsettled_reason.map(String::from).as_slice());
        report + &format_section("Note:", &wait.notes)
    }

    fn describe_attempt(&self, event_id: &str, attempt: &Attempt) -> String {
        let request = self.matcher.describe_request(&attempt.request);
        format!("event {}: {request}", quote_text(event_id))
    }
}

/// Formats `lines` in a column after `label`, preceded by an empty line.
fn format_section(label: &str, lines: &[String]) -> String {
    if lines.is_empty() {
        return String::new();
    }
    format!("\n{label:<11}{}\n", lines.join(&format!("\n{:11}", "")))
}

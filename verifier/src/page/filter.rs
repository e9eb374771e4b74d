//! The filter of an event list, which is kept in the page's URL.

use std::{ops::RangeInclusive, time::Duration};

use hookproof_proto::{time, v1::State};
use hookproof_runtime::virtual_time::get_wall_time;

use super::{
    content::{PageError, Query, build_link},
    summary::{SortKey, to_unix_time},
};
use crate::evaluator::VerdictKind;

/// The value that selects events with no outcome, no verdict, or no response.
pub const NONE: &str = "none";
pub const OUTCOMES: [(&str, State); 4] = [
    ("delivered", State::Delivered),
    ("dead-lettered", State::DeadLettered),
    ("cancelled", State::Cancelled),
    (NONE, State::Unspecified),
];
pub const VERDICTS: [(&str, Option<VerdictKind>); 4] = [
    ("passed", Some(VerdictKind::Passed)),
    ("failed", Some(VerdictKind::Failed)),
    ("inconclusive", Some(VerdictKind::Inconclusive)),
    (NONE, None),
];
pub const FILTER_PARAMETERS: [&str; 7] =
    ["inbox", "q", "outcome", "verdict", "status", "since", "before"];

/// Each condition is `None` or empty if it is not set.
#[derive(Default)]
pub struct EventFilter {
    pub query: Query,
    pub inbox_name: String,
    /// In lower case.
    pub search_text: String,
    pub outcome: Option<State>,
    pub verdict: Option<Option<VerdictKind>>,
    pub statuses: Option<RangeInclusive<u16>>,
    /// Times are durations since 1970.
    pub since: Option<Duration>,
    pub before: Option<Duration>,
    pub now: Duration,
    /// The key of the page's first event.
    pub from: Option<SortKey>,
}

impl EventFilter {
    pub fn parse(query: &Query) -> Result<Self, PageError> {
        let now = get_wall_time();
        let parse_time = |name| {
            let advice = "give a time in UTC such as 2030-01-31 12:00:00, or a duration such as 2h";
            query.parse_value(name, advice, |text| {
                time::parse_point(text, now).ok().map(to_unix_time)
            })
        };
        Ok(Self {
            query: query.clone(),
            inbox_name: query.get_value("inbox").into(),
            search_text: query.get_value("q").trim().to_lowercase(),
            outcome: query.parse_value(
                "outcome",
                "give delivered, dead-lettered, cancelled or none",
                |text| find_keyword(&OUTCOMES, text),
            )?,
            verdict: query.parse_value(
                "verdict",
                "give passed, failed, inconclusive or none",
                |text| find_keyword(&VERDICTS, text),
            )?,
            statuses: query.parse_value(
                "status",
                "give a status such as 503, a class such as 5xx, or none",
                parse_statuses,
            )?,
            since: parse_time("since")?,
            before: parse_time("before")?,
            now: to_unix_time(now),
            from: query.parse_value("from", "remove it to see the newest events", |text| {
                text.parse().ok()
            })?,
        })
    }

    /// Whether any condition other than the inbox is set.
    pub fn has_conditions(&self) -> bool {
        let mut names = FILTER_PARAMETERS.iter().filter(|name| **name != "inbox");
        names.any(|name| !self.query.get_value(name).trim().is_empty())
    }

    /// Returns the link to the first page of this filter, with `changes` applied to its parameters.
    /// An empty value removes a parameter.
    pub fn build_link(&self, changes: &[(&str, &str)]) -> String {
        let is_unchanged = |name: &&str| changes.iter().all(|(changed, _)| changed != name);
        let unchanged = FILTER_PARAMETERS.into_iter().filter(is_unchanged);
        let mut parameters: Vec<_> =
            unchanged.map(|name| (name, self.query.get_value(name))).collect();
        parameters.extend(changes);
        let has_inbox =
            parameters.iter().any(|(name, value)| *name == "inbox" && !value.is_empty());
        build_link(if has_inbox { "/inbox" } else { "/" }, &parameters)
    }
}

fn find_keyword<T: Copy>(keywords: &[(&str, T)], text: &str) -> Option<T> {
    let text = text.to_ascii_lowercase().replace('_', "-");
    keywords.iter().find(|(keyword, _)| *keyword == text).map(|(_, value)| *value)
}

fn parse_statuses(text: &str) -> Option<RangeInclusive<u16>> {
    if text == NONE {
        return Some(0..=0);
    }
    let parse_bound = |digit| text.to_ascii_lowercase().replace('x', digit).parse().ok();
    let (min, max) = (parse_bound("0")?, parse_bound("9")?);
    (text.len() == 3 && min >= 100 && [0, 9, 99].contains(&(max - min))).then_some(min..=max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn status_is_a_number_a_class_or_none() {
        assert_eq!(parse_statuses("503"), Some(503..=503));
        assert_eq!(parse_statuses("5XX"), Some(500..=599));
        assert_eq!(parse_statuses("none"), Some(0..=0));
        for text in ["5", "5x3", "xxx", "5000", "-50"] {
            assert_eq!(parse_statuses(text), None, "{text}");
        }
    }

    #[test]
    fn link_keeps_the_other_conditions_and_drops_the_cursor() {
        let query = Query::parse("inbox=a&q=x%26y&outcome=delivered&from=5-1");
        let filter = EventFilter::parse(&query).unwrap();
        assert_eq!(
            filter.build_link(&[("outcome", "none")]),
            "/inbox?inbox=a&q=x%26y&outcome=none"
        );
        assert_eq!(filter.build_link(&[("inbox", "")]), "/?q=x%26y&outcome=delivered");
    }
}

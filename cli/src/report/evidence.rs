//! The requests of one check, and the rule for which of them a report omits.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use hookproof_proto::{limits::KIB, masking, text::format_count, v1};

use super::status::CheckStatus;
use crate::process::masker::SecretMasker;

/// These two limits apply to each check. They never apply to what is marked.
const MAX_UNMARKED_SEQUENCES: usize = 12;
const MAX_UNMARKED_EXCHANGES: usize = 100;
const MAX_PRINCIPAL_EXCHANGES: usize = 2;
const MAX_BODY_BYTES: usize = 64 * KIB;

#[derive(Debug, Clone, Default)]
pub struct Evidence {
    /// Those with a marked request come first.
    pub sequences: Vec<Sequence>,
    pub omitted_sequence_count: usize,
    /// Includes the requests of the omitted sequences.
    pub omitted_exchange_count: usize,
}

/// The requests for one event of an audit, or for one object of a drill.
#[derive(Debug, Clone, Default)]
pub struct Sequence {
    /// `event` or `object`.
    pub subject: &'static str,
    pub id: String,
    /// What distinguishes the sequence, such as its scripted responses.
    pub label: String,
    /// How the delivery ended, such as "dead-lettered". Only an audit has one.
    pub outcome: Option<String>,
    /// What the check concludes from this sequence, if anything.
    pub verdict: Option<CheckStatus>,
    pub remarks: Vec<String>,
    /// In order of time.
    pub exchanges: Vec<Exchange>,
    pub omitted_exchange_count: usize,
    /// Whether the marked requests are steps toward one failure, and not one failure each.
    pub is_reproduction: bool,
    /// The attempts and waits to draw. Its findings are only those of this check.
    pub timeline: Option<v1::VerifyResponse>,
    /// A trace in the audit's embedded verifier. Empty if there is none.
    pub trace_id: String,
}

/// One request and its response.
#[derive(Debug, Clone)]
pub struct Exchange {
    /// Such as "attempt 2", or "event 1, signed with a wrong secret".
    pub label: String,
    /// Set if the request shows the finding. It says how, in a few words.
    pub mark: Option<String>,
    pub time: SystemTime,
    /// `None` if the request was still open when the recording ended.
    pub duration: Option<Duration>,
    pub method: String,
    /// The path and the query.
    pub target: String,
    pub request: RecordedMessage,
    /// 0 if there was no response.
    pub status: u32,
    /// The status, or why there is none, such as "503" or "connection reset".
    pub response_summary: String,
    pub response: RecordedMessage,
    /// What was observed after the response, such as the probe's result.
    pub observation: String,
}

/// The headers and the body of a request or a response.
#[derive(Debug, Clone, Default)]
pub struct RecordedMessage {
    pub headers: Vec<v1::Header>,
    /// A prefix, unless its length is `body_size`.
    pub body: Bytes,
    /// `None` if `body` is a prefix of unknown proportion.
    pub body_size: Option<u64>,
}

impl Evidence {
    /// Keeps every marked request. The limit on the others goes to the marked sequences first.
    pub fn new(mut sequences: Vec<Sequence>) -> Self {
        sequences.sort_by_key(|sequence| !sequence.has_mark());
        let mut evidence = Self::default();
        let mut remaining_sequences = MAX_UNMARKED_SEQUENCES;
        let mut remaining_exchanges = MAX_UNMARKED_EXCHANGES;
        for mut sequence in sequences {
            let exchange_count = sequence.exchanges.len();
            if !sequence.has_mark() {
                if remaining_sequences == 0 || remaining_exchanges == 0 {
                    evidence.omitted_sequence_count += 1;
                    evidence.omitted_exchange_count += exchange_count;
                    continue;
                }
                remaining_sequences -= 1;
            }
            sequence.exchanges.retain(|exchange| {
                let is_within_limit = exchange.mark.is_none() && remaining_exchanges > 0;
                remaining_exchanges -= usize::from(is_within_limit);
                is_within_limit || exchange.mark.is_some()
            });
            sequence.omitted_exchange_count = exchange_count - sequence.exchanges.len();
            evidence.omitted_exchange_count += sequence.omitted_exchange_count;
            evidence.sequences.push(sequence);
        }
        evidence
    }

    pub fn iter_marked(&self) -> impl Iterator<Item = (&Sequence, &Exchange)> {
        let sequences = self.sequences.iter();
        sequences.flat_map(|sequence| sequence.iter_marked().map(move |marked| (sequence, marked)))
    }

    /// Returns `None` if nothing is omitted.
    pub fn describe_omission(&self) -> Option<String> {
        if self.omitted_exchange_count == 0 {
            return None;
        }
        let mut text = format_count(self.omitted_exchange_count, "unmarked request");
        if let Some(first) = self.sequences.first().filter(|_| self.omitted_sequence_count > 0) {
            let sequences = format_count(self.omitted_sequence_count, first.subject);
            text += &format!(", including all requests of {sequences}");
        }
        Some(format!("Omitted: {text}."))
    }

    pub(super) fn remove_marks(&mut self) {
        for sequence in &mut self.sequences {
            sequence.verdict = None;
            for exchange in &mut sequence.exchanges {
                exchange.mark = None;
            }
        }
    }

    pub(super) fn mask_secrets(&mut self, masker: &SecretMasker) {
        for sequence in &mut self.sequences {
            let texts = [&mut sequence.id, &mut sequence.label];
            for text in texts.into_iter().chain(&mut sequence.remarks) {
                *text = masker.mask_message(text);
            }
            for exchange in &mut sequence.exchanges {
                exchange.mask_secrets(masker);
            }
        }
    }
}

impl Sequence {
    pub fn iter_marked(&self) -> impl Iterator<Item = &Exchange> {
        self.exchanges.iter().filter(|exchange| exchange.mark.is_some())
    }

    /// Returns the indexes of the marked requests that a report expands: the first ones, or in a
    /// reproduction the last ones.
    pub fn list_principal_indexes(&self) -> Vec<usize> {
        let mut indexes: Vec<_> = (0..self.exchanges.len())
            .filter(|index| self.exchanges[*index].mark.is_some())
            .collect();
        if self.is_reproduction {
            indexes.drain(..indexes.len().saturating_sub(MAX_PRINCIPAL_EXCHANGES));
        }
        indexes.truncate(MAX_PRINCIPAL_EXCHANGES);
        indexes
    }

    pub fn has_mark(&self) -> bool {
        self.iter_marked().next().is_some()
    }
}

impl Exchange {
    fn mask_secrets(&mut self, masker: &SecretMasker) {
        self.label = masker.mask_message(&self.label);
        self.observation = masker.mask_message(&self.observation);
        self.target = match self.target.split_once('?') {
            Some((path, query)) => {
                format!("{}?{}", masker.mask_text(path), masking::mask_query(query))
            }
            None => masker.mask_text(&self.target),
        };
        self.request.mask_secrets(masker);
        self.response.mask_secrets(masker);
    }
}

impl RecordedMessage {
    /// Copies only what a report can show of `body`, so that a large buffer can be freed.
    pub fn new(headers: Vec<v1::Header>, body: &[u8], body_size: Option<u64>) -> Self {
        // A secret that `MAX_BODY_BYTES` splits must still be complete when it is masked.
        let body = Bytes::copy_from_slice(&body[..body.len().min(MAX_BODY_BYTES * 2)]);
        Self { headers, body, body_size }
    }

    pub fn is_body_complete(&self) -> bool {
        self.body_size == Some(self.body.len() as u64)
    }

    /// Applies the masking rule of exports, and then removes the secrets of the input file.
    fn mask_secrets(&mut self, masker: &SecretMasker) {
        for header in &mut self.headers {
            let value = masker.mask_text(masking::mask_header(&header.name, &header.value));
            if value != header.value {
                header.value = value;
                header.original_value.clear();
            }
        }
        let is_complete = self.is_body_complete();
        self.body = masker.mask_bytes(&self.body).into();
        if is_complete {
            self.body_size = Some(self.body.len() as u64);
        } else {
            self.body.truncate(masker.trim_partial_secret(&self.body).len());
        }
        self.body.truncate(MAX_BODY_BYTES);
    }
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    pub fn build_sequence(marks: &[bool]) -> Sequence {
        let build_exchange = |(number, is_marked): (u32, &bool)| Exchange {
            label: format!("attempt {number}"),
            mark: is_marked.then(|| "early".into()),
            time: SystemTime::UNIX_EPOCH,
            duration: None,
            method: "POST".into(),
            target: "/".into(),
            request: RecordedMessage::new(Vec::new(), b"{}", Some(2)),
            status: 503,
            response_summary: "503".into(),
            response: RecordedMessage::new(Vec::new(), b"", Some(0)),
            observation: String::new(),
        };
        let exchanges = (1..).zip(marks).map(build_exchange).collect();
        Sequence { subject: "event", id: "evt_1".into(), exchanges, ..Sequence::default() }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn every_marked_request_is_kept_and_every_omitted_one_is_counted(
            marks in vec(vec(proptest::bool::weighted(0.05), 1..30), 0..40)
        ) {
            let evidence = Evidence::new(marks.iter().map(|marks| build_sequence(marks)).collect());
            let marks = marks.concat();
            let marked_count = marks.iter().filter(|is_marked| **is_marked).count();
            let kept_count: usize =
                evidence.sequences.iter().map(|sequence| sequence.exchanges.len()).sum();
            prop_assert_eq!(evidence.iter_marked().count(), marked_count);
            prop_assert_eq!(kept_count + evidence.omitted_exchange_count, marks.len());
            prop_assert!(kept_count <= marked_count + MAX_UNMARKED_EXCHANGES);
            prop_assert!(evidence.sequences.is_sorted_by_key(|sequence| !sequence.has_mark()));
            prop_assert_eq!(evidence.describe_omission().is_some(), kept_count < marks.len());
        }
    }

    #[test]
    fn secret_across_the_body_limit_and_credentials_are_masked() {
        let masker = SecretMasker::default();
        masker.add_secrets(&["MARKER-of-the-file".into()]);
        let body = format!("{}MARKER-of-the-file.", "a".repeat(MAX_BODY_BYTES - 8));
        let header = v1::Header {
            name: "authorization".into(),
            value: "MARKER".into(),
            original_value: "MARKER".into(),
            ..Default::default()
        };
        let mut sequence = build_sequence(&[true]);
        sequence.exchanges[0].target = "/hook?token=MARKER".into();
        sequence.exchanges[0].request = RecordedMessage::new(vec![header], body.as_bytes(), None);
        let mut evidence = Evidence::new(vec![sequence]);
        evidence.mask_secrets(&masker);
        assert!(!format!("{evidence:?}").contains("MARKER"));
    }
}

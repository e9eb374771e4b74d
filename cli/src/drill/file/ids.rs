//! The generated values that identify an object and its events.

use std::sync::{
    LazyLock,
    atomic::{AtomicU32, Ordering},
};

use hookproof_proto::signing::to_unix_seconds;
use hookproof_runtime::virtual_time::get_wall_time;

const NUMBER_DIGITS: usize = 10;

/// A counter, so that no number repeats within a drill. Its random start separates drills, and
/// leaves room for over 100 million numbers below 2^31.
static NEXT_NUMBER: LazyLock<AtomicU32> =
    LazyLock::new(|| fastrand::u32(1_000_000_000..2_000_000_000).into());

/// The values of the placeholders.
#[derive(Debug, Clone)]
pub struct Ids {
    pub object: String,
    pub event: String,
    /// When the object was created, in seconds since 1970.
    pub created_at: u64,
}

impl Ids {
    /// Generates a new object whose current event is `event`.
    pub fn generate_object(event: String) -> Self {
        Self { object: generate_id(), event, created_at: to_unix_seconds(get_wall_time()) }
    }

    /// Returns constant ids, which differ for each `seed`.
    pub(super) fn from_seed(seed: u32) -> Self {
        let build_id = |number| format_id(0, 1_000_000_000 + number);
        Self {
            object: build_id(seed * 2),
            event: build_id(seed * 2 + 1),
            created_at: 1_800_000_000,
        }
    }

    pub fn get_object_number(&self) -> &str {
        extract_number(&self.object)
    }

    pub fn get_event_number(&self) -> &str {
        extract_number(&self.event)
    }

    /// Returns the environment variables that every hook and probe command receives.
    pub fn to_environment(&self) -> [(&str, &str); 4] {
        [
            ("HOOKPROOF_OBJECT_ID", &self.object),
            ("HOOKPROOF_EVENT_ID", &self.event),
            ("HOOKPROOF_OBJECT_NUMBER", self.get_object_number()),
            ("HOOKPROOF_EVENT_NUMBER", self.get_event_number()),
        ]
    }
}

pub fn generate_id() -> String {
    format_id(fastrand::u128(..), NEXT_NUMBER.fetch_add(1, Ordering::Relaxed))
}

/// Formats a version 4 UUID as 32 hex digits, which is valid in a text column, a UUID column and
/// a URL path. The first digit is a letter, so that the id is never parsed as a number. The last
/// ten are `number` in decimal.
fn format_id(bits: u128, number: u32) -> String {
    let hex = format!("{bits:032x}");
    format!("a{}4{}8{}{number}", &hex[1..12], &hex[13..16], &hex[17..22])
}

/// Returns all of `id` if it does not end in a number, as an id that a case sets may not.
pub fn extract_number(id: &str) -> &str {
    let suffix = id.get(id.len().saturating_sub(NUMBER_DIGITS)..);
    suffix.filter(|suffix| suffix.bytes().all(|byte| byte.is_ascii_digit())).unwrap_or(id)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn numbers_are_distinct_positive_and_fit_31_bits() {
        let ids: Vec<_> = (0..10_000).map(|_| generate_id()).collect();
        assert!(ids.iter().all(|id| id.len() == 32));
        let numbers: BTreeSet<i32> =
            ids.iter().map(|id| extract_number(id).parse().unwrap()).collect();
        assert_eq!(numbers.range(1..).count(), ids.len());
    }
}

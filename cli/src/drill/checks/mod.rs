//! The registry of checks. To add one, define its `Check` in a new file here, and list it in
//! `BUILT_IN_CHECKS`.

mod accepts_valid;
mod ack_deadline;
mod bystander;
mod concurrent_duplicate;
mod crash_recovery;
pub mod custom_case;
mod duplicate;
mod header_variants;
mod large_body;
mod late_completion;
mod late_redelivery;
mod lost_response;
mod malformed_json;
pub mod ordering;
mod raw_bytes;
mod redaction;
mod retry_after_failure;
mod rotation;
mod same_change;
mod same_second;
mod signatures;
mod special_characters;
mod timestamps;
mod unknown_event_type;
mod unsigned_id;

use super::{check::Check, file::Drill};

/// In the order of the report.
const BUILT_IN_CHECKS: &[Check<'static>] = &[
    accepts_valid::CHECK,
    raw_bytes::CHECK,
    signatures::TAMPERED_BODY,
    signatures::WRONG_SECRET,
    signatures::MISSING_SIGNATURE,
    signatures::MALFORMED_SIGNATURE,
    timestamps::STALE_TIMESTAMP,
    timestamps::FUTURE_TIMESTAMP,
    timestamps::BAD_TIMESTAMP,
    timestamps::CLOCK_SKEW,
    rotation::CHECK,
    malformed_json::CHECK,
    duplicate::CHECK,
    concurrent_duplicate::CHECK,
    unsigned_id::CHECK,
    lost_response::CHECK,
    ordering::CHECK,
    late_completion::CHECK,
    retry_after_failure::CHECK,
    crash_recovery::CHECK,
    bystander::CHECK,
    ack_deadline::CHECK,
];

/// Checks whose names are not reserved: a case of the same name replaces one.
const TRAFFIC_CHECKS: &[Check<'static>] = &[
    large_body::CHECK,
    special_characters::CHECK,
    header_variants::CHECK,
    unknown_event_type::CHECK,
    same_second::CHECK,
    same_change::CHECK,
    late_redelivery::CHECK,
];

pub fn list_built_in_names() -> Vec<String> {
    BUILT_IN_CHECKS.iter().map(|check| check.name.into()).collect()
}

/// Returns the built-in checks, followed by one check for each case in `drill`.
pub fn list_checks(drill: &Drill) -> Vec<Check<'_>> {
    let cases = drill.cases.iter().map(custom_case::define_check);
    let traffic_checks = TRAFFIC_CHECKS
        .iter()
        .filter(|check| drill.cases.iter().all(|case| case.name != check.name));
    BUILT_IN_CHECKS
        .iter()
        .chain(traffic_checks)
        .map(|check| match drill.database {
            Some(_) if check.name == concurrent_duplicate::CHECK.name => {
                concurrent_duplicate::DATABASE_CHECK
            }
            _ => *check,
        })
        .chain(cases)
        .chain(redaction::select_check(drill))
        .collect()
}

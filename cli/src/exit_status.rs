//! Exit statuses that several commands share.

use std::process::ExitCode;

/// The exit status of a command that could not run. Status 1 is reserved for a failed verdict.
pub const COULD_NOT_RUN: u8 = 2;

/// Converts the verifier's verdict to an exit status.
pub fn to_exit_code(passed: bool, inconclusive: bool) -> ExitCode {
    match (passed, inconclusive) {
        (true, _) => ExitCode::SUCCESS,
        (false, true) => COULD_NOT_RUN.into(),
        (false, false) => ExitCode::FAILURE,
    }
}

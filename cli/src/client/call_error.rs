//! Formats a failed gRPC call with its cause and fix, for both the commands and the library.

use std::{error::Error, iter};

use tonic::{Code, Status};

/// The origin of a call, which determines the settings that an error message can name.
#[derive(Clone, Copy)]
pub enum Caller<'a> {
    /// A command that called the daemon with this `role`, "sender" or "verifier", at `address`.
    Command { role: &'a str, address: &'a str },
    /// The library, whose errors do not record the daemon that was called.
    Library,
}

pub fn format_call_error(status: &Status, caller: Caller<'_>) -> String {
    let (daemon, address_setting) = match caller {
        Caller::Command { role, address } => (
            format!("the {role} at {address}"),
            format!("--{role} or HOOKPROOF_{}", role.to_uppercase()),
        ),
        Caller::Library => ("a daemon".into(), "HOOKPROOF_SENDER or HOOKPROOF_VERIFIER".into()),
    };
    let (token_setting, ca_setting) = match caller {
        Caller::Command { .. } => ("--token-file", "--ca-file"),
        Caller::Library => ("HOOKPROOF_TOKEN_FILE", "HOOKPROOF_CA_FILE"),
    };
    // Only a transport error has a source. A status that the daemon returned has none.
    let transport_error = iter::successors(status.source(), |&error| error.source()).last();
    match (status.code(), transport_error) {
        (Code::Unavailable, Some(cause)) => format!(
            "cannot reach {daemon}: {cause}; start one with `hookproof up`, and give its address \
             with {address_setting}"
        ),
        (_, Some(cause)) => format!(
            "lost the connection to {daemon}: {cause}; check that it is running, that this is its \
             gRPC port, and whether it requires TLS ({ca_setting})"
        ),
        (Code::Unauthenticated, None) => {
            format!("{daemon} requires its token; give the token's file with {token_setting}")
        }
        (Code::Unimplemented, None) if status.message().is_empty() => {
            let (role, address) = match caller {
                Caller::Command { role, address } => (role, address),
                Caller::Library => ("daemon", "the server"),
            };
            format!("{address} is not a {role} of this version; check {address_setting}")
        }
        _ => status.message().to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COMMAND: Caller<'_> = Caller::Command { role: "sender", address: "example:1" };

    #[test]
    fn message_names_the_setting_that_the_caller_has() {
        let status = Status::unauthenticated("no token");
        assert!(format_call_error(&status, COMMAND).ends_with("--token-file"));
        assert!(format_call_error(&status, Caller::Library).ends_with("HOOKPROOF_TOKEN_FILE"));
    }

    #[test]
    fn unavailable_status_from_the_daemon_keeps_its_message() {
        let status = Status::unavailable("the database is unavailable");
        assert_eq!(format_call_error(&status, COMMAND), status.message());
    }
}

//! Classifies the driver's errors as transient or permanent.

use std::{error::Error as _, io};

use hookproof_proto::error::format_chain;
use rustls::AlertDescription;
use tokio_postgres::Error;

use crate::store::error::StoreError;

/// The SQLSTATE prefixes of errors that recur until an operator changes the database or the
/// sender's settings. Other errors, such as a shutdown, a full disk or a server that is read-only
/// during a failover, can pass without that.
const PERMANENT_SQLSTATES: [&str; 17] = [
    "09",    // triggered action exception
    "0A",    // feature not supported
    "22",    // data exception
    "23",    // integrity constraint violation
    "27",    // triggered data change violation
    "28",    // invalid authorization specification
    "2F",    // SQL routine exception
    "38",    // external routine exception
    "39",    // external routine invocation exception
    "3D",    // invalid catalog name
    "3F",    // invalid schema name
    "42",    // syntax error or access rule violation
    "44",    // WITH CHECK OPTION violation
    "54",    // program limit exceeded
    "P0",    // PL/pgSQL error
    "XX001", // data corrupted
    "XX002", // index corrupted
];

fn is_permanent_server_error(sqlstate: &str, message: &str) -> bool {
    PERMANENT_SQLSTATES.iter().any(|prefix| sqlstate.starts_with(prefix))
        // PgBouncer reports all of its own errors as protocol violations.
        || sqlstate == "08P01" && message.contains("authentication failed")
}

/// The driver exposes the kind of an error only as its message.
pub fn is_handshake_error(error: &Error) -> bool {
    error.to_string() == "error performing TLS handshake"
}

fn is_permanent_client_error(error: &Error) -> bool {
    let Some(io_error) = error.source().and_then(|cause| cause.downcast_ref::<io::Error>()) else {
        // The server does not offer TLS, or needs a password or a method that this client lacks.
        return is_handshake_error(error)
            || matches!(&*error.to_string(), "authentication error" | "invalid configuration");
    };
    matches!(
        io_error.get_ref().and_then(|cause| cause.downcast_ref::<rustls::Error>()),
        Some(
            rustls::Error::InvalidCertificate(_)
                | rustls::Error::PeerIncompatible(_)
                | rustls::Error::AlertReceived(
                    AlertDescription::BadCertificate
                        | AlertDescription::CertificateExpired
                        | AlertDescription::CertificateRequired
                        | AlertDescription::CertificateRevoked
                        | AlertDescription::CertificateUnknown
                        | AlertDescription::HandshakeFailure
                        | AlertDescription::ProtocolVersion
                        | AlertDescription::UnknownCA
                )
        )
    )
}

pub fn is_permanent(error: &Error) -> bool {
    match error.as_db_error() {
        Some(error) => is_permanent_server_error(error.code().code(), error.message()),
        None => is_permanent_client_error(error),
    }
}

/// Omits the detail of a server error, which can quote a row.
pub fn format_error(error: &Error) -> String {
    match error.as_db_error() {
        Some(error) => format!("{} (SQLSTATE {})", error.message(), error.code().code()),
        None => format_chain(error),
    }
}

impl From<Error> for StoreError {
    fn from(error: Error) -> Self {
        let cause = format_error(&error);
        if is_permanent(&error) { Self::Rejected(cause) } else { Self::Unavailable(cause) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_of_an_outage_or_a_failover_are_transient() {
        for sqlstate in [
            "08006", "08P01", "25006", "25P03", "40P01", "53100", "53300", "57P01", "57P03",
            "XX000",
        ] {
            assert!(!is_permanent_server_error(sqlstate, ""), "{sqlstate}");
        }
        for sqlstate in ["23514", "28P01", "3D000", "42501", "42P01", "P0001", "XX001"] {
            assert!(is_permanent_server_error(sqlstate, ""), "{sqlstate}");
        }
        assert!(is_permanent_server_error("08P01", "SASL authentication failed"));
    }
}

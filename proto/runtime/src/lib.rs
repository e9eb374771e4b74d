//! Server and client plumbing that both daemons share: start-up and shutdown, health,
//! reflection, tokens, TLS, telemetry, and the client that relays a recorded request.

pub mod auth;
mod call_deadline;
pub mod certificate_verifier;
pub mod chunked;
pub mod daemon;
pub mod dial;
mod error;
pub mod flags;
pub mod grpc;
mod health;
pub mod listener;
mod metrics_port;
pub mod relay;
mod request_body;
mod request_limit;
pub mod response_budget;
pub mod response_parser;
pub mod stall_intervals;
pub mod telemetry;
pub mod tls;
mod transcoding;
pub mod virtual_time;

pub use daemon::{Context, Daemon, Ready};
pub use dial::{Connection, Dial};
pub use error::Error;
pub use flags::DaemonFlags;

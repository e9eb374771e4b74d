//! The HTTP server of the webhook port. It serves inboxes and nothing else.

mod body_reader;
mod connection;
mod exchange;
mod forwarder;
mod header_capture;
mod response;
mod server;
mod span;
mod spill_file;
mod tls;

pub use self::{server::WebhookServer, tls::build_tls_acceptor};

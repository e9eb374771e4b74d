//! Outbound HTTP/1.1.
//!
//! [`Transport`] sends the attempts of deliveries over pooled connections. [`RawClient`] sends
//! the requests of Fire, each on a new connection. Both use one `Connector`, which holds the
//! address filter, the proxy and the trusted certificates, and read responses with one parser.
//!
//! The client is not hyper's, which discards a response if the rest of the request then cannot be
//! written, and discards the status of a response whose framing headers are invalid.

pub mod address_filter;
mod attempt_request;
mod client;
mod connection;
mod connection_pool;
mod connector;
mod deadline;
mod dns;
mod error;
mod raw_client;
mod request_encoder;
mod response;
#[cfg(test)]
mod response_tests;
mod signed_headers;

pub use self::{client::Transport, raw_client::RawClient};

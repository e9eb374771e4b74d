//! Proves that webhook code survives failure. This library runs Hookproof's sender and verifier
//! inside a test, and has a [`Client`] for production. The package also contains the `hookproof`
//! command.
//!
//! ```
//! use std::time::Duration;
//!
//! use hookproof::{Hookproof, Retry};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> hookproof::Result<()> {
//! let hookproof = Hookproof::start().await?;
//! let inbox = hookproof.inbox([500, 500, 200]).await?;
//! let retry = Retry::attempts(4).backoff(Duration::from_millis(100), 2.0);
//! let delivery = hookproof.send(&inbox, "{}").retry(retry.clone()).await?;
//! delivery.verify().policy(retry).expect_attempts(3).assert_delivered().await;
//! # Ok(())
//! # }
//! ```
#![warn(missing_docs)]

mod audit;
mod client;
mod commands;
mod config;
mod drill;
mod exit_status;
mod infer;
mod kit;
mod output;
mod process;
mod report;

#[doc(hidden)]
pub use commands::main;
/// The gRPC API's messages and clients.
pub use hookproof_proto::v1;
pub use hookproof_runtime::{Connection, Dial};
pub use kit::{
    CheckReport, CheckResult, Checks, Client, ClientOptions, Delivery, Destination, Endpoint,
    Error, Events, FindDelivery, Fire, Hookproof, Inbox, MatchEvents, Matcher, NewDelivery,
    NewEndpoint, NewEvent, NewInbox, Published, RequestExt, Result, Retry, Sign, Step, Tenant,
    Verify, audit, drill, shot, signing,
};

#[cfg(doctest)]
#[doc = include_str!("../../docs/rust.md")]
struct RustGuideDoctests;

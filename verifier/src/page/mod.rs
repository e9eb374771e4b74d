//! The live page. It is read-only, has its own port, and requires the gRPC port's token.
//!
//! The server renders each page in full. `live.js` requests the same URL again, and applies the
//! differences. Lists read `index`, which follows the inboxes' logs only while a page is open.

mod commands;
mod content;
mod downloads;
mod event;
mod event_list;
mod event_row;
mod facets;
mod filter;
mod inbox_list;
mod index;
mod layout;
mod request;
mod routes;
mod run_snapshot;
mod sample_request;
mod search;
mod server;
mod shell;
mod summary;

pub use self::{commands::CommandBuilder, server::serve_page};

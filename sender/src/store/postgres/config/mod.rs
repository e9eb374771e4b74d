//! Connects to the database with libpq's settings: its connection strings, variables and files.
//!
//! The driver's own parser knows a part of the keywords and none of the variables or files, so the
//! driver gets one resolved address at a time.

mod connect;
mod connection_string;
mod error;
mod parameters;
mod password_file;
mod stream;
mod target;
#[cfg(test)]
mod tests;
mod tls;

pub use self::{
    connect::{PostgresConfig, PostgresLogin},
    stream::PostgresStream,
};

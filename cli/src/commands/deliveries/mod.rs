//! The commands that act on a sender's deliveries.

pub mod bulk;
pub mod get;
pub mod list;
pub mod retry_now;
pub mod send;

//! The sender's rules, with no I/O. Time and randomness are arguments.

pub mod circuit_breaker;
pub mod delivery_config;
pub mod delivery_state;
pub mod endpoint;
pub mod endpoint_health;
pub mod endpoint_limits;
pub mod event_log;
pub mod hash;
pub mod ids;
pub mod metadata;
pub mod retry;
pub mod scheduler;
#[cfg(test)]
mod tests;
pub mod time;

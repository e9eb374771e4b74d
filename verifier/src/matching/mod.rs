//! Assertions on the content of requests: `RequestMatcher`, and the MatchEvents call.

mod differences;
mod format;
mod handler;
mod json_diff;
mod matcher;
mod tally;

pub use self::{
    handler::match_events,
    matcher::{MatchResult, RequestMatcher},
};

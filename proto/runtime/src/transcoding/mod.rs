//! Converts a Connect call, or an OTLP export over HTTP, to a gRPC call, and its response back.

mod browser_guard;
mod error;
mod http_call;
mod json;
mod request;
mod response;

pub(crate) use self::{
    browser_guard::reject_browser_request,
    error::get_code_name,
    http_call::{HttpCall, TRACES_METHOD, get_media_type},
    request::parse_connect_timeout,
};

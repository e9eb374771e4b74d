//! Keeps web pages from calling a daemon that has no token.
//!
//! A cross-origin request with a supported content type needs a CORS preflight, which is never
//! approved. DNS rebinding avoids the preflight, but leaves the page's host name in `Host`.

use std::net::IpAddr;

use hookproof_proto::error::build_error_status;
use http::{Request, header, uri::Authority};
use tonic::{Code, Status};

pub fn reject_browser_request<B>(request: &Request<B>) -> Result<(), Status> {
    let host_header = request.headers().get(header::HOST);
    let host_header = host_header.and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let authority = request.uri().authority().or(host_header.as_ref());
    if !authority.is_some_and(|authority| is_local_or_literal(authority.host())) {
        let message = "a daemon with no token accepts only localhost or an IP address as Host; \
                       to use another name, start it with --token-file";
        return Err(build_error_status(Code::PermissionDenied, "HOST_NOT_ALLOWED", message));
    }
    if request.headers().contains_key(header::ORIGIN) {
        let message = "a daemon with no token refuses a request with an Origin header, which \
                       web pages send; remove the header";
        return Err(build_error_status(Code::PermissionDenied, "ORIGIN_NOT_ALLOWED", message));
    }
    Ok(())
}

fn is_local_or_literal(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_localhost_and_ip_addresses_are_accepted_as_host() {
        for (host, is_accepted) in [
            ("127.0.0.1:1", true),
            ("[::1]:1", true),
            ("LocalHost", true),
            ("localhost.example", false),
            ("127.0.0.1.example:1", false),
            ("localhost@page.example", false),
            ("", false),
        ] {
            let request = Request::builder().header("host", host).body(()).unwrap();
            assert_eq!(reject_browser_request(&request).is_ok(), is_accepted, "{host}");
        }
        let request = Request::builder().uri("http://page.example/").header("host", "localhost");
        reject_browser_request(&request.body(()).unwrap()).unwrap_err();
    }
}

//! Encodes the head of an HTTP/1.1 request.

use http::{HeaderMap, header};
use url::{Position, Url};

use crate::parsed_config::take_credentials;

/// Enough for the request line and headers of a typical webhook.
const TYPICAL_HEAD_BYTES: usize = 512;

/// Adds the headers that route a request to `url`, unless `headers` has them, and returns the
/// request target.
pub fn route_request<'a>(url: &'a Url, proxy: Option<&Url>, headers: &mut HeaderMap) -> &'a str {
    insert_host(headers, &url[Position::BeforeHost..Position::AfterPort]);
    // A proxy gets an http request with its absolute URL. An https request uses a tunnel.
    match proxy {
        Some(proxy) if url.scheme() == "http" => {
            insert_proxy_authorization(headers, proxy);
            url.as_str()
        }
        _ => &url[Position::BeforePath..],
    }
}

/// Returns the request that asks `proxy` for a tunnel to the host and port of `url`.
pub fn encode_connect_request(url: &Url, proxy: &Url) -> Vec<u8> {
    let host = url.host_str().unwrap_or_default();
    let authority = format!("{host}:{}", url.port_or_known_default().unwrap_or_default());
    let mut headers = HeaderMap::new();
    insert_proxy_authorization(&mut headers, proxy);
    insert_host(&mut headers, &authority);
    encode_head("CONNECT", &authority, &headers)
}

fn insert_host(headers: &mut HeaderMap, authority: &str) {
    if let Ok(value) = authority.try_into() {
        headers.entry(header::HOST).or_insert(value);
    }
}

fn insert_proxy_authorization(headers: &mut HeaderMap, proxy: &Url) {
    if let Some(credentials) = take_credentials(&mut proxy.clone()) {
        headers.entry(header::PROXY_AUTHORIZATION).or_insert(credentials);
    }
}

pub fn encode_head(method: &str, target: &str, headers: &HeaderMap) -> Vec<u8> {
    encode_head_with_names(method, target, headers, &[])
}

/// Writes each header name in the letter case of its first match in `cased_names`, if it has one.
pub fn encode_head_with_names(
    method: &str,
    target: &str,
    headers: &HeaderMap,
    cased_names: &[&str],
) -> Vec<u8> {
    let mut head = Vec::with_capacity(TYPICAL_HEAD_BYTES);
    for part in [method, " ", target, " HTTP/1.1\r\n"] {
        head.extend_from_slice(part.as_bytes());
    }
    for (name, value) in headers {
        let name = name.as_str();
        let cased_name = cased_names.iter().copied().find(|cased| cased.eq_ignore_ascii_case(name));
        for part in [cased_name.unwrap_or(name).as_bytes(), b": ", value.as_bytes(), b"\r\n"] {
            head.extend_from_slice(part);
        }
    }
    head.extend_from_slice(b"\r\n");
    head
}

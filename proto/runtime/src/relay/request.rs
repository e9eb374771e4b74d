//! Encodes the head of a recorded request for another receiver.

use base64::{Engine, engine::general_purpose::STANDARD};
use hookproof_proto::v1;
use percent_encoding::percent_decode_str;
use url::{Position, Url, form_urlencoded};

/// These headers describe one connection, and not the message.
pub(super) const HOP_BY_HOP_HEADERS: [&str; 7] = [
    "connection",
    "expect",
    "keep-alive",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "the request's path has a \"..\" segment, which could leave the path of the receiver's URL"
)]
pub struct DotSegmentError;

/// The head of a request as an inbox recorded it.
pub struct RequestHead<'a> {
    pub inbox_name: &'a str,
    pub method: &'a str,
    /// The path and query at the verifier.
    pub target: &'a str,
    pub headers: &'a [v1::Header],
    pub body_size: usize,
}

impl RequestHead<'_> {
    /// Keeps the order, case and bytes of the headers. `Host` and `Content-Length` get new values.
    pub(super) fn encode_for_url(&self, url: &Url) -> Result<Vec<u8>, DotSegmentError> {
        let mut head =
            format!("{} {} HTTP/1.1\r\n", self.method, self.build_target(url)?).into_bytes();
        let mut append_header = |name: &str, value: &[u8]| {
            for part in [name.as_bytes(), b": ", value, b"\r\n"] {
                head.extend_from_slice(part);
            }
        };
        let has_header = |name: &str| self.headers.iter().any(|header| header.name == name);
        let host = &url[Position::BeforeHost..Position::AfterPort];
        let content_length = self.body_size.to_string();
        if !has_header("host") {
            append_header("host", host.as_bytes());
        }
        for header in self.headers {
            let value = match header.name.as_str() {
                "host" => host.as_bytes(),
                "content-length" => content_length.as_bytes(),
                name if HOP_BY_HOP_HEADERS.contains(&name) => continue,
                _ => header.get_original_value(),
            };
            append_header(header.get_original_name(), value);
        }
        if !has_header("content-length") && (self.body_size > 0 || has_header("transfer-encoding"))
        {
            append_header("content-length", content_length.as_bytes());
        }
        if !has_header("authorization") && (!url.username().is_empty() || url.password().is_some())
        {
            let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
            let credentials = STANDARD.encode(percent_decode_str(&pair).collect::<Vec<u8>>());
            append_header("authorization", format!("Basic {credentials}").as_bytes());
        }
        head.extend_from_slice(b"\r\n");
        Ok(head)
    }

    /// Appends the path below the inbox's URL, and the query, to those of `url`.
    fn build_target(&self, url: &Url) -> Result<String, DotSegmentError> {
        let (path, query) = match self.target.split_once('?') {
            Some((path, query)) => (path, Some(query)),
            None => (self.target, None),
        };
        // The default inbox receives any path. A path in `url` replaces such a path.
        let default_subpath = if url.path() == "/" && path.starts_with('/') { path } else { "" };
        let subpath = find_subpath(path, self.inbox_name).unwrap_or(default_subpath);
        let decoded_subpath = percent_decode_str(subpath).decode_utf8_lossy();
        if decoded_subpath.split(['/', '\\', ';']).any(|segment| segment == "..") {
            return Err(DotSegmentError);
        }
        let mut target = match subpath {
            "" => url.path().to_owned(),
            _ => format!("{}{subpath}", url.path().trim_end_matches('/')),
        };
        // The request cannot override or repeat a parameter that `url` sets.
        let is_set_by_url = |parameter: &str| {
            form_urlencoded::parse(parameter.as_bytes())
                .any(|(name, _)| url.query_pairs().any(|(url_name, _)| url_name == name))
        };
        let request_parameters = query.into_iter().flat_map(|query| query.split('&'));
        let parameters: Vec<_> = url
            .query()
            .into_iter()
            .chain(request_parameters.filter(|parameter| !is_set_by_url(parameter)))
            .collect();
        if !parameters.is_empty() {
            target.push('?');
            target.push_str(&parameters.join("&"));
        }
        Ok(target)
    }
}

/// Returns the part of `path` below the inbox's URL, which can follow the path of `--public-url`.
fn find_subpath<'a>(path: &'a str, inbox_name: &str) -> Option<&'a str> {
    let inbox_path = format!("/inbox/{inbox_name}");
    path.match_indices(inbox_path.as_str())
        .map(|(index, _)| &path[index + inbox_path.len()..])
        .find(|subpath| subpath.is_empty() || subpath.starts_with('/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_head(target: &str) -> RequestHead<'_> {
        RequestHead { inbox_name: "a", method: "POST", target, headers: &[], body_size: 2 }
    }

    #[test]
    fn subpath_and_query_are_appended_to_the_url() {
        for (url, target, expected) in [
            ("http://h/hook", "/inbox/a", Ok("/hook")),
            ("http://h/hook/", "/inbox/a?", Ok("/hook/?")),
            ("http://h/hook/", "/base/inbox/a/x%2Fy/?q='1'&&q", Ok("/hook/x%2Fy/?q='1'&&q")),
            ("http://h/hook?key=1", "/inbox/a?k%65y=2&b=3", Ok("/hook?key=1&b=3")),
            ("http://h", "/inbox/ab?q", Ok("/inbox/ab?q")),
            ("http://h/hook", "/fixed/path?q", Ok("/hook?q")),
            ("http://h/hook", "/inbox/a/../admin", Err(DotSegmentError)),
            ("http://h/hook", "/inbox/a/x%2f%2E.%5cadmin", Err(DotSegmentError)),
        ] {
            let actual = build_head(target).build_target(&url.parse().unwrap());
            assert_eq!(actual, expected.map(String::from), "{url} {target}");
        }
    }

    #[test]
    fn missing_host_and_length_and_the_credentials_of_the_url_are_added() {
        let url = "http://user:p%61ss@h:81/".parse().unwrap();
        assert_eq!(
            String::from_utf8(build_head("/inbox/a").encode_for_url(&url).unwrap()).unwrap(),
            "POST / HTTP/1.1\r\nhost: h:81\r\ncontent-length: 2\r\n\
             authorization: Basic dXNlcjpwYXNz\r\n\r\n"
        );
    }
}

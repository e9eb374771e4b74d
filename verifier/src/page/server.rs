//! Authorizes the page's requests, and builds their HTTP responses.

use std::{net::IpAddr, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use hookproof_runtime::{auth::Auth, listener::Listener};
use hookproof_view as view;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, header,
    request::Parts, uri::Authority,
};
use http_body_util::Full;
use tokio_util::sync::CancellationToken;

use super::{
    commands::CommandBuilder,
    content::{PageError, Query},
    downloads::Download,
    routes::Router,
};
use crate::state::VerifierState;

const HTML_TYPE: &str = "text/html; charset=utf-8";
const TEXT_TYPE: &str = "text/plain; charset=utf-8";
const SCRIPT_TYPE: &str = "text/javascript; charset=utf-8";
/// The page's script sets this header on its requests.
const SCRIPT_HEADER: &str = "x-hookproof-page";
const SCRIPTS: [(&str, &str); 3] = [
    ("/live.js", include_str!("script/live.js")),
    ("/copy.js", include_str!("script/copy.js")),
    ("/patch.js", include_str!("script/patch.js")),
];

type HttpResponse = Response<Full<Bytes>>;

struct PageServer {
    router: Arc<Router>,
    auth: Auth,
    /// The host names that are accepted in addition to `localhost` and IP addresses.
    allowed_hosts: Vec<String>,
    is_loopback_only: bool,
}

pub async fn serve_page(
    state: Arc<VerifierState>,
    commands: CommandBuilder,
    auth: Auth,
    allowed_hosts: Vec<String>,
    listener: Listener,
    shutdown: CancellationToken,
) {
    let is_loopback_only = listener.address.ip().is_loopback();
    let router = Router::new(state, commands);
    tokio::spawn(shutdown.clone().run_until_cancelled_owned(router.clone().release_idle_index()));
    let server = Arc::new(PageServer { router, auth, allowed_hosts, is_loopback_only });
    let handler = move |request: Request<_>| {
        let server = server.clone();
        let (parts, _) = request.into_parts();
        async move { server.handle_request(&parts).await }
    };
    listener.serve(shutdown, handler).await;
}

impl PageServer {
    async fn handle_request(&self, request: &Parts) -> HttpResponse {
        if !self.is_allowed_host(request) {
            let message = "Open this page by its address or as localhost, or allow the name with \
                           --page-host.\n";
            return build_response(StatusCode::FORBIDDEN, TEXT_TYPE, message);
        }
        if !self.is_authorized(&request.headers) {
            return build_unauthorized_response(&request.headers);
        }
        if !matches!(request.method, Method::GET | Method::HEAD) {
            let message = "This page is read-only.\n";
            return build_response(StatusCode::METHOD_NOT_ALLOWED, TEXT_TYPE, message);
        }
        if let Some((_, script)) = SCRIPTS.iter().find(|(path, _)| *path == request.uri.path()) {
            return build_response(StatusCode::OK, SCRIPT_TYPE, *script);
        }
        let query = Query::parse(request.uri.query().unwrap_or_default());
        let result = match request.uri.path() {
            "/request" => self.router.build_download(query).await.map(build_download_response),
            "/sample" => (self.router.format_sample_config(&query))
                .map(|config| build_response(StatusCode::OK, TEXT_TYPE, config)),
            path => {
                let (status, html) = self.router.render_page(path, &query).await;
                Ok(build_response(status, HTML_TYPE, html))
            }
        };
        result.unwrap_or_else(|error: PageError| {
            build_response(error.get_status(), TEXT_TYPE, format!("{error}\n"))
        })
    }

    /// Prevents DNS rebinding, in which another site resolves its own name to this address and
    /// then reads the page as same-origin content.
    fn is_allowed_host(&self, request: &Parts) -> bool {
        let host_header = request.headers.get(header::HOST);
        let host_header = host_header.and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let Some(authority) = request.uri.authority().or(host_header.as_ref()) else {
            return false;
        };
        let host = authority.host().trim_matches(['[', ']']);
        host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback() || !self.is_loopback_only)
            || host.eq_ignore_ascii_case("localhost")
            || self.allowed_hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(host))
    }

    /// A browser cannot send a bearer token, so the token is also accepted as a Basic password.
    fn is_authorized(&self, headers: &HeaderMap) -> bool {
        self.auth.is_authorized(headers)
            || parse_basic_password(headers)
                .is_some_and(|password| self.auth.accepts_token(&password))
    }
}

fn build_unauthorized_response(request_headers: &HeaderMap) -> HttpResponse {
    let message = "Give the verifier's token as the password, with any user name.\n";
    let mut response = build_response(StatusCode::UNAUTHORIZED, TEXT_TYPE, message);
    // A Basic challenge would open the browser's dialog on each update.
    let challenge = match request_headers.contains_key(SCRIPT_HEADER) {
        true => "Bearer",
        false => "Basic realm=\"Hookproof: the password is the token\"",
    };
    response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static(challenge));
    response
}

/// A body is untrusted, so a browser must never render it.
fn build_download_response(Download { file_name, content }: Download) -> HttpResponse {
    let mut response = build_response(StatusCode::OK, "application/octet-stream", content);
    let disposition = HeaderValue::try_from(format!("attachment; filename=\"{file_name}\""));
    let disposition = disposition.expect("a file name has only visible ASCII characters");
    response.headers_mut().insert(header::CONTENT_DISPOSITION, disposition);
    response
}

fn parse_basic_password(headers: &HeaderMap) -> Option<Vec<u8>> {
    let encoded = headers.get(header::AUTHORIZATION)?.as_bytes().strip_prefix(b"Basic ")?;
    let credentials = STANDARD.decode(encoded).ok()?;
    Some(credentials.splitn(2, |byte| *byte == b':').nth(1)?.to_vec())
}

fn build_response(
    status: StatusCode,
    content_type: &'static str,
    body: impl Into<Bytes>,
) -> HttpResponse {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    for (name, value) in [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, view::CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::X_FRAME_OPTIONS, "DENY"),
        (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

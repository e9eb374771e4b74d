//! The shell commands that the page shows. Each has the addresses, certificates and token file that
//! it needs on the verifier's machine.

use std::{
    net::{Ipv4Addr, SocketAddr},
    os::unix::ffi::OsStrExt,
    path::{self, Path},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use hookproof_proto::{limits::KIB, v1};
use hookproof_runtime::tls;
use rustls::{client::verify_server_name, pki_types::ServerName, server::ParsedCertificate};
use url::Url;

use super::shell::{can_paste, quote_word};
use crate::config::Config;

/// A larger body goes to standard input, because the size of one argument is limited.
const MAX_ARGUMENT_BODY_BYTES: usize = 32 * KIB;
/// 57 bytes are one line of 76 characters in base64.
const BASE64_LINE_BYTES: usize = 57;
/// curl derives these from the body and the connection.
const FRAMING_HEADERS: [&str; 3] = ["connection", "content-length", "transfer-encoding"];
const CURL_DEFAULT_HEADERS: [&str; 4] = ["accept", "content-type", "expect", "user-agent"];

pub struct CommandBuilder {
    grpc: LocalPort,
    webhook: LocalPort,
    page: LocalPort,
    /// Quoted for a shell.
    token_file: Option<String>,
}

/// How a client on this machine reaches a port.
struct LocalPort {
    authority: String,
    /// The certificates to trust, quoted for a shell. `None` without TLS.
    ca_file: Option<String>,
}

pub struct HttpRequest<'a> {
    pub method: &'a str,
    pub url: &'a str,
    pub headers: &'a [v1::Header],
    pub body: &'a [u8],
}

impl CommandBuilder {
    /// Takes the addresses that the ports are bound to.
    pub fn new(config: &Config, grpc: SocketAddr, webhook: SocketAddr, page: SocketAddr) -> Self {
        let public_url = config.public_url.as_deref().and_then(|url| Url::parse(url).ok());
        let mut host_names = vec!["localhost"];
        host_names.extend(config.page_host.iter().map(String::as_str));
        host_names.extend(public_url.as_ref().and_then(Url::host_str));
        let certificate = config.daemon.tls_cert.as_deref();
        let mut webhook = LocalPort::new(webhook, config.http_tls_cert.as_deref(), &host_names);
        webhook.ca_file =
            webhook.ca_file.or(config.http_tls_self_signed.as_deref().map(quote_path));
        Self {
            grpc: LocalPort::new(grpc, certificate, &host_names),
            webhook,
            page: LocalPort::new(page, certificate, &host_names),
            token_file: config.daemon.token_file.as_deref().map(quote_path),
        }
    }

    pub fn format_create_command(&self, inbox_name: Option<&str>) -> String {
        let name_flag = inbox_name.map(|name| format!(" --name={}", quote_word(name)));
        format!(
            "hookproof inbox create{}{}",
            name_flag.unwrap_or_default(),
            self.format_connection_flags()
        )
    }

    pub fn format_verify_command(&self, inbox_name: &str, event_id: &str) -> String {
        let flags =
            format!("--event-id={}{}", quote_word(event_id), self.format_connection_flags());
        let separator = if inbox_name.starts_with('-') { "-- " } else { "" };
        format!("hookproof inbox verify {flags} {separator}{}", quote_word(inbox_name))
    }

    /// Returns the URL of `target`, a path with an optional query, on the webhook port.
    pub fn build_webhook_url(&self, target: &str) -> String {
        self.webhook.build_url(target)
    }

    /// Formats a command that sends `request` with exactly its headers and the bytes of its body.
    /// `target` is the path and query of its URL.
    pub fn format_exact_curl(&self, request: &HttpRequest, target: &str) -> String {
        let has_header = |name: &str| request.headers.iter().any(|header| header.name == name);
        let mut options = vec!["--path-as-is --globoff".to_owned()];
        // curl percent-encodes the non-ASCII bytes of a URL.
        if !target.is_ascii() {
            options.push(format!("--request-target {}", quote_word(target)));
        }
        options.push(match request.method {
            "HEAD" => "--head".into(),
            method => format!("-X {}", quote_word(method)),
        });
        // A name with no value keeps curl from adding that header.
        let absent_names = CURL_DEFAULT_HEADERS.into_iter().filter(|name| !has_header(name));
        options.push(Vec::from_iter(absent_names.map(|name| format!("-H {name}:"))).join(" "));
        options.retain(|option| !option.is_empty());
        let has_body =
            request.method != "HEAD" && (!request.body.is_empty() || has_header("content-length"));
        self.format_curl(request, options, has_body, " \\\n  ")
    }

    /// Formats a command of one line that posts `request`.
    pub fn format_short_curl(&self, request: &HttpRequest) -> String {
        self.format_curl(request, vec!["-i".into()], true, " ")
    }

    /// Formats a command that gets a curl configuration from `page_target`, and runs it.
    pub fn format_configured_curl(&self, page_target: &str) -> String {
        let authorization = (self.token_file.as_ref())
            .map(|path| format!(" -H \"authorization: Bearer $(tr -cd '!-~' < {path})\""));
        format!(
            "curl -fsS{}{} {} | curl -i{} -K -",
            self.page.format_ca_flag("--cacert"),
            authorization.unwrap_or_default(),
            quote_word(self.page.build_url(page_target)),
            self.webhook.format_ca_flag("--cacert")
        )
    }

    fn format_curl(
        &self,
        request: &HttpRequest,
        mut options: Vec<String>,
        has_body: bool,
        separator: &str,
    ) -> String {
        let ca_flag = self.webhook.format_ca_flag("--cacert");
        options.insert(0, format!("curl{ca_flag} {}", quote_word(request.url)));
        let is_derived = |header: &&v1::Header| {
            FRAMING_HEADERS.contains(&header.name.as_str())
                || (header.name == "host" && header.value == self.webhook.authority)
        };
        for header in request.headers.iter().filter(|header| !is_derived(header)) {
            let name = header.get_original_name().as_bytes();
            let line = match header.get_original_value() {
                b"" => [name, b";"].concat(),
                value => [name, b": ", value].concat(),
            };
            options.push(format!("-H {}", quote_word(line)));
        }
        let body = request.body;
        let is_argument =
            body.len() <= MAX_ARGUMENT_BODY_BYTES && str::from_utf8(body).is_ok_and(can_paste);
        if is_argument || !has_body {
            options.extend(has_body.then(|| format!("--data-raw {}", quote_word(body))));
            return options.join(separator);
        }
        options.push("--data-binary @-".into());
        let mut command = format!("base64 -d <<'END_OF_BODY' | {}\n", options.join(separator));
        for line in body.chunks(BASE64_LINE_BYTES) {
            STANDARD.encode_string(line, &mut command);
            command.push('\n');
        }
        command + "END_OF_BODY\n"
    }

    fn format_connection_flags(&self) -> String {
        let token_flag = self.token_file.as_ref().map(|path| format!(" --token-file {path}"));
        let (address, ca_flag) =
            (quote_word(&self.grpc.authority), self.grpc.format_ca_flag("--ca-file"));
        format!(" --verifier {address}{ca_flag}{}", token_flag.unwrap_or_default())
    }
}

impl LocalPort {
    /// With a `certificate_file`, the host is the IP address or the first of `host_names` that the
    /// certificate is valid for.
    fn new(mut address: SocketAddr, certificate_file: Option<&Path>, host_names: &[&str]) -> Self {
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let authority = match certificate_file {
            Some(path) if !is_certified(path, &address.ip().to_string()) => {
                let name = host_names.iter().find(|name| is_certified(path, name));
                format!("{}:{}", name.unwrap_or(&"localhost"), address.port())
            }
            _ => address.to_string(),
        };
        Self { authority, ca_file: certificate_file.map(quote_path) }
    }

    fn build_url(&self, target: &str) -> String {
        let scheme = if self.ca_file.is_some() { "https" } else { "http" };
        format!("{scheme}://{}{target}", self.authority)
    }

    fn format_ca_flag(&self, flag: &str) -> String {
        self.ca_file.as_ref().map(|path| format!(" {flag} {path}")).unwrap_or_default()
    }
}

fn is_certified(certificate_file: &Path, host: &str) -> bool {
    let chain = tls::read_certificates("a TLS certificate", certificate_file).unwrap_or_default();
    let leaf = chain.first().and_then(|leaf| ParsedCertificate::try_from(leaf).ok());
    leaf.zip(ServerName::try_from(host).ok())
        .is_some_and(|(leaf, name)| verify_server_name(&leaf, &name).is_ok())
}

/// The path becomes absolute, because the command can run in any directory.
fn quote_path(path: &Path) -> String {
    quote_word(path::absolute(path).unwrap_or_else(|_| path.into()).as_os_str().as_bytes())
}

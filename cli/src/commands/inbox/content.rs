//! The flags that show the headers and the body of each recorded request.

use hookproof_proto::{
    masking::{mask_header, mask_query},
    text::{escape_controls, format_count},
    v1,
};

use crate::output::indent_lines;

const INDENT_WIDTH: usize = 4;

#[derive(clap::Args)]
#[command(next_help_heading = "Requests")]
pub struct ContentFlags {
    /// Show each request's target and headers, with credentials masked
    #[arg(long)]
    headers: bool,
    /// Show each request's whole body
    #[arg(long)]
    pub body: bool,
    /// With --headers, keep the value of every header and query parameter
    #[arg(long, requires = "headers")]
    unmasked: bool,
}

impl ContentFlags {
    /// Returns the selected parts of `attempt`, indented and preceded by a line break.
    pub fn format_content(&self, attempt: &v1::ReceivedAttempt) -> String {
        let head = self.headers.then(|| self.format_head(attempt));
        let parts: Vec<_> =
            head.into_iter().chain(self.body.then(|| format_body(attempt))).collect();
        if parts.is_empty() {
            return String::new();
        }
        format!("\n{}", indent_lines(&parts.join("\n\n"), INDENT_WIDTH))
    }

    fn format_head(&self, attempt: &v1::ReceivedAttempt) -> String {
        let target = match attempt.path.split_once('?') {
            Some((path, query)) if !self.unmasked => format!("{path}?{}", mask_query(query)),
            _ => attempt.path.clone(),
        };
        let mut lines = vec![format!("{} {target} {}", attempt.method, attempt.http_version)];
        lines.extend(attempt.headers.iter().map(|header| {
            let value = match self.unmasked {
                true => &header.value,
                false => mask_header(&header.name, &header.value),
            };
            format!("{}: {value}", header.get_original_name())
        }));
        lines.iter().map(|line| escape_controls(line)).collect::<Vec<_>>().join("\n")
    }
}

/// Formats how the inbox found the event id, such as "header webhook-id" or "request hash".
pub fn format_id_source(attempt: &v1::ReceivedAttempt) -> String {
    match attempt.event_id_source() {
        v1::EventIdSource::Unspecified => "-".into(),
        source => {
            let source = source.to_keyword().replace('_', " ");
            format!("{source} {}", escape_controls(&attempt.event_id_location)).trim_end().into()
        }
    }
}

fn format_body(attempt: &v1::ReceivedAttempt) -> String {
    let size = format_count(attempt.body_size, "byte");
    match str::from_utf8(&attempt.body) {
        _ if attempt.body_dropped => format!("({size}, evicted to stay within --max-memory)"),
        Ok("") => "(no body)".into(),
        Ok(text) => text.lines().map(escape_controls).collect::<Vec<_>>().join("\n"),
        Err(_) => format!("({size}, not UTF-8; --format json has them in base64)"),
    }
}

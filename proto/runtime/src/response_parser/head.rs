//! Parses the status line and headers of a response. The framing rules are those of RFC 9112,
//! section 6.3.

use super::{HeaderSink, ParseError, body::BodyDecoder};

pub struct ResponseHead<H> {
    pub status: u16,
    pub headers: H,
    pub body_decoder: BodyDecoder,
    /// Whether the version, the Connection header and the framing allow another request.
    pub is_keep_alive: bool,
}

/// The values of the headers that delimit a response.
#[derive(Default)]
struct Framing {
    content_length: Option<u64>,
    has_invalid_length: bool,
    /// Set if there is a Transfer-Encoding: whether its last coding is chunked.
    is_chunked: Option<bool>,
    has_close_option: bool,
    has_keep_alive_option: bool,
}

impl<H> ResponseHead<H> {
    pub fn is_interim(&self) -> bool {
        self.status < 200 && self.status != 101
    }
}

/// A head whose status line has been parsed. It retains only the header that a further line could
/// continue, so its memory does not depend on the size of the head.
pub struct PartialHead<H> {
    status: u16,
    is_version_1_1: bool,
    headers: H,
    framing: Framing,
    current_header: Option<(String, Vec<u8>)>,
}

impl<H: HeaderSink> PartialHead<H> {
    pub fn from_status_line(line: &[u8]) -> Result<Self, ParseError> {
        let line = String::from_utf8_lossy(line);
        let (version, status) = parse_status_line(&line).ok_or(ParseError::InvalidStatusLine)?;
        Ok(Self {
            status,
            is_version_1_1: version == "1.1",
            headers: H::default(),
            framing: Framing::default(),
            current_header: None,
        })
    }

    /// `line` has no line feed. One over `H::MAX_LINE_BYTES` may be truncated, and is discarded.
    pub fn add_line(&mut self, line: &[u8]) {
        if let (Some((_, value)), [b' ' | b'\t', ..]) = (&mut self.current_header, line) {
            append_value(value, line);
        } else {
            self.complete_header();
            self.current_header = parse_header(line);
        }
        let value_bytes = self.current_header.as_ref().map_or(0, |(_, value)| value.len());
        if line.len().max(value_bytes) > H::MAX_LINE_BYTES {
            self.current_header = None;
            // The header could have delimited the response.
            self.framing.has_close_option = true;
        }
    }

    pub fn finish_head(mut self) -> ResponseHead<H> {
        self.complete_header();
        let Self { status, is_version_1_1, headers, framing, .. } = self;
        let is_keep_alive = framing.is_keep_alive(is_version_1_1, status);
        ResponseHead {
            status,
            headers,
            body_decoder: framing.select_decoder(status),
            is_keep_alive,
        }
    }

    fn complete_header(&mut self) {
        if let Some((name, value)) = self.current_header.take() {
            self.framing.add_header(&name, &value);
            self.headers.add_header(name, value);
        }
    }
}

/// Returns the version, such as `1.1`, and the status. The reason phrase is ignored.
fn parse_status_line(line: &str) -> Option<(&str, u16)> {
    let mut words = line.split_ascii_whitespace();
    let (_, version) = words.next()?.split_once('/')?;
    let digits = words.next()?.split(|character: char| !character.is_ascii_digit()).next()?;
    let status = digits.parse().ok()?;
    (digits.len() == 3 && status >= 100).then_some((version, status))
}

/// Returns `None` for a line that does not start with a header name and a colon.
fn parse_header(line: &[u8]) -> Option<(String, Vec<u8>)> {
    let colon_index = line.iter().position(|byte| *byte == b':')?;
    let name = line[..colon_index].trim_ascii();
    if name.is_empty() || !name.iter().copied().all(is_token_byte) {
        return None;
    }
    let mut value = Vec::new();
    append_value(&mut value, &line[colon_index + 1..]);
    Some((String::from_utf8(name.to_ascii_lowercase()).ok()?, value))
}

fn is_token_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte)
}

/// Appends one line of a possibly folded value. Each control character becomes a space, so that
/// a recorded value is safe to print.
fn append_value(value: &mut Vec<u8>, line: &[u8]) {
    let line = line.trim_ascii();
    if !value.is_empty() && !line.is_empty() {
        value.push(b' ');
    }
    let is_forbidden = |byte: u8| byte.is_ascii_control() && byte != b'\t';
    value.extend(line.iter().map(|&byte| if is_forbidden(byte) { b' ' } else { byte }));
}

impl Framing {
    fn add_header(&mut self, name: &str, value: &[u8]) {
        let items = value.split(|byte| *byte == b',');
        let mut items = items.map(|item| str::from_utf8(item.trim_ascii()).unwrap_or_default());
        match name {
            "content-length" => items.for_each(|item| self.add_content_length(item)),
            "transfer-encoding" => {
                self.is_chunked =
                    items.next_back().map(|last| last.eq_ignore_ascii_case("chunked"));
            }
            "connection" => {
                for option in items {
                    self.has_close_option |= option.eq_ignore_ascii_case("close");
                    self.has_keep_alive_option |= option.eq_ignore_ascii_case("keep-alive");
                }
            }
            _ => {}
        }
    }

    /// Repeated values are valid if they are all equal.
    fn add_content_length(&mut self, text: &str) {
        // `parse` accepts a leading plus sign, and HTTP does not.
        let length = text.parse().ok().filter(|_| !text.starts_with('+'));
        let is_conflict = self.content_length.is_some() && self.content_length != length;
        self.has_invalid_length |= length.is_none() || is_conflict;
        self.content_length = length;
    }

    fn select_decoder(&self, status: u16) -> BodyDecoder {
        match (self.is_chunked, self.content_length) {
            _ if is_bodiless(status) => BodyDecoder::Complete,
            (Some(true), _) => BodyDecoder::ChunkSize,
            (None, Some(remaining_bytes)) if !self.has_invalid_length => {
                BodyDecoder::FixedLength { remaining_bytes }
            }
            _ => BodyDecoder::UntilClose,
        }
    }

    /// If the end of the response is ambiguous, its remainder could be read as the next response.
    fn is_keep_alive(&self, is_version_1_1: bool, status: u16) -> bool {
        let has_encoding = self.is_chunked.is_some();
        let declares_body = has_encoding || self.content_length.is_some_and(|length| length > 0);
        let is_ambiguous = self.has_invalid_length
            || (has_encoding && (self.content_length.is_some() || !is_version_1_1))
            || (declares_body && is_bodiless(status));
        let is_persistent = is_version_1_1 || self.has_keep_alive_option;
        is_persistent && !self.has_close_option && !is_ambiguous && status != 101
    }
}

fn is_bodiless(status: u16) -> bool {
    matches!(status, 101 | 204 | 304)
}

//! The fields of URL-encoded and multipart forms.

use std::borrow::Cow;

use memchr::memmem;
use percent_encoding::percent_decode;

pub const URL_ENCODED_TYPE: &str = "application/x-www-form-urlencoded";

#[derive(Debug, Default)]
pub struct FormField<'a> {
    pub name: Cow<'a, [u8]>,
    pub value: Cow<'a, [u8]>,
    pub file_name: Option<&'a [u8]>,
    pub content_type: Option<&'a [u8]>,
    /// Whether this is a part of a multipart form that no boundary follows.
    pub is_unterminated: bool,
}

/// Returns the names and values of [`parse_fields`] as text, without an unterminated part. Bytes
/// that are not UTF-8 become U+FFFD.
pub fn parse_form(
    content_type: &str,
    content: &[u8],
    expects_form: bool,
) -> Option<Vec<(String, String)>> {
    let to_text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let fields = parse_fields(content_type, content, expects_form)?;
    let complete = fields.iter().filter(|field| !field.is_unterminated);
    Some(complete.map(|field| (to_text(&field.name), to_text(&field.value))).collect())
}

/// Returns the fields in their order, or `None` if `content` is not a form. With `expects_form`, a
/// form needs no `content_type`.
pub fn parse_fields<'a>(
    content_type: &str,
    content: &'a [u8],
    expects_form: bool,
) -> Option<Vec<FormField<'a>>> {
    // `curl --data` declares a form for any body, including JSON.
    if is_json_container(content) {
        return None;
    }
    let media_type = content_type.split(';').next().unwrap_or_default().trim();
    if media_type.eq_ignore_ascii_case("multipart/form-data")
        && let Some(boundary) = find_parameter(content_type.as_bytes(), "boundary")
    {
        return Some(parse_multipart(content, boundary));
    }
    let pairs = content.split(|byte| *byte == b'&').filter(|pair| !pair.is_empty());
    (expects_form || media_type.eq_ignore_ascii_case(URL_ENCODED_TYPE))
        .then(|| pairs.map(parse_pair).collect())
}

/// Whether `content` starts like a JSON object or array.
pub fn is_json_container(content: &[u8]) -> bool {
    matches!(content.trim_ascii_start().first(), Some(b'{' | b'['))
}

fn parse_pair(pair: &[u8]) -> FormField<'_> {
    let (name, value) = split_at_separator(pair, b"=").unwrap_or((pair, b""));
    FormField { name: decode_component(name), value: decode_component(value), ..Default::default() }
}

/// `form_urlencoded` is not used, because it replaces bytes that are not UTF-8.
fn decode_component(encoded: &[u8]) -> Cow<'_, [u8]> {
    if !encoded.contains(&b'+') {
        return percent_decode(encoded).into();
    }
    let spaced: Vec<_> =
        encoded.iter().map(|&byte| if byte == b'+' { b' ' } else { byte }).collect();
    percent_decode(&spaced).collect()
}

fn parse_multipart<'a>(content: &'a [u8], boundary: &[u8]) -> Vec<FormField<'a>> {
    let delimiter = [b"\r\n--", boundary].concat();
    let mut fields = Vec::new();
    // The first delimiter needs no preceding line break.
    let Some((_, mut rest)) = split_at_separator(content, &delimiter[2..]) else { return fields };
    while !rest.starts_with(b"--") {
        let Some((part, next)) = split_at_separator(rest, &delimiter) else {
            fields.extend(parse_part(rest, true));
            break;
        };
        fields.extend(parse_part(part, false));
        rest = next;
    }
    fields
}

fn parse_part(part: &[u8], is_unterminated: bool) -> Option<FormField<'_>> {
    let (head, value) = split_at_separator(part, b"\r\n\r\n")?;
    let find_header = |name| find_value(head.split(|byte| *byte == b'\n'), b":", name);
    let disposition = find_header("content-disposition")?;
    Some(FormField {
        name: find_parameter(disposition, "name")?.into(),
        value: value.into(),
        file_name: find_parameter(disposition, "filename"),
        content_type: find_header("content-type"),
        is_unterminated,
    })
}

/// Returns the parameter `name` of `header_value`, without its quotes.
fn find_parameter<'a>(header_value: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let mut is_quoted = false;
    let parameters = header_value.split(|byte| {
        is_quoted ^= *byte == b'"';
        *byte == b';' && !is_quoted
    });
    match find_value(parameters, b"=", name)? {
        [b'"', value @ .., b'"'] | value => Some(value),
    }
}

fn find_value<'a>(
    items: impl Iterator<Item = &'a [u8]>,
    separator: &[u8],
    name: &str,
) -> Option<&'a [u8]> {
    let mut pairs = items.filter_map(|item| split_at_separator(item, separator));
    let (_, value) =
        pairs.find(|(key, _)| key.trim_ascii().eq_ignore_ascii_case(name.as_bytes()))?;
    Some(value.trim_ascii())
}

fn split_at_separator<'a>(bytes: &'a [u8], separator: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    let index = memmem::find(bytes, separator)?;
    Some((&bytes[..index], &bytes[index + separator.len()..]))
}

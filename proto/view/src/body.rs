//! A body as indented JSON, form fields, text and hex, with one tab for each.

use std::fmt::Write;

use hookproof_proto::{
    form::parse_fields,
    limits::{KIB, MIB},
    v1,
};
use maud::{Markup, html};

use crate::{form::render_fields, json::render_json, prefix::Prefix, text::render_exact_text};

pub const MAX_DISPLAYED_BODY_BYTES: usize = 16 * KIB;
const MAX_PARSED_FORM_BYTES: usize = MIB;
/// A hex dump has over four characters for each byte, so it shows this fraction of the limit.
const HEX_LIMIT_DIVISOR: usize = 4;
const HEX_ROW_BYTES: usize = 16;

pub struct BodyView<'a> {
    /// The body as it was transmitted, or a prefix of it.
    pub bytes: &'a [u8],
    pub total_size: u64,
    /// The message's headers. A form is decoded only if they declare one.
    pub headers: &'a [v1::Header],
    /// The whole body without its `Content-Encoding`, if it has one.
    pub decompressed: Option<&'a [u8]>,
    pub max_displayed_bytes: usize,
}

struct Tab<'a> {
    label: &'static str,
    source: Prefix<'a>,
    content: Markup,
}

impl<'a> Prefix<'a> {
    fn to_text_tab(self, label: &'static str) -> Tab<'a> {
        let content = html! { pre tabindex="0" { (render_exact_text(self.bytes)) } };
        Tab { label, source: self, content }
    }
}

impl<'a> BodyView<'a> {
    pub fn new(bytes: &'a [u8], total_size: u64, headers: &'a [v1::Header]) -> Self {
        let max_displayed_bytes = MAX_DISPLAYED_BODY_BYTES;
        Self { bytes, total_size, headers, decompressed: None, max_displayed_bytes }
    }

    pub fn render_tabs(&self) -> Markup {
        if self.bytes.is_empty() && self.total_size == 0 {
            return html! {};
        }
        let tabs = self.list_tabs();
        html! {
            // A form makes its radio buttons one group, so the tabs need no script and no unique id.
            form .body-view {
                div .body-tabs role="radiogroup" aria-label="Format of the body" {
                    @for (index, tab) in tabs.iter().enumerate() {
                        label { input type="radio" name="format" checked[index == 0]; (tab.label) }
                    }
                }
                @for Tab { source, content, .. } in &tabs {
                    div .body-panel {
                        (content)
                        @if source.is_truncated() { p .faint { (source.describe_truncation()) } }
                    }
                }
            }
        }
    }

    /// Lists the most readable format first.
    fn list_tabs(&self) -> Vec<Tab<'a>> {
        let max_bytes = self.max_displayed_bytes;
        let raw = Prefix::new(self.bytes, self.total_size, max_bytes);
        let decompressed =
            self.decompressed.map(|bytes| Prefix::new(bytes, bytes.len() as u64, max_bytes));
        let mut tabs = Vec::from_iter(self.build_decoded_tab(decompressed.unwrap_or(raw)));
        tabs.extend(decompressed.map(|prefix| prefix.to_text_tab("Decompressed")));

        let hex_bytes = &self.bytes[..self.bytes.len().min(max_bytes / HEX_LIMIT_DIVISOR)];
        let content = html! { pre .hex tabindex="0" { (format_hex_dump(hex_bytes)) } };
        let hex_tab = Tab { label: "Hex", source: Prefix { bytes: hex_bytes, ..raw }, content };
        let text_tab = raw.to_text_tab("Raw");
        tabs.extend(if raw.is_binary() { [hex_tab, text_tab] } else { [text_tab, hex_tab] });
        tabs
    }

    fn build_decoded_tab(&self, source: Prefix<'a>) -> Option<Tab<'a>> {
        if let Some(json) = render_json(source.bytes, source.is_truncated()) {
            let content = html! { pre tabindex="0" { (json) } };
            return Some(Tab { label: "JSON", source, content });
        }
        let content_type = self.headers.iter().find(|header| header.name == "content-type")?;
        let bytes = self.decompressed.unwrap_or(self.bytes);
        let source = Prefix::new(bytes, source.total_size, MAX_PARSED_FORM_BYTES);
        let fields = parse_fields(&content_type.value, source.bytes, false)?;
        // `curl --data` declares a form for any body, and text or binary data is not readable as one.
        if fields.is_empty() || !source.bytes.contains(&b'=') {
            return None;
        }
        let content = render_fields(&fields, source, self.max_displayed_bytes);
        Some(Tab { label: "Form", source, content })
    }
}

/// Formats each row as its offset, its bytes in hex, and its printable ASCII characters.
fn format_hex_dump(bytes: &[u8]) -> String {
    let mut dump = String::new();
    for (index, row) in bytes.chunks(HEX_ROW_BYTES).enumerate() {
        let hex: Vec<_> = row.iter().map(|byte| format!("{byte:02x}")).collect();
        let to_character =
            |byte: &u8| if matches!(byte, b' '..=b'~') { char::from(*byte) } else { '.' };
        let text: String = row.iter().map(to_character).collect();
        let (offset, hex_width) = (index * HEX_ROW_BYTES, 3 * HEX_ROW_BYTES);
        writeln!(dump, "{offset:04x}  {:hex_width$} {text}", hex.join(" "))
            .expect("a String accepts writes");
    }
    dump
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_labels(bytes: &[u8], content_type: &str) -> Vec<&'static str> {
        let headers = [v1::Header::from_original(b"Content-Type", content_type.as_bytes())];
        let view = BodyView::new(bytes, bytes.len() as u64, &headers);
        view.list_tabs().iter().map(|tab| tab.label).collect()
    }

    #[test]
    fn the_most_readable_format_is_first() {
        let form_type = "application/x-www-form-urlencoded";
        assert_eq!(list_labels(b"{}", form_type), ["JSON", "Raw", "Hex"]);
        assert_eq!(list_labels(b"a=1&a=2", form_type), ["Form", "Raw", "Hex"]);
        assert_eq!(list_labels(b"hello", form_type), ["Raw", "Hex"]);
        assert_eq!(list_labels(b"\x89PNG\0", "image/png"), ["Hex", "Raw"]);
    }

    #[test]
    fn form_states_each_omission() {
        let render_form = |bytes: &[u8], total_size, content_type: &str| {
            let headers = [v1::Header::from_original(b"Content-Type", content_type.as_bytes())];
            let view = BodyView::new(bytes, total_size, &headers);
            BodyView { max_displayed_bytes: 8, ..view }.render_tabs().into_string()
        };
        let part = b"--b\r\nContent-Disposition: form-data; name=a\r\n\r\n1";
        let multipart_type = "multipart/form-data; boundary=b";
        for (html, expected) in [
            (render_form(part, 0, multipart_type), "no closing boundary"),
            (render_form(part, 1000, multipart_type), "later fields are not displayed"),
            (
                render_form(&b"a=1&".repeat(6), 0, "application/x-www-form-urlencoded"),
                "2 more fields",
            ),
        ] {
            assert!(html.contains(expected) && html.contains("<dd>1</dd>"), "{html}");
        }
    }

    #[test]
    fn truncation_is_stated_and_splits_no_character() {
        let text = "aé".repeat(10);
        let view = BodyView { max_displayed_bytes: 8, ..BodyView::new(text.as_bytes(), 30, &[]) };
        let html = view.render_tabs().into_string();
        assert!(
            html.contains(">aéaéa</pre>") && html.contains("The first 7 of 30 bytes."),
            "{html}"
        );
    }
}

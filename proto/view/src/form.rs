//! The fields of a form, with their exact bytes.

use hookproof_proto::{form::FormField, text::format_count};
use maud::{Markup, html};

use crate::{json::render_json, prefix::Prefix, text::render_exact_text};

/// In a form that exceeds the display limit, one value gets this fraction of the limit, so that a
/// large file does not hide the fields after it.
const VALUE_LIMIT_DIVISOR: usize = 4;

/// Renders up to `max_bytes` of `fields`, which were parsed from `source`, and states each omission.
pub fn render_fields(fields: &[FormField], source: Prefix, max_bytes: usize) -> Markup {
    let is_large = source.bytes.len() > max_bytes;
    let max_value_bytes = if is_large { max_bytes / VALUE_LIMIT_DIVISOR } else { max_bytes };
    let mut total_bytes = 0;
    let displayed = fields.iter().take_while(|field| {
        let metadata = [field.file_name, field.content_type].into_iter().flatten();
        total_bytes += field.name.len().max(1)
            + field.value.len().min(max_value_bytes)
            + metadata.map(<[u8]>::len).sum::<usize>();
        !is_large || total_bytes <= max_bytes
    });
    let displayed_count = displayed.count();
    html! {
        dl .pairs .fields tabindex="0" {
            @for field in &fields[..displayed_count] {
                dt { (render_exact_text(&field.name)) }
                dd { (render_value(field, max_value_bytes)) }
            }
        }
        @if displayed_count < fields.len() {
            p .faint { "Not displayed: " (format_count(fields.len() - displayed_count, "more field")) "." }
        }
        @if source.is_truncated() {
            p .faint { "The form is truncated: its last field can be incomplete, and later fields are not displayed." }
        } @else if fields.last().is_some_and(|field| field.is_unterminated) {
            p .faint { "The last part has no closing boundary." }
        }
    }
}

fn render_value(field: &FormField, max_bytes: usize) -> Markup {
    let value = Prefix::new(&field.value, field.value.len() as u64, max_bytes);
    html! {
        @for (label, text) in [("file name", field.file_name), ("type", field.content_type)] {
            @if let Some(text) = text { div .faint { (label) ": " (render_exact_text(text)) } }
        }
        @if value.is_truncated() { div .faint { (value.describe_truncation()) } }
        (render_json(value.bytes, value.is_truncated()).unwrap_or_else(|| render_exact_text(value.bytes)))
    }
}

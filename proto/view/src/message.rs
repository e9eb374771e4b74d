//! Headers and paths, with credentials masked.

use hookproof_proto::{
    limits::KIB,
    masking::{self, mask_header},
    text::format_count,
    v1,
};
use maud::{Markup, html};

use crate::text::escape_for_display;

const MAX_DISPLAYED_HEADERS: usize = 100;
pub const MAX_DISPLAYED_VALUE_CHARS: usize = KIB;

/// Returns `path` for display, with every value in its query masked.
pub fn format_path(path: &str) -> String {
    let masked = match path.split_once('?') {
        Some((path, query)) => format!("{path}?{}", masking::mask_query(query)),
        None => path.into(),
    };
    escape_for_display(&masked, MAX_DISPLAYED_VALUE_CHARS)
}

pub fn render_headers(header_list: &[v1::Header]) -> Markup {
    let omitted_count = header_list.len().saturating_sub(MAX_DISPLAYED_HEADERS);
    html! {
        dl .pairs {
            @for header in header_list.iter().take(MAX_DISPLAYED_HEADERS) {
                dt { (escape_for_display(header.get_original_name(), MAX_DISPLAYED_VALUE_CHARS)) }
                dd { (escape_for_display(mask_header(&header.name, &header.value), MAX_DISPLAYED_VALUE_CHARS)) }
            }
        }
        @if omitted_count > 0 { p .faint { "and " (format_count(omitted_count, "more header")) } }
    }
}

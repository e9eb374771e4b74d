//! What each route takes and renders, before the layout is put around it.

use std::{ops::Range, str::FromStr};

use hookproof_proto::text::{format_count, quote_text};
use http::StatusCode;
use maud::{Markup, html};
use url::form_urlencoded;

pub struct PageContent {
    pub title: String,
    pub navigation: Markup,
    pub main: Markup,
}

#[derive(Debug, thiserror::Error)]
pub enum PageError {
    #[error("There is no such page.")]
    UnknownPath,
    #[error("The parameter {name} is {}; {advice}.", quote_text(.value))]
    InvalidParameter { name: &'static str, value: String, advice: &'static str },
    #[error("There is no inbox {}. It was deleted, or has not been created.", quote_text(.name))]
    InboxNotFound { name: String },
    #[error("Event {} has not arrived in this inbox.", quote_text(.event_id))]
    EventNotFound { event_id: String },
    #[error(
        "Event {} was evicted with its {}, to stay within --max-memory.",
        quote_text(.event_id),
        format_count(*.attempt_count, "attempt")
    )]
    EventEvicted { event_id: String, attempt_count: u32 },
    #[error(
        "Event {} is not recorded. It may have been evicted to stay within --max-memory.",
        quote_text(.event_id)
    )]
    EventPossiblyEvicted { event_id: String },
    #[error("This request or its body was evicted to stay within --max-memory.")]
    RequestEvicted,
    #[error("{reason}.")]
    Unavailable { reason: String },
}

impl PageError {
    pub fn get_status(&self) -> StatusCode {
        match self {
            Self::InvalidParameter { .. } => StatusCode::BAD_REQUEST,
            _ => StatusCode::NOT_FOUND,
        }
    }
}

/// The decoded query of a request.
#[derive(Clone, Default)]
pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn parse(query: &str) -> Self {
        Self(form_urlencoded::parse(query.as_bytes()).into_owned().collect())
    }

    pub fn find_value(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// Returns an empty string for a missing parameter.
    pub fn get_value(&self, name: &str) -> &str {
        self.find_value(name).unwrap_or_default()
    }

    /// Returns `None` for a missing or empty parameter. `advice` says what a valid value is.
    pub fn parse_value<T>(
        &self,
        name: &'static str,
        advice: &'static str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, PageError> {
        match self.get_value(name).trim() {
            "" => Ok(None),
            value => parse(value).map(Some).ok_or_else(|| PageError::InvalidParameter {
                name,
                value: value.into(),
                advice,
            }),
        }
    }

    pub fn parse_number<T: FromStr>(&self, name: &'static str) -> Result<Option<T>, PageError> {
        self.parse_value(name, "give a whole number", |value| value.parse().ok())
    }

    /// Whether `item` is in the comma-separated parameter `name`.
    pub fn has_item(&self, name: &str, item: &str) -> bool {
        self.get_value(name).split(',').any(|candidate| candidate == item)
    }
}

/// Omits the parameters whose value is empty.
pub fn build_link(path: &str, parameters: &[(&str, &str)]) -> String {
    let parameters = parameters.iter().filter(|(_, value)| !value.is_empty());
    match form_urlencoded::Serializer::new(String::new()).extend_pairs(parameters).finish() {
        query if query.is_empty() => path.into(),
        query => format!("{path}?{query}"),
    }
}

pub fn build_inbox_link(inbox_name: &str) -> String {
    build_link("/inbox", &[("inbox", inbox_name)])
}

pub fn build_event_link(inbox_name: &str, event_id: &str) -> String {
    build_link("/event", &[("inbox", inbox_name), ("id", event_id)])
}

/// Renders text, such as a command or a URL, with a button that copies it.
pub fn render_copyable(text: &str, description: &str) -> Markup {
    html! {
        div .copyable {
            pre { (text) }
            button type="button" data-copy aria-label={ "Copy " (description) } { "Copy" }
        }
    }
}

/// The items of one page, as zero-based indexes into all items, with the links to its neighbours.
pub struct Pager<'a> {
    pub noun: &'a str,
    pub indexes: Range<usize>,
    pub total_count: usize,
    /// Each is a label and a URL.
    pub links: [(&'a str, Option<String>); 2],
}

impl Pager<'_> {
    pub fn render_pager(&self) -> Markup {
        let Self { noun, indexes, total_count, links } = self;
        html! {
            div .pager {
                h2 .count {
                    @if indexes.len() < *total_count {
                        @if indexes.is_empty() { "0" } @else { (indexes.start + 1) "–" (indexes.end) }
                        " of "
                    }
                    (total_count) " " (noun)
                }
                @for (label, link) in links {
                    @if let Some(link) = link { a .button href=(link) data-label=(label) { (label) } }
                }
            }
        }
    }
}

//! The page that lists events: of all inboxes or of one, filtered or searched.

use hookproof_proto::{headers::mask_password, text::format_count, v1};
use hookproof_view::{escape_for_display, render_waterfall};
use maud::{Markup, html};

use super::{
    commands::CommandBuilder,
    content::{
        PageContent, Pager, build_event_link, build_inbox_link, build_link, render_copyable,
    },
    event_row::render_row,
    facets::render_facets,
    filter::EventFilter,
    inbox_list::render_navigation,
    index::IndexedInbox,
    sample_request::render_sample_command,
    search::{SearchResult, search_events},
    summary::SortKey,
};
use crate::{inbox::Inbox, record::LogPosition, state::VerifierState};

const MAX_LISTED_INBOXES: usize = 10;

pub struct EventListPage<'a> {
    pub state: &'a VerifierState,
    pub commands: &'a CommandBuilder,
    pub inboxes: &'a [IndexedInbox<'a>],
    pub filter: &'a EventFilter,
    /// The inbox that `filter` names.
    pub inbox: Option<&'a Inbox>,
    /// The trace whose id, or whose delivery's or event's id, is the search text.
    pub trace: Option<v1::GetTraceResponse>,
}

impl EventListPage<'_> {
    pub fn render_page(&self) -> PageContent {
        let result = search_events(self.inboxes, self.filter);
        let search_text = escape_for_display(self.filter.query.get_value("q").trim(), 100);
        let title = match (self.inbox, search_text.as_str()) {
            (Some(inbox), _) => inbox.name.clone(),
            (None, "") => "All events".into(),
            (None, text) => format!("Search: {text}"),
        };
        let retained_count: usize =
            self.iter_selected_inboxes().map(|inbox| inbox.index.events.len()).sum();
        let evicted_count: u64 =
            self.iter_selected_inboxes().map(|inbox| inbox.index.evicted_event_count).sum();
        let has_list = retained_count > 0 || self.filter.has_conditions();
        let is_first_step = !has_list && evicted_count == 0;
        let main = html! {
            h1 {
                (title)
                @if self.inbox.is_some() && !search_text.is_empty() { span .faint { "Search: " (search_text) } }
            }
            @if let Some(inbox) = self.inbox { (self.render_inbox_url(inbox, !is_first_step)) }
            @if evicted_count > 0 { (self.render_eviction_notice(evicted_count)) }
            (self.render_matching_inboxes())
            @if has_list {
                (render_facets(self.filter, &result.counts))
                (self.render_matches(&result))
            } @else if is_first_step { (self.render_first_step()) }
            @if let Some(trace) = &self.trace { (render_waterfall(trace)) }
        };
        let navigation = render_navigation(self.inboxes, self.filter, &result.counts.inboxes);
        PageContent { title, navigation, main }
    }

    fn iter_selected_inboxes(&self) -> impl Iterator<Item = &IndexedInbox<'_>> {
        let name = &self.filter.inbox_name;
        self.inboxes.iter().filter(move |indexed| name.is_empty() || indexed.inbox.name == *name)
    }

    fn render_inbox_url(&self, inbox: &Inbox, shows_command: bool) -> Markup {
        let url = mask_password(&self.state.inboxes.build_url(inbox));
        html! {
            section .card data-key="url" {
                h2 { "URL" }
                (render_copyable(&url, "the URL"))
                @if shows_command {
                    details .text {
                        summary { "Send a test request" }
                        (render_sample_command(self.commands, inbox))
                    }
                }
            }
        }
    }

    fn render_first_step(&self) -> Markup {
        let newest = self.inboxes.iter().max_by_key(|indexed| indexed.inbox.created_at);
        html! {
            section .card .empty {
                @if let Some(inbox) = self.inbox {
                    h2 { "Nothing has arrived" }
                    p .faint { "Point a sender at this inbox's URL, or send a test request:" }
                    (render_sample_command(self.commands, inbox))
                } @else if let Some(IndexedInbox { inbox, .. }) = newest {
                    h2 { "Waiting for the first webhook" }
                    p .faint { "Send a test request to " a href=(build_inbox_link(&inbox.name)) { (inbox.name) } ":" }
                    (render_sample_command(self.commands, inbox))
                } @else {
                    h2 { "Waiting for the first webhook" }
                    p .faint { "Create an inbox, which is a URL that records each request:" }
                    (render_copyable(&self.commands.format_create_command(None), "the command"))
                }
            }
        }
    }

    /// An evicted event leaves only the hash of its id, so only a whole id can be found.
    fn render_eviction_notice(&self, evicted_count: u64) -> Markup {
        let event_id = self.filter.query.get_value("q").trim();
        let has_evicted_event = |indexed: &&IndexedInbox| {
            !event_id.is_empty()
                && indexed.index.evicted_event_count > 0
                && !indexed.index.events.contains_key(event_id)
                && indexed.inbox.log.lock().get_evicted_through(event_id) > LogPosition::START
        };
        let inboxes = self.iter_selected_inboxes().filter(has_evicted_event);
        html! {
            p .finding .doubtful .notice {
                (format_count(evicted_count, "event"))
                @if evicted_count == 1 { " was" } @else { " were" }
                " evicted to stay within " code { "--max-memory" }
                ". Lists, counts and search cover the retained events."
                @for IndexedInbox { inbox, .. } in inboxes.take(MAX_LISTED_INBOXES) {
                    " "
                    a href=(build_event_link(&inbox.name, event_id)) {
                        (escape_for_display(event_id, 100)) " was evicted from " (inbox.name) "."
                    }
                }
            }
        }
    }

    fn render_matching_inboxes(&self) -> Markup {
        let text = &self.filter.search_text;
        if text.is_empty() || self.inbox.is_some() {
            return html! {};
        }
        let names = self.inboxes.iter().map(|indexed| &indexed.inbox.name);
        let mut names: Vec<_> =
            names.filter(|name| name.to_ascii_lowercase().contains(text)).collect();
        names.sort_unstable();
        html! {
            @if !names.is_empty() {
                section .card .links data-key="inboxes" {
                    h2 { "Inboxes" }
                    @for name in names.iter().take(MAX_LISTED_INBOXES) {
                        a .button href=(build_inbox_link(name)) { (name) }
                    }
                    @if names.len() > MAX_LISTED_INBOXES {
                        a .button href=(build_link("/inboxes", &[("q", text)])) { "All " (names.len()) " matches" }
                    }
                }
            }
        }
    }

    fn render_matches(&self, result: &SearchResult) -> Markup {
        let build_page_link = |key: Option<SortKey>| {
            self.filter.build_link(&[("from", &key.map(|key| key.to_string()).unwrap_or_default())])
        };
        let pager = Pager {
            noun: if result.match_count == 1 { "event" } else { "events" },
            indexes: result.newer_count..result.newer_count + result.page.len(),
            total_count: result.match_count,
            links: [
                ("Newer events", self.filter.from.map(|_| build_page_link(result.newer_page_key))),
                ("Older events", result.older_page_key.map(|key| build_page_link(Some(key)))),
            ],
        };
        html! {
            section .card data-key="events" {
                (pager.render_pager())
                @if result.match_count == 0 {
                    p .faint {
                        "No event matches. Search takes any part of an event or delivery id, or a whole trace id. "
                        a href=(EventFilter::default().build_link(&[("inbox", &self.filter.inbox_name)])) { "Clear the filter" }
                    }
                } @else {
                    table .events {
                        thead { tr {
                            th { "Event" } @if self.inbox.is_none() { th { "Inbox" } }
                            th { "Responses" } th { "Outcome" } th { "Verdict" } th .number { "Last request" }
                        } }
                        tbody { @for matched in &result.page { (render_row(matched, self.inbox.is_none())) } }
                    }
                }
            }
        }
    }
}

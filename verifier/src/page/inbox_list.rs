//! The lists of inboxes: the recent ones beside every page, and all of them on their own page.

use std::{cmp::Reverse, time::UNIX_EPOCH};

use hookproof_view::{escape_for_display, render_time};
use maud::{Markup, html};

use super::{
    content::{PageContent, Pager, Query, build_inbox_link, build_link},
    filter::EventFilter,
    index::IndexedInbox,
};

const MAX_ACTIVE_INBOXES: usize = 20;
const MAX_EMPTY_INBOXES: usize = 10;
const INBOXES_PER_PAGE: usize = 50;

/// Renders the navigation of a page that has no filter.
pub fn render_unfiltered_navigation(inboxes: &[IndexedInbox], current_name: &str) -> Markup {
    let filter = EventFilter { inbox_name: current_name.into(), ..EventFilter::default() };
    let counts: Vec<_> = inboxes.iter().map(|indexed| indexed.index.events.len()).collect();
    render_navigation(inboxes, &filter, &counts)
}

/// `counts` has the number of events that `filter` matches in each of `inboxes`.
pub fn render_navigation(
    inboxes: &[IndexedInbox],
    filter: &EventFilter,
    counts: &[usize],
) -> Markup {
    let (mut active, mut empty): (Vec<_>, Vec<_>) =
        inboxes.iter().zip(counts).partition(|(_, count)| **count > 0);
    keep_greatest(&mut active, MAX_ACTIVE_INBOXES, |(indexed, _)| indexed.index.last_activity);
    let empty_limit = if filter.has_conditions() { 0 } else { MAX_EMPTY_INBOXES };
    keep_greatest(&mut empty, empty_limit, |(indexed, _)| indexed.inbox.created_at);
    let is_current = |indexed: &IndexedInbox| indexed.inbox.name == filter.inbox_name;
    let mut entries = [active, empty].concat();
    if !entries.iter().any(|(indexed, _)| is_current(indexed)) {
        entries.extend(inboxes.iter().zip(counts).find(|(indexed, _)| is_current(indexed)));
    }
    // The order is by creation time, so that activity does not reorder the list.
    entries.sort_by_key(|(indexed, _)| Reverse((indexed.inbox.created_at, &indexed.inbox.name)));
    html! {
        nav aria-label="Inboxes" {
            a href=(filter.build_link(&[("inbox", "")])) aria-current=[filter.inbox_name.is_empty().then_some("true")] {
                span .grow { "All events" } span .faint { (counts.iter().sum::<usize>()) }
            }
            h2 { "Inboxes" }
            @for (indexed, count) in &entries {
                @let name = &indexed.inbox.name;
                a href=(filter.build_link(&[("inbox", name)])) data-label=(name) aria-current=[is_current(indexed).then_some("true")] {
                    span .grow { (name) } span .faint { (count) }
                }
            }
            @if inboxes.is_empty() { p .faint { "None yet" } }
            @if entries.len() < inboxes.len() {
                p { a href="/inboxes" { "and " (inboxes.len() - entries.len()) " more" } }
            }
        }
    }
}

fn keep_greatest<T, K: Ord>(items: &mut Vec<T>, limit: usize, get_key: impl Fn(&T) -> K) {
    if items.len() > limit {
        items.select_nth_unstable_by_key(limit, |item| Reverse(get_key(item)));
        items.truncate(limit);
    }
}

pub fn render_inbox_list_page(inboxes: &[IndexedInbox], query: &Query) -> PageContent {
    let text = query.get_value("q").trim().to_lowercase();
    let is_match =
        |indexed: &&IndexedInbox| indexed.inbox.name.to_ascii_lowercase().contains(&text);
    let mut matches: Vec<_> = inboxes.iter().filter(is_match).collect();
    matches.sort_unstable_by_key(|indexed| &indexed.inbox.name);
    let start = matches.partition_point(|indexed| *indexed.inbox.name < *query.get_value("from"));
    let end = matches.len().min(start + INBOXES_PER_PAGE);
    let build_page_link = |index: usize| {
        Some(build_link("/inboxes", &[("q", &text), ("from", &matches.get(index)?.inbox.name)]))
    };
    let previous_link = build_page_link(start.saturating_sub(INBOXES_PER_PAGE));
    let pager = Pager {
        noun: if matches.len() == 1 { "inbox" } else { "inboxes" },
        indexes: start..end,
        total_count: matches.len(),
        links: [("Previous", previous_link.filter(|_| start > 0)), ("Next", build_page_link(end))],
    };
    let main = html! {
        h1 { "Inboxes" @if !text.is_empty() { span .faint { "Search: " (escape_for_display(&text, 100)) } } }
        section .card {
            (pager.render_pager())
            table .events .inboxes {
                thead { tr { th { "Inbox" } th { "Events" } th .number { "Last request" } } }
                tbody { @for indexed in &matches[start..end] { (render_row(indexed)) } }
            }
        }
    };
    let navigation = render_unfiltered_navigation(inboxes, "");
    PageContent { title: "Inboxes".into(), navigation, main }
}

fn render_row(IndexedInbox { inbox, index }: &IndexedInbox) -> Markup {
    html! {
        tr data-key=(inbox.name) {
            td { a href=(build_inbox_link(&inbox.name)) { (inbox.name) } }
            td {
                (index.events.len())
                @if index.evicted_event_count > 0 { " " span .chip .doubtful { (index.evicted_event_count) " evicted" } }
            }
            td .number .faint {
                @if !index.last_activity.is_zero() { (render_time(UNIX_EPOCH + index.last_activity)) }
            }
        }
    }
}

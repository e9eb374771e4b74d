//! The document around each page's content.

use hookproof_view::render_styled_document;
use maud::html;

use super::{
    content::{PageContent, Query},
    facets::render_hidden_inputs,
};
use crate::state::VerifierState;

/// With `has_filter`, `query` is a valid filter of an event list, which a search keeps.
pub fn render_layout(
    state: &VerifierState,
    content: &PageContent,
    query: &Query,
    has_filter: bool,
) -> String {
    let toolbar = html! {
        a .button .skip href="#content" { "Skip to content" }
        form action="/search" role="search" {
            input type="search" name="q" value=(query.get_value("q")) aria-label="Search"
                placeholder="Part of an id, or an inbox" aria-keyshortcuts="/";
            @if has_filter { (render_hidden_inputs(query, &["q"])) }
        }
        span #pulse .plain role="status" { "not updating" }
        button #pause type="button" { "Pause" }
        script type="module" src="/live.js" {}
    };
    let watcher = state.sender_watcher.as_ref();
    let is_sender_unreachable = watcher.is_some_and(|watcher| watcher.get_outages().is_ongoing());
    let panes = html! {
        div .panes {
            (content.navigation)
            main #content tabindex="-1" {
                @if is_sender_unreachable {
                    p .finding .doubtful .outage {
                        "The followed sender cannot be reached, so outcomes can be missing. The verifier's log says why."
                    }
                }
                (content.main)
            }
        }
        aside .messages aria-label="Messages" { p #feedback .plain role="status" {} p #banner role="alert" {} }
    };
    render_styled_document(&content.title, "/", include_str!("page.css"), toolbar, panes)
}

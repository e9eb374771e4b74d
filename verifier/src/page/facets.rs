//! The controls of an event list's filter. Each value is a link with its count.

use hookproof_view::{get_state_class, get_status_class};
use maud::{Markup, html};

use super::{
    content::Query,
    filter::{EventFilter, FILTER_PARAMETERS, NONE, OUTCOMES, VERDICTS},
    search::{FacetCounts, RECENT_PERIODS},
};
use crate::evaluator::VerdictKind;

pub const NO_OUTCOME_LABEL: &str = "none reported";
pub const NO_VERDICT_LABEL: &str = "not verified";

struct FacetValue {
    keyword: String,
    label: String,
    class: &'static str,
    count: usize,
}

impl FacetValue {
    fn new(keyword: &str, none_label: &str, class: &'static str, count: usize) -> Self {
        let label = if keyword == NONE { none_label } else { keyword };
        Self { keyword: keyword.into(), label: label.into(), class, count }
    }
}

pub fn render_facets(filter: &EventFilter, counts: &FacetCounts) -> Markup {
    let outcomes = OUTCOMES.iter().zip(counts.outcomes).map(|((keyword, state), count)| {
        FacetValue::new(keyword, NO_OUTCOME_LABEL, get_state_class(*state), count)
    });
    let verdicts = VERDICTS.iter().zip(counts.verdicts).map(|((keyword, verdict), count)| {
        let class = match verdict {
            Some(VerdictKind::Passed) => "good",
            Some(VerdictKind::Failed) => "bad",
            Some(VerdictKind::Inconclusive) => "doubtful",
            None => "plain",
        };
        FacetValue::new(keyword, NO_VERDICT_LABEL, class, count)
    });
    let statuses = counts.statuses.iter().map(|(status, count)| {
        let keyword = if *status == 0 { NONE.into() } else { status.to_string() };
        FacetValue::new(&keyword, "no response", get_status_class((*status).into()), *count)
    });
    let periods =
        RECENT_PERIODS.iter().zip(counts.recent_periods).map(|((keyword, _), count)| FacetValue {
            label: format!("last {keyword}"),
            ..FacetValue::new(keyword, "", "plain", count)
        });
    html! {
        section .card data-key="filter" aria-label="Filter" {
            dl .facets {
                dt { "Outcome" } dd { (render_values(filter, "outcome", outcomes)) }
                dt { "Verdict" } dd { (render_values(filter, "verdict", verdicts)) }
                dt { "Status" } dd { (render_values(filter, "status", statuses)) }
                dt { "Time" } dd { (render_values(filter, "since", periods)) (render_time_form(&filter.query, filter.before.is_some())) }
            }
        }
    }
}

/// The link of the selected value removes the condition.
fn render_values(
    filter: &EventFilter,
    parameter: &str,
    values: impl Iterator<Item = FacetValue>,
) -> Markup {
    let selected = filter.query.get_value(parameter).trim();
    let mut values: Vec<_> = values.collect();
    let is_listed = selected.is_empty() || values.iter().any(|value| value.keyword == selected);
    // A time range has its own `before`, which a recent period replaces.
    let build_link = |keyword: &str| match parameter {
        "since" => filter.build_link(&[(parameter, keyword), ("before", "")]),
        _ => filter.build_link(&[(parameter, keyword)]),
    };
    values.retain(|value| value.count > 0 || value.keyword == selected || parameter != "status");
    html! {
        @for FacetValue { keyword, label, class, count } in &values {
            @let is_selected = keyword == selected;
            a .facet .(if *count == 0 { "plain" } else { class })
                href=(build_link(if is_selected { "" } else { keyword }))
                data-label={ (parameter) "=" (keyword) } aria-current=[is_selected.then_some("true")]
            { (label) " " b { (count) } }
        }
        @if !is_listed { a .facet .plain href=(build_link("")) aria-current="true" { (selected) } }
    }
}

/// Makes a form submit the filter in `query`, except for the parameters in `visible_names`.
pub fn render_hidden_inputs(query: &Query, visible_names: &[&str]) -> Markup {
    let is_hidden =
        |name: &&str| !visible_names.contains(name) && !query.get_value(name).is_empty();
    html! {
        @for name in FILTER_PARAMETERS.into_iter().filter(is_hidden) {
            input type="hidden" name=(name) value=(query.get_value(name));
        }
    }
}

pub fn render_time_form(query: &Query, is_open: bool) -> Markup {
    html! {
        details .range open[is_open] {
            summary { "Range" }
            form {
                (render_hidden_inputs(query, &["since", "before"]))
                label { "Since (UTC) " input name="since" value=(query.get_value("since")) placeholder="2030-01-31 12:00:00"; }
                label { "Before (UTC) " input name="before" value=(query.get_value("before")) placeholder="or an age, such as 2h"; }
                button { "Apply" }
            }
        }
    }
}

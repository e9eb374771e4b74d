//! One run of an event: its policy, its outcome and its findings.

use hookproof_proto::{Policy, masking::mask_text, text::format_count, v1};
use maud::{Markup, html};

use crate::{label::render_outcome_badge, text::escape_for_display};

const MAX_DISPLAYED_FINDINGS: usize = 10;

/// Renders a term and its description for a `dl`, or nothing if `verdict` has no policy.
pub fn render_policy_fact(verdict: &v1::VerifyResponse) -> Markup {
    let policy = verdict.policy.as_ref().and_then(|policy| Policy::new(policy).ok());
    html! { @if let Some(policy) = policy { dt { "Policy" } dd { (policy) } } }
}

/// Renders an outcome with its reason, its attempt count and the sender's detail.
pub fn render_outcome(outcome: &v1::Outcome) -> Markup {
    html! {
        (render_outcome_badge(outcome))
        span .faint { " " (escape_for_display(&mask_text(&outcome.detail), 500)) }
    }
}

/// Renders the findings of `verdict`, and its report as text.
pub fn render_findings(verdict: &v1::VerifyResponse) -> Markup {
    let omitted_count = verdict.findings.len().saturating_sub(MAX_DISPLAYED_FINDINGS);
    html! {
        @for finding in verdict.findings.iter().take(MAX_DISPLAYED_FINDINGS) {
            p .finding .bad { code { (finding.rule) } " " (finding.message) }
        }
        @if omitted_count > 0 { p .faint { "and " (format_count(omitted_count, "more finding")) } }
        @if !verdict.report.is_empty() {
            details data-key="report" .text {
                summary { "The report as text" }
                pre tabindex="0" { (mask_text(&verdict.report)) }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_report_is_masked() {
        let report = "dead-lettered: POST https://shop.test/?token=MARKER failed".into();
        let verdict = v1::VerifyResponse { report, ..Default::default() };
        let html = render_findings(&verdict).into_string();
        assert!(html.contains("dead-lettered: POST *** failed"), "{html}");
    }
}

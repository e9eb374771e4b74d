//! Formats a verdict as text: the policy, the observed attempts, and how they differ.

use std::time::Duration;

use hookproof_proto::{
    describe::{self, AllowedWait, TimelineRow},
    text::{escape_controls, format_count, quote_text},
    time,
    v1::{self, RetryAfter},
};

use super::{
    format::format_outcome_keywords,
    options::VerifyOptions,
    run::{CorrelatedAttempt, Run},
    verdict::{Verdict, VerdictKind},
};

/// A longer table shows this many rows at its start and its end, and the rows with a finding.
const ROWS_AT_EACH_END: usize = 15;
const MAX_LISTED_FINDINGS: usize = 20;
const COLUMN_COUNT: usize = 6;
const TABLE_HEADER: [&str; COLUMN_COUNT] = ["attempt", "at", "waited", "allowed", "answer", ""];
const OMITTED_ROWS: [&str; COLUMN_COUNT] = ["…", "", "", "", "", ""];

pub struct Report<'a> {
    pub inbox_name: &'a str,
    pub event_id: &'a str,
    pub options: &'a VerifyOptions,
    pub run: &'a Run,
    pub verdict: &'a Verdict,
    /// The attempts of `run` as API messages.
    pub timeline: &'a [v1::TimelineEntry],
    /// The delays of `verdict` as API messages.
    pub waits: &'a [v1::Wait],
    /// Additional lines, such as the likely cause of an invalid signature.
    pub hints: &'a [String],
}

impl Report<'_> {
    pub fn to_text(&self) -> String {
        let mut lines = vec![self.format_headline(), String::new()];
        self.append_requirements(&mut lines);
        if !self.timeline.is_empty() {
            lines.push(String::new());
            self.append_table(&mut lines);
        }
        lines.push(String::new());
        lines.push(format!("Outcome:   {}", self.format_outcome()));
        self.append_extra_tolerances(&mut lines);
        self.append_findings(&mut lines);
        let notes = self.verdict.notes.iter().chain(self.hints);
        lines.extend(notes.map(|note| format!("Note:      {}", escape_controls(note))));
        lines.join("\n") + "\n"
    }

    fn format_headline(&self) -> String {
        let inbox = format!("inbox {}", quote_text(self.inbox_name));
        let subject = match self.event_id {
            "" => inbox,
            event_id => format!("event {} in {inbox}", quote_text(event_id)),
        };
        match self.verdict.get_kind() {
            VerdictKind::Passed => format!("PASSED: {subject} kept its promise"),
            VerdictKind::Inconclusive if self.verdict.has_missing_records => {
                format!("INCONCLUSIVE: records of {subject} may be missing")
            }
            VerdictKind::Inconclusive => {
                format!("INCONCLUSIVE: the timeout came before {subject} was settled")
            }
            VerdictKind::Failed => {
                let promises = format_count(self.verdict.findings.len(), "promise");
                format!("FAILED: {subject} broke {promises}")
            }
        }
    }

    fn append_requirements(&self, lines: &mut Vec<String>) {
        let options = self.options;
        let policy = &options.policy;
        let mut details = Vec::new();
        let mut responses = self.run.attempts.iter().filter_map(CorrelatedAttempt::get_response);
        if responses.any(|response| response.retry_after.is_some()) {
            let mode = match policy.retry_after {
                RetryAfter::Replace => "Retry-After replaces the wait",
                RetryAfter::Ignore => "Retry-After is ignored",
                RetryAfter::AtLeast | RetryAfter::Unspecified => "waits at least Retry-After",
            };
            details.push(mode.to_owned());
        }
        if options.has_declared_timeout {
            details.push(format!("times out after {}", time::format(policy.attempt_timeout)));
        }
        details.push(format!(
            "tolerance {} early, {} late",
            time::format(options.early_tolerance),
            time::format(options.late_tolerance)
        ));
        if options.has_policy {
            lines.push(format!("Promised:  {policy}"));
            lines.push(format!("           {}", details.join("; ")));
        } else {
            lines.push("Promised:  no policy was given, so the first attempt must succeed".into());
        }

        let mut expectations = Vec::new();
        if let Some(state) = options.expect_state {
            expectations.push(state.to_keyword());
        }
        if let Some(attempt_count) = options.expect_attempts {
            expectations.push(format_count(attempt_count, "attempt"));
        }
        if options.expect_body.is_some() {
            expectations.push("the given body".into());
        }
        if !expectations.is_empty() {
            lines.push(format!("Expected:  {}", expectations.join(", ")));
        }
    }

    fn append_table(&self, lines: &mut Vec<String>) {
        let rows =
            describe::build_timeline_rows(self.timeline, self.waits, self.get_listed_findings());
        let middle = ROWS_AT_EACH_END..rows.len().saturating_sub(ROWS_AT_EACH_END);
        let mut table = vec![TABLE_HEADER.map(String::from)];
        for (index, row) in rows.iter().enumerate() {
            if !middle.contains(&index) || !row.broken_rules.is_empty() {
                table.push(format_cells(row));
            } else if table.last().is_some_and(|cells| *cells != OMITTED_ROWS) {
                table.push(OMITTED_ROWS.map(String::from));
            }
        }
        let widths: [usize; COLUMN_COUNT] = std::array::from_fn(|column| {
            table.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0)
        });
        for cells in &table {
            let padded = cells.iter().zip(widths).map(|(cell, width)| format!("  {cell:width$}"));
            lines.push(padded.collect::<String>().trim_end().to_owned());
        }
    }

    fn format_outcome(&self) -> String {
        match self.run.get_outcome() {
            Some(outcome) => {
                describe::append_detail(format_outcome_keywords(outcome), &outcome.detail)
            }
            None => "none reported".into(),
        }
    }

    fn append_extra_tolerances(&self, lines: &mut Vec<String>) {
        let causes = self.verdict.delays.iter().flat_map(|delay| {
            [
                (delay.attempt, "the verifier stalled", delay.extra_tolerance.verifier_stall),
                (delay.attempt, "the sender was down", delay.extra_tolerance.sender_outage),
                (
                    delay.attempt,
                    "its endpoint's limits held it",
                    delay.extra_tolerance.endpoint_wait,
                ),
            ]
        });
        let causes = causes.filter(|(_, _, duration)| !duration.is_zero());
        for (attempt, cause, duration) in causes.take(MAX_LISTED_FINDINGS) {
            let duration = time::format(duration);
            lines.push(format!(
                "Widened:   attempt {attempt} may be {duration} later, since {cause} that long"
            ));
        }
    }

    /// Appends the findings, or if there are none, the reason why the verdict is pending.
    fn append_findings(&self, lines: &mut Vec<String>) {
        let listed = self.get_listed_findings();
        if !listed.is_empty() {
            lines.push(String::new());
            for finding in listed {
                lines.push(format!("{}: {}", finding.rule, finding.message));
            }
            let omitted_count = self.verdict.findings.len() - listed.len();
            if omitted_count > 0 {
                lines.push(format!("… and {omitted_count} more"));
            }
        } else if let Some(pending) = &self.verdict.pending {
            lines.push(format!("Unsettled: {}", pending.reason));
            if pending.reevaluate_at.is_some() {
                lines.push("           Verify again, or give it a longer timeout.".into());
            }
        }
    }

    fn get_listed_findings(&self) -> &[v1::Finding] {
        let findings = &self.verdict.findings;
        &findings[..findings.len().min(MAX_LISTED_FINDINGS)]
    }
}

fn format_cells(row: &TimelineRow) -> [String; COLUMN_COUNT] {
    let format_duration = |duration: Option<Duration>| duration.map_or("-".into(), time::format);
    let (allowed, mut remark) = match row.wait.map(|wait| wait.allowed) {
        None => ("-".into(), String::new()),
        Some(AllowedWait::Excused(excuse)) => ("-".into(), format!("(not evaluated: {excuse})")),
        Some(allowed) => (allowed.to_string(), String::new()),
    };
    if !row.broken_rules.is_empty() {
        let names: Vec<_> = row.broken_rules.iter().map(|rule| rule.as_str()).collect();
        remark = format!("<- {}", names.join(", "));
    }
    [
        row.attempt.to_string(),
        format_duration(row.start),
        format_duration(row.wait.and_then(|wait| wait.observed)),
        allowed,
        row.get_response_text().into(),
        remark,
    ]
}

//! The table of a run's attempts, each drawn against the window of the wait before it.
//!
//! The axis is the time since the first attempt. If that would hide the short waits, it is instead
//! the length of each wait, on a logarithmic scale.

use std::time::Duration;

use hookproof_proto::{
    describe::{AllowedWait, TimelineRow, build_timeline_rows},
    policy::Window,
    time, v1,
};
use maud::{Markup, html};

use crate::{label::get_status_class, scale::TimeScale};

/// If the longest wait is more than this multiple of the shortest, the scale is logarithmic.
const MAX_LINEAR_WAIT_RATIO: u32 = 30;

/// A row with the offset at which the wait before it started.
struct PositionedRow<'a> {
    row: &'a TimelineRow<'a>,
    wait_start: Option<Duration>,
}

impl<'a> PositionedRow<'a> {
    fn new(row: &'a TimelineRow<'a>, previous: Option<&TimelineRow>) -> Self {
        // The evaluated wait takes precedence, since after a timeout it can start before the
        // previous attempt's recorded end.
        let wait_start = match (row.start, row.wait.and_then(|wait| wait.observed)) {
            (Some(start), Some(observed)) => Some(start.saturating_sub(observed)),
            _ => previous.and_then(|previous| previous.end),
        };
        Self { row, wait_start }
    }

    /// Returns the offset of the wait's start, and its allowed window.
    fn get_window(&self) -> Option<(Duration, Window)> {
        Some((self.wait_start?, self.row.wait?.allowed.as_window()?))
    }

    fn get_observed_wait(&self) -> Option<Duration> {
        Some(self.row.start?.saturating_sub(self.wait_start?))
    }

    /// Returns how far the wait's bars extend from its start, unless the row has none.
    fn get_wait_extent(&self) -> Option<Duration> {
        self.get_observed_wait().max(self.get_window().map(|(_, window)| window.max))
    }

    fn get_max_offset(&self) -> Duration {
        let window_end = self.get_window().map(|(wait_start, window)| wait_start + window.max);
        self.row.start.max(self.row.end).max(window_end).unwrap_or_default()
    }
}

#[derive(Clone, Copy)]
struct Axis {
    scale: TimeScale,
    /// Whether each row starts at its own wait, on a logarithmic scale.
    is_per_wait: bool,
}

impl Axis {
    fn from_rows(rows: &[PositionedRow]) -> Self {
        let extents = rows.iter().filter_map(PositionedRow::get_wait_extent);
        match extents.clone().min().zip(extents.max()) {
            Some((min, max)) if max > min.max(Duration::from_millis(1)) * MAX_LINEAR_WAIT_RATIO => {
                let min = rows
                    .iter()
                    .filter_map(PositionedRow::get_observed_wait)
                    .fold(min, Duration::min);
                Self { scale: TimeScale::new_logarithmic(min, max), is_per_wait: true }
            }
            _ => {
                let scale = TimeScale::from_offsets(rows.iter().map(PositionedRow::get_max_offset));
                Self { scale, is_per_wait: false }
            }
        }
    }
}

/// Labels the row of each attempt with the rules of its findings.
pub fn render_timeline(verdict: &v1::VerifyResponse) -> Markup {
    let rows = build_timeline_rows(&verdict.timeline, &verdict.waits, &verdict.findings);
    let rows: Vec<_> = rows
        .iter()
        .enumerate()
        .map(|(index, row)| PositionedRow::new(row, rows[..index].last()))
        .collect();
    let axis = Axis::from_rows(&rows);
    let early_tolerance = time::from_proto_or_zero(verdict.early_tolerance);
    let late_tolerance = time::from_proto_or_zero(verdict.late_tolerance);
    html! {
        table .timeline {
            tr {
                th { "#" } th { "Response" } th .number { "Waited" } th .number { "Allowed" }
                th .wide { (axis.scale.render_ruler()) }
            }
            @for positioned in &rows {
                @let rules = list_rules(verdict, positioned.row.attempt);
                tr .broken[!rules.is_empty()] {
                    (render_text_cells(positioned, &rules))
                    td { div .track { (render_bars(positioned, axis, early_tolerance, late_tolerance)) } }
                }
            }
        }
        @let has_windows = verdict.waits.iter().any(|wait| wait.allowed.is_some());
        @if has_windows || axis.is_per_wait {
            p .legend {
                @if axis.is_per_wait { "The length of each wait, on a logarithmic scale" }
                @if has_windows {
                    " " span .legend-key { i .window {} "allowed" }
                    " " span .legend-key {
                        i .tolerance {} "tolerated: " (time::format(early_tolerance)) " early, "
                        (time::format(late_tolerance)) " late"
                    }
                }
            }
        }
    }
}

fn list_rules(verdict: &v1::VerifyResponse, attempt: u32) -> Vec<&str> {
    let findings = verdict.findings.iter().filter(|finding| finding.attempt == attempt);
    findings.map(|finding| finding.rule.as_str()).collect()
}

fn render_text_cells(positioned: &PositionedRow, rules: &[&str]) -> Markup {
    let row = positioned.row;
    html! {
        td .faint { (row.attempt) }
        td {
            @if let Some(entry) = row.entry {
                span .chip .(get_entry_class(entry)) { (row.get_response_text()) }
            } @else { span .faint { (row.get_response_text()) } }
            @for rule in rules { " " b .chip .bad { (rule) } }
        }
        td .number {
            @if let Some(wait) = positioned.get_observed_wait() { (time::format(wait)) }
        }
        td .number .faint {
            @match row.wait.map(|wait| wait.allowed) {
                Some(AllowedWait::Excused(excuse)) => { span title=(excuse) { "not evaluated" } }
                Some(allowed) => { (allowed) }
                None => {}
            }
        }
    }
}

fn render_bars(
    positioned: &PositionedRow,
    axis: Axis,
    early_tolerance: Duration,
    late_tolerance: Duration,
) -> Markup {
    let row = positioned.row;
    let origin = match (axis.is_per_wait, positioned.wait_start) {
        (false, _) => Duration::ZERO,
        (true, Some(wait_start)) => wait_start,
        (true, None) => return html! {},
    };
    let render_bar = |class: &str, start: Duration, end: Duration| {
        axis.scale.render_bar(class, start.saturating_sub(origin), end.saturating_sub(origin))
    };
    html! {
        @if let Some((wait_start, window)) = positioned.get_window() {
            @let widened = row.wait.and_then(|wait| wait.widened).unwrap_or_default();
            @let earliest = wait_start + window.min.saturating_sub(early_tolerance);
            @let latest = wait_start + window.max + late_tolerance + widened;
            (render_bar("tolerance", earliest, latest))
            (render_bar("window", wait_start + window.min, wait_start + window.max))
        }
        @if let (Some(entry), Some(start)) = (row.entry, row.start) {
            @let class = format!("attempt {}", get_entry_class(entry));
            (render_bar("wait", positioned.wait_start.unwrap_or(start), start))
            (render_bar(&class, start, row.end.filter(|_| !axis.is_per_wait).unwrap_or(start)))
        }
    }
}

fn get_entry_class(entry: &v1::TimelineEntry) -> &'static str {
    let is_awaiting_response = entry.start.is_some() && entry.end.is_none();
    if is_awaiting_response { "plain" } else { get_status_class(entry.status) }
}

//! The page of one event.

use std::{sync::Arc, time::Duration};

use hookproof_proto::{masking::mask_text, text::format_count, v1};
use hookproof_runtime::telemetry::extract_span_context;
use hookproof_view::{self as view, escape_for_display, render_badge};
use maud::{Markup, html};
use tokio::time::timeout;

use super::{
    commands::CommandBuilder,
    content::{Pager, Query, build_inbox_link, build_link, render_copyable},
    facets::{NO_OUTCOME_LABEL, NO_VERDICT_LABEL},
    request::RequestList,
    run_snapshot::{MAX_TIMELINE_ROWS, RequestPage, RunSnapshot},
};
use crate::{
    evaluator::{RunGap, VerdictKind, VerifyOptions, build_timeline},
    inbox::Inbox,
    record::DeliveryId,
    state::VerifierState,
    traces::TraceStore,
    verify::{RunEvaluation, VerifyTarget, build_response},
};

const MAX_RUN_TABS: usize = 10;
/// A longer timeline is collapsed, so that the requests stay in view.
const MAX_EXPANDED_TIMELINE_ROWS: usize = 15;
/// If the followed sender takes longer to return its policy, the page renders without windows.
const POLICY_LOOKUP_TIMEOUT: Duration = Duration::from_millis(500);

pub struct EventPage {
    inbox: Arc<Inbox>,
    query: Query,
    snapshot: RunSnapshot,
    /// Looked up only for a run that has not been verified.
    sender_policy: SenderPolicy,
    trace: Option<v1::GetTraceResponse>,
}

/// The policy of the followed sender's delivery to which a run belongs.
enum SenderPolicy {
    Known(Box<VerifyOptions>),
    /// The sender has reported the run, but did not respond in time.
    Unavailable,
    /// No followed sender has that delivery.
    Absent,
}

/// What the page shows of an evaluation.
struct DisplayedVerdict {
    /// `None` if the event has no verdict. `response` then has no findings.
    kind: Option<VerdictKind>,
    inconclusive_reason: Option<String>,
    response: v1::VerifyResponse,
}

impl EventPage {
    /// Adds what is not in the inbox's log to `snapshot`.
    pub async fn load_page(
        state: &VerifierState,
        inbox: Arc<Inbox>,
        query: &Query,
        snapshot: RunSnapshot,
    ) -> Self {
        let event_id = query.get_value("id");
        let sender_policy = match snapshot.is_verified {
            true => SenderPolicy::Absent,
            false => fetch_sender_policy(state, &inbox, event_id, &snapshot).await,
        };
        let trace = find_trace(&state.traces, event_id, &snapshot.requests).await;
        Self { inbox, query: query.clone(), snapshot, sender_policy, trace }
    }

    pub fn format_title(&self) -> String {
        match self.get_event_id() {
            "" => "Requests without an id".into(),
            event_id => escape_for_display(event_id, 200),
        }
    }

    pub fn render_main(&self, state: &VerifierState, commands: &CommandBuilder) -> Markup {
        let Self { inbox, snapshot, .. } = self;
        html! {
            p .crumbs { a href=(build_inbox_link(&inbox.name)) { (inbox.name) } " /" }
            h1 { (self.format_title()) }
            @if snapshot.run_count > 1 { (self.render_run_tabs()) }
            @if snapshot.is_evicted { (self.render_eviction_notice()) }
            @if !self.get_event_id().is_empty() {
                @let verdict = self.evaluate_run(state);
                (self.render_facts(&verdict, commands))
                (self.render_timeline(&verdict.response))
            }
            (self.render_requests(state))
            @if let Some(trace) = &self.trace { (view::render_waterfall(trace)) }
        }
    }

    fn get_event_id(&self) -> &str {
        self.query.get_value("id")
    }

    fn build_link(&self, run: &str, before: &str) -> String {
        let inbox = self.inbox.name.as_str();
        build_link(
            "/event",
            &[("inbox", inbox), ("id", self.get_event_id()), ("run", run), ("before", before)],
        )
    }

    fn evaluate_run(&self, state: &VerifierState) -> DisplayedVerdict {
        let evaluation = self.snapshot.range.evaluate_run(state, &self.inbox, self.get_event_id());
        let Some(RunEvaluation { target, run, verdict }) = evaluation else {
            let response = self.build_windows(state).unwrap_or_else(|| v1::VerifyResponse {
                timeline: build_timeline(&self.snapshot.run),
                ..Default::default()
            });
            return DisplayedVerdict { kind: None, inconclusive_reason: None, response };
        };
        let kind = verdict.get_kind();
        let pending = verdict.pending.clone().filter(|_| !verdict.is_conclusive());
        let mut response = build_response(&target, &run, verdict);
        if pending.is_some() {
            // The report would speak of a timeout, which the page does not have.
            response.report.clear();
        }
        let inconclusive_reason = pending.map(|pending| pending.reason);
        DisplayedVerdict { kind: Some(kind), inconclusive_reason, response }
    }

    /// Returns the timeline with the windows of the followed sender's policy, and no findings.
    fn build_windows(&self, state: &VerifierState) -> Option<v1::VerifyResponse> {
        let SenderPolicy::Known(options) = &self.sender_policy else { return None };
        let target = VerifyTarget {
            inbox: self.inbox.clone(),
            event_id: self.get_event_id().into(),
            after: self.snapshot.range.start,
            options: VerifyOptions::clone(options),
            is_followed: true,
            delivery: None,
        };
        let (run, verdict) = target.evaluate_snapshot(&state.capture_timing()).ok()?;
        let response = build_response(&target, &run, verdict);
        Some(v1::VerifyResponse { findings: Vec::new(), report: String::new(), ..response })
    }

    fn render_eviction_notice(&self) -> Markup {
        let noun = if self.get_event_id().is_empty() { "Request" } else { "Attempt" };
        html! {
            p .finding .doubtful .notice {
                @match self.snapshot.evicted_request_count {
                    0 => "Earlier records were",
                    1 => { (noun) " 1 was" }
                    2 => { (noun) "s 1 and 2 were" }
                    count => { (noun) "s 1 to " (count) " were" }
                }
                " evicted to stay within " code { "--max-memory" } "."
            }
        }
    }

    fn render_facts(&self, verdict: &DisplayedVerdict, commands: &CommandBuilder) -> Markup {
        let unevaluated_count = self.snapshot.unevaluated_positions.len();
        html! {
            section .card data-key="facts" aria-label="Summary" {
                dl .facts {
                    dt { "Outcome" }
                    dd .outcome {
                        @match &self.snapshot.outcome {
                            Some(reported) if reported.is_lost() => {
                                span .badge .doubtful { "lost" } span .faint { " " (RunGap::OutcomeLost) }
                            }
                            Some(reported) => (view::render_outcome(&reported.outcome)),
                            None => span .faint { (NO_OUTCOME_LABEL) },
                        }
                    }
                    dt { "Verdict" }
                    dd .verdict {
                        @if let Some(kind) = verdict.kind { (render_badge(kind.as_str())) }
                        @else { span .faint { (NO_VERDICT_LABEL) } }
                        @if let Some(reason) = &verdict.inconclusive_reason { span .faint { " " (mask_text(reason)) } }
                        @if unevaluated_count > 0 {
                            " " span .badge .doubtful { (format_count(unevaluated_count, "request")) " after the outcome, not evaluated" }
                        }
                    }
                    (view::render_policy_fact(&verdict.response))
                }
                (view::render_findings(&verdict.response))
                @if verdict.kind.is_none() { (self.render_verify_hint(commands)) }
            }
        }
    }

    /// Shows the command only where it would give a verdict on this run.
    fn render_verify_hint(&self, commands: &CommandBuilder) -> Markup {
        let snapshot = &self.snapshot;
        let is_followed = !matches!(self.sender_policy, SenderPolicy::Absent);
        let command_run_number = if is_followed { snapshot.run_count } else { 1 };
        html! {
            @if snapshot.is_evicted {
                p .faint { "A run with evicted records cannot be verified." }
            } @else if !is_followed && snapshot.run.needs_policy() {
                p .faint { "A verdict needs the sender's retry policy. It appears here once a test or a command verifies this event with one." }
            } @else if snapshot.run_number == command_run_number && (is_followed || !snapshot.run.is_followed) {
                details .text data-key="verify" {
                    summary { "Verify this event" }
                    (render_copyable(&commands.format_verify_command(&self.inbox.name, self.get_event_id()), "the command"))
                }
            }
        }
    }

    fn render_timeline(&self, response: &v1::VerifyResponse) -> Markup {
        let row_count = response.timeline.len();
        // One attempt has nothing to draw, and without its first attempts a timeline would time the
        // others wrongly.
        if response.waits.is_empty() && (row_count < 2 || self.snapshot.is_evicted) {
            return html! {};
        }
        html! {
            details .card .section data-key="timeline" open[row_count <= MAX_EXPANDED_TIMELINE_ROWS] {
                summary {
                    h2 { "Timeline" }
                    @if row_count == MAX_TIMELINE_ROWS { span .faint { " of the first " (format_count(row_count, "attempt")) } }
                }
                (view::render_timeline(response))
            }
        }
    }

    fn render_requests(&self, state: &VerifierState) -> Markup {
        let RequestPage { attempts, indexes, total_count, newer_page_end } =
            &self.snapshot.requests;
        let run = self.query.get_value("run");
        let newer_end = newer_page_end.map(|position| position.to_string()).unwrap_or_default();
        let first = attempts.first().filter(|_| indexes.start > 0);
        let pager = Pager {
            noun: if *total_count == 1 { "request" } else { "requests" },
            indexes: indexes.clone(),
            total_count: *total_count,
            links: [
                (
                    "Older requests",
                    first.map(|first| self.build_link(run, &first.position.to_string())),
                ),
                (
                    "Newer requests",
                    (indexes.end < *total_count).then(|| self.build_link(run, &newer_end)),
                ),
            ],
        };
        let max_payload = state.inboxes.limits.max_payload;
        let unevaluated_positions = &self.snapshot.unevaluated_positions;
        let list = RequestList {
            inbox: &self.inbox,
            query: &self.query,
            max_payload,
            unevaluated_positions,
        };
        html! {
            section .card data-key="requests" {
                (pager.render_pager())
                (list.render_requests(attempts))
            }
        }
    }

    /// Shows the first run, the latest run, and the neighbours of the selected one.
    fn render_run_tabs(&self) -> Markup {
        let RunSnapshot { run_count, run_number, .. } = self.snapshot;
        let is_shown = |number: &usize| {
            [1, run_count].contains(number) || number.abs_diff(run_number) <= MAX_RUN_TABS / 2
        };
        html! {
            nav .tabs aria-label="Runs" {
                @for number in (1..=run_count).filter(is_shown) {
                    @let current = (number == run_number).then_some("page");
                    a href=(self.build_link(&number.to_string(), "")) data-label=(number) aria-current=[current] { "Run " (number) }
                }
            }
        }
    }
}

async fn fetch_sender_policy(
    state: &VerifierState,
    inbox: &Arc<Inbox>,
    event_id: &str,
    snapshot: &RunSnapshot,
) -> SenderPolicy {
    let Some(watcher) = &state.sender_watcher else { return SenderPolicy::Absent };
    let delivery =
        match timeout(POLICY_LOOKUP_TIMEOUT, watcher.fetch_delivery(inbox, event_id)).await {
            Ok(Ok(Some(delivery))) => delivery,
            Ok(Err(_)) | Err(_) if snapshot.run.is_followed => return SenderPolicy::Unavailable,
            _ => return SenderPolicy::Absent,
        };
    // An earlier delivery of the event can have had another policy.
    let delivery_id = DeliveryId(delivery.id);
    let is_earlier =
        snapshot.outcome.as_ref().is_some_and(|reported| !reported.is_of_delivery(&delivery_id));
    match VerifyOptions::new(&v1::VerifyRequest::default(), &delivery.policy.unwrap_or_default()) {
        Ok(options) if !is_earlier => SenderPolicy::Known(options.into()),
        _ => SenderPolicy::Absent,
    }
}

/// Returns the trace of the first traced request, limited to this event's spans if they carry
/// its id.
async fn find_trace(
    traces: &TraceStore,
    event_id: &str,
    requests: &RequestPage,
) -> Option<v1::GetTraceResponse> {
    let mut headers = requests.attempts.iter().map(|attempt| attempt.request.to_header_map());
    let trace_id =
        headers.find_map(|headers| extract_span_context(&headers))?.trace_id().to_string();
    match traces.find_trace(event_id, &[]).await {
        Ok(trace) if trace.trace_id == trace_id => Some(trace),
        _ => traces.find_trace(&trace_id, &[]).await.ok(),
    }
}

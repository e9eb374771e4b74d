//! Builds event histories for the evaluator's tests. All times are in milliseconds.

use std::{
    sync::{Arc, LazyLock},
    time::{Duration, SystemTime},
};

use hookproof_proto::{
    time,
    v1::{self, DeadLetterReason, Failure, Fault, RetryPolicy, State, VerifyRequest},
};
use hookproof_runtime::virtual_time::VirtualInstant;

use super::{
    evaluate::evaluate_run,
    format::build_timeline,
    options::VerifyOptions,
    recording::Recording,
    report::Report,
    run::Run,
    timing::TimingContext,
    verdict::{RetryDelay, Verdict, VerdictKind},
};
use crate::record::{
    Attempt, DeliveryId, EventHistory, LogEntry, LogPosition, OutcomeSource, RecordedRequest,
    RecordedResponse, ReportedAttempt, ReportedOutcome, RetryAfter,
};

pub const FAR_FUTURE_MS: u64 = 1_000_000_000;

pub fn to_instant(milliseconds: u64) -> VirtualInstant {
    static ORIGIN: LazyLock<VirtualInstant> =
        LazyLock::new(|| VirtualInstant::now() + Duration::from_hours(1));
    *ORIGIN + Duration::from_millis(milliseconds)
}

pub fn to_proto_ms(milliseconds: u64) -> Option<prost_types::Duration> {
    Some(time::to_proto(Duration::from_millis(milliseconds)))
}

pub struct RunBuilder {
    pub history: EventHistory,
    pub last_position: LogPosition,
    pub policy: RetryPolicy,
    pub request: VerifyRequest,
    pub timing: TimingContext,
    pub is_followed: bool,
    /// The sender's number for its latest attempt.
    pub sent_count: u32,
    pub after: LogPosition,
}

impl RunBuilder {
    pub fn new(policy: RetryPolicy) -> Self {
        Self {
            history: EventHistory::new(),
            last_position: LogPosition::START,
            policy,
            request: VerifyRequest::default(),
            timing: TimingContext {
                now: to_instant(0),
                stalls: Default::default(),
                outages: Default::default(),
            },
            is_followed: false,
            sent_count: 0,
            after: LogPosition::START,
        }
    }

    pub fn new_followed(policy: RetryPolicy) -> Self {
        Self { is_followed: true, ..Self::new(policy) }
    }

    /// Adds an attempt that is complete if it has a `response`, and open otherwise.
    pub fn add_attempt(mut self, time: u64, response: Option<RecordedResponse>) -> Self {
        self.sent_count += 1;
        let request = http::Request::post("/").header("x-attempt", self.sent_count);
        let (parts, ()) = request.body(()).unwrap().into_parts();
        let request = RecordedRequest::from_parts(&parts).with_body("{}".into());
        let is_complete = response.is_some();
        let attempt_index = self.history.push_attempt(Attempt {
            position: self.last_position + 1,
            number: self.history.attempts.len() as u32 + 1,
            response,
            is_complete,
            ..Attempt::new(request, to_instant(time), SystemTime::now())
        });
        self.append_entry(LogEntry::AttemptArrived { attempt_index });
        if is_complete {
            self.append_entry(LogEntry::AttemptCompleted { attempt_index });
        }
        self
    }

    /// Adds one attempt with an immediate response for each pair of time and status.
    pub fn add_responses(self, responses: &[(u64, u16)]) -> Self {
        responses.iter().fold(self, |builder, (time, status)| {
            builder.add_attempt(*time, Some(RecordedResponse::new(*status, to_instant(*time))))
        })
    }

    pub fn add_fault(self, time: u64, status: u16, fault: Fault) -> Self {
        let response = RecordedResponse::new(status, to_instant(time));
        self.add_attempt(time, Some(RecordedResponse { fault, ..response }))
    }

    pub fn add_abandoned(self, time: u64, disconnect_time: u64) -> Self {
        let response = RecordedResponse::new(0, to_instant(disconnect_time));
        self.add_attempt(time, Some(RecordedResponse { is_abandoned: true, ..response }))
    }

    /// Adds a 429 at time 0, which is 1994-11-06 08:49:30 for a date in `header`.
    pub fn add_retry_after(self, header: &str) -> Self {
        let now = httpdate::parse_http_date("Sun, 06 Nov 1994 08:49:30 GMT").unwrap();
        let retry_after = Some(RetryAfter::new(&header.parse().unwrap(), None, now));
        let response = RecordedResponse::new(429, to_instant(0));
        self.add_attempt(0, Some(RecordedResponse { retry_after, ..response }))
    }

    pub fn add_report(self, number: u32, status: u32, failure: Failure, hastened: bool) -> Self {
        let reply = Some(v1::Reply { status, failure: failure.into(), ..Default::default() });
        self.add_attempt_report(v1::Attempt { number, hastened, reply, ..Default::default() })
    }

    pub fn add_attempt_report(mut self, attempt: v1::Attempt) -> Self {
        self.sent_count = self.sent_count.max(attempt.number);
        let reported = ReportedAttempt::new(DeliveryId("d".into()), attempt);
        self.append_entry(LogEntry::AttemptReported(Arc::new(reported)));
        self
    }

    pub fn add_reported_status(self, number: u32, status: u32) -> Self {
        self.add_report(number, status, Failure::Unspecified, false)
    }

    pub fn add_outcome(mut self, state: State, reason: DeadLetterReason) -> Self {
        let run = self.history.iter_outcomes().count() as u32 + 1;
        let outcome =
            v1::Outcome { state: state.into(), reason: reason.into(), run, ..Default::default() };
        let source = if self.is_followed {
            OutcomeSource::Sender { delivery_id: DeliveryId("d".into()), time: SystemTime::now() }
        } else {
            OutcomeSource::Client
        };
        let reported = ReportedOutcome { outcome, source };
        self.append_entry(LogEntry::OutcomeReported(Arc::new(reported)));
        self
    }

    pub fn add_delivered(self) -> Self {
        self.add_outcome(State::Delivered, DeadLetterReason::Unspecified)
    }

    pub fn add_replay(&mut self) {
        self.last_position = self.last_position + 1;
        self.history.last_replay_position = self.last_position;
    }

    pub fn add_stall(mut self, start: u64, end: u64) -> Self {
        self.timing.stalls.begin(to_instant(start).to_real());
        self.timing.stalls.end(to_instant(end).to_real());
        self
    }

    /// Returns the verdict and its report.
    pub fn evaluate_at(&mut self, now: u64) -> (Verdict, String) {
        let (options, run, verdict) = self.evaluate_history(now);
        let report = Report {
            inbox_name: "i",
            event_id: "e",
            options: &options,
            run: &run,
            verdict: &verdict,
            timeline: &build_timeline(&run),
            waits: &verdict.delays.iter().map(RetryDelay::to_proto).collect::<Vec<_>>(),
            hints: &[],
        }
        .to_text();
        (verdict, report)
    }

    /// Returns "passed", "pending", or the rules of the findings.
    pub fn summarize_at(&mut self, now: u64) -> String {
        let (verdict, _) = self.evaluate_at(now);
        match verdict.get_kind() {
            VerdictKind::Passed => "passed".into(),
            VerdictKind::Inconclusive => "pending".into(),
            VerdictKind::Failed => {
                let rules = verdict.findings.iter().map(|finding| finding.rule.as_str());
                rules.collect::<Vec<_>>().join(" ")
            }
        }
    }

    pub fn summarize_final(mut self) -> String {
        self.summarize_at(FAR_FUTURE_MS)
    }

    pub fn schedule_evaluation(&mut self, recording: &mut Recording, now: u64) -> Option<u64> {
        let (options, run, verdict) = self.evaluate_history(now);
        let instant = recording.schedule_evaluation(&options, &run, &verdict, self.timing.now)?;
        Some((instant - to_instant(0)).as_millis() as u64)
    }

    fn evaluate_history(&mut self, now: u64) -> (VerifyOptions, Run, Verdict) {
        self.timing.now = to_instant(now);
        let options = VerifyOptions::new(&self.request, &self.policy).unwrap();
        let run = Run::from_history(&self.history, self.after, self.is_followed, usize::MAX);
        let verdict = evaluate_run(&options, &run, &self.timing);
        (options, run, verdict)
    }

    fn append_entry(&mut self, entry: LogEntry) {
        self.last_position = self.last_position + 1;
        self.history.entries.push_back((self.last_position, entry));
    }
}

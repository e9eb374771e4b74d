//! The steps of one Verify call.

use std::time::Duration;

use hookproof_proto::{Policy, ValidationError, text::quote_text, time, v1};
use hookproof_runtime::virtual_time::VirtualInstant;
use tokio::time::sleep;

use super::{
    expected_policy::{ExpectedPolicy, is_partial_policy, list_plan_mismatches},
    expected_request::{ExpectedRequest, RequestViolation},
    lookup::{
        detect_followed_sender, find_delivery, is_older_than_inbox, is_outcome_undone,
        wait_for_delivery, wait_for_new_event, wait_for_run_start,
    },
    response::build_response,
    target::VerifyTarget,
};
use crate::{
    config::{DEFAULT_CALL_TIMEOUT, Limits},
    diagnosis::diagnose_absence,
    error::RequestError,
    evaluator::{Recording, Run, RunGap, Verdict, VerifyOptions, finalize_without_arrival},
    inbox::{Subscription, Verification},
    matching::RequestMatcher,
    record::{DeliveryId, DeliveryIdentity, LogPosition, to_system_time},
    state::VerifierState,
};

/// An evaluation that takes longer than this is followed by a delay of `THROTTLE_FACTOR` times
/// its duration, so that a run of thousands of attempts is not evaluated again for each one.
const THROTTLE_THRESHOLD: Duration = Duration::from_millis(1);
const THROTTLE_FACTOR: u32 = 4;

pub async fn verify_run(
    state: &VerifierState,
    request: v1::VerifyRequest,
) -> Result<v1::VerifyResponse, RequestError> {
    let started_at = VirtualInstant::now();
    let limits = &state.inboxes.limits;

    // Every field is validated before the first wait.
    let inbox = state.inboxes.get_inbox(&request.inbox)?;
    let after = inbox.parse_cursor("after_cursor", &request.after_cursor)?;
    let timeout = time::from_positive_proto_or("timeout", request.timeout, DEFAULT_CALL_TIMEOUT)?;
    let deadline = started_at + timeout;
    let options = match &request.policy {
        Some(policy) => build_options(&request, policy, limits)?,
        None => VerifyOptions::new_without_policy(&request)?,
    };
    let partial_policy = request.policy.as_ref().filter(|policy| is_partial_policy(policy));
    let expected_policies = (request.expect_policy.iter().chain(partial_policy))
        .map(|policy| ExpectedPolicy::new(policy).map_err(|error| error.nest_in("expect_policy")))
        .collect::<Result<Vec<_>, _>>()?;
    let expected_request = (request.expect_request.as_ref())
        .map(|matcher| RequestMatcher::new(matcher, &inbox.name, limits.max_payload))
        .transpose()
        .map_err(|error| error.nest_in("expect_request"))?
        .map(ExpectedRequest::new);
    let selects_replay = request.run > 1 && !request.latest_run;
    let uses_delivery_policy = request.policy.is_none() || partial_policy.is_some();
    if (request.run > 1 || request.expect_policy.is_some()) && state.sender_watcher.is_none() {
        return Err(build_no_delivery_error(state, &request, ""));
    }

    let event_id = match request.event_id.as_str() {
        "" => wait_for_new_event(&inbox, after, deadline).await?.unwrap_or_default(),
        event_id => event_id.to_owned(),
    };
    let mut subscription = inbox.subscribe_to_entries(&event_id);
    let mut target =
        VerifyTarget { inbox, event_id, after, options, is_followed: false, delivery: None };

    // An event that was selected for being new can be a repetition of an evicted one.
    if request.event_id.is_empty()
        && target.inbox.log.lock().may_have_lost_entries(&target.event_id, LogPosition::START)
    {
        let (run, _) = target.evaluate_snapshot(&state.capture_timing())?;
        let verdict = RunGap::Evicted.to_verdict();
        return finish_verification(state, &target, &run, verdict, started_at.elapsed());
    }
    let lookup_position = target.inbox.log.lock().index.get_last_position();
    let expects_attempts = request.expect_attempts != Some(0);
    let needs_delivery = uses_delivery_policy
        || request.compare_policy
        || selects_replay
        || !expected_policies.is_empty();
    let delivery = match &state.sender_watcher {
        Some(watcher) if needs_delivery => {
            let quiet_period = target.options.quiet_period.filter(|_| !expects_attempts);
            let deadline =
                quiet_period.map_or(deadline, |period| deadline.min(started_at + period));
            wait_for_delivery(watcher, &target, deadline, &mut subscription).await?
        }
        Some(_) if request.run > 0 => find_delivery(state, &target).await,
        _ => None,
    };
    if delivery.is_none() && selects_replay {
        return Err(build_no_delivery_error(state, &request, &target.event_id));
    }
    let is_policy_unchecked = delivery.is_none() && request.expect_policy.is_some();
    if let Some(delivery) = delivery {
        target.is_followed = true;
        let accepted_at = to_system_time(delivery.accept_time);
        target.delivery =
            Some(DeliveryIdentity { id: DeliveryId(delivery.id.clone()), accepted_at });
        let delivery_policy = delivery.policy.clone().unwrap_or_default();
        if uses_delivery_policy {
            target.options = build_options(&request, &delivery_policy, limits)?;
        }
        if request.compare_policy && !uses_delivery_policy {
            let mismatches =
                list_plan_mismatches(&target.options.policy, &Policy::new(&delivery_policy)?);
            target.options.fixed_findings.extend(mismatches);
        }
        for expected in &expected_policies {
            let mismatches = expected.list_mismatches(&Policy::new(&delivery_policy)?);
            target.options.fixed_findings.extend(mismatches);
        }
        let ended_run_number = delivery.outcome.as_ref().map_or(0, |outcome| outcome.run);
        let precedes_inbox = (1..=ended_run_number).contains(&request.run)
            && expects_attempts
            && is_older_than_inbox(&delivery, &target.inbox)
            // A recorded request can be this delivery's, if the sender's clock is behind.
            && !target.has_received_request();
        if precedes_inbox || is_outcome_undone(&target, &delivery, request.run, lookup_position) {
            let (run, verdict) = (Run::new_empty(after), RunGap::AttemptsMissing.to_verdict());
            return finish_verification(state, &target, &run, verdict, started_at.elapsed());
        }
    }
    if request.run > 0 {
        match wait_for_run_start(&target, request.run, deadline, &mut subscription).await? {
            Some(start) => target.after = start,
            None => return Ok(build_unstarted_response(state, &target, request.run)),
        }
    }

    let recording = Recording::new(started_at, timeout, request.await_run_end);
    let (mut run, mut verdict) =
        record_run(state, &mut target, recording, expected_request, &mut subscription).await?;
    if (is_policy_unchecked && (run.has_received_attempt() || !expects_attempts))
        || (!target.options.has_policy && run.needs_policy())
    {
        return Err(build_no_delivery_error(state, &request, &target.event_id));
    }
    if run.get_number().is_some_and(|number| (1..number).contains(&request.run)) {
        // The requested run left no record, so a later one was the first in this inbox.
        (run, verdict) = (Run::new_empty(target.after), RunGap::AttemptsMissing.to_verdict());
    } else if expects_attempts
        && run.attempts.is_empty()
        && !verdict.is_conclusive()
        && let Some(delivery) = find_delivery(state, &target).await
    {
        if is_older_than_inbox(&delivery, &target.inbox) {
            verdict = RunGap::AttemptsMissing.to_verdict();
        } else if delivery.state() == v1::State::InFlight && target.has_received_request() {
            verdict = RunGap::AttemptInFlight.to_verdict();
        }
    }
    let elapsed = started_at.elapsed();
    let is_absent = run.attempts.is_empty() && !verdict.is_conclusive();
    if expects_attempts && is_absent && !verdict.has_missing_records {
        verdict.notes.extend(diagnose_absence(state, &target.inbox, &target.event_id).await);
    }
    finish_verification(state, &target, &run, verdict, elapsed)
}

/// Evaluates the run after each new entry and at each deadline, until `recording` is complete.
async fn record_run(
    state: &VerifierState,
    target: &mut VerifyTarget,
    mut recording: Recording,
    mut expected_request: Option<ExpectedRequest>,
    subscription: &mut Subscription,
) -> Result<(Run, Verdict), RequestError> {
    let mut is_sender_known = target.is_followed;
    loop {
        if !is_sender_known && let Some(watcher) = &state.sender_watcher {
            let deadline = recording.get_verdict_deadline();
            is_sender_known = detect_followed_sender(watcher, target, deadline).await;
        }
        let timing = state.capture_timing();
        let (run, verdict) = target.evaluate_snapshot(&timing)?;
        if !target.options.has_policy && run.needs_policy() {
            return Ok((run, verdict));
        }
        match expected_request.as_mut().and_then(|expected| expected.find_violation(&run)) {
            Some(RequestViolation::Mismatch(finding)) => {
                target.options.fixed_findings.push(finding);
                expected_request = None;
                continue;
            }
            Some(RequestViolation::BodyEvicted) if verdict.findings.is_empty() => {
                return Ok((run, RunGap::Evicted.to_verdict()));
            }
            Some(RequestViolation::BodyEvicted) | None => {}
        }
        let Some(reevaluate_at) =
            recording.schedule_evaluation(&target.options, &run, &verdict, timing.now)
        else {
            return Ok((run, verdict));
        };
        let evaluation_time = timing.now.elapsed();
        // A retained snapshot would make the next stall copy the whole list of intervals.
        drop(timing);
        if evaluation_time > THROTTLE_THRESHOLD {
            sleep(evaluation_time * THROTTLE_FACTOR).await;
        }
        subscription.wait_for_entry_until(reevaluate_at).await?;
    }
}

fn finish_verification(
    state: &VerifierState,
    target: &VerifyTarget,
    run: &Run,
    mut verdict: Verdict,
    elapsed: Duration,
) -> Result<v1::VerifyResponse, RequestError> {
    if !run.has_received_attempt() && !verdict.is_conclusive() {
        finalize_without_arrival(&mut verdict, &target.options, elapsed);
    }
    let verification = Verification {
        after: target.after,
        evaluated_through: run.last_position,
        is_followed: target.is_followed,
        options: target.options.clone_without_body(),
        final_verdict: (verdict.is_conclusive() || verdict.has_missing_records)
            .then(|| verdict.clone()),
    };
    {
        let mut log = target.inbox.log.lock();
        log.check_absence_provable(&target.event_id)?;
        // A verdict on a run with no entry says nothing about the event's recorded runs.
        if run.last_position > target.after {
            log.record_verification(&target.event_id, verification);
        }
    }
    state.metrics.count_verdict(verdict.get_kind());
    Ok(build_response(target, run, verdict))
}

fn build_options(
    request: &v1::VerifyRequest,
    policy: &v1::RetryPolicy,
    limits: &Limits,
) -> Result<VerifyOptions, ValidationError> {
    let options = VerifyOptions::new(request, policy)?;
    let policy = policy.expand_preset()?;
    let max_attempts = if policy.unlimited_attempts { 0 } else { options.policy.max_attempts };
    let attempt_count =
        (max_attempts as usize).max(policy.schedule.len()).max(policy.windows.len());
    ValidationError::check_limit(
        "policy.max_attempts",
        attempt_count,
        limits.max_attempts,
        "attempts",
        "--max-attempts",
    )?;
    Ok(options)
}

fn build_unstarted_response(
    state: &VerifierState,
    target: &VerifyTarget,
    run_number: u32,
) -> v1::VerifyResponse {
    let mut verdict = Verdict::default();
    let reason =
        format!("run {run_number} has not started: run {} has no outcome yet", run_number - 1);
    verdict.mark_pending(None, reason);
    state.metrics.count_verdict(verdict.get_kind());
    build_response(target, &Run::new_empty(target.after), verdict)
}

/// Names the field of `request` that needs the followed sender's delivery.
fn build_no_delivery_error(
    state: &VerifierState,
    request: &v1::VerifyRequest,
    event_id: &str,
) -> RequestError {
    let cause = match state.sender_watcher {
        Some(_) => format!(
            "the followed sender has no delivery of event {} to this inbox",
            quote_text(event_id)
        ),
        None => "this verifier follows no sender (--sender)".into(),
    };
    let error = if request.run > 1 && (!request.latest_run || state.sender_watcher.is_none()) {
        let problem = format!("is {}, but {cause}; select the run with after_cursor", request.run);
        ValidationError::new("run", problem)
    } else if request.expect_policy.is_some() {
        let problem = format!("is set, but {cause}; give the sender's whole policy instead");
        ValidationError::new("expect_policy", problem)
    } else {
        let problem = format!(
            "is unset, the first attempt did not succeed, and {cause}; give the sender's \
             declared policy"
        );
        ValidationError::new("policy", problem)
    };
    error.into()
}

//! Derives the `[policy]` table from a recording. It writes no key that was not observed.

use std::time::Duration;

use hookproof_proto::{Policy, text::format_count, time, v1::MaxAgeMode};

use super::{
    age_limit::RunAges,
    policy_table::{PolicyTable, format_array},
    probe::{Failure, Probe},
    recording::{EventRecord, Recording},
    retry_after::infer_retry_after,
    retry_on::RetryDecisions,
    round_number::{choose_round_number, format_seconds, to_duration},
    wait_fit::{add_poll_margins, fit_polled_waits, fit_waits},
    wait_sample::{MeasuredWait, WaitSample},
};

/// A retry within this many seconds of a lost connection may be outside the retry loop.
const MAX_INSTANT_WAIT: f64 = 0.06;
/// Waits have stopped growing if the last this many are about equal.
const PLATEAU_LENGTH: usize = 4;

pub struct Inference {
    pub table: PolicyTable,
    /// The waits that `table` describes, unless it has only one attempt.
    pub backoff: Option<Policy>,
    /// The tolerances that the sender needs, if those of the contract are too small.
    pub required_early: Option<Duration>,
    pub required_late: Option<Duration>,
}

#[derive(Debug, thiserror::Error)]
pub enum InferenceError {
    #[error(
        "the end of the retries was not observed within --time-limit: {progress}. Raise \
         --time-limit, or give the sender shorter waits in test"
    )]
    Unfinished { progress: String },
}

pub fn infer_policy(recording: &Recording, late: Duration) -> Result<Inference, InferenceError> {
    let late = late.as_secs_f64();
    let noise = recording.estimate_noise();
    let poll_bound = recording.expected_waits.poll_bound;
    let ages = RunAges::new(recording);
    let baseline_events = recording.list_baseline_events();
    let attempt_count =
        baseline_events.iter().map(|event| event.attempts.len()).max().unwrap_or_default();
    let has_ended = attempt_count <= ages.max_attempt_count;
    if !has_ended && !is_retrying_steadily(recording) {
        return Err(InferenceError::Unfinished { progress: describe_progress(recording) });
    }
    if attempt_count == 0 {
        return Err(InferenceError::Unfinished { progress: "no event got a 503".into() });
    }

    let mut table = PolicyTable::default();
    let event_count = recording.events.iter().filter(|event| !event.attempts.is_empty()).count();
    let failed_count = baseline_events.iter().filter(|event| !event.attempts.is_empty()).count();
    table.add_comment(format_args!(
        "Inferred from {}. Every attempt failed in the {failed_count} that measured the waits.",
        format_count(event_count as u32, "event"),
    ));
    let (mut lateness, mut usual_excess, mut fitted_backoff) = (0.0, 0.0, None);
    if let Some(sample) =
        WaitSample::new(&collect_runs(recording, &ages), failed_count, late, noise)
    {
        let backoff = if poll_bound > 0.0 {
            fit_polled_waits(&sample, poll_bound)
        } else {
            add_poll_margins(fit_waits(&sample), recording.expected_waits.possible_poll_bound)
        };
        let age_limit = ages.fit_age_limit(&backoff).filter(|_| has_ended);
        if has_ended && !age_limit.as_ref().is_some_and(|limit| limit.explains_every_run) {
            table.add_key("max_attempts", ages.max_attempt_count);
        } else {
            table.add_keyword("max_attempts", "unlimited");
        }
        table.add_waits(&backoff);
        if let Some(limit) = &age_limit {
            table.add_duration("max_age", to_duration(limit.max_age.seconds));
            match limit.mode {
                MaxAgeMode::Elapsed => table.add_keyword("max_age_mode", "elapsed"),
                MaxAgeMode::Truncate => table.add_keyword("max_age_mode", "truncate"),
                MaxAgeMode::Planned | MaxAgeMode::Unspecified => {}
            }
        } else if has_ended && ages.has_unequal_counts() {
            table.add_remark("Some events got fewer attempts, and no max_age explains that.");
        }
        infer_retry_on(recording, &backoff, age_limit.is_some(), &mut table);
        lateness = infer_retry_after(recording, &backoff, late + noise, &mut table);
        usual_excess = sample.measure_usual_excess(&backoff);
        fitted_backoff = Some(backoff);
    } else {
        table.add_key("max_attempts", 1);
        table.add_remark("The sender retried no failure.");
    }
    infer_timeout(recording, &mut table);
    table.add_flag(
        "follow_redirects",
        recording.events.iter().any(|event| event.is_redirect_followed),
    );
    if !has_ended {
        table.add_remark(format_args!(
            "Not observed: the end of the retries. The sender was still retrying after {attempt_count} attempts."
        ));
    } else if !recording.has_synchronous_trigger() {
        table.add_remark(format_args!(
            "Not observed: a retry after more than {} of silence (--quiet-period).",
            format_seconds(recording.compute_final_silence())
        ));
    }
    if noise > late / 2.0 {
        table.add_remark("The machine was busy, which blurs the waits. An idle one is more exact.");
    }
    // What was taken for the machine's latency may be the sender's own jitter.
    let required_late = (lateness > late + noise || usual_excess > late)
        .then(|| to_duration((lateness.max(usual_excess) * 25.0).ceil() / 10.0));
    let required_late = required_late.max((poll_bound > late).then(|| to_duration(poll_bound)));
    Ok(Inference { table, backoff: fitted_backoff, required_early: None, required_late })
}

/// Whether the waits have stopped growing, and the next retry is not overdue.
fn is_retrying_steadily(recording: &Recording) -> bool {
    let waits = recording.collect_waits();
    let longest_waits = waits.iter().filter_map(|samples| samples.last().copied());
    let longest_waits: Vec<_> = longest_waits.collect();
    let Some((earlier, plateau)) = longest_waits.split_last_chunk::<PLATEAU_LENGTH>() else {
        return false;
    };
    let bound = earlier.iter().copied().fold(plateau[0], f64::max) * 1.2 + 0.1;
    let is_active = |event: &&EventRecord| {
        event.is_delivered()
            || event.get_end_time().is_none_or(|ended_at| recording.now - ended_at < bound)
    };
    plateau.iter().all(|wait| *wait < bound)
        && recording.list_baseline_events().iter().any(is_active)
}

fn describe_progress(recording: &Recording) -> String {
    let waits = recording.collect_waits();
    let medians = waits.iter().map(|samples| time::format(to_duration(samples[samples.len() / 2])));
    let events = recording.list_baseline_events().into_iter();
    let longest_runs = events.filter(|event| event.attempts.len() > waits.len());
    let last_end = longest_runs.filter_map(EventRecord::get_end_time).fold(recording.now, f64::min);
    format!(
        "the waits so far were {}, and attempt {} had not arrived after another {:.1}s",
        format_array(medians),
        waits.len() + 2,
        recording.now - last_end
    )
}

/// Lists the waits of each event that the backoff alone determined.
fn collect_runs(recording: &Recording, ages: &RunAges<'_>) -> Vec<Vec<MeasuredWait>> {
    let Some(min_first_wait) = recording.collect_waits().first().map(|samples| samples[0]) else {
        return Vec::new();
    };
    let baseline_probe = Probe::Exhaustion(recording.get_baseline_failure());
    let runs = recording.events.iter().map(|event| {
        let mut waits: Vec<_> = (event.attempts.iter().skip(1))
            .map(|attempt| MeasuredWait { seconds: attempt.wait, resolution: attempt.resolution })
            .collect();
        if ages.is_truncated(event) {
            waits.pop();
        }
        match event.probe {
            probe if probe == baseline_probe => {}
            Probe::Recovery(Failure::Status(_)) if !event.is_redirect_followed => {}
            // A held request can delay other retries, so these waits count only if they are
            // shorter. They start at another phase of a polling sender's interval.
            Probe::DelayedExhaustion(_)
                if !event.attempts.first().is_some_and(|attempt| attempt.is_abandoned) =>
            {
                waits.truncate(1);
                waits.retain(|wait| wait.seconds < min_first_wait);
            }
            _ => waits.clear(),
        }
        waits
    });
    runs.collect()
}

fn infer_retry_on(
    recording: &Recording,
    backoff: &Policy,
    has_max_age: bool,
    table: &mut PolicyTable,
) {
    let is_unobserved = |event: &&EventRecord| {
        matches!(event.probe, Probe::Recovery(_)) && event.is_retried().is_none()
    };
    let unobserved_count = recording.events.iter().filter(is_unobserved).count();
    if unobserved_count > 0 && recording.get_baseline_failure() == Failure::Status(503) {
        table.add_remark(format_args!(
            "No retry_on: --time-limit left {unobserved_count} kinds of failure unobserved."
        ));
        return;
    }
    let connection_events = [Failure::Reset, Failure::Close]
        .map(|failure| recording.find_event(Probe::Recovery(failure)));
    let has_instant_retry = backoff.compute_window(1, None).min.as_secs_f64() > MAX_INSTANT_WAIT
        && connection_events.iter().all(|event| {
            event.and_then(|event| event.get_wait(1)).is_some_and(|wait| wait < MAX_INSTANT_WAIT)
        });
    let [reset, close] = connection_events.map(|event| {
        let event = event.filter(|event| event.is_retried().is_some())?;
        Some(event.attempts.len() > 1 + usize::from(has_instant_retry))
    });
    if reset != close {
        table.add_remark("The sender retries only one of a connection reset and a close.");
    }
    let hang_event = recording.events.iter().find(|event| matches!(event.probe, Probe::Hang(_)));
    let timeout = hang_event
        .filter(|_| recording.measure_timeout().is_some())
        .and_then(EventRecord::is_retried);
    let statuses =
        recording.list_retry_decisions().into_iter().filter_map(|decision| match decision {
            (Failure::Status(status), is_retried) => Some((status, is_retried)),
            _ => None,
        });
    let decisions = RetryDecisions {
        statuses: statuses.collect(),
        // The event may have expired during the timeout.
        timeout: timeout.filter(|is_retried| *is_retried || !has_max_age),
        connection: reset.filter(|_| reset == close),
    };
    table.add_key("retry_on", format_array(decisions.list_rules()));
    table.add_flag("instant_retry_on_reset", has_instant_retry);
}

fn infer_timeout(recording: &Recording, table: &mut PolicyTable) {
    if let Some(duration) = recording.measure_timeout() {
        // The sender's timer also ran while it connected, and a busy machine delays the close.
        let (min, max) = (
            duration - (duration * 0.05).max(0.06) - recording.estimate_noise(),
            duration + (duration / 4.0).min(0.15),
        );
        let timeout = choose_round_number(duration, min.max(duration / 2.0), max);
        table.add_duration("attempt_timeout", to_duration(timeout.seconds));
    } else if let Some(event) =
        recording.events.iter().find(|event| matches!(event.probe, Probe::Hang(_)))
        && let Some(attempt) = event.attempts.first()
    {
        table.add_remark(format_args!(
            "No attempt_timeout: the sender kept a request without a response open for {}.",
            format_seconds(attempt.ended_at.unwrap_or(recording.now) - attempt.arrived_at)
        ));
    } else {
        table.add_remark("Not observed: a request without a response.");
    }
}

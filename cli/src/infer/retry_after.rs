//! Infers the effect of Retry-After.

use hookproof_proto::{Policy, policy::Jitter};

use super::{
    policy_table::{PolicyTable, format_array},
    probe::{RetryAfterProbe, RetryAfterPurpose},
    recording::{AttemptRecord, Recording},
    retry_after_probes::compute_backoff_bound,
    round_number::{choose_round_number, to_duration},
};

/// A wait that is shorter than its Retry-After by more seconds than this was limited or jittered.
const MAX_SHORTFALL: f64 = 0.05;

/// A probe, and the attempt that followed its Retry-After.
type ProbeRetry<'a> = (RetryAfterProbe, &'a AttemptRecord);

fn list_retries(recording: &Recording, purpose: RetryAfterPurpose) -> Vec<ProbeRetry<'_>> {
    let events = recording.list_retry_after_events(purpose).into_iter();
    events
        .filter_map(|(probe, event)| Some((probe, event.get_retry(probe.failed_attempt)?)))
        .collect()
}

fn compute_median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len().saturating_sub(1) / 2).copied()
}

/// Adds the keys about Retry-After to `table`. `backoff` has the sender's waits without it.
/// Returns how many seconds after a Retry-After the retries usually arrive.
pub fn infer_retry_after(
    recording: &Recording,
    backoff: &Policy,
    late: f64,
    table: &mut PolicyTable,
) -> f64 {
    let long_retries = list_retries(recording, RetryAfterPurpose::AboveBackoff);
    let backoff_waits = recording.collect_waits();
    let Some(delay) = long_retries.first().map(|(probe, _)| probe.delay.as_secs_f64()) else {
        table.add_remark("Not observed: a retry after a response with Retry-After.");
        return 0.0;
    };
    let possible_poll_bound = recording.expected_waits.possible_poll_bound;
    let max_backoff = backoff.compute_window(1, None).max.as_secs_f64() + possible_poll_bound;
    let threshold = compute_backoff_bound(recording, &backoff_waits[0])
        .min((max_backoff + delay) / 2.0)
        .min(delay - MAX_SHORTFALL);
    let (mut honoured, ignored): (Vec<_>, Vec<_>) =
        long_retries.into_iter().partition(|(_, retry)| retry.wait > threshold);
    let mut statuses: Vec<_> = honoured.iter().map(|(probe, _)| probe.status).collect();
    statuses.sort_unstable();
    if statuses.is_empty() {
        table.add_keyword("retry_after", "ignore");
        return 0.0;
    }
    let list_honoured_retries = |purpose| {
        let mut retries = list_retries(recording, purpose);
        retries.retain(|(probe, _)| statuses.contains(&probe.status));
        retries
    };

    let limit_retries = list_honoured_retries(RetryAfterPurpose::Limit);
    honoured.extend(&limit_retries);
    // A step of the virtual clock that passed the backoff may have ended after the threshold.
    if honoured.iter().all(|(_, retry)| retry.wait - retry.resolution <= threshold) {
        table.add_remark("No retry_after: its effect was not observed apart from the backoff.");
        return 0.0;
    }
    let shortened_retries = (limit_retries.iter())
        .filter(|(probe, retry)| retry.wait + MAX_SHORTFALL < probe.delay.as_secs_f64());
    let limit = shortened_retries.clone().map(|(_, retry)| retry.wait).reduce(f64::min);
    let compute_expected_wait =
        |probe: &RetryAfterProbe| probe.delay.as_secs_f64().min(limit.unwrap_or(f64::MAX));
    let deviations: Vec<_> = (honoured.iter())
        .map(|(probe, retry)| match retry.wait - compute_expected_wait(probe) {
            excess if excess > 0.0 => (excess - retry.resolution).max(0.0),
            shortfall => shortfall,
        })
        .collect();
    let deviating_count =
        deviations.iter().filter(|deviation| !(-MAX_SHORTFALL..late).contains(deviation)).count();
    let max_poll_lateness = possible_poll_bound.min(compute_max_distinct_lateness(backoff, delay));
    let is_jittered = deviating_count * 3 >= deviations.len()
        && !matches!(backoff.jitter, Jitter::None | Jitter::Decorrelated)
        && !deviations.iter().all(|value| (-MAX_SHORTFALL..max_poll_lateness).contains(value));
    let lateness =
        if is_jittered { 0.0 } else { compute_median(deviations.into_iter()).unwrap_or_default() };

    let date_retries = list_honoured_retries(RetryAfterPurpose::Date);
    // The phase of a poll may have lengthened the wait that gave the limit.
    let max_shortfall = MAX_SHORTFALL + limit.map_or(0.0, |_| possible_poll_bound);
    let is_date_honoured = !date_retries.is_empty()
        && date_retries.iter().all(|(probe, retry)| {
            retry.wait > threshold
                && (is_jittered || retry.wait > compute_expected_wait(probe) - max_shortfall)
        });
    if !is_date_honoured {
        table.add_remark(
            "No retry_after: the sender waited for a Retry-After in seconds, but not for a date.",
        );
        return 0.0;
    }

    let poll_bound = recording.expected_waits.poll_bound;
    let poll_lateness = if lateness > late { lateness.max(poll_bound) } else { poll_bound };
    if !infer_mode(recording, &backoff_waits, poll_lateness, table) {
        return lateness;
    }
    if !ignored.is_empty() {
        table.add_key("retry_after_on", format_array(&statuses));
    }
    table.add_flag("retry_after_jitter", is_jittered);
    match (limit.filter(|_| !is_jittered), limit_retries.first()) {
        (Some(wait), _) => {
            let lower_bounds = shortened_retries.map(|(_, retry)| retry.wait - retry.resolution);
            let min = lower_bounds.fold(0.0, f64::max).min(wait) - late - poll_lateness;
            let limit = choose_round_number(wait, min, wait + 0.01);
            table.add_duration("max_retry_after", to_duration(limit.seconds));
        }
        (None, Some((probe, _))) => {
            table.add_remark(format_args!(
                "Not observed: a Retry-After above {}s.",
                probe.delay.as_secs()
            ));
        }
        (None, None) => table.add_remark("Not observed: a retry after a long Retry-After."),
    }
    lateness
}

/// Returns by how many seconds every retry can follow a Retry-After of `delay` seconds, if the
/// jitter of `backoff` is not the cause. That jitter would shorten some waits, or add more.
fn compute_max_distinct_lateness(backoff: &Policy, delay: f64) -> f64 {
    match backoff.jitter {
        Jitter::Up(ratio) => delay * ratio / 4.0,
        Jitter::Added { amount, .. } => amount.as_secs_f64() / 4.0,
        _ => f64::INFINITY,
    }
}

/// Adds `retry_after` to `table`, or returns false if `at_least` and `replace` both fit. A poll
/// delays a retry by up to `poll_lateness` seconds.
fn infer_mode(
    recording: &Recording,
    backoff_waits: &[Vec<f64>],
    poll_lateness: f64,
    table: &mut PolicyTable,
) -> bool {
    let retries = list_retries(recording, RetryAfterPurpose::BelowBackoff);
    let Some((probe, _)) = retries.first() else {
        table.add_remark("No retry_after: a Retry-After below the backoff was not observed.");
        return false;
    };
    let samples = &backoff_waits[probe.failed_attempt as usize - 1];
    let (delay, median) = (probe.delay.as_secs_f64(), samples[samples.len() / 2]);
    if poll_lateness > 0.0 && median <= delay + poll_lateness * 1.25 {
        table.add_remark(
            "No retry_after: a Retry-After below the backoff was not observed, since the sender's poll hides it.",
        );
        return false;
    }
    let midpoint = (delay + poll_lateness + median) / 2.0;
    // One wait may be an outlier.
    let is_replaced = retries.iter().filter(|(_, retry)| retry.wait > midpoint).count() <= 1;
    table.add_keyword("retry_after", if is_replaced { "replace" } else { "at_least" });
    if !is_replaced && probe.delay.is_zero() {
        table.add_remark(
            "Not observed: a Retry-After of 1s or more below the backoff, since no wait is that long.",
        );
    }
    true
}

//! Decides what one recorded run proves.

use std::time::{Duration, SystemTime};

use hookproof_proto::{describe, text::format_count, time, v1};

use super::plan::{CrashPlan, KillPoint};
use crate::{
    audit::{
        evidence::build_exchange,
        scenario_result::get_receive_time,
        violation::{Target, Violation},
    },
    output,
    report::{CheckStatus, Sequence},
};

#[derive(Debug, Clone, Copy)]
pub struct Crash {
    pub point: KillPoint,
    /// The kill occurred between these two times.
    pub started_at: SystemTime,
    pub restarted_at: SystemTime,
    pub ready_at: SystemTime,
}

/// The attempts of one event.
#[derive(Debug, Default)]
pub struct Recording {
    pub attempts: Vec<v1::ReceivedAttempt>,
    /// `None` if no kill was planned, or if the run did not reach it.
    pub crash: Option<Crash>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Passed,
    Failed(Violation),
    /// A correct sender also behaves so if the kill came before it had stored the last response.
    Suspect(Violation),
    /// The timing of this run proves nothing, but that of another may.
    Missed(String),
    /// No run can prove anything.
    Unobserved(String),
}

/// Returns when the attempt's response was written, or its connection was closed.
pub fn get_end_time(attempt: &v1::ReceivedAttempt) -> Option<SystemTime> {
    Some(get_receive_time(attempt) + time::from_proto_or_zero(attempt.answer.as_ref()?.duration))
}

fn get_gap(attempt: &v1::ReceivedAttempt) -> Duration {
    time::from_proto_or_zero(attempt.gap)
}

pub fn measure_interval(start: SystemTime, end: SystemTime) -> Duration {
    end.duration_since(start).unwrap_or_default()
}

/// Whether a run without a crash has the policy's attempt count, and no early attempt.
pub fn follows_policy(plan: &CrashPlan, attempts: &[v1::ReceivedAttempt]) -> bool {
    attempts.len() as u32 == plan.attempt_count
        && find_early_attempt(plan, attempts, None).is_none()
}

pub fn evaluate_recording(plan: &CrashPlan, recording: &Recording) -> Verdict {
    let attempts = &recording.attempts[..];
    let Some(crash) = recording.crash else {
        let count = format_count(attempts.len(), "attempt");
        return Verdict::Unobserved(format!("the sender stopped after {count}, before the kill"));
    };
    let number = crash.point.count_attempts();
    let is_wait = matches!(crash.point, KillPoint::Wait { .. });
    let context = if is_wait {
        format!("after a kill during the wait before attempt {}", number + 1)
    } else {
        format!("after a kill during attempt {number}")
    };
    let Some(next) = attempts.get(number as usize) else {
        let timeout = time::format(plan.contract.timing.recovery);
        let loss = if is_wait { "the waiting event" } else { "the attempt in flight" };
        let message = format!(
            "{loss} was lost: {context}, no retry came within {timeout} (recovery in [timing])"
        );
        let violation = Violation {
            message,
            expected: format!("attempt {} within {timeout} of the restart", number + 1),
            observed: format!("no attempt after attempt {number}"),
            advice: Some(if is_wait {
                "store each pending retry durably, and load it at start-up"
            } else {
                "keep an event stored until its attempt has ended, and resend those in flight at start-up"
            }),
            target: Target::Attempt(number),
            mark: "lost in the kill",
        };
        return report_unless_expired(plan, attempts, crash, violation);
    };
    let early_attempt = find_early_attempt(plan, attempts, Some(crash.point));
    let is_next_early = early_attempt.is_some_and(|early| early.number == next.number);
    // A `restart` hook may still be running when the new process sends an early attempt.
    let earliest_evidence = if is_next_early { crash.started_at } else { crash.restarted_at };
    if is_wait && get_receive_time(next) < earliest_evidence {
        return Verdict::Missed(format!("attempt {} came before the kill finished", number + 1));
    }

    let report_failure = if is_wait { Verdict::Suspect } else { Verdict::Failed };
    let count = attempts.len() as u32;
    let expected = plan.attempt_count;
    if count > plan.get_max_attempts(Some(crash.point)) {
        let message = format!(
            "the attempt count restarted: {context}, at least {count} attempts came in total, and \
             the policy allows {expected}"
        );
        return report_failure(Violation {
            message,
            expected: format!("{} in total", format_count(expected, "attempt")),
            observed: format!("at least {count}"),
            advice: Some("store the attempt count with the event"),
            target: Target::Attempt(count),
            mark: "surplus attempt",
        });
    }
    if let Some(early) = early_attempt {
        let (number, gap) = (early.number, time::format(get_gap(early)));
        let window = plan.get_window(number - 1);
        let message = format!(
            "the wait was forgotten: {context}, attempt {number} came after {gap}, and the policy allows {window}"
        );
        return report_failure(Violation {
            message,
            expected: format!("attempt {number} after {window}"),
            observed: format!("attempt {number} after {gap}"),
            advice: Some(
                "store the time of the next attempt with the event, and wait for it after a restart",
            ),
            target: Target::Attempt(number),
            mark: "early",
        });
    }
    if count < expected {
        let message =
            format!("the run ended too soon: {context}, only {count} of {expected} attempts came");
        let violation = Violation {
            message,
            expected: format!("{} in total", format_count(expected, "attempt")),
            observed: format_count(count, "attempt"),
            advice: Some(
                "resume an event with its remaining attempts, and count none for the restart",
            ),
            target: Target::Attempt(count),
            mark: "not retried",
        };
        return report_unless_expired(plan, attempts, crash, violation);
    }
    if is_wait { check_wait_evidence(plan, attempts, crash) } else { Verdict::Passed }
}

/// Finds the first attempt after `kill_point` that came before its window.
fn find_early_attempt<'a>(
    plan: &CrashPlan,
    attempts: &'a [v1::ReceivedAttempt],
    kill_point: Option<KillPoint>,
) -> Option<&'a v1::ReceivedAttempt> {
    // An interrupted attempt may be repeated at once, and the repetition shifts the later waits.
    let (skipped_count, shift) = match kill_point {
        None => (1, 0),
        Some(KillPoint::Wait { number, .. }) => (number, 0),
        Some(KillPoint::Attempt { number }) => (number + 1, 1),
    };
    attempts.iter().skip(skipped_count as usize).find(|attempt| {
        let min_wait = plan.get_window(attempt.number - 1 - shift).min;
        get_gap(attempt) + plan.contract.timing.early < min_wait
    })
}

/// A correct sender gives up if the downtime made the event older than `max_age`.
fn report_unless_expired(
    plan: &CrashPlan,
    attempts: &[v1::ReceivedAttempt],
    crash: Crash,
    violation: Violation,
) -> Verdict {
    let (policy, timing) = (&plan.contract.policy, plan.contract.timing);
    let resumed_at = attempts.iter().map(get_receive_time).fold(crash.ready_at, SystemTime::max);
    let age = measure_interval(get_receive_time(&attempts[0]), resumed_at);
    let next_age = age + plan.get_window(attempts.len() as u32).max + timing.late;
    if policy.max_age.is_some_and(|max_age| next_age > policy.scale_delay(max_age)) {
        return Verdict::Missed("the event may have reached max_age because of the restart".into());
    }
    Verdict::Failed(violation)
}

/// A retry that is not early proves the wait only if the sender was running before it was due.
fn check_wait_evidence(
    plan: &CrashPlan,
    attempts: &[v1::ReceivedAttempt],
    crash: Crash,
) -> Verdict {
    let timing = plan.contract.timing;
    let number = crash.point.count_attempts();
    let window = plan.get_window(number);
    if window.min <= timing.early {
        return Verdict::Passed;
    }
    let wait_start = get_end_time(&attempts[number as usize - 1]).unwrap_or(crash.started_at);
    let ready_offset = measure_interval(wait_start, crash.ready_at);
    if ready_offset + timing.late + timing.early > window.min {
        return Verdict::Missed(format!(
            "the sender was ready again {} into a wait of {window}, too late to show whether it \
             keeps the wait; audit it with one wait that is longer than its restart plus {}",
            time::format(ready_offset),
            time::format(timing.late),
        ));
    }
    // Without a readiness check, only a punctual retry shows that the start-up had finished.
    let sender = plan.contract.sender.as_ref();
    let gap = get_gap(&attempts[number as usize]);
    if sender.is_some_and(|sender| sender.process.readiness_check.is_none())
        && gap > window.max + timing.late
    {
        return Verdict::Missed(format!(
            "the retry came after {}, so the restart may have outlasted the wait of {window}; set \
             readiness_check in [sender], or audit the sender with a longer wait",
            time::format(gap),
        ));
    }
    Verdict::Passed
}

/// Lists the attempts of `recording` for the report.
pub fn build_sequence(recording: &Recording, verdict: &Verdict) -> Sequence {
    let (status, violation) = match verdict {
        Verdict::Passed => (Some(CheckStatus::Passed), None),
        Verdict::Failed(violation) | Verdict::Suspect(violation) => {
            (Some(CheckStatus::Failed), Some(violation))
        }
        Verdict::Missed(_) | Verdict::Unobserved(_) => (None, None),
    };
    let exchanges = recording.attempts.iter().map(|attempt| {
        let mut exchange = build_exchange(attempt, None);
        let violation =
            violation.filter(|violation| violation.target == Target::Attempt(attempt.number));
        exchange.mark = violation.map(|violation| violation.mark.into());
        exchange
    });
    let label = match recording.crash.map(|crash| crash.point) {
        Some(KillPoint::Wait { number, .. }) => {
            format!("killed during the wait after attempt {number}")
        }
        Some(KillPoint::Attempt { number }) => format!("killed during attempt {number}"),
        None => "not killed".into(),
    };
    let id = recording.attempts.first().map(|first| first.event_id.clone()).unwrap_or_default();
    Sequence {
        subject: "event",
        id,
        label,
        verdict: status,
        exchanges: exchanges.collect(),
        ..Sequence::default()
    }
}

pub fn format_timeline(recording: &Recording) -> String {
    let mut rows = vec![["attempt", "after", "response"].map(String::from).to_vec()];
    for attempt in &recording.attempts {
        let gap = if attempt.number == 1 { "-".into() } else { time::format(get_gap(attempt)) };
        let response = attempt.answer.as_ref().map_or("none".into(), describe::format_answer);
        rows.push(vec![attempt.number.to_string(), gap, response]);
        if let Some(crash) = recording.crash
            && crash.point.count_attempts() == attempt.number
        {
            let downtime = time::format(measure_interval(crash.started_at, crash.ready_at));
            rows.push(vec!["kill".into(), "-".into(), format!("restarted in {downtime}")]);
        }
    }
    output::format_table(&rows)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        audit::planner::Planner,
        config::{contract::Contract, file::parse_text},
    };

    const WAIT: KillPoint = KillPoint::Wait { number: 2, delay: Duration::ZERO };
    const ATTEMPT: KillPoint = KillPoint::Attempt { number: 2 };

    /// Evaluates attempts with `gaps`, and a kill 100ms after attempt 2. All values are in ms.
    fn evaluate_gaps(keys: &str, point: KillPoint, downtime: u64, gaps: &[u64]) -> String {
        let text = format!("[policy]\nschedule = ['1s', '2s']\n{keys}\n[sender]\ntrigger = 'true'");
        let contract = parse_text("contract.toml".as_ref(), &text, Contract::from_table).unwrap();
        let plan = CrashPlan::new(&Planner::new(&contract, Duration::MAX)).unwrap();
        let to_time = |offset| SystemTime::UNIX_EPOCH + Duration::from_millis(offset);
        let build_attempt = |index: usize| v1::ReceivedAttempt {
            number: index as u32 + 1,
            receive_time: Some(to_time(gaps[..=index].iter().sum()).into()),
            gap: Some(time::to_proto(Duration::from_millis(gaps[index]))),
            answer: Some(v1::Answer::default()),
            ..Default::default()
        };
        let crash = Crash {
            point,
            started_at: to_time(1100),
            restarted_at: to_time(1110),
            ready_at: to_time(1100 + downtime),
        };
        let attempts = (0..gaps.len()).map(build_attempt).collect();
        match evaluate_recording(&plan, &Recording { attempts, crash: Some(crash) }) {
            Verdict::Failed(violation) => format!("Failed({:?})", violation.message),
            Verdict::Suspect(violation) => format!("Suspect({:?})", violation.message),
            verdict => format!("{verdict:?}"),
        }
    }

    #[test]
    fn each_recording_has_its_verdict() {
        let cases: &[(&str, KillPoint, u64, &[u64], &str)] = &[
            ("", WAIT, 200, &[0, 1000, 2000], "Passed"),
            ("", WAIT, 200, &[0, 1000], "Failed(\"the waiting event was lost"),
            ("", WAIT, 200, &[0, 1000, 300], "Suspect(\"the wait was forgotten"),
            ("", WAIT, 200, &[0, 1000, 2000, 1000], "Suspect(\"the attempt count restarted"),
            ("", WAIT, 200, &[0, 1000, 50], "Missed(\"attempt 3 came before the kill"),
            ("", WAIT, 1900, &[0, 1000, 2000], "Missed(\"the sender was ready again"),
            ("", WAIT, 200, &[0, 1000, 3000], "Missed(\"the retry came after 3s"),
            ("max_age = '4s'", WAIT, 3000, &[0, 1000], "Missed(\"the event may have reached"),
            ("", ATTEMPT, 200, &[0, 1000, 30_000], "Passed"),
            ("", ATTEMPT, 200, &[0, 1000, 300, 2000], "Passed"),
            ("", ATTEMPT, 200, &[0, 1000, 300, 1000], "Failed(\"the wait was forgotten"),
            ("", ATTEMPT, 200, &[0, 1000], "Failed(\"the attempt in flight was lost"),
            ("", ATTEMPT, 200, &[0, 1000, 300, 1000, 2000], "Failed(\"the attempt count restart"),
            ("max_attempts = 4", WAIT, 200, &[0, 1000, 2000], "Failed(\"the run ended too soon"),
        ];
        for (keys, point, downtime, gaps, expected) in cases {
            let verdict = evaluate_gaps(keys, *point, *downtime, gaps);
            assert!(verdict.starts_with(expected), "{point:?} {gaps:?}: {verdict}");
        }
    }
}

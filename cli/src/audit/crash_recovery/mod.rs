//! The `crash-recovery` check. It kills the sender, so it runs alone, after all other checks.

mod driver;
mod evaluation;
mod plan;

use std::time::Instant;

use hookproof_proto::time;
use hookproof_runtime::dial::VerifierClient;

use self::{
    driver::{CrashDriver, KillProblem},
    evaluation::{
        Recording, Verdict, build_sequence, evaluate_recording, follows_policy, format_timeline,
    },
    plan::CrashPlan,
};
use super::{
    managed_sender::ManagedSender, planner::Planner, scripted_inbox::ScriptedInbox,
    sender_clock::SenderClock,
};
use crate::{
    config::contract::ExternalSender,
    output::{self, DIM_STYLE, apply_style},
    process::subreaper::Subreaper,
    report::{CheckStatus, Evidence, ReportEntry},
};

pub const CHECK_NAME: &str = "crash-recovery";
/// The number of events for each kill point, if their kills keep missing it.
const MAX_RUNS: usize = 4;

/// `other_entries` are the results of the other checks.
pub async fn run_check(
    planner: &Planner<'_>,
    managed_sender: &ManagedSender,
    clock: Option<&SenderClock>,
    verifier: VerifierClient,
    fixed_inbox: Option<ScriptedInbox>,
    other_entries: &[ReportEntry],
) -> anyhow::Result<ReportEntry> {
    let contract = planner.contract;
    let (Some(sender), Some(process)) = (&contract.sender, &managed_sender.process) else {
        return Ok(build_skipped_entry("the embedded sender cannot be killed"));
    };
    if !sender.is_durable {
        return Ok(build_skipped_entry("[sender] does not have durable = true"));
    }
    if let Some(failed) = other_entries.iter().find(|entry| entry.status == CheckStatus::Failed) {
        return Ok(build_skipped_entry(format!(
            "runs only if no check fails; see {}",
            failed.name
        )));
    }
    let plan = match CrashPlan::new(planner) {
        Ok(plan) => plan,
        Err(reason) => return Ok(build_unobserved_entry(reason)),
    };
    let estimate = time::format(plan.estimate_duration());
    let time_kind = if clock.is_some() { " of virtual time" } else { "" };
    let progress =
        format!("{CHECK_NAME} takes about {estimate}{time_kind}, plus two restarts and recoveries");
    output::print_status(apply_style(DIM_STYLE, progress));

    let started_at = Instant::now();
    let inbox = match fixed_inbox {
        Some(inbox) => inbox,
        None => ScriptedInbox::new(verifier, contract, CHECK_NAME.into()).await?,
    };
    // A sender that the `restart` hook starts must outlive the audit.
    let _subreaper = sender.process.restart.is_none().then(Subreaper::new);
    let mut driver = CrashDriver {
        plan: &plan,
        process,
        clock,
        trigger: &sender.trigger,
        inbox,
        triggers: Vec::new(),
    };
    let test = async {
        let test = test_recovery(&mut driver, sender);
        let Some(clock) = clock else { return test.await };
        let entry = clock.clock.run_while_advancing(test).await?;
        clock.rule_out_foreign_server().map(|()| entry)
    };
    let mut entry = managed_sender.run_while_alive(test).await?;
    entry.duration = started_at.elapsed();
    Ok(entry)
}

async fn test_recovery(
    driver: &mut CrashDriver<'_>,
    sender: &ExternalSender,
) -> anyhow::Result<ReportEntry> {
    let wait_result = test_kill_during_wait(driver).await?;
    let mut timelines = vec![format_timeline(&wait_result.1)];
    let mut sequences = vec![build_sequence(&wait_result.1, &wait_result.0)];
    let mut verdict = wait_result.0;
    if !matches!(verdict, Verdict::Failed(_)) {
        let (attempt_verdict, recording) = test_kill_during_attempt(driver, sender).await?;
        timelines.push(format_timeline(&recording));
        sequences.push(build_sequence(&recording, &attempt_verdict));
        if attempt_verdict != Verdict::Passed {
            verdict = attempt_verdict;
        }
    }
    let mut entry = match verdict {
        Verdict::Passed => {
            let kept = if driver.plan.is_exhausting { "wait and attempt count" } else { "wait" };
            let message =
                format!("killed during a wait and during an attempt; the event kept its {kept}");
            ReportEntry::new(CHECK_NAME, CheckStatus::Passed, message)
        }
        Verdict::Failed(violation) | Verdict::Suspect(violation) => {
            // The check that would explain the finding may have been deselected.
            let control = driver.record_run(None).await?;
            if follows_policy(driver.plan, &control.attempts) {
                let finding = Some(violation.to_finding());
                ReportEntry {
                    finding,
                    ..ReportEntry::new(CHECK_NAME, CheckStatus::Failed, violation.message)
                }
            } else {
                timelines = vec![format_timeline(&control)];
                let reason = "the sender deviates from the policy even without a kill; see backoff and exhaustion";
                sequences = vec![build_sequence(&control, &Verdict::Unobserved(reason.into()))];
                build_unobserved_entry(reason)
            }
        }
        Verdict::Missed(reason) | Verdict::Unobserved(reason) => build_unobserved_entry(reason),
    };
    if entry.status != CheckStatus::Passed {
        entry.table = timelines.join("\n\n");
    }
    entry.evidence = Evidence::new(sequences);
    Ok(entry)
}

/// A suspect result is a failure unless a run with a later kill passes.
async fn test_kill_during_wait(
    driver: &mut CrashDriver<'_>,
) -> anyhow::Result<(Verdict, Recording)> {
    let mut suspect = None;
    let mut run_count = 0;
    loop {
        let kill_point = driver.plan.choose_wait(suspect.is_some());
        let recording = driver.record_run(Some(kill_point)).await?;
        run_count += 1;
        match (evaluate_recording(driver.plan, &recording), suspect.take()) {
            (Verdict::Suspect(violation), None) => suspect = Some((violation, recording)),
            (Verdict::Suspect(violation), Some(_)) => {
                return Ok((Verdict::Failed(violation), recording));
            }
            (Verdict::Missed(_), previous) if run_count < MAX_RUNS => suspect = previous,
            (Verdict::Missed(_), Some((violation, recording))) => {
                return Ok((Verdict::Failed(violation), recording));
            }
            (verdict, _) => return Ok((verdict, recording)),
        }
    }
}

/// The held connection is the proof that a kill has any effect.
async fn test_kill_during_attempt(
    driver: &mut CrashDriver<'_>,
    sender: &ExternalSender,
) -> anyhow::Result<(Verdict, Recording)> {
    let mut run_count = 0;
    loop {
        let recording = driver.record_run(Some(driver.plan.choose_attempt())).await?;
        run_count += 1;
        let verdict = match driver.find_kill_problem(&recording).await? {
            Some(KillProblem::StayedOpen) => Verdict::Unobserved(match &sender.process.restart {
                Some(hook) => format!("{} did not kill the sender: the connection of a held request stayed open", hook.key),
                None => "sender.start does not run the process that delivers: the connection of a held request stayed open after the kill".into(),
            }),
            Some(KillProblem::MayHaveTimedOut(duration)) => Verdict::Missed(format!(
                "a held request ended after {}, and the sender's own timeout may have ended it; the kill must be faster than that timeout",
                time::format(duration)
            )),
            None => evaluate_recording(driver.plan, &recording),
        };
        if !matches!(verdict, Verdict::Missed(_)) || run_count == MAX_RUNS {
            return Ok((verdict, recording));
        }
    }
}

fn build_skipped_entry(reason: impl Into<String>) -> ReportEntry {
    ReportEntry::new(CHECK_NAME, CheckStatus::Skipped, reason)
}

/// The contract promises durability, and the audit could not observe it.
fn build_unobserved_entry(reason: impl Into<String>) -> ReportEntry {
    let message = format!("durable = true was not observed: {}", reason.into());
    ReportEntry { is_unobserved: true, ..build_skipped_entry(message) }
}

//! Reruns the scenarios whose only findings are about lateness, which a busy machine can cause.
//!
//! The verifier compensates for its own stalls, but cannot measure the sender's. Lateness that is a
//! bug recurs either in a round without stalls, or in each round.

use std::{mem, ops::RangeInclusive, time::Duration};

use futures_util::future::try_join_all;
use hookproof_proto::{FindingRule, policy::Jitter};

use super::{
    attribution::is_suspected_of_lateness,
    check_run::{CheckRun, GroupRun, iter_groups},
    checks::backoff::is_wait_capped,
    round::Rounds,
    wait_sample::SAMPLE_SIZE,
};
use crate::{
    config::contract::Contract,
    output::{self, DIM_STYLE, apply_style},
};

/// In real time, a group with a longer estimated duration is never rerun, so lateness in it fails its check.
const MAX_RERUN_DURATION: Duration = Duration::from_mins(1);
/// The first round that can confirm lateness, and the last round.
const RERUN_ROUNDS: RangeInclusive<usize> = 1..=4;
/// A step wakes many processes at once, which delays them without stalling the audit. More rounds
/// cost little there.
const VIRTUAL_RERUN_ROUNDS: RangeInclusive<usize> = 4..=7;
/// The first round reruns at most this many groups, since one confirmation decides the verdict. A
/// round with no more than this many reruns each group twice.
const SMALL_ROUND_SIZE: usize = 6;

/// Replaces each late result whose reruns are on time, and confirms the lateness of the others.
pub async fn rerun_late_groups(rounds: &Rounds<'_>, runs: &mut [CheckRun]) -> anyhow::Result<()> {
    let (contract, clock) = (rounds.runner.contract, rounds.runner.clock);
    let (mut late_groups, mut confirmed_groups): (Vec<_>, Vec<_>) = iter_groups(runs)
        .filter(|group| is_late(contract, group))
        .partition(|group| clock.is_some() || group.estimated_duration <= MAX_RERUN_DURATION);
    let (min_round, max_round) =
        if clock.is_some() { VIRTUAL_RERUN_ROUNDS } else { RERUN_ROUNDS }.into_inner();
    for round in 1..=max_round {
        if late_groups.is_empty() || !confirmed_groups.is_empty() {
            break;
        }
        let message =
            "Some retries were late; rerunning those scenarios to rule out a busy machine.";
        if round == 1 {
            output::print_status(apply_style(DIM_STYLE, message));
        }
        let postponed = late_groups.split_off(late_groups.len().min(if round == 1 {
            SMALL_ROUND_SIZE
        } else {
            usize::MAX
        }));
        let mut reruns = plan_reruns(contract, &late_groups);
        clock.inspect(|clock| clock.clock.set_cautious(true));
        let max_stall =
            rounds.run_groups(&mut reruns.iter_mut().flatten().collect::<Vec<_>>()).await?;
        clock.inspect(|clock| clock.clock.set_cautious(false));
        let results = reruns.iter_mut().flatten().flat_map(|rerun| &mut rerun.results);
        try_join_all(results.map(|result| rounds.runner.recheck_result(result))).await?;
        late_groups = replace_transient_results(contract, late_groups, reruns, clock.is_some());
        if (round >= min_round && max_stall <= contract.timing.late / 4) || round == max_round {
            confirmed_groups.append(&mut late_groups);
        }
        late_groups.extend(postponed);
    }
    for result in confirmed_groups.into_iter().flat_map(|group| &mut group.results) {
        result.is_lateness_confirmed = true;
    }
    Ok(())
}

fn is_late(contract: &Contract, group: &GroupRun) -> bool {
    group.results.iter().any(|result| is_suspected_of_lateness(contract, group.check, result))
}

/// Under jitter, a wrong wait makes only a random fraction of events late. Returns the attempts
/// that the late waits of `group` follow, with `None` for any wait at the cap.
fn list_probabilistic_waits(contract: &Contract, group: &GroupRun) -> Vec<Option<u32>> {
    if contract.policy.jitter == Jitter::None {
        return Vec::new();
    }
    (group.results.iter().flat_map(|result| &result.verdict.findings))
        .filter(|finding| finding.parse_rule() == Some(FindingRule::RetryLate))
        .map(|finding| {
            Some(finding.attempt - 1).filter(|&failed| !is_wait_capped(contract, failed))
        })
        .collect()
}

fn has_probabilistic_lateness(contract: &Contract, group: &GroupRun) -> bool {
    !list_probabilistic_waits(contract, group).is_empty()
}

fn plan_reruns(contract: &Contract, late_groups: &[&mut GroupRun]) -> Vec<Vec<GroupRun>> {
    let default_count = if late_groups.len() <= SMALL_ROUND_SIZE { 2 } else { 1 };
    let is_probabilistic = |group: &GroupRun| has_probabilistic_lateness(contract, group);
    let probabilistic_count = late_groups.iter().filter(|group| is_probabilistic(group)).count();
    let plan_group = |group: &&mut GroupRun| {
        let count =
            if is_probabilistic(group) { SAMPLE_SIZE.div_ceil(probabilistic_count) } else { 0 };
        (0..count.max(default_count))
            .map(|_| GroupRun::new(group.check, group.scenarios.clone(), contract))
            .collect()
    };
    late_groups.iter().map(plan_group).collect()
}

/// `reruns` has the reruns of each late group. Returns the groups that are still late.
fn replace_transient_results<'a>(
    contract: &Contract,
    late_groups: Vec<&'a mut GroupRun>,
    reruns: Vec<Vec<GroupRun>>,
    is_clock_virtual: bool,
) -> Vec<&'a mut GroupRun> {
    let is_on_time = |group: &GroupRun, reruns: &[GroupRun]| {
        // In a large sample, load often delays one of the other waits.
        let late_waits = list_probabilistic_waits(contract, group);
        let is_late_again = |rerun: &GroupRun| {
            let rerun_waits = list_probabilistic_waits(contract, rerun);
            is_late(contract, rerun)
                && (late_waits.is_empty()
                    || late_waits.iter().any(|wait| rerun_waits.contains(wait)))
        };
        // Without jitter, a wrong wait is late in every rerun.
        let is_one_rerun_enough = is_clock_virtual && late_waits.is_empty();
        (is_one_rerun_enough || reruns.iter().all(|rerun| !is_late_again(rerun)))
            && reruns.iter().any(|rerun| !rerun.results.is_empty() && !is_late(contract, rerun))
    };
    let is_sample_on_time = (late_groups.iter().zip(&reruns)).all(|(group, reruns)| {
        !has_probabilistic_lateness(contract, group) || is_on_time(group, reruns)
    });
    let mut still_late = Vec::new();
    for (group, mut reruns) in late_groups.into_iter().zip(reruns) {
        if is_on_time(group, &reruns)
            && (is_sample_on_time || !has_probabilistic_lateness(contract, group))
        {
            reruns.retain(|rerun| !rerun.results.is_empty() && !is_late(contract, rerun));
            // A rerun that failed for another reason must not be discarded.
            reruns.sort_by_key(|rerun| rerun.results.iter().all(|result| result.verdict.passed));
            let late_results = mem::replace(&mut group.results, reruns.swap_remove(0).results);
            group.transient_results.extend(late_results);
        } else {
            still_late.push(group);
        }
    }
    still_late
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::{
        checks::backoff,
        test_support::{add_finding, parse_contract, simulate_check, simulate_result},
    };

    /// Makes `attempt` late in two groups, and `rerun_attempt` in one rerun of the second. Returns
    /// the rerun count of each group, and how many remain late.
    fn simulate_late_reruns(
        jitter: &str,
        attempt: u32,
        rerun_attempt: u32,
        is_clock_virtual: bool,
    ) -> (usize, usize) {
        let contract = parse_contract(&format!("max_delay = '400ms'\n{jitter}"));
        let scenarios = simulate_check(&backoff::CHECK, &contract).groups.remove(0).scenarios;
        let mut groups =
            [0, 1].map(|_| GroupRun::new(&backoff::CHECK, scenarios.clone(), &contract));
        for group in &mut groups {
            group.results = vec![simulate_result(&scenarios[0], &contract)];
            add_finding(&mut group.results[0], FindingRule::RetryLate, attempt);
        }
        let late_groups: Vec<_> = groups.iter_mut().collect();
        let mut reruns = plan_reruns(&contract, &late_groups);
        for rerun in reruns.iter_mut().flatten() {
            rerun.results = vec![simulate_result(&rerun.scenarios[0], &contract)];
        }
        add_finding(&mut reruns[1][0].results[0], FindingRule::RetryLate, rerun_attempt);
        (
            reruns[0].len(),
            replace_transient_results(&contract, late_groups, reruns, is_clock_virtual).len(),
        )
    }

    #[test]
    fn late_groups_without_jitter_are_rerun_twice_and_cleared_individually() {
        assert_eq!(simulate_late_reruns("", 2, 2, false), (2, 1));
    }

    #[test]
    fn one_rerun_on_the_virtual_clock_clears_only_lateness_without_jitter() {
        assert_eq!(simulate_late_reruns("", 2, 2, true).1, 0);
        assert_eq!(simulate_late_reruns("jitter = 'full'", 2, 2, true).1, 2);
    }

    #[test]
    fn jittered_lateness_is_cleared_only_by_a_full_sample_in_which_that_wait_is_on_time() {
        let rerun_count = SAMPLE_SIZE / 2;
        assert_eq!(simulate_late_reruns("jitter = 'full'", 2, 2, false), (rerun_count, 2));
        assert_eq!(simulate_late_reruns("jitter = 'full'", 6, 5, false), (rerun_count, 2));
        assert_eq!(simulate_late_reruns("jitter = 'full'", 2, 3, false), (rerun_count, 0));
    }
}

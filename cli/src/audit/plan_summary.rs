//! The lines that an audit prints before it starts.

use std::{collections::BTreeMap, time::Duration};

use hookproof_proto::{text::format_count, time};

use super::{check_run::CheckRun, progress::round_up_to_seconds, scenario::Phase};
use crate::config::contract::Contract;

pub fn format_plan_summary(contract: &Contract, runs: &[CheckRun], max_jobs: usize) -> String {
    let scenarios = runs.iter().flat_map(|run| &run.groups).flat_map(|group| &group.scenarios);
    let event_count = scenarios.clone().count();
    let startup_remark = match contract.sender {
        Some(_) if scenarios.clone().any(|scenario| scenario.is_exhausting) => format!(
            ", plus the triggers' start-up, and up to {} of listening for surplus attempts",
            time::format(contract.get_quiet_period())
        ),
        Some(_) => ", plus the triggers' start-up".into(),
        None => String::new(),
    };
    let (clock_line, time_kind) = match contract.has_virtual_clock() {
        true => (
            "clock   virtual: it skips ahead while the sender is idle, and every wait below is virtual\n",
            " of virtual time",
        ),
        false => ("", ""),
    };
    format!(
        "sender  {}\n\
         {clock_line}\
         policy  {}\n\
         timing  a retry may come {} early or {} late\n\
         plan    {} run concurrently, in about {}{time_kind}{startup_remark}",
        describe_sender(contract),
        contract.policy,
        time::format(contract.timing.early),
        time::format(contract.timing.late),
        format_count(event_count, "event"),
        time::format(round_up_to_seconds(estimate_phases(runs, max_jobs).values().sum())),
    )
}

fn describe_sender(contract: &Contract) -> String {
    let sender = match (&contract.sender, contract.get_fixed_address()) {
        (None, _) => "Hookproof's own".into(),
        (Some(_), None) => "external".into(),
        (Some(_), Some(address)) => format!("external, delivering to {address}"),
    };
    match contract.build_signer() {
        Some(signer) => format!("{sender}; signs as {}", signer.scheme.name),
        None => sender,
    }
}

/// Returns each phase that has scenarios, with its duration if no trigger takes time to start.
pub fn estimate_phases(runs: &[CheckRun], max_jobs: usize) -> BTreeMap<Phase, Duration> {
    let mut longest_and_total = BTreeMap::<Phase, (Duration, Duration)>::new();
    for group in runs.iter().flat_map(|run| &run.groups) {
        let (longest, total) = longest_and_total.entry(group.phase).or_default();
        *longest = group.estimated_duration.max(*longest);
        *total += group.estimated_duration;
    }
    let estimate = |(phase, (longest, total)): (Phase, (Duration, Duration))| {
        (phase, longest.max(total / max_jobs as u32))
    };
    longest_and_total.into_iter().map(estimate).collect()
}

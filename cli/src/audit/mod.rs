//! `hookproof audit` tests whether a sender meets its contract.
//!
//! 1. Each file in `checks/` plans its scenarios, using `planner`.
//! 2. `phases` runs them in rounds, until there is enough evidence or a certain failure. `runner`
//!    causes one event for each scenario, and the verifier evaluates its attempts.
//! 3. `reruns` repeats the scenarios that a busy machine may have distorted.
//! 4. `attribution` assigns each finding to a check, and `root_cause` discards the consequences.
//! 5. `evaluation` produces each check's status and finding, and `evidence` marks its requests.

mod alteration;
mod attribution;
mod check;
mod check_run;
mod checks;
pub mod clock_check;
mod clock_doubt;
mod crash_recovery;
mod early_stop;
mod evaluation;
mod evidence;
mod explanation;
pub mod listener_flags;
mod lost_id;
pub mod managed_sender;
mod outcome_records;
mod phases;
mod plan_summary;
mod planner;
mod progress;
mod reruns;
mod response_bodies;
mod root_cause;
mod round;
mod runner;
pub mod scenario;
pub mod scenario_result;
pub mod scripted_inbox;
pub mod sender_clock;
pub mod start_limiter;
#[cfg(test)]
mod test_support;
mod timeline;
pub mod trigger;
mod violation;
mod wait_sample;

use std::{num::NonZeroU16, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::anyhow;
use hookproof_proto::time;

use self::{
    check_run::CheckRun, checks::ALL_CHECKS, clock_check::check_sending_process,
    listener_flags::ListenerFlags, managed_sender::ManagedSender, planner::Planner, runner::Runner,
    sender_clock::SenderClock,
};
use crate::{
    client::embedded::{self, DaemonPair, EmbeddedDaemon},
    config::contract::Contract,
    process::subreaper::Subreaper,
    report::{ReportFlags, Reporter},
};

/// The commented contract file that `hookproof init audit` writes.
pub const TEMPLATE: &str = include_str!("template.toml");

const DEFAULT_TIME_LIMIT: Duration = Duration::from_mins(5);
const DEFAULT_VIRTUAL_TIME_LIMIT: Duration = Duration::from_hours(90 * 24);

#[derive(clap::Args)]
pub struct Args {
    /// The contract file; `hookproof init audit` writes one
    file: PathBuf,
    /// Observe one event for at most this long; a promise that needs longer has no verdict
    /// [default: 5m, or 90d on the virtual clock]
    #[arg(long, value_name = "DURATION", value_parser = time::parse)]
    time_limit: Option<Duration>,
    /// Run at most this many scenarios concurrently, for a sender with few workers [default: all]
    #[arg(long, value_name = "COUNT")]
    jobs: Option<NonZeroU16>,
    #[command(flatten)]
    report: ReportFlags,
    #[command(flatten)]
    listener: ListenerFlags,
}

/// A contract, and the embedded daemons that its audit needs.
struct Environment {
    contract: Contract,
    builtin_sender: Option<EmbeddedDaemon>,
    verifier: EmbeddedDaemon,
    clock: Option<SenderClock>,
}

pub async fn run_command(args: Args) -> anyhow::Result<ExitCode> {
    let mut reporter = Reporter::new(args.report.clone(), "audit", &args.file)?;
    let environment = match start_environment(&args, &mut reporter).await {
        Ok(environment) => environment,
        Err(error) => return reporter.write_report(Err(error), None).await,
    };
    let result = audit_sender(&args, &environment, &reporter).await.map_err(strip_grpc_metadata);
    // The sender exports its last spans to the verifier when it stops. The HTML report shows them.
    drop(environment.builtin_sender);
    reporter.write_report(result, Some(&environment.verifier.connection)).await
}

async fn start_environment(args: &Args, reporter: &mut Reporter) -> anyhow::Result<Environment> {
    let check_names: Vec<_> =
        ALL_CHECKS.iter().map(|check| check.name).chain([crash_recovery::CHECK_NAME]).collect();
    reporter.select_checks(&check_names)?;
    let contract = Contract::from_file(&args.file)?;
    reporter.set_masker(contract.masker.clone());
    let verifier_config = args.listener.to_verifier_config(&contract)?;
    if contract.sender.is_some() {
        let (verifier, observer) = EmbeddedDaemon::start_observed_verifier(verifier_config).await?;
        let clock = SenderClock::start(&contract, observer)?;
        return Ok(Environment { contract, builtin_sender: None, verifier, clock });
    }
    let daemons = DaemonPair::start(embedded::build_sender_config(), verifier_config).await?;
    Ok(Environment {
        contract,
        builtin_sender: Some(daemons.sender),
        verifier: daemons.verifier,
        clock: None,
    })
}

async fn audit_sender(
    args: &Args,
    environment: &Environment,
    reporter: &Reporter,
) -> anyhow::Result<()> {
    let contract = &environment.contract;
    let clock = environment.clock.as_ref();
    let default_time_limit =
        if clock.is_some() { DEFAULT_VIRTUAL_TIME_LIMIT } else { DEFAULT_TIME_LIMIT };
    let planner = Planner::new(contract, args.time_limit.unwrap_or(default_time_limit));
    let selected_checks = ALL_CHECKS.iter().filter(|check| reporter.is_selected(check.name));
    let mut runs: Vec<_> = selected_checks.map(|check| CheckRun::new(check, &planner)).collect();
    let jobs = if contract.has_shared_batches() { Some(NonZeroU16::MIN) } else { args.jobs };
    let max_jobs = jobs.unwrap_or(NonZeroU16::MAX).get().into();
    reporter.print_heading(plan_summary::format_plan_summary(contract, &runs, max_jobs))?;

    let verifier = environment.verifier.connection.verifier();
    let builtin_sender = environment.builtin_sender.as_ref().map(|sender| &sender.connection);
    let sender = ManagedSender::start_sender(contract.sender.as_ref(), verifier.clone()).await?;
    let subreaper = Subreaper::new();
    let self_test = check_sending_process(clock, contract, &environment.verifier);
    let first_trigger = sender.run_while_alive(self_test).await?;
    let runner = Runner::new(contract, verifier.clone(), builtin_sender, clock, max_jobs).await?;
    sender.run_while_alive(phases::run_checks(&runner, &planner, &mut runs)).await?;
    // The runner kills the triggers' process groups, and the subreaper kills what left them.
    let fixed_inbox = runner.into_fixed_inbox();
    drop((first_trigger, subreaper));

    let mut entries = evaluation::evaluate_checks(&planner, &runs);
    if reporter.is_selected(crash_recovery::CHECK_NAME) {
        let check =
            crash_recovery::run_check(&planner, &sender, clock, verifier, fixed_inbox, &entries);
        entries.push(check.await?);
    }
    sender.append_output_to_failure(&mut entries);
    reporter.record_checks(entries);
    Ok(())
}

/// Reduces a gRPC error to its message. The user never called the embedded daemons' API.
pub fn strip_grpc_metadata(error: anyhow::Error) -> anyhow::Error {
    match error.downcast::<tonic::Status>() {
        Ok(status) => anyhow!("{}", status.message()),
        Err(error) => error,
    }
}

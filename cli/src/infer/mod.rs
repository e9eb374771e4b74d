//! `hookproof infer` observes a sender and prints its contract.
//!
//! 1. `discovery` checks the trigger, and finds the event id with `event_id`.
//! 2. `recorder` causes the events that `planner` chooses, and builds a `recording` of them.
//!    On the virtual clock, `calibration` first locates the waits, and `polling` detects a poll.
//! 3. `inference` derives the policy from it, with `wait_fit`, `age_limit` and `retry_*`.
//! 4. `document` puts the result into the text of the input file.
//!
//! Only `discovery` and `recorder` perform I/O.

mod age_limit;
mod calibration;
mod discovery;
mod document;
mod event_id;
mod expected_windows;
mod inference;
mod planner;
mod policy_table;
mod polling;
mod probe;
mod recorder;
mod recording;
mod retry_after;
mod retry_after_probes;
mod retry_on;
mod round_number;
mod wait_fit;
mod wait_sample;

use std::{num::NonZeroU16, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::ensure;
use hookproof_proto::time;
use tokio::time::Instant;

use self::{
    calibration::infer_on_virtual_clock,
    discovery::Discovery,
    document::Document,
    expected_windows::ExpectedWaits,
    inference::{Inference, infer_policy},
    planner::Planner,
    policy_table::quote_duration,
    recorder::{Recorder, RecordingLimits},
};
use crate::{
    audit::{
        clock_check::check_sending_process, listener_flags::ListenerFlags,
        managed_sender::ManagedSender, sender_clock::SenderClock, strip_grpc_metadata,
    },
    client::embedded::EmbeddedDaemon,
    config::{contract::Contract, file},
    output,
    process::subreaper::Subreaper,
};

const DEFAULT_QUIET_PERIOD: Duration = Duration::from_secs(30);
const DEFAULT_VIRTUAL_QUIET_PERIOD: Duration = Duration::from_hours(48);
/// On the virtual clock, a request is held for at most this long.
const MAX_VIRTUAL_HOLD_DURATION: Duration = Duration::from_mins(10);

#[derive(clap::Args)]
pub struct Args {
    /// A contract file with a [sender] table; its [policy], if any, is replaced in the output
    file: PathBuf,
    /// Stop observing after this much real time
    #[arg(long, value_name = "DURATION", default_value = "3m", value_parser = time::parse)]
    time_limit: Duration,
    /// Wait at least this long for another attempt, or for a timeout, before concluding that
    /// there is none [default: 30s, or 2d on the virtual clock]
    #[arg(long, value_name = "DURATION", value_parser = time::parse)]
    quiet_period: Option<Duration>,
    /// Run at most this many events concurrently, for a sender with few workers [default: all]
    #[arg(long, value_name = "COUNT")]
    jobs: Option<NonZeroU16>,
    #[command(flatten)]
    listener: ListenerFlags,
}

pub async fn run_command(args: Args) -> anyhow::Result<ExitCode> {
    ensure!(
        args.quiet_period.is_none_or(|period| period >= Duration::from_secs(1))
            && args.time_limit >= Duration::from_secs(2),
        "--quiet-period must be at least 1s, and --time-limit at least 2s"
    );
    let (mut document, mut contract) = Document::parse(&args.file, &file::read_text(&args.file)?)?;
    ensure!(
        contract.sender.is_some(),
        "{} has no [sender] table; add one with a trigger, the command that makes the sender send \
         one event",
        args.file.display()
    );
    let verifier_config = args.listener.to_verifier_config(&contract)?;
    let (verifier, observer) = EmbeddedDaemon::start_observed_verifier(verifier_config).await?;
    let clock = SenderClock::start(&contract, observer)?;
    let sender =
        ManagedSender::start_sender(contract.sender.as_ref(), verifier.connection.verifier())
            .await?;
    let observation =
        observe_sender(&args, &mut contract, &mut document, &verifier, clock.as_ref());
    let inference = sender.run_while_alive(observation).await.map_err(strip_grpc_metadata)?;
    drop(sender);

    for (key, tolerance) in [("early", inference.required_early), ("late", inference.required_late)]
    {
        if let Some(value) = tolerance.map(quote_duration) {
            output::print_status(format_args!(
                "Retries come {key}, as when a sender polls: {key} = {value}"
            ));
            document.set_value("timing", key, &value);
        }
    }
    inference.table.remarks.iter().for_each(output::print_status);
    output::print_line(document.into_contract_text(&inference.table.format_text())?)?;
    Ok(ExitCode::SUCCESS)
}

async fn observe_sender(
    args: &Args,
    contract: &mut Contract,
    document: &mut Document<'_>,
    daemon: &EmbeddedDaemon,
    clock: Option<&SenderClock>,
) -> anyhow::Result<Inference> {
    let verifier = daemon.connection.verifier();
    let deadline = Instant::now() + args.time_limit;
    // A sender that never retries is silent twice: during discovery, and during the recording.
    let quiet_period = match clock {
        Some(_) => args.quiet_period.unwrap_or(DEFAULT_VIRTUAL_QUIET_PERIOD),
        None => args.quiet_period.unwrap_or(DEFAULT_QUIET_PERIOD).min(args.time_limit / 3),
    };
    let _subreaper = Subreaper::new();
    let mut discovery = Discovery::new(verifier.clone(), clock, quiet_period);
    contract.timing.first_attempt = contract.timing.first_attempt.min(args.time_limit);
    if let Some(location) = discovery.locate_event_id(contract).await? {
        let location = event_id::format_location(&location);
        output::print_status(format_args!("Found the event id: event_id = {location}"));
        document.set_value("sender", "event_id", &location);
    }
    let _first_trigger = check_sending_process(clock, contract, daemon).await?;

    let hold_duration = clock.map_or(quiet_period, |_| quiet_period.min(MAX_VIRTUAL_HOLD_DURATION));
    let planner = Planner {
        has_fixed_url: contract.get_fixed_address().is_some(),
        has_job_limit: args.jobs.is_some(),
        // The margin lets a timeout that equals the quiet period expire.
        hang_duration: hold_duration + Duration::from_secs(2),
    };
    // A sender with one worker starts no event while a probe holds its request.
    contract.timing.first_attempt += planner.sum_hold_durations();
    let max_jobs = args.jobs.map_or(usize::MAX, |jobs| jobs.get().into());
    let limits = RecordingLimits { quiet_period, max_jobs, deadline };
    let recorder = Recorder::new(contract, verifier, clock, limits).await?;
    if let Some(clock) = clock {
        let inference = infer_on_virtual_clock(clock, &recorder, &planner, contract.timing);
        return clock.clock.run_while_advancing(inference).await;
    }
    let plan_probes = |recording: &_| planner.plan_further_probes(recording);
    let recording = recorder
        .record_events(planner.plan_initial_probes(), plan_probes, &ExpectedWaits::default())
        .await?;
    Ok(infer_policy(&recording, contract.timing.late)?)
}

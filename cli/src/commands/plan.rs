//! `hookproof plan`: prints the window in which each retry may arrive.

use std::{path::PathBuf, process::ExitCode};

use hookproof_proto::{
    Policy,
    policy::{PlannedRetry, Window},
    time, to_json,
};
use serde_json::json;

use crate::{
    config::contract::Contract,
    output::{self, OutputFlags},
};

/// A policy with unlimited attempts can have a plan with no end, so it is cut off here.
const MAX_UNLIMITED_RETRIES: usize = 100;

#[derive(clap::Args)]
pub struct Args {
    /// The contract file
    file: PathBuf,
    #[command(flatten)]
    output: OutputFlags,
}

pub fn print_plan(args: &Args) -> anyhow::Result<ExitCode> {
    let contract = Contract::from_file(&args.file)?;
    let mut verify_request = contract.apply_to_request(Default::default());
    // Files that differ only in spelling print the same plan.
    if let Some(declared) = &mut verify_request.policy
        && !declared.retry_on.is_empty()
    {
        declared.retry_on = contract.policy.retry_on.to_strings();
    }
    let Contract { policy, timing, .. } = contract;
    let mut retries = policy.plan_retries();
    let is_truncated = !policy.has_attempt_limit() && retries.len() > MAX_UNLIMITED_RETRIES;
    if is_truncated {
        retries.truncate(MAX_UNLIMITED_RETRIES);
    }
    if args.output.is_json() {
        let retries: Vec<_> = retries.iter().map(build_retry_json).collect();
        output::print_json(&json!({
            "policy": to_json(&policy.to_proto()),
            "retries": retries,
            "truncated": is_truncated,
            "verify": to_json(&verify_request),
        }))?;
    } else {
        let early = time::format(timing.early);
        let late = time::format(timing.late);
        let mut table = format_plan_table(&policy, &retries);
        if is_truncated {
            table += "\nFurther retries follow.";
        }
        output::print_line(format_args!(
            "{policy}\n\n{table}\n\nAn audit lets each retry come {early} early or {late} late."
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn build_retry_json(retry: &PlannedRetry) -> serde_json::Value {
    json!({
        "attempt": retry.attempt,
        "wait": build_window_json(retry.wait),
        "since_first": build_window_json(retry.since_first),
        "certain": retry.certain,
    })
}

fn build_window_json(window: Window) -> serde_json::Value {
    json!({ "min_seconds": window.min.as_secs_f64(), "max_seconds": window.max.as_secs_f64() })
}

fn format_plan_table(policy: &Policy, retries: &[PlannedRetry]) -> String {
    let is_scaled = policy.time_scale != 1.0;
    let mut column_names =
        vec!["attempt".into(), "wait before it".into(), "since the first".into()];
    if is_scaled {
        column_names.push("wait on the clock".into());
    }
    let mut rows = vec![column_names, vec!["1".into(), "-".into(), "-".into()]];
    for PlannedRetry { attempt, wait, since_first, certain } in retries {
        let mut row = vec![attempt.to_string(), wait.to_string(), since_first.to_string()];
        if is_scaled {
            let scaled_wait =
                Window { min: policy.scale_delay(wait.min), max: policy.scale_delay(wait.max) };
            row.push(scaled_wait.to_string());
        }
        if !certain {
            row.push("only if within max_age".into());
        }
        rows.push(row);
    }
    output::format_table(&rows)
}

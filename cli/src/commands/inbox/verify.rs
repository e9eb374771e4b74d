//! `hookproof inbox verify`: evaluates one event's attempts against a policy.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::ensure;
use hookproof_proto::{time, v1};
use hookproof_runtime::dial::VerifierClient;

use super::selector::InboxSelector;
use crate::{
    config::{contract::Contract, policy::PolicyOptions},
    exit_status::to_exit_code,
    output::OutputFlags,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    inbox: InboxSelector,
    /// The event to evaluate [default: the inbox's first]
    #[arg(long, value_name = "ID")]
    event_id: Option<String>,
    /// Take the policy and timing from this file [default: the followed sender's policy]
    #[arg(long, value_name = "FILE")]
    contract: Option<PathBuf>,
    /// Require only the given policy flags of the followed sender's delivery, and take the rest
    /// of the policy from it
    #[arg(long, conflicts_with = "contract")]
    expect_policy: bool,
    /// How long to wait for a verdict
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = time::parse)]
    timeout: Duration,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    policy: PolicyOptions,
}

pub async fn verify_event(mut verifier: VerifierClient, args: Args) -> anyhow::Result<ExitCode> {
    let mut request = v1::VerifyRequest {
        inbox: args.inbox.name,
        event_id: args.event_id.unwrap_or_default(),
        policy: args.policy.to_policy()?,
        timeout: Some(time::to_proto(args.timeout)),
        latest_run: true,
        ..Default::default()
    };
    if args.expect_policy {
        ensure!(
            request.policy.is_some(),
            "--expect-policy needs a policy flag, such as --max-attempts"
        );
        request.expect_policy = request.policy.take();
    }
    if let Some(path) = &args.contract {
        ensure!(request.policy.is_none(), "give the policy in --contract or in flags, not in both");
        request = Contract::from_file(path)?.apply_to_request(request);
    }
    let verdict = verifier.verify(request).await?.into_inner();
    args.output.print_message(&verdict, |verdict| verdict.report.trim_end().into())?;
    Ok(to_exit_code(verdict.passed, verdict.inconclusive))
}

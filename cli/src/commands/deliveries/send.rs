//! `hookproof send`: enqueues a delivery, and optionally waits for its outcome.

use std::{
    path::PathBuf,
    process::ExitCode,
    time::{Duration, SystemTime},
};

use anyhow::ensure;
use hookproof_proto::{
    text::escape_controls,
    time,
    v1::{self, watch_deliveries_response::Event},
};
use hookproof_runtime::{Connection, dial::SenderClient};

use super::get::{fetch_delivery, format_delivery};
use crate::{
    commands::connection::ConnectionFlags,
    config::{
        contract::Contract,
        policy::PolicyOptions,
        request::{HeaderFlags, PayloadFlags, parse_key_value},
        signing::SigningFlags,
    },
    output::{self, OutputFlags, format::format_attempt},
};

#[derive(clap::Args)]
pub struct Args {
    /// The receiver's URL
    url: String,
    /// The same id and URL are accepted only once [default: a new id]
    #[arg(long, value_name = "ID")]
    event_id: Option<String>,
    /// A label to find the delivery by
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    label: Vec<(String, String)>,
    /// Deliver in order with others that have this key and URL
    #[arg(long, value_name = "KEY")]
    ordering_key: Option<String>,
    /// Make the first attempt only after this long
    #[arg(long, value_name = "DURATION", value_parser = time::parse)]
    delay: Option<Duration>,
    /// Take the policy and the signing from this contract file
    #[arg(long, value_name = "FILE")]
    contract: Option<PathBuf>,
    /// Wait for the delivery's outcome, and exit with 1 unless it was delivered
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    payload: PayloadFlags,
    #[command(flatten)]
    headers: HeaderFlags,
    #[command(flatten)]
    policy: PolicyOptions,
    #[command(flatten)]
    signing: SigningFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

impl Args {
    fn build_request(&self) -> anyhow::Result<v1::EnqueueRequest> {
        let mut policy = self.policy.to_policy()?;
        let mut signing = self.signing.load_signing()?;
        if let Some(path) = &self.contract {
            ensure!(policy.is_none(), "give the policy in --contract or in flags, not in both");
            let contract = Contract::from_file(path)?;
            policy = Some(contract.declared_policy);
            signing = signing.or(contract.signing);
        }
        Ok(v1::EnqueueRequest {
            url: self.url.clone(),
            event_id: self.event_id.clone().unwrap_or_default(),
            payload: self.payload.read_payload()?,
            headers: self.headers.parse_headers()?,
            policy,
            signing,
            labels: self.label.iter().cloned().collect(),
            not_before: self.delay.map(|delay| (SystemTime::now() + delay).into()),
            ordering_key: self.ordering_key.clone().unwrap_or_default(),
        })
    }
}

pub async fn send_delivery(args: Args) -> anyhow::Result<ExitCode> {
    let request = args.build_request()?;
    let enqueue_and_print = async |connection: Connection| {
        let mut sender = connection.sender();
        let accepted = sender.enqueue(request).await?.into_inner();
        if !args.output.is_json() {
            let verb = if accepted.duplicate { "already had" } else { "accepted" };
            output::print_status(format_args!(
                "{verb} event {}",
                escape_controls(&accepted.event_id)
            ));
        }
        if !args.wait {
            args.output.print_message(&accepted, |accepted| accepted.delivery_id.clone())?;
            return Ok(ExitCode::SUCCESS);
        }
        let delivery = wait_for_outcome(&mut sender, accepted.delivery_id).await?;
        args.output.print_message(&delivery, format_delivery)?;
        Ok(u8::from(delivery.state() != v1::State::Delivered).into())
    };
    args.connection.call_sender(enqueue_and_print).await
}

async fn wait_for_outcome(sender: &mut SenderClient, id: String) -> anyhow::Result<v1::Delivery> {
    let filter = v1::DeliveryFilter { delivery_ids: vec![id.clone()], ..Default::default() };
    let request = v1::WatchDeliveriesRequest { filter: Some(filter), ..Default::default() };
    let mut events = sender.watch_deliveries(request).await?.into_inner();
    while let Some(event) = events.message().await? {
        match event.event {
            Some(Event::Attempt(attempt)) => output::print_status(format_attempt(&attempt)),
            Some(Event::Outcome(_)) => {
                // For a duplicate, this event may be the outcome of a run that was since replayed.
                let delivery = fetch_delivery(sender, &id, false).await?;
                if delivery.outcome.is_some() {
                    return Ok(delivery);
                }
            }
            _ => {}
        }
    }
    anyhow::bail!(
        "the sender stopped before the outcome; the delivery is stored, see `hookproof get {id}`"
    )
}

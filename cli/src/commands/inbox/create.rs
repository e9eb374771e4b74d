//! `hookproof inbox create`: creates an inbox and prints its URL.

use anyhow::ensure;
use hookproof_proto::v1::{self, locator::Place};
use hookproof_runtime::dial::VerifierClient;

use crate::{
    config::{
        request::parse_key_value,
        signing::SigningFlags,
        step::{STEP_HELP, parse_step},
    },
    output::OutputFlags,
};

#[derive(clap::Args)]
pub struct Args {
    /// The response to each attempt of an event; the last step repeats [default: 200, or forward
    /// with --forward-url]
    #[arg(value_name = "STEP", value_delimiter = ',', value_parser = parse_step, long_help = STEP_HELP)]
    script: Vec<v1::Step>,
    /// Part of the URL [default: a new name]
    #[arg(long)]
    name: Option<String>,
    /// The header that holds an event's id [default: the scheme's id or a provider's usual header,
    /// or else identical requests are one event]
    #[arg(long, value_name = "NAME", group = "event_id")]
    event_id_header: Option<String>,
    /// The JSON pointer to an event's id in the body, such as /id, or /events/*/id for batches
    #[arg(long, value_name = "POINTER", group = "event_id")]
    event_id_pointer: Option<String>,
    /// The form field that holds an event's id, such as id, or payload/id if the field holds JSON
    #[arg(long, value_name = "FIELD", group = "event_id")]
    event_id_form_field: Option<String>,
    /// The query parameter that holds an event's id
    #[arg(long, value_name = "NAME", group = "event_id")]
    event_id_query: Option<String>,
    /// Treat requests with the same path and query as one event, for a sender that sends no id
    #[arg(long, group = "event_id")]
    event_id_url: bool,
    /// Treat identical bodies as one event, for a sender that sends no id
    #[arg(long, group = "event_id")]
    body_hash: bool,
    /// Respond 200 to requests whose JSON body lacks this value, and do not evaluate them
    #[arg(long = "match", value_name = "POINTER=VALUE", value_parser = parse_key_value)]
    matching: Vec<(String, String)>,
    /// A JSON pointer to a value that may differ between retries, such as /attempt
    #[arg(long, value_name = "POINTER")]
    volatile: Vec<String>,
    /// The real receiver, for steps that forward
    #[arg(long, value_name = "URL")]
    forward_url: Option<String>,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    signing: SigningFlags,
}

pub async fn create_inbox(mut verifier: VerifierClient, args: Args) -> anyhow::Result<()> {
    let is_forward_url_used = args.script.is_empty() || args.script.iter().any(|step| step.forward);
    ensure!(
        args.forward_url.is_none() || is_forward_url_used,
        "--forward-url is set, but no step forwards; add one, as in `503 forward`, or give no steps"
    );
    let id_location = (args.event_id_header.map(Place::Header))
        .or(args.event_id_pointer.map(Place::JsonPointer))
        .or(args.event_id_form_field.map(Place::FormField))
        .or(args.event_id_query.map(Place::Query))
        .or(args.event_id_url.then_some(Place::Url(true)))
        .or(args.body_hash.then_some(Place::BodyHash(true)));
    let request = v1::CreateInboxRequest {
        name: args.name.unwrap_or_default(),
        script: args.script,
        event_id: id_location.map(|location| v1::Locator { place: Some(location) }),
        signing: args.signing.load_signing()?,
        forward_url: args.forward_url.unwrap_or_default(),
        r#match: args.matching.into_iter().collect(),
        volatile: args.volatile,
    };
    let inbox = verifier.create_inbox(request).await?.into_inner();
    Ok(args.output.print_message(&inbox, |inbox| inbox.url.clone())?)
}

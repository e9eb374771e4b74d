//! `hookproof endpoint`: manages a tenant's endpoints.

use std::{
    process::ExitCode,
    time::{Duration, SystemTime},
};

use hookproof_proto::{
    Policy,
    text::{escape_controls, format_count},
    time, v1,
};
use hookproof_runtime::{Connection, dial::EndpointClient};

use super::{connection::ConnectionFlags, progress::wait_with_progress};
use crate::{
    config::{
        filter::parse_time, policy::PolicyOptions, request::HeaderFlags, signing::SigningFlags,
        variables::read_env_secret,
    },
    output::{
        self, ListPrinter, OutputFlags,
        endpoint_health::{
            format_breaker, format_success_rate, list_health_rows, to_json_with_health,
        },
    },
};

const PAGE_SIZE: u32 = 1000;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: ConnectionFlags,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create an endpoint, or replace all of its settings except its secret
    Put(Box<PutArgs>),
    /// Show an endpoint's settings and health
    Get(TargetArgs),
    /// List a tenant's endpoints
    List {
        #[arg(long)]
        tenant: String,
        #[command(flatten)]
        output: OutputFlags,
    },
    /// Resume sending to an endpoint. `backfill` then sends the events that it missed
    Enable(TargetArgs),
    /// Stop sending to an endpoint. Its deliveries become dead letters
    Disable {
        /// Shown in each dead letter
        #[arg(long, default_value = "", hide_default_value = true)]
        reason: String,
        #[command(flatten)]
        target: TargetArgs,
    },
    /// Give an endpoint a new secret. Both secrets sign until the overlap ends
    #[command(alias = "rotate-secret")]
    Rotate(RotateArgs),
    /// Send an endpoint the stored events that match its types and that it missed, once each
    Backfill(BackfillArgs),
    /// Delete an endpoint and cancel its pending deliveries
    Delete(TargetArgs),
}

#[derive(clap::Args)]
struct TargetArgs {
    /// The endpoint's id
    id: String,
    #[arg(long)]
    tenant: String,
    #[command(flatten)]
    output: OutputFlags,
}

#[derive(clap::Args)]
struct RotateArgs {
    /// Read the new secret from this environment variable [default: generate one]
    #[arg(long, value_name = "NAME")]
    secret_env: Option<String>,
    /// How long the old secret still signs [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = time::parse)]
    overlap: Option<Duration>,
    #[command(flatten)]
    target: TargetArgs,
}

#[derive(clap::Args)]
struct BackfillArgs {
    /// Events published after this time (2030-01-31T12:00:00Z), or this long ago (2h)
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: SystemTime,
    /// Events published before this time, or this long ago [default: now]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    before: Option<SystemTime>,
    #[command(flatten)]
    target: TargetArgs,
}

#[derive(clap::Args)]
struct PutArgs {
    /// The receiver's URL
    url: String,
    #[arg(long)]
    tenant: String,
    /// Unique within the tenant [default: a new id]
    #[arg(long)]
    id: Option<String>,
    /// An exact type, or a prefix such as "invoice.*" [default: every type]
    #[arg(long = "event-type", value_name = "TYPE", value_delimiter = ',')]
    event_types: Vec<String>,
    /// Maximum attempts per second
    #[arg(long, value_name = "NUMBER")]
    rate_limit: Option<f64>,
    /// Maximum concurrent attempts
    #[arg(long, value_name = "COUNT")]
    max_in_flight: Option<u32>,
    /// Disable the endpoint after failing for this long with no success [default: 5d]
    #[arg(long, value_name = "DURATION", value_parser = time::parse)]
    disable_after: Option<Duration>,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    headers: HeaderFlags,
    #[command(flatten)]
    policy: PolicyOptions,
    #[command(flatten)]
    signing: SigningFlags,
}

impl PutArgs {
    fn build_endpoint(self) -> anyhow::Result<v1::Endpoint> {
        Ok(v1::Endpoint {
            tenant: self.tenant,
            id: self.id.unwrap_or_default(),
            url: self.url,
            event_types: self.event_types,
            headers: self.headers.parse_headers()?,
            policy: self.policy.to_policy()?,
            signing: self.signing.load_signing_with_optional_secret()?,
            rate_limit: self.rate_limit,
            max_in_flight: self.max_in_flight,
            disable_after: self.disable_after.map(time::to_proto),
            ..Default::default()
        })
    }
}

pub async fn manage_endpoints(args: Args) -> anyhow::Result<ExitCode> {
    let operation =
        async |connection: Connection| run_action(&mut connection.endpoints(), args.action).await;
    args.connection.call_sender(operation).await?;
    Ok(ExitCode::SUCCESS)
}

async fn run_action(client: &mut EndpointClient, action: Action) -> anyhow::Result<()> {
    match action {
        Action::Put(args) => {
            let output = args.output;
            put_endpoint(client, args.build_endpoint()?, output).await
        }
        Action::Get(target) => show_endpoint(client, target).await,
        Action::List { tenant, output } => list_endpoints(client, tenant, output).await,
        Action::Enable(target) => {
            let mut endpoint = fetch_endpoint(client, &target).await?;
            endpoint.disabled = false;
            put_endpoint(client, endpoint, target.output).await
        }
        Action::Disable { reason, target } => {
            let mut endpoint = fetch_endpoint(client, &target).await?;
            endpoint.disabled = true;
            endpoint.disabled_reason = reason;
            put_endpoint(client, endpoint, target.output).await
        }
        Action::Rotate(args) => rotate_secret(client, args).await,
        Action::Backfill(args) => backfill_endpoint(client, args).await,
        Action::Delete(target) => delete_endpoint(client, target).await,
    }
}

async fn fetch_endpoint(
    client: &mut EndpointClient,
    target: &TargetArgs,
) -> anyhow::Result<v1::Endpoint> {
    let request = v1::GetEndpointRequest { tenant: target.tenant.clone(), id: target.id.clone() };
    Ok(client.get_endpoint(request).await?.into_inner().endpoint.unwrap_or_default())
}

async fn show_endpoint(client: &mut EndpointClient, target: TargetArgs) -> anyhow::Result<()> {
    let request = v1::GetEndpointRequest { tenant: target.tenant, id: target.id };
    let response = client.get_endpoint(request).await?.into_inner();
    let (endpoint, health) =
        (response.endpoint.unwrap_or_default(), response.health.unwrap_or_default());
    if target.output.is_json() {
        return Ok(output::print_json(&to_json_with_health(&endpoint, &health))?);
    }
    Ok(output::print_line(format_endpoint(&endpoint, Some(&health)))?)
}

async fn put_endpoint(
    client: &mut EndpointClient,
    endpoint: v1::Endpoint,
    output: OutputFlags,
) -> anyhow::Result<()> {
    let request = v1::PutEndpointRequest { endpoint: Some(endpoint) };
    let response = client.put_endpoint(request).await?.into_inner();
    Ok(output.print_message(&response, |response| {
        let summary = response.endpoint.as_ref().map(|endpoint| format_endpoint(endpoint, None));
        let summary = summary.unwrap_or_default();
        match response.generated_secret.as_str() {
            "" => summary,
            secret => format!("{summary}\n\nIts secret, shown only this once:\n{secret}"),
        }
    })?)
}

async fn list_endpoints(
    client: &mut EndpointClient,
    tenant: String,
    output: OutputFlags,
) -> anyhow::Result<()> {
    let column_names =
        &["ENDPOINT", "URL", "EVENT TYPES", "STATE", "SUCCESS", "BACKLOG", "BREAKER"];
    let mut printer = ListPrinter::new(output, "endpoints", column_names);
    let mut request =
        v1::ListEndpointsRequest { tenant, page_size: PAGE_SIZE, page_token: String::new() };
    loop {
        let mut page = client.list_endpoints(request.clone()).await?.into_inner();
        let with_health = |endpoint: v1::Endpoint| {
            let health = page.health.remove(&endpoint.id).unwrap_or_default();
            (endpoint, health)
        };
        let items: Vec<_> = page.endpoints.into_iter().map(with_health).collect();
        printer.print_items(
            &items,
            |(endpoint, health)| to_json_with_health(endpoint, health),
            |(endpoint, health)| format_list_row(endpoint, health),
        )?;
        if page.next_page_token.is_empty() {
            return Ok(printer.finish_list()?);
        }
        request.page_token = page.next_page_token;
    }
}

async fn rotate_secret(client: &mut EndpointClient, args: RotateArgs) -> anyhow::Result<()> {
    let TargetArgs { id, tenant, output } = args.target;
    let secret = match &args.secret_env {
        Some(name) => read_env_secret(name).map_err(anyhow::Error::msg)?,
        None => String::new(),
    };
    let overlap = args.overlap.map(time::to_proto);
    let request = v1::RotateSecretRequest { tenant, id, secret, overlap };
    let response = client.rotate_secret(request).await?.into_inner();
    Ok(output.print_message(&response, |response| match response.generated_secret.as_str() {
        "" => "rotated".into(),
        secret => secret.into(),
    })?)
}

async fn backfill_endpoint(client: &mut EndpointClient, args: BackfillArgs) -> anyhow::Result<()> {
    let TargetArgs { id, tenant, output } = args.target;
    let request = v1::BackfillEndpointRequest {
        tenant,
        id,
        published_after: Some(args.since.into()),
        published_before: args.before.map(Into::into),
    };
    let response = wait_with_progress(client.backfill_endpoint(request)).await?;
    Ok(output.print_message(response.get_ref(), format_backfill)?)
}

fn format_backfill(response: &v1::BackfillEndpointResponse) -> String {
    let mut lines =
        vec![format!("backfilled {}", format_count(response.created + response.replayed, "event"))];
    if response.skipped_dead_letters > 0 {
        let dead_letters = format_count(response.skipped_dead_letters, "dead letter");
        lines.push(format!("skipped {dead_letters}, which `hookproof replay` can send again"));
    }
    if response.skipped_unsignable > 0 {
        let events = format_count(response.skipped_unsignable, "event");
        lines.push(format!(
            "skipped {events} whose id or payload the endpoint's scheme cannot sign"
        ));
    }
    lines.join("\n")
}

async fn delete_endpoint(client: &mut EndpointClient, target: TargetArgs) -> anyhow::Result<()> {
    let TargetArgs { id, tenant, output } = target;
    let text = format!("deleted {}", escape_controls(&id));
    let response = client.delete_endpoint(v1::DeleteEndpointRequest { tenant, id }).await?;
    Ok(output.print_message(response.get_ref(), |_| text)?)
}

fn format_list_row(endpoint: &v1::Endpoint, health: &v1::EndpointHealth) -> Vec<String> {
    let settings =
        [&endpoint.id, &endpoint.url, &format_event_types(endpoint), &format_state(endpoint)];
    let health =
        [format_success_rate(health), health.backlog.to_string(), format_breaker(health).into()];
    settings.map(|cell| escape_controls(cell)).into_iter().chain(health).collect()
}

fn format_endpoint(endpoint: &v1::Endpoint, health: Option<&v1::EndpointHealth>) -> String {
    let mut rows = Vec::new();
    let mut add_row =
        |name: &str, value: &str| rows.push(vec![name.into(), escape_controls(value)]);
    add_row("endpoint", &endpoint.id);
    add_row("tenant", &endpoint.tenant);
    add_row("url", &endpoint.url);
    add_row("state", &format_state(endpoint));
    add_row("event types", &format_event_types(endpoint));
    if !endpoint.headers.is_empty() {
        let header_names: Vec<_> = endpoint.headers.keys().map(String::as_str).collect();
        add_row("headers", &header_names.join(", "));
    }
    if let Some(signing) = &endpoint.signing {
        add_row("signing", &signing.scheme);
    }
    if let Some(Ok(policy)) = endpoint.policy.as_ref().map(Policy::new) {
        add_row("policy", &policy.to_string());
    }
    if let Some(rate_limit) = endpoint.rate_limit {
        add_row("rate limit", &format!("{rate_limit} a second"));
    }
    if let Some(max_in_flight) = endpoint.max_in_flight {
        add_row("max in flight", &max_in_flight.to_string());
    }
    add_row("disable after", &time::format(time::from_proto_or_zero(endpoint.disable_after)));
    for (name, value) in health.map(list_health_rows).unwrap_or_default() {
        add_row(name, &value);
    }
    output::format_table(&rows)
}

fn format_event_types(endpoint: &v1::Endpoint) -> String {
    if endpoint.event_types.is_empty() { "*".into() } else { endpoint.event_types.join(",") }
}

fn format_state(endpoint: &v1::Endpoint) -> String {
    if endpoint.disabled {
        format!("disabled: {}", endpoint.disabled_reason)
    } else {
        "enabled".into()
    }
}

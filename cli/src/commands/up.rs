//! `hookproof up`: runs both daemons on free ports, with a temporary store.

use std::{
    env,
    ffi::OsString,
    io::{self, IsTerminal},
    net::SocketAddr,
    os::unix::process::ExitStatusExt,
    process::ExitCode,
};

use hookproof_sender::Network;
use serde_json::json;
use tokio::process::Command;

use crate::{
    client::embedded::{self, DaemonPair, FREE_PORT},
    output,
    process::{
        blocked_signals::{self, BlockedSignals},
        signal_relay::SignalRelay,
        signals::to_exit_code,
    },
};

/// The exit statuses that shells use for a missing command, and for one that cannot be executed.
const NOT_FOUND: u8 = 127;
const NOT_EXECUTABLE: u8 = 126;

#[derive(clap::Args)]
pub struct Args {
    /// Run this command with HOOKPROOF_SENDER and HOOKPROOF_VERIFIER set, and exit with its status
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    /// Address of the sender's gRPC port
    #[arg(long, value_name = "ADDRESS", default_value_t = FREE_PORT)]
    sender_listen: SocketAddr,
    /// Address of the verifier's gRPC port
    #[arg(long, value_name = "ADDRESS", default_value_t = FREE_PORT)]
    verifier_listen: SocketAddr,
    /// Address of the webhook port
    #[arg(long, value_name = "ADDRESS", default_value_t = FREE_PORT)]
    http_listen: SocketAddr,
    /// Address of the live page
    #[arg(long, value_name = "ADDRESS", default_value_t = FREE_PORT)]
    page_listen: SocketAddr,
    /// Address of the sender's Prometheus metrics
    #[arg(long, value_name = "ADDRESS", default_value_t = FREE_PORT)]
    sender_metrics_listen: SocketAddr,
    /// Address of the verifier's Prometheus metrics
    #[arg(long, value_name = "ADDRESS", default_value_t = FREE_PORT)]
    verifier_metrics_listen: SocketAddr,
    /// The webhook port as senders reach it, through a tunnel or from another container
    #[arg(long, value_name = "URL")]
    public_url: Option<String>,
    /// Deliver to these addresses besides loopback and public ones: private or a CIDR range
    #[arg(long, value_name = "NETWORK", value_delimiter = ',')]
    allow_net: Vec<Network>,
    /// The daemons' log level: off, error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", env = "HOOKPROOF_LOG", default_value = "error")]
    log: String,
    /// Exit when standard input closes, as it does when the parent process exits
    #[arg(long, conflicts_with = "command")]
    until_stdin_closes: bool,
}

pub async fn run_daemons(args: Args) -> anyhow::Result<ExitCode> {
    let signals = BlockedSignals::block_all();
    let mut sender = embedded::build_sender_config();
    sender.listen = args.sender_listen;
    sender.allow_net.extend(args.allow_net);
    sender.daemon.log = Some(args.log.clone());
    sender.daemon.metrics_listen = Some(args.sender_metrics_listen);
    let mut verifier = embedded::build_verifier_config();
    verifier.listen = args.verifier_listen;
    verifier.http_listen = args.http_listen;
    verifier.page_listen = Some(args.page_listen);
    verifier.public_url = args.public_url;
    verifier.daemon.log = Some(args.log);
    verifier.daemon.metrics_listen = Some(args.verifier_metrics_listen);
    let mut daemons = DaemonPair::start(sender, verifier).await?;

    if let Some((program, arguments)) = args.command.split_first() {
        return supervise_child(Command::new(program).args(arguments), &mut daemons, &signals)
            .await;
    }
    print_addresses(&daemons)?;
    let mut stdin = tokio::io::stdin();
    let mut sink = tokio::io::sink();
    tokio::select! {
        error = daemons.wait_for_failure() => return Err(error.into()),
        result = wait_for_shutdown_signal(&signals) => result?,
        _ = tokio::io::copy(&mut stdin, &mut sink), if args.until_stdin_closes => {}
    }
    Ok(ExitCode::SUCCESS)
}

async fn wait_for_shutdown_signal(signals: &BlockedSignals) -> io::Result<()> {
    loop {
        match signals.wait_for_signal().await? {
            // A script's background jobs inherit an ignored SIGINT, which must still stop `up`.
            libc::SIGINT => return Ok(()),
            libc::SIGTSTP => signals.suspend_process(),
            signal if blocked_signals::is_terminating(signal) => return Ok(()),
            _ => {}
        }
    }
}

fn print_addresses(daemons: &DaemonPair) -> io::Result<()> {
    let sender = daemons.sender.get_addresses().grpc;
    let verifier = daemons.verifier.get_addresses();
    output::print_json(&json!({
        "sender": sender,
        "verifier": verifier.grpc,
        "http": verifier.http,
        "page": verifier.page,
        "sender_metrics": daemons.sender.get_addresses().metrics,
        "verifier_metrics": verifier.metrics,
    }))?;
    if io::stderr().is_terminal() {
        output::print_status(format_args!(
            "\nLive page: {}\nIn another shell:\n  export HOOKPROOF_SENDER={sender} \
             HOOKPROOF_VERIFIER={}\nCtrl-C stops both daemons and removes the store.",
            verifier.page.as_deref().unwrap_or_default(),
            verifier.grpc,
        ));
    }
    Ok(())
}

/// Points the command's OpenTelemetry SDK at the verifier, which relays spans to the user's own
/// collector. The protocol is left to the SDK, which may have only one exporter installed.
fn configure_trace_export(command: &mut Command, verifier: SocketAddr) {
    let endpoint = format!("http://{verifier}");
    command.env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", &endpoint);
    command.env("OTEL_EXPORTER_OTLP_TRACES_INSECURE", "true");
    for (name, default_value) in [
        // With no endpoint, an SDK delays its exit while it retries metrics and logs at port 4318.
        ("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint.as_str()),
        // The SDKs' default is 5,000 ms.
        ("OTEL_BSP_SCHEDULE_DELAY", "50"),
    ] {
        if env::var_os(name).is_none_or(|value| value.is_empty()) {
            command.env(name, default_value);
        }
    }
}

async fn supervise_child(
    command: &mut Command,
    daemons: &mut DaemonPair,
    signals: &BlockedSignals,
) -> anyhow::Result<ExitCode> {
    let verifier = daemons.verifier.get_addresses();
    command.env("HOOKPROOF_SENDER", daemons.sender.get_addresses().grpc.to_string());
    command.env("HOOKPROOF_VERIFIER", verifier.grpc.to_string());
    // These daemons do not use TLS, even if the shell is configured for other daemons that do.
    command.env_remove("HOOKPROOF_CA_FILE");
    if let Some(page) = &verifier.page {
        output::print_status(format_args!("Live page: {page}"));
        command.env("HOOKPROOF_PAGE", page);
    }
    for (name, address) in [
        ("HOOKPROOF_SENDER_METRICS", daemons.sender.get_addresses().metrics),
        ("HOOKPROOF_VERIFIER_METRICS", verifier.metrics),
    ] {
        command.envs(address.map(|address| (name, address.to_string())));
    }
    configure_trace_export(command, verifier.grpc);
    let relay = match SignalRelay::spawn_command(command, signals) {
        Ok(relay) => relay,
        Err(error) => {
            output::print_error(format_args!(
                "cannot run {:?}: {error}",
                command.as_std().get_program()
            ));
            let is_missing = error.kind() == io::ErrorKind::NotFound;
            return Ok(if is_missing { NOT_FOUND } else { NOT_EXECUTABLE }.into());
        }
    };
    let status = tokio::select! {
        status = relay.wait_for_exit() => status?,
        error = daemons.wait_for_failure() => return Err(error.into()),
    };
    Ok(match status.signal() {
        Some(signal) => to_exit_code(signal),
        None => (status.code().unwrap_or(1) as u8).into(),
    })
}

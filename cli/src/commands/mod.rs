//! Parses the command line, runs the subcommand, and converts its result to an exit status.

mod backup;
mod connection;
mod deliveries;
mod endpoint;
mod event;
mod inbox;
mod init;
#[cfg(test)]
mod parser_fuzz;
mod plan;
mod progress;
mod publish;
mod signature;
mod tenant;
mod trace;
mod up;
mod watch;

use std::{
    env,
    io::{self, Write},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use self::deliveries::{bulk, get, list, retry_now, send};
use crate::{
    audit, drill,
    exit_status::COULD_NOT_RUN,
    infer, output,
    process::{signals, supervisor},
    report,
};

/// The exit status that a shell reports for a program killed by SIGPIPE.
const BROKEN_PIPE: u8 = 141;

/// Proves that webhook code survives failure.
#[derive(Parser)]
#[command(name = "hookproof", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Check that a sender follows its declared retry policy
    Audit(audit::Args),
    /// Observe a sender, and print a contract that it meets
    Infer(infer::Args),
    /// Check that a receiver survives forgeries, duplicates, reordering and crashes
    Drill(drill::Args),
    /// Write a commented template for an audit or a drill
    Init(init::Args),
    /// Print the windows in which each retry of a contract may arrive
    Plan(plan::Args),
    /// Run both daemons, on free ports, with a temporary store
    Up(up::Args),
    /// Create, read, verify and export the verifier's inboxes
    Inbox(inbox::Args),
    /// Enqueue a webhook on the sender, and print the delivery's id
    Send(Box<send::Args>),
    /// Show a delivery and its attempts
    Get(get::Args),
    /// List deliveries, such as the dead letters
    List(list::Args),
    /// Stream the events of deliveries, or of an inbox
    Watch(watch::Args),
    /// Deliver dead letters again
    Replay(bulk::ReplayArgs),
    /// Skip a delivery's current wait
    RetryNow(retry_now::Args),
    /// Stop deliveries that have not ended
    Cancel(bulk::BulkArgs),
    /// Delete ended deliveries and their payloads
    Purge(bulk::BulkArgs),
    /// Manage a tenant's endpoints
    Endpoint(endpoint::Args),
    /// Send an event to each of a tenant's endpoints that subscribes to its type
    Publish(publish::Args),
    /// List and show a tenant's published events
    Event(event::Args),
    /// Delete a tenant
    Tenant(tenant::Args),
    /// Have a running sender write a consistent copy of its store
    Backup(backup::Args),
    /// Draw the trace of a delivery or an event
    Trace(trace::Args),
    /// Print the headers that sign a payload
    Sign(signature::SignArgs),
    /// Check a request's signature, and name the likely cause of a mismatch
    VerifySignature(signature::VerifyArgs),
    /// Print a new secret, or private key, for a signature scheme
    GenerateSecret(signature::GenerateSecretArgs),
    /// Print the public key that a receiver needs to verify a private key's signatures
    PublicKey(signature::PublicKeyArgs),
    /// Print a shell completion script
    Completions {
        #[arg(ignore_case = true)]
        shell: Shell,
    },
    #[command(name = supervisor::SUBCOMMAND_NAME, hide = true)]
    Supervisor { line: String },
}

impl Command {
    async fn run_subcommand(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Audit(args) => signals::run_until_signal(audit::run_command(args)).await,
            Self::Infer(args) => signals::run_until_signal(infer::run_command(args)).await,
            Self::Drill(args) => drill::run_command(args).await,
            Self::Init(args) => init::write_template(args),
            Self::Plan(args) => plan::print_plan(&args),
            Self::Up(args) => up::run_daemons(args).await,
            Self::Inbox(args) => inbox::manage_inboxes(args).await,
            Self::Send(args) => send::send_delivery(*args).await,
            Self::Get(args) => get::get_delivery(args).await,
            Self::List(args) => list::list_deliveries(args).await,
            Self::Watch(args) => watch::watch_events(args).await,
            Self::Replay(args) => bulk::replay_deliveries(args).await,
            Self::RetryNow(args) => retry_now::retry_delivery(args).await,
            Self::Cancel(args) => bulk::cancel_deliveries(args).await,
            Self::Purge(args) => bulk::purge_deliveries(args).await,
            Self::Endpoint(args) => endpoint::manage_endpoints(args).await,
            Self::Publish(args) => publish::publish_event(args).await,
            Self::Event(args) => event::read_events(args).await,
            Self::Tenant(args) => tenant::manage_tenants(args).await,
            Self::Backup(args) => backup::create_backup(args).await,
            Self::Trace(args) => trace::print_trace(args).await,
            Self::Sign(args) => signature::sign_payload(args),
            Self::VerifySignature(args) => signature::verify_signature(args),
            Self::GenerateSecret(args) => signature::generate_secret(args),
            Self::PublicKey(args) => signature::print_public_keys(args),
            Self::Completions { shell } => print_completions(shell),
            Self::Supervisor { line } => {
                signals::run_until_signal(supervisor::supervise_command(&line)).await
            }
        }
    }
}

fn print_completions(shell: Shell) -> anyhow::Result<ExitCode> {
    // The generator panics on a write error, such as a broken pipe, so it writes to a buffer.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "hookproof", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

/// The entry point of the `hookproof` binary.
pub fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| exit_with_usage(&error));
    match run_on_new_runtime(cli.command) {
        Ok(exit_code) => exit_code,
        Err(error) if is_broken_pipe(&error) => BROKEN_PIPE.into(),
        Err(error) => {
            output::print_error(format_args!("{error:#}"));
            COULD_NOT_RUN.into()
        }
    }
}

/// Prints `error` and exits. clap also returns the text of `--help` and `--version` as an error.
fn exit_with_usage(error: &clap::Error) -> ! {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    if error.use_stderr()
        && let Some((subcommand, arguments)) = arguments.split_first()
        && let Some(command) = ["audit", "drill"].into_iter().find(|name| subcommand == name)
    {
        // The full message quotes an argument, which may be a secret.
        let message = format!("invalid command line: {}", error.kind());
        if let Err(error) = report::report_usage_error(command, arguments, message) {
            output::print_error(format_args!("{error:#}"));
        }
    }
    error.exit()
}

fn run_on_new_runtime(command: Command) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(Box::pin(command.run_subcommand()));
    // A blocking read of standard input cannot be cancelled, and must not delay the exit.
    runtime.shutdown_background();
    result
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

#[test]
fn subcommands_have_no_conflicting_flags() {
    Cli::command().debug_assert();
}

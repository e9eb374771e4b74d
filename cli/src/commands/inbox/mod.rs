//! `hookproof inbox`: manages a verifier's inboxes.

mod attempts;
pub mod content;
mod create;
mod har;
mod list;
mod match_events;
mod resend;
pub mod selector;
mod verify;

use std::process::ExitCode;

use hookproof_proto::{text::format_count, v1};
use hookproof_runtime::{Connection, dial::VerifierClient};

use self::selector::InboxSelector;
use super::connection::ConnectionFlags;
use crate::output::{self, OutputFlags};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: ConnectionFlags,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create an inbox with scripted responses, and print its URL
    Create(Box<create::Args>),
    /// List the inboxes
    List(OutputFlags),
    /// List the requests that an inbox has recorded
    Attempts(attempts::Args),
    /// Evaluate one event's attempts against a policy
    Verify(Box<verify::Args>),
    /// Check that events with the given headers or JSON arrive, or how many do
    Match(Box<match_events::Args>),
    /// Print an inbox's requests as HAR, which browsers and HTTP tools open
    Export(har::Args),
    /// Send a recorded request again, to your own receiver
    Resend(Box<resend::Args>),
    /// Release the requests held at a barrier
    Release {
        #[command(flatten)]
        inbox: InboxSelector,
        /// The barrier's name in the script
        barrier: String,
    },
    /// Delete an inbox and its records
    Delete(InboxSelector),
}

pub async fn manage_inboxes(args: Args) -> anyhow::Result<ExitCode> {
    let operation =
        async |connection: Connection| run_action(connection.verifier(), args.action).await;
    args.connection.call_verifier(operation).await
}

async fn run_action(mut verifier: VerifierClient, action: Action) -> anyhow::Result<ExitCode> {
    match action {
        Action::Verify(args) => return verify::verify_event(verifier, *args).await,
        Action::Match(args) => return match_events::match_events(verifier, *args).await,
        Action::List(output) => list::list_inboxes(verifier, output).await?,
        Action::Resend(args) => return resend::resend_request(verifier, *args).await,
        Action::Create(args) => create::create_inbox(verifier, *args).await?,
        Action::Attempts(args) => attempts::list_attempts(verifier, args).await?,
        Action::Export(args) => har::export_attempts(verifier, args).await?,
        Action::Release { inbox, barrier } => {
            let request = v1::ReleaseRequest { inbox: inbox.name, barrier };
            let released_count = verifier.release(request).await?.get_ref().released;
            output::print_line(format_args!(
                "released {}",
                format_count(released_count, "request")
            ))?;
        }
        Action::Delete(inbox) => {
            verifier.delete_inbox(v1::DeleteInboxRequest { inbox: inbox.name }).await?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

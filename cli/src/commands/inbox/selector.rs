//! The arguments that select an inbox, or some of its recorded requests.

use hookproof_runtime::dial::VerifierClient;

use crate::client::attempt_pages::AttemptPages;

#[derive(clap::Args)]
pub struct InboxSelector {
    /// The inbox's name, or its URL
    #[arg(value_name = "INBOX", value_parser = parse_inbox_name)]
    pub name: String,
}

#[derive(clap::Args)]
pub struct AttemptSelector {
    #[command(flatten)]
    pub inbox: InboxSelector,
    /// Only this event
    #[arg(long, value_name = "ID")]
    event_id: Option<String>,
}

impl AttemptSelector {
    pub fn list_pages(&self, verifier: VerifierClient, whole_bodies: bool) -> AttemptPages {
        let event_id = self.event_id.as_deref().unwrap_or_default();
        AttemptPages::new(verifier, &self.inbox.name, event_id, whole_bodies)
    }
}

/// Accepts an inbox's name, or its URL, whose last path segment is the name.
pub fn parse_inbox_name(text: &str) -> Result<String, &'static str> {
    match text.trim_end_matches('/').rsplit('/').next() {
        None | Some("") => Err("give an inbox's name or URL"),
        Some(name) => Ok(name.into()),
    }
}

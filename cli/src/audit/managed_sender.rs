//! Runs the program of `[sender] start` for the duration of a command.

use anyhow::anyhow;
use hookproof_proto::v1;
use hookproof_runtime::dial::VerifierClient;

use super::scripted_inbox::FIXED_INBOX_NAME;
use crate::{
    config::contract::ExternalSender,
    process::managed::{ManagedProcess, ProcessError},
    report::{CheckStatus, ReportEntry},
};

/// Dropping it kills the sender. Create it before any `Subreaper`, which would otherwise kill it.
pub struct ManagedSender {
    /// `None` for the built-in sender.
    pub process: Option<ManagedProcess>,
}

impl ManagedSender {
    /// Returns when the sender is ready. Call it before the fixed inbox is created.
    pub async fn start_sender(
        sender: Option<&ExternalSender>,
        verifier: VerifierClient,
    ) -> anyhow::Result<Self> {
        let Some(sender) = sender else { return Ok(Self { process: None }) };
        let mut env = Vec::new();
        if sender.listen.is_some() {
            env.push(("HOOKPROOF_URL".into(), fetch_fixed_url(verifier).await?));
        }
        let process = ManagedProcess::start_program(sender.process.clone(), env, None)?;
        let readiness = process.wait_until_ready().await;
        let sender = Self { process: Some(process) };
        readiness.map_err(|error| sender.append_output_to_error(error.into()))?;
        Ok(sender)
    }

    /// Runs `task`, and fails as soon as the sender exits. Any error includes the sender's output.
    pub async fn run_while_alive<T>(
        &self,
        task: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let Some(process) = &self.process else { return task.await };
        process.run_while_alive(task).await.map_err(|error| self.append_output_to_error(error))
    }

    /// Appends the sender's output to the first failed check, since it is the same for all of them.
    pub fn append_output_to_failure(&self, entries: &mut [ReportEntry]) {
        if let Some(entry) = entries.iter_mut().find(|entry| entry.status == CheckStatus::Failed)
            && self.process.as_ref().is_some_and(ManagedProcess::has_output)
            && let Some(tail) = self.format_output_tail()
        {
            entry.append_output(&tail);
        }
    }

    fn append_output_to_error(&self, error: anyhow::Error) -> anyhow::Error {
        let has_output = matches!(error.downcast_ref(), Some(ProcessError::Exited { .. }));
        match self.format_output_tail() {
            Some(tail) if !has_output && !error.is::<tonic::Status>() => {
                anyhow!("{error:#}\n{tail}")
            }
            _ => error,
        }
    }

    fn format_output_tail(&self) -> Option<String> {
        self.process.as_ref()?.format_output_tail()
    }
}

/// Only CreateInbox reports a URL, which depends on the bound port, TLS and `--public-url`.
async fn fetch_fixed_url(mut verifier: VerifierClient) -> anyhow::Result<String> {
    let request = v1::CreateInboxRequest { name: FIXED_INBOX_NAME.into(), ..Default::default() };
    let inbox = verifier.create_inbox(request).await?.into_inner();
    verifier.delete_inbox(v1::DeleteInboxRequest { inbox: inbox.name }).await?;
    Ok(inbox.url)
}

//! Reads the receiver's state for one object, from a URL or a command.

use std::{cell::RefCell, collections::BTreeMap, path::Path, time::Duration};

use hookproof_proto::{error::format_chain, limits::MIB};
use hookproof_runtime::tls;
use reqwest::StatusCode;
use serde_json::Value;

use super::{
    database::effects::reader::DatabaseError,
    file::{Ids, ProbeSource, Template},
};
use crate::process::shell::CommandError;

const READ_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RESPONSE_BYTES: usize = 16 * MIB;
/// The shell uses the exit codes from 126 for "not executable", "not found" and "killed".
const MIN_SHELL_EXIT_CODE: i32 = 126;

#[derive(Debug, Clone, thiserror::Error)]
pub enum ProbeError {
    #[error("cannot read probe.url: {cause}; check that its server is running")]
    Unreachable { cause: String },
    #[error("probe.url answered {0}; it must return 2xx or 404")]
    UnexpectedStatus(StatusCode),
    #[error("probe.url returned more than 16 MiB; return only the state of this object")]
    ResponseTooLarge,
    #[error("the probe result is not JSON: {cause}")]
    InvalidJson { cause: String },
    #[error(transparent)]
    Command(CommandError),
    #[error(transparent)]
    Database(#[from] DatabaseError),
}

impl From<reqwest::Error> for ProbeError {
    fn from(error: reqwest::Error) -> Self {
        Self::Unreachable { cause: format_chain(&error.without_url()) }
    }
}

pub struct Probe<'a> {
    source: &'a ProbeSource,
    http_client: reqwest::Client,
    command_history: RefCell<CommandHistory>,
}

/// Commands such as `curl -f` and `cat` fail when the object does not exist. The exit code of the
/// last failure before the command's first success is therefore interpreted as "not found".
#[derive(Default)]
struct CommandHistory {
    has_succeeded: bool,
    not_found_error: Option<CommandError>,
}

impl<'a> Probe<'a> {
    pub fn new(source: &'a ProbeSource, ca_file: Option<&Path>) -> anyhow::Result<Self> {
        let tls_config = match source {
            ProbeSource::Url { url, .. }
                if url.render_sample().to_lowercase().starts_with("https") =>
            {
                tls::load_client_config(ca_file)?
            }
            ProbeSource::Url { .. } | ProbeSource::Command(_) | ProbeSource::Database => {
                tls::build_rootless_config()
            }
        };
        // An idle connection would block a single-threaded receiver from serving other clients.
        let http_client = tls::configure_http_client(tls_config)
            .pool_max_idle_per_host(0)
            .timeout(READ_TIMEOUT)
            .build()?;
        Ok(Self { source, http_client, command_history: RefCell::default() })
    }

    /// Returns null if the object does not exist.
    pub async fn read_state(&self, ids: &Ids) -> Result<Value, ProbeError> {
        let output = match self.source {
            ProbeSource::Url { url, headers } => self.fetch_url(url, headers, ids).await?,
            ProbeSource::Command(command) => {
                let result = command.run_to_completion(&ids.to_environment(), READ_TIMEOUT).await;
                self.command_history.borrow_mut().interpret_result(result)?.into_bytes()
            }
            ProbeSource::Database => unreachable!("`TestRun::read_state` reads the database"),
        };
        if output.trim_ascii().is_empty() {
            return Ok(Value::Null);
        }
        serde_json::from_slice(&output)
            .map_err(|error| ProbeError::InvalidJson { cause: error.to_string() })
    }

    /// Returns the error of a command that has never succeeded, and so may be broken.
    pub fn get_persistent_error(&self) -> Option<ProbeError> {
        let history = self.command_history.borrow();
        if history.has_succeeded {
            return None;
        }
        history.not_found_error.clone().map(ProbeError::Command)
    }

    /// Returns the response body, which is empty for a 404.
    async fn fetch_url(
        &self,
        url: &Template,
        headers: &BTreeMap<String, Template>,
        ids: &Ids,
    ) -> Result<Vec<u8>, ProbeError> {
        let mut request = self.http_client.get(url.render(ids));
        for (name, value) in headers {
            request = request.header(name, value.render(ids));
        }
        let mut response = request.send().await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(Vec::new());
        }
        if !response.status().is_success() {
            return Err(ProbeError::UnexpectedStatus(response.status()));
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            body.extend(chunk);
            if body.len() > MAX_RESPONSE_BYTES {
                return Err(ProbeError::ResponseTooLarge);
            }
        }
        Ok(body)
    }
}

impl CommandHistory {
    /// Returns the command's output, which is empty if its exit code means "not found".
    fn interpret_result(
        &mut self,
        result: Result<String, CommandError>,
    ) -> Result<String, ProbeError> {
        let error = match result {
            Ok(output) => {
                self.has_succeeded = true;
                return Ok(output);
            }
            Err(error) => error,
        };
        if let Some(exit_code) = get_exit_code(&error)
            && exit_code < MIN_SHELL_EXIT_CODE
        {
            if !self.has_succeeded {
                self.not_found_error = Some(error.clone());
            }
            if self.not_found_error.as_ref().and_then(get_exit_code) == Some(exit_code) {
                return Ok(String::new());
            }
        }
        Err(ProbeError::Command(error))
    }
}

fn get_exit_code(error: &CommandError) -> Option<i32> {
    let CommandError::Failed { status, .. } = error else { return None };
    status.code()
}

#[cfg(test)]
mod tests {
    use std::{os::unix::process::ExitStatusExt, process::ExitStatus};

    use super::*;

    fn exit_with_code(exit_code: i32) -> Result<String, CommandError> {
        let status = ExitStatus::from_raw(exit_code << 8);
        Err(CommandError::Failed { key: "probe.command".into(), status, output: String::new() })
    }

    #[test]
    fn only_an_exit_code_from_before_the_first_success_means_not_found() {
        let mut history = CommandHistory::default();
        assert!(history.interpret_result(exit_with_code(127)).is_err());
        assert_eq!(history.interpret_result(exit_with_code(22)).unwrap(), "");
        assert_eq!(history.interpret_result(Ok("{}".into())).unwrap(), "{}");
        assert!(history.interpret_result(exit_with_code(7)).is_err());
        assert_eq!(history.interpret_result(exit_with_code(22)).unwrap(), "");
    }
}

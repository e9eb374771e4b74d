//! Reads the sender's own records of how an event ended.

use std::time::{Duration, Instant};

use anyhow::bail;
use hookproof_proto::{text::quote_text, v1};
use hookproof_runtime::dial::SenderClient;
use tokio::time::sleep;

use crate::process::shell::{CommandError, UserCommand};

/// A sender must write a dead letter within this time of the end of its run.
const RECORD_TIMEOUT: Duration = Duration::from_secs(5);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, Default)]
pub struct OutcomeRecords {
    pub delivered_count: usize,
    pub dead_letter_count: usize,
    /// Set if the command exited with status 1, which means "not found" for `grep` and `cat`.
    pub command_error: Option<String>,
}

pub async fn query_builtin_sender(
    mut sender: SenderClient,
    event_id: &str,
) -> anyhow::Result<OutcomeRecords> {
    let filter = v1::DeliveryFilter { event_id: event_id.into(), ..Default::default() };
    let request = v1::ListDeliveriesRequest { filter: Some(filter), ..Default::default() };
    let deliveries = sender.list_deliveries(request).await?.into_inner().deliveries;
    let count_state =
        |state| deliveries.iter().filter(|delivery| delivery.state() == state).count();
    Ok(OutcomeRecords {
        delivered_count: count_state(v1::State::Delivered),
        dead_letter_count: count_state(v1::State::DeadLettered),
        command_error: None,
    })
}

/// Runs `command` until it prints a record or [`RECORD_TIMEOUT`] expires, and then once more, to
/// detect a duplicate record.
pub async fn poll_command(
    command: &UserCommand,
    env: &[(&str, &str)],
) -> anyhow::Result<OutcomeRecords> {
    let started_at = Instant::now();
    loop {
        let records = query_command(command, env).await?;
        let has_record = records.delivered_count + records.dead_letter_count > 0;
        let is_finished = has_record || started_at.elapsed() > RECORD_TIMEOUT;
        sleep(POLL_INTERVAL).await;
        if is_finished {
            return query_command(command, env).await;
        }
    }
}

pub async fn query_command(
    command: &UserCommand,
    env: &[(&str, &str)],
) -> anyhow::Result<OutcomeRecords> {
    match command.run_to_completion(env, COMMAND_TIMEOUT).await {
        Ok(stdout) => parse_records(&command.key, &stdout),
        Err(error @ CommandError::Failed { status, .. }) if status.code() == Some(1) => {
            Ok(OutcomeRecords { command_error: Some(error.to_string()), ..Default::default() })
        }
        Err(error) => Err(error.into()),
    }
}

fn parse_records(command_key: &str, stdout: &str) -> anyhow::Result<OutcomeRecords> {
    let mut records = OutcomeRecords::default();
    for line in stdout.lines().map(str::trim) {
        let state = v1::State::from_keyword(line);
        if state == Some(v1::State::Delivered) {
            records.delivered_count += 1;
        } else if state == Some(v1::State::DeadLettered) {
            records.dead_letter_count += 1;
        } else if !line.is_empty() && !line.eq_ignore_ascii_case("pending") {
            bail!(
                "{command_key} printed {}; it must print delivered, dead_lettered or pending, \
                 one line for each record",
                quote_text(line)
            );
        }
    }
    Ok(records)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parser_counts_records_and_rejects_unknown_states() {
        let stdout = "Dead-Lettered\n\n pending \ndelivered\ndead_lettered\n";
        let records = parse_records("sender.outcome", stdout).unwrap();
        assert_eq!((records.delivered_count, records.dead_letter_count), (1, 2));

        let error = parse_records("sender.outcome", "cancelled").unwrap_err();
        assert!(error.to_string().starts_with("sender.outcome printed \"cancelled\""), "{error}");
    }
}

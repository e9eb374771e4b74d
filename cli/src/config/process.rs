//! The keys of a managed process, which `[sender]` and `[receiver]` can share.

use std::time::Duration;

use hookproof_proto::text::quote_text;

use super::table::Table;
use crate::process::{managed::ProcessConfig, shell::UserCommand};

const DEFAULT_READINESS_TIMEOUT: Duration = Duration::from_mins(1);

/// `restart_hook` is the file's `hooks.restart`, which is equivalent to `restart` in `table`.
pub fn read_process_config(
    table: &mut Table<'_>,
    restart_hook: Option<UserCommand>,
) -> ProcessConfig {
    let start = table.get_command("start");
    let restart = table.get_command("restart");
    if restart.is_some() && restart_hook.is_some() {
        table.report_error("restart", "cannot be set together with hooks.restart; keep one");
    }
    let restart = restart.or(restart_hook);
    if let (Some(_), Some(restart)) = (&start, &restart) {
        let problem = format!(
            "cannot be set together with {}, which is for a program that runs elsewhere; keep one",
            restart.key
        );
        table.report_error("start", problem);
    }
    let readiness_check = table.get_command("readiness_check");
    let readiness_timeout =
        table.get_value("readiness_timeout").unwrap_or(DEFAULT_READINESS_TIMEOUT);
    let has_virtual_clock = table.convert_value("clock", parse_is_virtual).unwrap_or(false);
    if let (true, Some(restart)) = (has_virtual_clock, &restart) {
        let problem = format!(
            "\"virtual\" does not reach a program that {} starts elsewhere; use start",
            restart.key
        );
        table.report_error("clock", problem);
    }
    ProcessConfig { start, restart, readiness_check, readiness_timeout, has_virtual_clock }
}

fn parse_is_virtual(clock: String) -> Result<bool, String> {
    match &*clock.trim().to_lowercase() {
        "real" => Ok(false),
        "virtual" => Ok(true),
        _ => Err(format!("{} is not \"real\" or \"virtual\"", quote_text(&clock))),
    }
}

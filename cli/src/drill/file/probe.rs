//! The `[probe]` table.

use std::{collections::BTreeMap, time::Duration};

use super::{
    fields::{parse_url_template, read_headers, require_exactly_one, require_positive},
    template::Template,
};
use crate::{config::file::Table, process::shell::UserCommand};

/// Where the receiver's state is read.
pub enum ProbeSource {
    Url {
        url: Template,
        headers: BTreeMap<String, Template>,
    },
    Command(UserCommand),
    /// The effects that the drill has inferred from `[database]`.
    Database,
}

impl ProbeSource {
    /// Whether the probe may look up the state by event id instead of by object id.
    pub fn is_keyed_by_event(&self) -> bool {
        match self {
            Self::Url { url, .. } => url.has_event_id(),
            Self::Command(command) => !command.line.contains("HOOKPROOF_OBJECT_"),
            Self::Database => false,
        }
    }
}

#[derive(Clone, Copy)]
pub struct ProbeTiming {
    /// How long an expected state may take to appear.
    pub timeout: Duration,
    /// How long after it has appeared the state must still hold.
    pub settle: Duration,
}

impl Default for ProbeTiming {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(5), settle: Duration::from_millis(200) }
    }
}

pub fn read_probe(table: &mut Table<'_>) -> Option<(ProbeSource, ProbeTiming)> {
    let url = table.convert_value("url", parse_url_template);
    let command = table.get_command("command");
    require_exactly_one(table, "url", "command");
    let headers = read_headers(table, "headers");
    let defaults = ProbeTiming::default();
    let timing = ProbeTiming {
        timeout: table.convert_value("timeout", require_positive).unwrap_or(defaults.timeout),
        settle: table.get_value("settle").unwrap_or(defaults.settle),
    };
    let source = match url {
        Some(url) => ProbeSource::Url { url, headers },
        None => ProbeSource::Command(command?),
    };
    Some((source, timing))
}

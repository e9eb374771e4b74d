//! The contract file: a sender's declared behaviour, and the command that makes it send an event.

use std::{collections::BTreeMap, net::SocketAddr, path::Path, time::Duration};

use hookproof_proto::{
    Policy, Signer, ValidationError, headers,
    policy::{DEFAULT_EARLY_TOLERANCE, DEFAULT_LATE_TOLERANCE},
    retry_on::AttemptFailure,
    text::quote_text,
    time,
    v1::{self, locator::Place},
};
use serde_json::Value;

use crate::{
    config::{
        file::{self, Table},
        process::read_process_config,
    },
    process::{managed::ProcessConfig, masker::SecretMasker, shell::UserCommand},
};

const DEFAULT_FIRST_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(20);
const DEFAULT_QUIET_PERIOD: Duration = Duration::from_secs(10);
const DEFAULT_VIRTUAL_QUIET_PERIOD: Duration = Duration::from_hours(24);
/// BullMQ's defaults take up to a minute to detect the job of a crashed worker.
const DEFAULT_RECOVERY_TIMEOUT: Duration = Duration::from_secs(90);

pub struct Contract {
    pub policy: Policy,
    /// The fields that the file or its preset sets. `policy` also has the defaults, which the
    /// audit must not require of an external sender.
    pub declared_policy: v1::RetryPolicy,
    pub timing: Timing,
    pub signing: Option<v1::Signing>,
    /// `None` selects the built-in sender.
    pub sender: Option<ExternalSender>,
    pub masker: SecretMasker,
}

/// The `[timing]` table.
#[derive(Clone, Copy)]
pub struct Timing {
    /// How long before its window a retry may arrive.
    pub early: Duration,
    /// How long after its window a retry may arrive.
    pub late: Duration,
    /// The timeout from the start of a trigger to its event's first attempt.
    pub first_attempt: Duration,
    /// See [`Contract::get_quiet_period`].
    quiet: Option<Duration>,
    /// How long a restarted sender may take to resume an event that is due.
    pub recovery: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            early: DEFAULT_EARLY_TOLERANCE,
            late: DEFAULT_LATE_TOLERANCE,
            first_attempt: DEFAULT_FIRST_ATTEMPT_TIMEOUT,
            quiet: None,
            recovery: DEFAULT_RECOVERY_TIMEOUT,
        }
    }
}

/// The `[sender]` table.
pub struct ExternalSender {
    pub trigger: UserCommand,
    pub event_id: Option<Place>,
    /// JSON pointers, and the value that an audited event has at each.
    pub match_filter: BTreeMap<String, String>,
    /// JSON pointers to the values that may differ between the attempts of one event.
    pub volatile_pointers: Vec<String>,
    pub listen: Option<SocketAddr>,
    pub outcome: Option<UserCommand>,
    pub process: ProcessConfig,
    /// Whether the sender promises to survive a crash. It implies `start` or `restart`.
    pub is_durable: bool,
}

impl Contract {
    pub fn from_file(path: &Path) -> anyhow::Result<Self> {
        file::read_file(path, Self::from_table)
    }

    pub fn from_table(root: &mut Table<'_>) -> Option<Self> {
        let uses_builtin_sender = !root.has_key("sender");
        let declared_policy = root.read_table("policy", file::read_policy);
        let timing = root.read_table("timing", parse_timing).unwrap_or_default();
        let signing = root.read_table("signing", |table| {
            let signing = file::read_signing(table)?;
            if uses_builtin_sender {
                table.check_validation(Signer::for_sending(&signing))?;
            }
            Some(signing)
        });
        let sender = read_sender(root);
        if !root.has_key("policy") {
            root.report_error(
                "policy",
                "is required; `hookproof init audit` writes a starting file",
            );
        }
        // `file::policy` has already reported any error that these two conversions could return.
        let declared_policy = declared_policy?.expand_preset().ok()?.into_owned();
        let policy = Policy::new(&declared_policy).ok()?;
        Some(Self { policy, declared_policy, timing, signing, sender, masker: root.get_masker() })
    }

    /// Returns `None` if the contract has no `[signing]` table.
    pub fn build_signer(&self) -> Option<Signer> {
        let signing = self.signing.as_ref()?;
        Some(Signer::new(signing).expect("`file::signing` has validated the table"))
    }

    /// Returns where a request has its event id: at `sender.event_id`, or else where the signature
    /// scheme puts it, or else in the header that the built-in sender uses.
    pub fn get_event_id_location(&self) -> Place {
        let default_location = Place::Header(headers::EVENT_ID.to_string());
        let Some(sender) = &self.sender else { return default_location };
        if let Some(location) = &sender.event_id {
            return location.clone();
        }
        let Some(Signer { scheme, .. }) = self.build_signer() else { return default_location };
        match (scheme.id_header, scheme.id_pointer) {
            (Some(header), _) => Place::Header(header.to_string()),
            (None, Some(pointer)) => Place::JsonPointer(pointer.into()),
            (None, None) => default_location,
        }
    }

    /// Whether one request can carry several events.
    pub fn has_batches(&self) -> bool {
        matches!(
            self.get_event_id_location(),
            Place::JsonPointer(path) | Place::FormField(path) if path.split('/').any(|token| token == "*")
        )
    }

    /// Whether concurrent scenarios could share a request, which can have only one response.
    pub fn has_shared_batches(&self) -> bool {
        self.has_batches() && self.get_fixed_address().is_some()
    }

    /// Sets the policy and the tolerances of `request` to those of the contract.
    pub fn apply_to_request(&self, request: v1::VerifyRequest) -> v1::VerifyRequest {
        v1::VerifyRequest {
            policy: Some(self.declared_policy.clone()),
            early_tolerance: Some(time::to_proto(self.timing.early)),
            late_tolerance: Some(time::to_proto(self.timing.late)),
            ..request
        }
    }

    /// Whether the contract specifies which statuses are retried. The default of `retry_on`
    /// describes only the built-in sender.
    pub fn has_declared_statuses(&self) -> bool {
        self.sender.is_none() || !self.declared_policy.retry_on.is_empty()
    }

    /// Lists the declared `retry_on` entries, with the `!` of an exclusion removed.
    pub fn list_retry_on_names(&self) -> impl Iterator<Item = &str> {
        let entries = self.declared_policy.retry_on.iter();
        entries.map(|entry| entry.trim().trim_start_matches('!').trim())
    }

    /// Whether `retry_on` specifies what follows `failure`, which is not a status.
    pub fn is_named_in_retry_on(&self, failure: AttemptFailure) -> bool {
        let failure_name = failure.to_string();
        self.list_retry_on_names().any(|name| {
            name.eq_ignore_ascii_case("any") || name.eq_ignore_ascii_case(&failure_name)
        })
    }

    /// Whether all events are known to share a URL or workers, through which one can disturb another.
    pub fn has_shared_resources(&self) -> bool {
        self.sender
            .as_ref()
            .is_some_and(|sender| sender.listen.is_some() || sender.process.start.is_some())
    }

    pub fn has_virtual_clock(&self) -> bool {
        self.sender.as_ref().is_some_and(|sender| sender.process.has_virtual_clock)
    }

    /// Returns how long the audit listens for another attempt after the sender should have given up.
    pub fn get_quiet_period(&self) -> Duration {
        self.timing.quiet.unwrap_or(match self.has_virtual_clock() {
            true => DEFAULT_VIRTUAL_QUIET_PERIOD,
            false => DEFAULT_QUIET_PERIOD,
        })
    }

    /// Returns the address of a sender whose URL is fixed in its own configuration.
    pub fn get_fixed_address(&self) -> Option<SocketAddr> {
        self.sender.as_ref()?.listen
    }
}

fn parse_timing(table: &mut Table<'_>) -> Option<Timing> {
    let defaults = Timing::default();
    Some(Timing {
        early: table.get_value("early").unwrap_or(defaults.early),
        late: table.get_value("late").unwrap_or(defaults.late),
        first_attempt: table.get_value("first_attempt").unwrap_or(defaults.first_attempt),
        quiet: table.get_value("quiet"),
        recovery: table.get_value("recovery").unwrap_or(defaults.recovery),
    })
}

/// Reads the tables `[sender]` and `[hooks]`.
pub fn read_sender(root: &mut Table<'_>) -> Option<ExternalSender> {
    let restart_hook = root.read_table("hooks", |table| table.get_command("restart"));
    if restart_hook.is_some() && !root.has_key("sender") {
        root.report_error("hooks.restart", "requires a [sender] table");
    }
    root.read_table("sender", |table| parse_sender(table, restart_hook))
}

fn parse_sender(
    table: &mut Table<'_>,
    restart_hook: Option<UserCommand>,
) -> Option<ExternalSender> {
    let trigger = table.get_command("trigger");
    if !table.has_key("trigger") {
        let problem = "is required; give a command that makes the sender send one event";
        table.report_error("trigger", problem);
    }
    let event_id = table.read_table("event_id", parse_event_id_location);
    let match_filter = table.convert_value("match", parse_match_filter).unwrap_or_default();
    let volatile_pointers = table
        .convert_value("volatile", |pointers: Vec<String>| {
            pointers.into_iter().map(validate_pointer).collect()
        })
        .unwrap_or_default();
    let listen = table.convert_value("listen", parse_listen_address);
    let outcome = table.get_command("outcome");
    let process = read_process_config(table, restart_hook);
    let is_durable = table.get_value("durable").unwrap_or(false);
    if is_durable && process.start.is_none() && process.restart.is_none() {
        let problem =
            "requires start or restart, because the audit must kill the sender to test it";
        table.report_error("durable", problem);
    }
    // Every key is read before a missing trigger returns, so that all errors are reported at once.
    Some(ExternalSender {
        trigger: trigger?,
        event_id,
        match_filter,
        volatile_pointers,
        listen,
        outcome,
        process,
        is_durable,
    })
}

fn parse_event_id_location(table: &mut Table<'_>) -> Option<Place> {
    let mut locations = Vec::new();
    locations.extend(table.convert_value("header", parse_header_location));
    locations.extend(table.convert_value("json_pointer", validate_pointer).map(Place::JsonPointer));
    locations.extend(table.convert_value("form_field", validate_name).map(Place::FormField));
    locations.extend(table.convert_value("query", validate_name).map(Place::Query));
    if table.get_value("url") == Some(true) {
        locations.push(Place::Url(true));
    }
    if table.get_value("body_hash") == Some(true) {
        locations.push(Place::BodyHash(true));
    }
    if locations.len() != 1 {
        let problem = "give exactly one of header, json_pointer, form_field, query, url = true and body_hash = true";
        return table.check_validation(Err(ValidationError::new("", problem)));
    }
    locations.pop()
}

fn parse_header_location(name: String) -> Result<Place, String> {
    let name = headers::parse_name("", name.trim()).map_err(|error| error.problem)?;
    Ok(Place::Header(name.to_string()))
}

/// The verifier compares a string by its content, and any other value by its JSON text.
fn parse_match_filter(
    entries: BTreeMap<String, Value>,
) -> Result<BTreeMap<String, String>, String> {
    let mut filter = BTreeMap::new();
    for (pointer, value) in entries {
        let expected = if let Value::String(text) = value { text } else { value.to_string() };
        filter.insert(validate_pointer(pointer)?, expected);
    }
    Ok(filter)
}

fn parse_listen_address(address: String) -> Result<SocketAddr, String> {
    let numeric_address = address.trim().to_ascii_lowercase().replace("localhost:", "127.0.0.1:");
    numeric_address
        .parse()
        .map_err(|_| format!("{} is not an address such as 127.0.0.1:9000", quote_text(&address)))
}

fn validate_name(name: String) -> Result<String, String> {
    if name.is_empty() || name.starts_with('/') {
        return Err(format!(r#"{} does not start with a name, such as "id""#, quote_text(&name)));
    }
    Ok(name)
}

fn validate_pointer(pointer: String) -> Result<String, String> {
    if pointer.starts_with('/') {
        return Ok(pointer);
    }
    Err(format!(
        r#"{} is not a JSON pointer, which starts with a slash, as in "/id""#,
        quote_text(&pointer)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_contract(text: &str) -> Contract {
        file::parse_text(Path::new("contract.toml"), text, Contract::from_table).unwrap()
    }

    #[test]
    fn event_id_location_prefers_the_sender_table_and_then_the_scheme() {
        let get_location =
            |tables: &str| parse_contract(&format!("[policy]\n{tables}")).get_event_id_location();
        let signing = "[signing]\nscheme = 'stripe'\nsecrets = ['whsec_test']";
        let sender = "[sender]\ntrigger = 'true'";
        assert_eq!(get_location(signing), Place::Header("x-event-id".into()));
        assert_eq!(get_location(sender), Place::Header("x-event-id".into()));
        assert_eq!(get_location(&format!("{signing}\n{sender}")), Place::JsonPointer("/id".into()));
        assert_eq!(
            get_location(&format!("{signing}\n{sender}\nevent_id = {{ body_hash = true }}")),
            Place::BodyHash(true)
        );
    }

    #[test]
    fn external_sender_has_declared_statuses_only_from_the_file_or_a_preset() {
        let has_statuses = |policy: &str| {
            parse_contract(&format!("[policy]\n{policy}\n[sender]\ntrigger = 'true'"))
                .has_declared_statuses()
        };
        assert!(!has_statuses(""));
        assert!(has_statuses("retry_on = [503]"));
        assert!(has_statuses("preset = 'svix'"));
    }
}

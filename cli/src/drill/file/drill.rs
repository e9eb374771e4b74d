//! The top-level table of a drill file.

use std::{path::PathBuf, time::Duration};

use hookproof_proto::{Signer, v1};
use url::Url;

use super::{
    case::Case,
    database::{DatabaseConfig, read_database},
    event::Event,
    fields::{parse_url_template, require_positive},
    hooks::Hooks,
    probe::{ProbeSource, ProbeTiming, read_probe},
    provider::Provider,
    template::Template,
};
use crate::{
    config::{
        file::{self, Table},
        process::read_process_config,
        variables::resolve_secrets,
    },
    drill::profile::find_profile,
    process::{managed::ProcessConfig, masker::SecretMasker},
};

const MAX_EVENT_COUNT: usize = 50;
const MIN_HOOK_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Drill {
    pub url: Template,
    pub ca_file: Option<PathBuf>,
    pub ack_deadline: Option<Duration>,
    pub signing: v1::Signing,
    pub signer: Signer,
    pub retired_secrets: Vec<String>,
    pub provider: Provider,
    pub masker: SecretMasker,
    /// The events of one object, oldest first. Never empty.
    pub events: Vec<Event>,
    pub probe: Option<ProbeSource>,
    pub probe_timing: ProbeTiming,
    pub hooks: Hooks,
    /// The `[receiver]` table. Its `restart` has been moved to `hooks`.
    pub receiver: Option<ProcessConfig>,
    pub database: Option<DatabaseConfig>,
    pub cases: Vec<Case>,
}

/// The `[signing]` table.
struct SigningConfig {
    signing: v1::Signing,
    signer: Signer,
    retired_secrets: Vec<String>,
}

impl Drill {
    /// `check_names` are the names of the built-in checks, which no case may use.
    /// `url_flag` replaces the file's `url`.
    pub fn from_table(
        table: &mut Table<'_>,
        mut check_names: Vec<String>,
        url_flag: Option<Template>,
    ) -> Option<Self> {
        for key in ["url", "signing", "events"] {
            if !table.has_key(key) && (key != "url" || url_flag.is_none()) {
                table.report_error(key, "is required");
            }
        }
        let file_url = match url_flag {
            Some(_) => table.get_value("url").and_then(|text| parse_url_template(text).ok()),
            None => table.convert_value("url", parse_url_template),
        };
        let ca_file =
            table.get_value::<String>("ca_file").map(|name| table.get_directory().join(name));
        let ack_deadline = table.convert_value("ack_deadline", require_positive);
        let signing = table.read_table("signing", read_signing);
        let (mut probe, probe_timing) = table.read_table("probe", read_probe).unzip();
        // A probe that the receiver itself serves must read the instance that gets the events.
        if let (Some(old_url), Some(new_url), Some(ProbeSource::Url { url, .. })) =
            (&file_url, &url_flag, &mut probe)
        {
            url.replace_origin(&format_url_origin(old_url), &format_url_origin(new_url));
        }
        let url = url_flag.or(file_url);

        let scheme = signing.as_ref().map(|config| &config.signer.scheme);
        let profile = find_profile(scheme.map_or("", |scheme| scheme.name));
        let mut provider = Provider::from_profile(profile);
        table.read_table("provider", |provider_table| {
            provider.read_overrides(provider_table);
            Some(())
        });
        let id_pointer = provider.event_id_pointer.as_deref().or_else(|| scheme?.id_pointer);
        let database = table.read_table("database", read_database);
        let inferred_probe = table.has_key("database").then_some(ProbeSource::Database);
        let mut event_count = 0;
        let events = table.read_tables("events", |event_table| {
            event_count += 1;
            let event = Event::from_table(event_table, event_count, &provider)?;
            if let Some(probe) = probe.as_ref().or(inferred_probe.as_ref()) {
                event.validate_placeholders(event_table, url.as_ref()?, probe, id_pointer);
            }
            Some(event)
        });
        if table.has_key("events") && !(1..=MAX_EVENT_COUNT).contains(&event_count) {
            table.report_error(
                "events",
                format!("has {event_count} events; give 1 to {MAX_EVENT_COUNT}"),
            );
        }

        let hooks = table.read_table("hooks", |hooks_table| Some(Hooks::from_table(hooks_table)));
        let mut hooks = hooks.unwrap_or_default();
        let receiver = table.read_table("receiver", |receiver_table| {
            let mut config = read_process_config(receiver_table, hooks.restart.take());
            if config.has_virtual_clock
                && !receiver_table.has_key("start")
                && config.restart.is_none()
            {
                receiver_table.report_error(
                    "clock",
                    "\"virtual\" reaches only a receiver that the drill starts; set start",
                );
            }
            hooks.restart = config.restart.take();
            Some(config)
        });
        let has_virtual_clock = receiver.as_ref().is_some_and(|config| config.has_virtual_clock);
        if table.has_key("database")
            && receiver.as_ref().is_none_or(|config| config.start.is_none())
        {
            table.report_error("database", "requires start in [receiver], which gives the receiver the URL of the drill's proxy");
        }
        if table.has_key("database")
            && receiver.as_ref().is_some_and(|config| config.has_virtual_clock)
        {
            table.report_error("database", "cannot be set together with the virtual clock, which does not reach a server that is already running; use two files");
        }
        let cases = table.read_tables("cases", |case_table| {
            Case::from_table(
                case_table,
                &mut check_names,
                event_count,
                &provider,
                has_virtual_clock,
            )
        });
        let SigningConfig { signing, signer, retired_secrets } = signing?;
        Some(Self {
            url: url?,
            ca_file,
            ack_deadline: ack_deadline.or(profile.timeout),
            provider,
            masker: table.get_masker(),
            signing,
            signer,
            retired_secrets,
            events,
            probe,
            probe_timing: probe_timing.unwrap_or_default(),
            hooks,
            receiver,
            database,
            cases,
        })
    }

    /// Returns the receiver's URL with sample ids. Its origin never depends on the ids.
    pub fn get_sample_url(&self) -> Url {
        self.url.render_sample().parse().expect("parse_url_template has validated the URL")
    }

    /// Returns the origin of the receiver's URL. The rest of the URL may contain a secret.
    pub fn format_origin(&self) -> String {
        format_url_origin(&self.url)
    }

    /// Returns the host and the port of the receiver's URL.
    pub fn format_authority(&self) -> String {
        let url = self.get_sample_url();
        let port = url.port_or_known_default().unwrap_or_default();
        format!("{}:{port}", url.host_str().unwrap_or_default())
    }

    pub fn has_managed_receiver(&self) -> bool {
        self.receiver.as_ref().is_some_and(|config| config.start.is_some())
    }

    pub fn has_virtual_clock(&self) -> bool {
        self.receiver.as_ref().is_some_and(|config| config.has_virtual_clock)
    }

    pub fn get_hook_timeout(&self) -> Duration {
        MIN_HOOK_TIMEOUT.max(self.probe_timing.timeout)
    }
}

fn format_url_origin(url: &Template) -> String {
    let url: Url = url.render_sample().parse().expect("parse_url_template has validated the URL");
    url.origin().ascii_serialization()
}

fn read_signing(table: &mut Table<'_>) -> Option<SigningConfig> {
    let signing = file::read_signing(table);
    let retired_secrets: Vec<String> =
        table.convert_value("retired_secrets", resolve_secrets).unwrap_or_default();
    table.register_secrets(&retired_secrets);
    let mut signing = signing?;
    let signer = table.check_validation(Signer::for_sending(&signing))?;
    if signing.secrets.is_empty() {
        // Every request names its secret. The `none` scheme ignores this one.
        signing.secrets.push(signer.scheme.generate_secret());
    }
    for (index, secret) in retired_secrets.iter().enumerate() {
        let field = format!("retired_secrets[{index}]");
        let retired_signing = v1::Signing { secrets: vec![secret.clone()], ..signing.clone() };
        if let Err(error) = Signer::for_sending(&retired_signing) {
            table.report_error(&field, error.problem);
        } else if signing.secrets.contains(secret) {
            table.report_error(&field, "is also in secrets; a secret is either current or retired");
        }
    }
    Some(SigningConfig { signing, signer, retired_secrets })
}

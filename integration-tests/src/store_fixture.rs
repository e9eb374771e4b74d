//! What the generator of the store fixtures and the upgrade tests share.
//! `fixtures/stores/README.md` describes the fixtures.

use std::{collections::BTreeMap, fs, io, path::Path};

use bytes::Bytes;
use hookproof_proto::{get_descriptor, to_json, v1};
use prost::Name;
use prost_reflect::DynamicMessage;
use serde_json::{Value, json};

use crate::sender::{SenderFixture, filter_by_label, filter_by_state};

/// The origin of the fixtures' URLs. Nothing can listen on port 0, so requests reach only the
/// receiver that the sender has as its `--proxy`.
pub const ORIGIN: &str = "http://127.0.0.1:0";
pub const TENANTS: [&str; 2] = ["acme", "globex"];
/// The event id of the delivery that was in flight when the sender was killed.
pub const IN_FLIGHT_EVENT_ID: &str = "in-flight";
/// Stands for the large payload in a recording, to keep the file small.
pub const LARGE_PAYLOAD_PLACEHOLDER: &str = "LARGE_PAYLOAD";

const RECORDING_FILE: &str = "recording.jsonl";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FixtureKind {
    SledStopped,
    SledKilled,
    SledEncrypted,
    Backup,
    Postgres,
}

impl FixtureKind {
    pub const ALL: [Self; 5] =
        [Self::SledStopped, Self::SledKilled, Self::SledEncrypted, Self::Backup, Self::Postgres];

    pub fn get_directory_name(self) -> &'static str {
        match self {
            Self::SledStopped => "sled-stopped",
            Self::SledKilled => "sled-killed",
            Self::SledEncrypted => "sled-encrypted",
            Self::Backup => "backup",
            Self::Postgres => "postgres",
        }
    }
}

/// Builds the flags for the sender of the fixture in `directory`.
pub fn build_sender_flags(kind: FixtureKind, directory: &Path, receiver_url: &str) -> Vec<String> {
    let proxy_url = receiver_url.trim_end_matches("/hook");
    let mut flags = vec![format!("--proxy={proxy_url}"), "--allow-net=127.0.0.1/32".into()];
    if kind == FixtureKind::SledEncrypted {
        flags.push(format!("--secret-key-file={}", directory.join("test-key").display()));
    }
    flags
}

/// Compressible text that is stored in many segments, and bypassed the write-ahead log in format 1.
/// The committed fixtures contain these bytes, so they must not change.
pub fn generate_large_payload() -> Bytes {
    let build_line = |number| format!("{number:04} {}\n", "payload ".repeat(125));
    (0..270).map(build_line).collect::<String>().into()
}

/// Replaces [`LARGE_PAYLOAD_PLACEHOLDER`] with the payload that it stands for.
pub fn expand_payload(payload: &Bytes) -> Bytes {
    if payload == LARGE_PAYLOAD_PLACEHOLDER { generate_large_payload() } else { payload.clone() }
}

/// API messages in named sections. On disk, each line is `{"SECTION": MESSAGE}`.
#[derive(Default)]
pub struct Recording {
    sections: BTreeMap<String, Vec<Value>>,
}

impl Recording {
    pub fn read_from(directory: &Path) -> anyhow::Result<Self> {
        let mut recording = Self::default();
        for line in fs::read_to_string(directory.join(RECORDING_FILE))?.lines() {
            for (section, message) in serde_json::from_str::<BTreeMap<String, Value>>(line)? {
                recording.sections.entry(section).or_default().push(message);
            }
        }
        Ok(recording)
    }

    pub fn write_to(&self, directory: &Path) -> io::Result<()> {
        let mut text = String::new();
        for (section, messages) in &self.sections {
            for message in messages {
                text += &format!("{}\n", json!({ section: message }));
            }
        }
        fs::write(directory.join(RECORDING_FILE), text)
    }

    pub fn add_message(&mut self, section: &str, message: &impl Name) {
        self.sections.entry(section.into()).or_default().push(to_json(message));
    }

    /// Panics if `section` is missing, so that no test can pass by iterating over nothing.
    pub fn list_messages<M: Name + Default>(&self, section: &str) -> Vec<M> {
        let parse_message = |json: &Value| {
            let message = DynamicMessage::deserialize(get_descriptor::<M>(), json);
            message.expect("the JSON is valid").transcode_to().expect("the types match")
        };
        self.sections[section].iter().map(parse_message).collect()
    }

    /// Records the responses of every read RPC, except for the delivery [`IN_FLIGHT_EVENT_ID`].
    pub async fn add_store_contents(&mut self, sender: &SenderFixture) {
        let mut event_count = 0;
        for listed in sender.list_deliveries(None).await {
            if listed.event_id == IN_FLIGHT_EVENT_ID {
                continue;
            }
            let mut delivery = sender.get_delivery(&listed.id).await;
            // Each replay adds two events: the previous run's outcome, and the replay itself.
            event_count += 1 + delivery.attempts.len() + 2 * delivery.replays.len();
            event_count += usize::from(delivery.outcome.is_some());
            if delivery.payload == generate_large_payload() {
                delivery.payload = LARGE_PAYLOAD_PLACEHOLDER.into();
            }
            self.add_message("list", &listed);
            self.add_message("get", &delivery);
        }
        for (section, filter) in [
            ("list_scheduled", filter_by_state(v1::State::Scheduled)),
            ("list_dead_lettered", filter_by_state(v1::State::DeadLettered)),
            ("list_by_label", filter_by_label("team", "payments")),
        ] {
            for delivery in sender.list_deliveries(filter).await {
                self.add_message(section, &delivery);
            }
        }
        let mut stream = sender.watch_deliveries(None, "").await;
        for _ in 0..event_count {
            self.add_message("watch", &stream.read_event().await);
        }
        for tenant in TENANTS {
            let request = v1::ListEndpointsRequest { tenant: tenant.into(), ..Default::default() };
            let page = sender.endpoints.clone().list_endpoints(request).await;
            for listed in page.expect("ListEndpoints succeeds").into_inner().endpoints {
                let endpoint = sender.get_endpoint(tenant, &listed.id).await;
                self.add_message("list_endpoints", &listed);
                self.add_message("get_endpoint", &endpoint.expect("GetEndpoint succeeds"));
            }
        }
    }
}

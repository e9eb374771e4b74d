//! Key files, and deliveries whose every secret part can be searched for in the stored bytes.

use std::{collections::BTreeSet, fs};

use hookproof_proto::v1;
use memchr::memmem;
use tempfile::TempDir;

use super::{
    fixture::SenderFixture,
    messages::{build_policy, build_request},
    storage::Storage,
};
use crate::{
    postgres::get_program_path,
    receiver::{Receiver, build_response},
    signing::build_signing,
    timing::wait_until,
};

/// Key files that are named by a letter.
pub struct KeyFiles(TempDir);

impl Default for KeyFiles {
    fn default() -> Self {
        Self(TempDir::new().expect("the temporary directory is writable"))
    }
}

impl KeyFiles {
    /// The first of `names` is the key, and the others are previous keys.
    pub fn build_flags(&self, names: &str) -> Vec<String> {
        let build_flag = |(index, name): (usize, char)| {
            let path = self.0.path().join(name.to_string());
            if !path.exists() {
                fs::write(&path, name.to_string().repeat(32)).expect("the directory is writable");
            }
            let prefix = if index == 0 { "" } else { "previous-" };
            format!("--{prefix}secret-key-file={}", path.display())
        };
        names.chars().enumerate().map(build_flag).collect()
    }

    /// Starts a sender that has the keys `names` and a metrics port.
    pub async fn start_sender(&self, storage: &Storage, names: &str) -> SenderFixture {
        let flags = self.build_flags(names);
        let flags = flags.iter().map(String::as_str).chain([super::METRICS_FLAG]);
        SenderFixture::with_storage(storage.clone(), &Vec::from_iter(flags)).await
    }
}

impl SenderFixture {
    pub async fn wait_for_key_rotation(&self) {
        wait_until("the key rotation to finish", async || {
            self.scrape_gauge("key_rotation_pending").await == 0.0
        })
        .await;
    }
}

/// The parts of a delivery or an endpoint that must be encrypted.
pub const MARKED_PARTS: [&str; 12] = [
    "payload",
    "header",
    "query",
    "label",
    "event id",
    "signing secret",
    "response body",
    "response header",
    "replay reason",
    "endpoint header",
    "published payload",
    "unmatched payload",
];

/// A random text for each of `MARKED_PARTS`. It has no repetition, so LZ4 stores its first
/// occurrence in a block as it is.
pub struct Markers {
    texts: [String; MARKED_PARTS.len()],
    receiver: Receiver,
}

impl Markers {
    pub fn generate() -> Self {
        let texts: [String; _] =
            MARKED_PARTS.map(|_| (0..24).map(|_| fastrand::alphanumeric()).collect());
        let [body, header] = [6, 7].map(|index| texts[index].clone());
        let receiver = Receiver::new(move |_| {
            let mut response = build_response(400).map(|_| body.clone());
            response.headers_mut().insert("x-marker", header.parse().expect("it is ASCII"));
            std::future::ready(response)
        });
        Self { texts, receiver }
    }

    /// Stores every marker, and returns the resulting deliveries, which have ended.
    pub async fn write_to(&self, sender: &SenderFixture) -> Vec<v1::Delivery> {
        let [payload, header, query, label, event_id, secret, _, _, reason, rest @ ..] =
            self.texts.clone();
        let [endpoint_header, published_payload, unmatched_payload] = rest;
        let url = &self.receiver.url;
        let id = sender
            .enqueue(v1::EnqueueRequest {
                payload: payload.into(),
                headers: [("authorization".into(), header)].into(),
                labels: [("label".into(), label)].into(),
                event_id,
                signing: Some(build_signing("github", &secret)),
                ..build_request(&format!("{url}?{query}"), build_policy(1, 1))
            })
            .await;
        sender.wait_for_outcome(&id).await;
        let filter = super::filter_by_id(&id);
        let replay =
            v1::ReplayRequest { filter, operator: "on-call".into(), reason, ..Default::default() };
        sender.client.clone().replay(replay).await.expect("Replay succeeds");

        let tenant = format!("tenant{}", fastrand::u32(..));
        let publish_event = async |payload: String| {
            let (tenant, event_type, payload) = (tenant.clone(), "type".into(), payload.into());
            let request = v1::PublishRequest { tenant, event_type, payload, ..Default::default() };
            sender.publish_event(request).await;
        };
        publish_event(unmatched_payload).await;
        let endpoint = v1::Endpoint {
            tenant: tenant.clone(),
            url: url.clone(),
            headers: [("x-key".into(), endpoint_header)].into(),
            ..Default::default()
        };
        sender.put_endpoint(endpoint).await.expect("PutEndpoint succeeds");
        publish_event(published_payload).await;
        let published = sender.list_deliveries(super::filter_by_label("tenant", &tenant)).await;
        let mut deliveries = Vec::new();
        for id in [&id, &published[0].id] {
            sender.wait_for_outcome(id).await;
            deliveries.push(sender.get_delivery(id).await);
        }
        deliveries
    }

    /// Returns the parts whose marker is in `bytes`, as it is or in hexadecimal.
    pub fn find_parts_in(&self, bytes: &[u8]) -> BTreeSet<&'static str> {
        // A marker can straddle two segments, but one of its halves then does not.
        let is_present = |text: &str| {
            let halves = [&text[..12], &text[12..]].into_iter();
            let mut needles = halves.flat_map(|half| [half.into(), hex::encode(half)]);
            needles.any(|needle| memmem::find(bytes, needle.as_bytes()).is_some())
        };
        let parts = MARKED_PARTS.into_iter().zip(&self.texts);
        parts.filter(|(_, text)| is_present(text)).map(|(part, _)| part).collect()
    }
}

impl Storage {
    /// Returns the content of every file in the data directory, or the output of `pg_dump`.
    pub async fn read_stored_bytes(&self) -> Vec<u8> {
        let url = match self {
            Self::Sled(..) => return self.read_files("").into_values().flatten().collect(),
            Self::Postgres(url) => url,
        };
        let schema = url.rsplit_once("search_path%3D").map_or("public", |(_, schema)| schema);
        let mut command = tokio::process::Command::new(get_program_path("pg_dump"));
        let output = command.args(["--schema", schema, url]).output().await;
        let output = output.expect("pg_dump is installed");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }
}

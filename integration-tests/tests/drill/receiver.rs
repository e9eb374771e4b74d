//! A subscription webhook receiver with selectable styles, some correct and some buggy.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    fs,
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use hookproof_proto::{
    Signer,
    signing::to_unix_seconds,
    v1::{self, SignatureCheck},
};
use http::{Request, Response, request::Parts};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::mpsc, time::sleep};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Style {
    /// Acknowledges first, and applies events on one slow background worker.
    Background,
    /// Responds 409 to an update whose subscription does not exist yet.
    DefersEarlyUpdates,
    /// Responds 503 or 429 to the first request with each event id, authentic or not.
    ShedsLoad,
    /// Responds 422 to an event with an unknown field.
    StrictSchema,
    /// Responds 200 to a body that is not JSON.
    KeepsBadJson,
    /// Reads the status from the provider's file, and not from the event.
    FetchesCurrent,
    /// Skips the welcome email if the subscription already has a newer version.
    SkipsStaleWelcome,
    /// Adds a timestamp and a global event count to the probe response.
    NoisyProbe,
    /// Accepts future timestamps, as the SDKs of Stripe, Slack and Paddle do.
    AcceptsFuture,
    NoSignatureCheck,
    NoDeduplication,
    NoVersionGuard,
    TrustsIdHeader,
    ConflictOnRepeat,
    /// Acknowledges each event without applying it.
    DoesNothing,
}

#[derive(Default)]
struct State {
    shed_ids: HashSet<String>,
    claimed_ids: HashSet<String>,
    subscriptions: HashMap<String, Value>,
}

pub struct Receiver {
    signer: Signer,
    styles: Vec<Style>,
    /// Contains `OBJECT.json` for command probes, and the provider's `OBJECT.status`.
    directory: PathBuf,
    state: Mutex<State>,
    queue: mpsc::UnboundedSender<Value>,
}

impl Receiver {
    /// Serves until the test's runtime ends.
    pub async fn start(signing: &v1::Signing, styles: &[Style], directory: PathBuf) -> SocketAddr {
        let (queue, mut jobs) = mpsc::unbounded_channel();
        let signer = Signer::new(signing).unwrap();
        let state = Mutex::default();
        let receiver = Arc::new(Self { signer, styles: styles.into(), directory, state, queue });
        let worker = receiver.clone();
        tokio::spawn(async move {
            while let Some(event) = jobs.recv().await {
                sleep(Duration::from_millis(40)).await;
                worker.apply_event(&mut worker.state.lock().unwrap(), &event);
            }
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let receiver = receiver.clone();
                let service = service_fn(move |request| receiver.clone().handle_request(request));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            }
        });
        address
    }

    fn has_style(&self, style: Style) -> bool {
        self.styles.contains(&style)
    }

    async fn handle_request(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Full<Bytes>>, Infallible> {
        let (head, body) = request.into_parts();
        let body = body.collect().await.unwrap_or_default().to_bytes();
        let (status, text) = match head.uri.path().strip_prefix("/state/") {
            Some(id) => {
                self.read_probe_state(id).map_or((404, String::new()), |state| (200, state))
            }
            None => (self.handle_webhook(&head, &body), "not JSON".into()),
        };
        Ok(Response::builder().status(status).body(text.into()).unwrap())
    }

    fn read_probe_state(&self, id: &str) -> Option<String> {
        let state = self.state.lock().unwrap();
        let mut response = state.subscriptions.get(id).cloned();
        if self.has_style(Style::NoisyProbe) {
            let response = response.get_or_insert(json!({}));
            response["now"] = to_unix_seconds(SystemTime::now()).into();
            response["all_events"] = state.claimed_ids.len().into();
        }
        response.map(|response| response.to_string())
    }

    fn is_authentic(&self, head: &Parts, body: &[u8]) -> bool {
        let url = format!("http://{}{}", head.headers["host"].to_str().unwrap(), head.uri);
        let result = self.signer.verify_request(Some(&url), &head.headers, body, SystemTime::now());
        result.err().is_none_or(|rejection| {
            let is_in_future = rejection.check == SignatureCheck::OutsideTolerance
                && rejection.detail.contains("ahead");
            self.has_style(Style::NoSignatureCheck)
                || is_in_future && self.has_style(Style::AcceptsFuture)
        })
    }

    fn handle_webhook(&self, head: &Parts, body: &[u8]) -> u16 {
        let state = &mut *self.state.lock().unwrap();
        let header_id = head.headers.get("x-event-id").map_or("", |id| id.to_str().unwrap());
        if self.has_style(Style::ShedsLoad) && state.shed_ids.insert(header_id.into()) {
            return [503, 429][state.shed_ids.len() % 2];
        } else if !self.is_authentic(head, body) {
            return 401;
        }
        let Ok(event) = serde_json::from_slice::<Value>(body) else {
            return if self.has_style(Style::KeepsBadJson) { 200 } else { 400 };
        };
        let Some(object) = event["data"]["id"].as_str() else { return 202 };
        let is_early_update =
            event["type"] == "updated" && !state.subscriptions.contains_key(object);
        let id = event["id"].as_str().filter(|_| !self.has_style(Style::TrustsIdHeader));
        if self.has_style(Style::StrictSchema) && event.as_object().unwrap().len() != 3 {
            return 422;
        } else if is_early_update && self.has_style(Style::DefersEarlyUpdates) {
            return 409;
        } else if !state.claimed_ids.insert(id.unwrap_or(header_id).into())
            && !self.has_style(Style::NoDeduplication)
        {
            return if self.has_style(Style::ConflictOnRepeat) { 409 } else { 200 };
        } else if self.has_style(Style::Background) {
            self.queue.send(event).unwrap();
        } else if !self.has_style(Style::DoesNothing) {
            self.apply_event(state, &event);
        }
        if matches!(self.signer.scheme.name, "paddle" | "mailgun") { 200 } else { 204 }
    }

    fn apply_event(&self, state: &mut State, event: &Value) {
        let data = &event["data"];
        let id = event["data"]["id"].as_str().unwrap();
        let stored = state.subscriptions.entry(id.into()).or_insert(json!({ "emails": 0 }));
        let is_newer = data["version"].as_u64() > stored["version"].as_u64();
        if self.has_style(Style::FetchesCurrent) {
            let current = fs::read_to_string(self.directory.join(format!("{id}.status"))).unwrap();
            stored["status"] = current.trim().into();
        } else if is_newer || self.has_style(Style::NoVersionGuard) {
            stored["status"] = data["status"].clone();
            stored["version"] = data["version"].clone();
        }
        if event["type"] == "created" && (is_newer || !self.has_style(Style::SkipsStaleWelcome)) {
            stored["emails"] = (stored["emails"].as_u64().unwrap() + 1).into();
        }
        fs::write(self.directory.join("next"), stored.to_string()).unwrap();
        fs::rename(self.directory.join("next"), self.directory.join(format!("{id}.json"))).unwrap();
    }
}

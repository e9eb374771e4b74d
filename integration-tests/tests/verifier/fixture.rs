//! A verifier process, with helpers for its inboxes and event streams.

use std::time::Duration;

use hookproof_integration_tests::{Process, build_verifier_command, from_millis, with_timeout};
use hookproof_proto::v1::{self, watch_response::Event};
use hookproof_runtime::{dial::VerifierClient, tls};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tonic::{Status, Streaming};

pub struct VerifierFixture {
    pub process: Process,
}

#[derive(Clone)]
pub struct Inbox {
    pub name: String,
    pub url: String,
    pub client: VerifierClient,
    pub http: reqwest::Client,
}

pub fn build_status_step(status: u32) -> v1::Step {
    v1::Step { status, ..Default::default() }
}

pub fn build_fault_step(fault: v1::Fault) -> v1::Step {
    v1::Step { fault: fault.into(), ..Default::default() }
}

pub fn build_barrier_step(name: &str) -> v1::Step {
    v1::Step { barrier: name.into(), ..Default::default() }
}

/// Builds a policy with a constant delay and no jitter.
pub fn build_declared_policy(max_attempts: u32, delay_ms: u64) -> v1::RetryPolicy {
    let schedule = from_millis(delay_ms).into_iter().collect();
    v1::RetryPolicy { max_attempts: Some(max_attempts), schedule, ..Default::default() }
}

pub fn configure_http_client() -> reqwest::ClientBuilder {
    tls::configure_http_client(tls::build_rootless_config())
}

pub fn list_rules(verdict: &v1::VerifyResponse) -> Vec<&str> {
    verdict.findings.iter().map(|finding| finding.rule.as_str()).collect()
}

pub fn to_duration(value: Option<prost_types::Duration>) -> Duration {
    value.expect("the duration is set").try_into().unwrap()
}

impl VerifierFixture {
    pub async fn start(flags: &[&str]) -> Self {
        Self { process: Process::start(build_verifier_command().args(flags)).await }
    }

    pub fn connect_client(&self) -> VerifierClient {
        self.process.connect().verifier()
    }

    pub async fn try_create_inbox(&self, request: v1::CreateInboxRequest) -> Result<Inbox, Status> {
        let mut client = self.connect_client();
        let v1::CreateInboxResponse { name, url } =
            client.create_inbox(request).await?.into_inner();
        Ok(Inbox { name, url, client, http: configure_http_client().build().unwrap() })
    }

    pub async fn create_inbox(&self, script: impl Into<Vec<v1::Step>>) -> Inbox {
        let request = v1::CreateInboxRequest { script: script.into(), ..Default::default() };
        self.try_create_inbox(request).await.unwrap()
    }
}

impl Inbox {
    pub fn build_post(&self, event_id: &str) -> reqwest::RequestBuilder {
        self.http.post(&self.url).header("x-event-id", event_id).body("{}")
    }

    pub async fn post_event(&self, event_id: &str) -> u16 {
        fetch_status(self.build_post(event_id)).await
    }

    /// Opens a connection and writes `request`, with `PATH` replaced by the inbox's path.
    pub async fn send_raw(&self, request: &str) -> TcpStream {
        let url: reqwest::Url = self.url.parse().unwrap();
        let mut socket = TcpStream::connect(url.authority()).await.unwrap();
        socket.write_all(request.replace("PATH", url.path()).as_bytes()).await.unwrap();
        socket
    }

    pub async fn send_raw_post(&self, event_id: &str) -> TcpStream {
        let head = "POST PATH HTTP/1.1\r\nhost: x\r\ncontent-length: 2";
        self.send_raw(&format!("{head}\r\nx-event-id: {event_id}\r\n\r\n{{}}")).await
    }

    pub fn build_list_request(&self, event_id: &str) -> v1::ListAttemptsRequest {
        let inbox = self.name.clone();
        let event_id = event_id.into();
        v1::ListAttemptsRequest { inbox, event_id, ..Default::default() }
    }

    pub async fn try_list_attempts(
        &self,
        request: v1::ListAttemptsRequest,
    ) -> Result<v1::ListAttemptsResponse, Status> {
        Ok(self.client.clone().list_attempts(request).await?.into_inner())
    }

    pub async fn list_attempts(&self, event_id: &str) -> Vec<v1::ReceivedAttempt> {
        self.try_list_attempts(self.build_list_request(event_id)).await.unwrap().attempts
    }

    pub async fn try_watch_events(
        &self,
        event_id: &str,
        after_cursor: &str,
    ) -> Result<EventStream, Status> {
        let inbox = self.name.clone();
        let event_id = event_id.into();
        let request = v1::WatchRequest {
            inbox,
            event_id,
            after_cursor: after_cursor.into(),
            ..Default::default()
        };
        Ok(EventStream(self.client.clone().watch(request).await?.into_inner()))
    }

    pub async fn watch_events(&self, event_id: &str) -> EventStream {
        self.try_watch_events(event_id, "").await.unwrap()
    }

    pub async fn set_script(&self, event_id: &str, script: impl Into<Vec<v1::Step>>) {
        let inbox = self.name.clone();
        let event_id = event_id.into();
        let request = v1::SetScriptRequest { inbox, event_id, script: script.into(), once: false };
        self.client.clone().set_script(request).await.unwrap();
    }

    pub async fn release_barrier(&self, barrier: &str) -> u32 {
        let request = v1::ReleaseRequest { inbox: self.name.clone(), barrier: barrier.into() };
        self.client.clone().release(request).await.unwrap().into_inner().released
    }

    pub async fn report_outcome(&self, event_id: &str, state: v1::State) {
        let outcome = Some(v1::Outcome { state: state.into(), ..Default::default() });
        let inbox = self.name.clone();
        let event_id = event_id.into();
        let request = v1::ReportOutcomeRequest { inbox, event_id, outcome };
        self.client.clone().report_outcome(request).await.unwrap();
    }

    /// Builds a request whose tolerance and timeout a loaded machine does not exceed.
    pub fn build_verify_request(
        &self,
        event_id: &str,
        policy: Option<v1::RetryPolicy>,
    ) -> v1::VerifyRequest {
        v1::VerifyRequest {
            inbox: self.name.clone(),
            event_id: event_id.into(),
            policy,
            late_tolerance: from_millis(60_000),
            timeout: from_millis(100_000),
            ..Default::default()
        }
    }

    pub async fn try_verify(
        &self,
        request: v1::VerifyRequest,
    ) -> Result<v1::VerifyResponse, Status> {
        Ok(with_timeout("the verdict", self.client.clone().verify(request)).await?.into_inner())
    }

    pub async fn verify(&self, request: v1::VerifyRequest) -> v1::VerifyResponse {
        self.try_verify(request).await.unwrap()
    }
}

pub async fn fetch_status(request: reqwest::RequestBuilder) -> u16 {
    with_timeout("the response", request.send()).await.unwrap().status().as_u16()
}

/// Reads until the received text contains `expected`.
pub async fn read_until(socket: &mut TcpStream, expected: &str) -> String {
    let mut bytes = Vec::new();
    while !String::from_utf8_lossy(&bytes).contains(expected) {
        let count = with_timeout(expected, socket.read_buf(&mut bytes)).await.unwrap();
        assert!(count > 0, "the connection closed after {:?}", String::from_utf8_lossy(&bytes));
    }
    String::from_utf8_lossy(&bytes).into()
}

pub async fn read_to_end(socket: &mut TcpStream) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    with_timeout("the connection to close", socket.read_to_end(&mut bytes)).await?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

#[derive(Debug)]
pub struct EventStream(Streaming<v1::WatchResponse>);

impl EventStream {
    pub async fn try_read_event(&mut self) -> Result<Option<v1::WatchResponse>, Status> {
        with_timeout("the next event", self.0.message()).await
    }

    pub async fn read_event(&mut self) -> v1::WatchResponse {
        self.try_read_event().await.unwrap().expect("the stream is open")
    }

    pub async fn wait_for_attempt(&mut self) -> v1::ReceivedAttempt {
        loop {
            if let Some(Event::Attempt(attempt)) = self.read_event().await.event {
                return attempt;
            }
        }
    }

    pub async fn wait_for_answer(&mut self) -> v1::Answer {
        loop {
            if let Some(Event::Answered(answer)) = self.read_event().await.event {
                return answer;
            }
        }
    }

    /// Returns the next outcome and its cursor.
    pub async fn try_wait_for_outcome(&mut self) -> Result<(v1::Outcome, String), Status> {
        loop {
            let message = self.try_read_event().await?.expect("the stream is open");
            if let Some(Event::Outcome(outcome)) = message.event {
                return Ok((outcome, message.cursor));
            }
        }
    }

    pub async fn wait_for_outcome(&mut self) -> (v1::Outcome, String) {
        self.try_wait_for_outcome().await.unwrap()
    }

    /// Formats each of the next `count` events as a short summary, such as `a attempt 1`.
    pub async fn read_event_summaries(&mut self, count: usize) -> Vec<String> {
        let mut summaries = Vec::new();
        for _ in 0..count {
            let message = self.read_event().await;
            summaries.push(match message.event.unwrap() {
                Event::Attempt(attempt) => {
                    format!("{} attempt {}", message.event_id, attempt.number)
                }
                Event::Answered(answer) => {
                    format!("{} answered {}", message.event_id, answer.status)
                }
                Event::Outcome(outcome) => {
                    format!("{} {}", message.event_id, outcome.state().to_keyword())
                }
            });
        }
        summaries
    }
}

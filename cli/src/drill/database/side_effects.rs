//! The server at `HOOKPROOF_SIDE_EFFECTS_URL`, which stands in for mail and other APIs.

use std::{collections::HashSet, io, sync::Arc, time::Instant};

use bytes::Bytes;
use hookproof_proto::limits::MIB;
use http::{Request, Response, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::TcpStream;

use super::{
    monitor::{LogEntry, Monitor, Outcome},
    object_ids::ObjectIds,
    statement::Statement,
};

const MAX_BODY_BYTES: usize = 16 * MIB;

pub struct SideEffects {
    monitor: Arc<Monitor>,
    /// The calls that took effect: those with no idempotency key, and the first with each key.
    calls: Mutex<Vec<Arc<Statement>>>,
    used_keys: Mutex<HashSet<(String, Bytes)>>,
}

impl SideEffects {
    pub fn new(monitor: Arc<Monitor>) -> Self {
        Self { monitor, calls: Mutex::default(), used_keys: Mutex::default() }
    }

    pub fn count_calls(&self) -> usize {
        self.calls.lock().len()
    }

    /// Lists the method and path of each call that has one of `ids`, in alphabetical order.
    pub fn list_calls(&self, ids: &ObjectIds) -> Vec<String> {
        let calls = self.calls.lock();
        let calls = calls.iter().filter(|call| call.mentions_object(ids));
        let mut keys: Vec<_> = calls.map(|call| call.key.clone()).collect();
        keys.sort();
        keys
    }

    pub async fn serve_connection(self: Arc<Self>, stream: TcpStream) -> io::Result<()> {
        let service = service_fn(|request| self.handle_call(request));
        http1::Builder::new()
            .serve_connection(TokioIo::new(stream), service)
            .await
            .map_err(io::Error::other)
    }

    /// An error closes the connection without a response.
    async fn handle_call(&self, request: Request<Incoming>) -> io::Result<Response<Full<Bytes>>> {
        let (head, body) = request.into_parts();
        let body = Limited::new(body, MAX_BODY_BYTES)
            .collect()
            .await
            .map_err(io::Error::other)?
            .to_bytes();
        let key_header = head.headers.iter().find(|(name, _)| name.as_str().contains("idempoten"));
        let key = key_header.map(|(_, value)| Bytes::copy_from_slice(value.as_bytes()));
        let query = head.uri.query().map(|query| Bytes::copy_from_slice(query.as_bytes()));
        let text = format!("{} {}", head.method, head.uri.path());
        let call = Arc::new(Statement {
            is_call: true,
            ..Statement::new(text, vec![key.clone(), Some(body), query])
        });

        let (is_relevant, mut trigger) = self.monitor.admit_statement(&call, false);
        let id = self.monitor.generate_id();
        let entry = LogEntry {
            statement: call.clone(),
            connection_id: id,
            transaction_id: id,
            started_at: Instant::now(),
            outcome: Outcome::Completed("200".into()),
            is_relevant,
            has_relevant_result: false,
        };
        if let Some(trigger) = trigger.take_if(|trigger| !trigger.is_after)
            && trigger.fire(&self.monitor, entry.clone()).await
        {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        // A read has no effect, however often it is repeated.
        if !head.method.is_safe()
            && key.is_none_or(|key| self.used_keys.lock().insert((call.text.clone(), key)))
        {
            self.calls.lock().push(call);
        }
        self.monitor.record_entry(entry.clone());
        if let Some(trigger) = trigger
            && trigger.fire(&self.monitor, entry).await
        {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        let response = Response::builder().header(CONTENT_TYPE, "application/json");
        response.body(format!(r#"{{"id":"call_{id}"}}"#).into()).map_err(io::Error::other)
    }
}

//! TraceService: validates GetTrace, and passes it to the trace store.

use std::time::Duration;

use hookproof_proto::{
    ValidationError, time,
    v1::{self, trace_service_server::TraceService},
};
use tonic::{Request, Response, Status};

use crate::state::VerifierState;

/// Applies only if the request awaits spans. Any other request returns at once by default.
const DEFAULT_AWAIT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_AWAITED_SPANS: usize = 1000;

#[tonic::async_trait]
impl TraceService for VerifierState {
    async fn get_trace(
        &self,
        request: Request<v1::GetTraceRequest>,
    ) -> Result<Response<v1::GetTraceResponse>, Status> {
        let v1::GetTraceRequest { id, await_spans, timeout } = request.into_inner();
        if id.is_empty() {
            let problem = "is empty; give a trace, delivery or event id";
            return Err(ValidationError::new("id", problem).into());
        }
        if await_spans.len() > MAX_AWAITED_SPANS {
            let problem =
                format!("has {} names; the maximum is {MAX_AWAITED_SPANS}", await_spans.len());
            return Err(ValidationError::new("await_spans", problem).into());
        }
        let timeout = match time::from_optional_proto("timeout", timeout)? {
            Some(timeout) => timeout,
            None if await_spans.is_empty() => Duration::ZERO,
            None => DEFAULT_AWAIT_TIMEOUT,
        };
        Ok(Response::new(self.traces.wait_for_trace(&id, &await_spans, timeout).await?))
    }
}

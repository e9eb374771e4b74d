//! Reads traces from the verifier.

use std::time::{Duration, Instant};

use hookproof_proto::{
    time,
    v1::{self, trace_service_client::TraceServiceClient},
};
use hookproof_runtime::{Connection, dial::MAX_DECODED_RESPONSE_BYTES};
use tonic::Status;

/// Spans are exported in batches, so they can arrive this long after their delivery has ended.
pub const EXPORT_LAG: Duration = Duration::from_millis(300);

/// Fetches the newest trace of `id` once the spans named in `await_spans` have arrived.
pub async fn fetch_trace(
    verifier: &Connection,
    id: &str,
    await_spans: Vec<String>,
    timeout: Option<Duration>,
) -> Result<v1::GetTraceResponse, Status> {
    let mut client = TraceServiceClient::new(verifier.transport())
        .max_decoding_message_size(MAX_DECODED_RESPONSE_BYTES);
    let timeout = timeout.map(time::to_proto);
    let request = v1::GetTraceRequest { id: id.into(), await_spans, timeout };
    Ok(client.get_trace(request).await?.into_inner())
}

/// Fetches the newest trace of `id`, and waits until `deadline` for spans that are still being
/// exported. If they do not arrive, the result has the spans that did.
pub async fn fetch_complete_trace(
    verifier: &Connection,
    id: &str,
    deadline: Instant,
) -> Result<v1::GetTraceResponse, Status> {
    let wait_for_spans = |await_spans| {
        let timeout = deadline.saturating_duration_since(Instant::now());
        fetch_trace(verifier, id, await_spans, Some(timeout))
    };
    let trace_id = wait_for_spans(Vec::new()).await?.trace_id;
    // The sender exports `outcome` last. The verifier exports one span for each of its requests.
    if let Ok(trace) = wait_for_spans(vec!["outcome".into()]).await
        && trace.trace_id == trace_id
        && let verifier_spans = vec!["hookproof-verifier:POST".into(); count_sent_requests(&trace)]
        && let Ok(trace) = wait_for_spans(verifier_spans).await
        && trace.trace_id == trace_id
    {
        return Ok(trace);
    }
    fetch_trace(verifier, id, Vec::new(), None).await
}

fn count_sent_requests(trace: &v1::GetTraceResponse) -> usize {
    let is_sent_request =
        |span: &&v1::Span| span.name == "POST" && span.kind() == v1::SpanKind::Client;
    trace.spans.iter().filter(is_sent_request).count()
}

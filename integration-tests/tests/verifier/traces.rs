//! The verifier's trace store, and `hookproof trace`.

use hookproof_integration_tests::{build_command, from_millis};
use hookproof_proto::v1::{self, trace_service_client::TraceServiceClient};
use opentelemetry_proto::tonic::{
    collector::trace::v1::{self as otlp, trace_service_client::TraceServiceClient as Otlp},
    common::v1::{AnyValue, KeyValue, any_value::Value},
    trace::v1::{ResourceSpans, ScopeSpans, Span},
};
use tonic::{Code, Status, codec::CompressionEncoding};

use crate::fixture::*;

/// Builds a span that starts `id` × 100 ms into its trace and lasts 100 ms.
fn build_span(trace: u128, id: u64, parent: u64, name: &str, event_id: &str) -> Span {
    let value = Some(AnyValue { value: Some(Value::StringValue(event_id.into())) });
    Span {
        trace_id: trace.to_be_bytes().into(),
        span_id: id.to_be_bytes().into(),
        parent_span_id: if parent == 0 { Vec::new() } else { parent.to_be_bytes().into() },
        name: name.into(),
        start_time_unix_nano: id * 100_000_000,
        end_time_unix_nano: (id + 1) * 100_000_000,
        attributes: vec![KeyValue {
            key: "hookproof.event.id".into(),
            value,
            ..Default::default()
        }],
        ..Default::default()
    }
}

async fn export_spans(
    verifier: &VerifierFixture,
    spans: Vec<Span>,
) -> otlp::ExportTraceServiceResponse {
    let scope_spans = vec![ScopeSpans { spans, ..Default::default() }];
    let resource_spans = vec![ResourceSpans { scope_spans, ..Default::default() }];
    let mut client = Otlp::new(verifier.process.connect().transport())
        .send_compressed(CompressionEncoding::Gzip);
    client.export(otlp::ExportTraceServiceRequest { resource_spans }).await.unwrap().into_inner()
}

async fn get_trace(
    verifier: &VerifierFixture,
    id: &str,
    awaited_spans: &[&str],
    timeout: u64,
) -> Result<v1::GetTraceResponse, Status> {
    let await_spans = awaited_spans.iter().map(|name| name.to_string()).collect();
    let request = v1::GetTraceRequest { id: id.into(), await_spans, timeout: from_millis(timeout) };
    let mut client = TraceServiceClient::new(verifier.process.connect().transport());
    Ok(client.get_trace(request).await?.into_inner())
}

#[tokio::test]
async fn get_trace_waits_for_the_events_spans_and_names_the_missing_ones() {
    let verifier = VerifierFixture::start(&[]).await;
    assert_eq!(get_trace(&verifier, "a", &[], 0).await.unwrap_err().code(), Code::NotFound);
    export_spans(
        &verifier,
        vec![build_span(1, 1, 0, "POST", "a"), build_span(1, 2, 0, "POST", "b")],
    )
    .await;
    let missing = get_trace(&verifier, "a", &["POST", "POST"], 20).await.unwrap_err();
    assert_eq!(missing.code(), Code::DeadlineExceeded);
    assert!(missing.message().contains(r#"lacks "POST"; it has 1 span"#), "{missing}");

    let waiting = get_trace(&verifier, "a", &["POST", "POST"], 100_000);
    let (trace, _) =
        tokio::join!(waiting, export_spans(&verifier, vec![build_span(1, 3, 1, "POST", "a")]));
    let trace = trace.unwrap();
    assert_eq!(trace.spans.iter().map(|span| span.depth).collect::<Vec<_>>(), [0, 1]);
    assert_eq!(get_trace(&verifier, &trace.trace_id, &[], 0).await.unwrap().spans.len(), 3);
}

#[tokio::test]
async fn malformed_spans_are_rejected_and_the_oldest_traces_are_evicted() {
    let verifier = VerifierFixture::start(&["--max-memory", "1MiB"]).await;
    let malformed = Span { trace_id: vec![1], ..build_span(1, 1, 0, "x", "x") };
    let reply = export_spans(&verifier, vec![malformed, build_span(1, 1, 0, "x", "first")]).await;
    assert_eq!(reply.partial_success.unwrap().rejected_spans, 1);
    get_trace(&verifier, "first", &[], 0).await.unwrap();

    export_spans(
        &verifier,
        (2..=2000).map(|trace| build_span(trace, 1, 0, "x", &trace.to_string())).collect(),
    )
    .await;
    assert_eq!(get_trace(&verifier, "first", &[], 0).await.unwrap_err().code(), Code::NotFound);
    get_trace(&verifier, "2000", &[], 0).await.unwrap();
}

#[tokio::test]
async fn export_of_empty_spans_uses_bounded_memory() {
    let verifier = VerifierFixture::start(&[]).await;
    let idle_mib = verifier.process.read_memory_mib("VmHWM");
    let reply = export_spans(&verifier, vec![Span::default(); 400_000]).await;
    assert_eq!(reply.partial_success.unwrap().rejected_spans, 400_000);
    assert!(verifier.process.read_memory_mib("VmHWM") < idle_mib + 40.0);
}

#[tokio::test]
async fn large_trace_is_truncated_to_the_default_grpc_message_limit() {
    let verifier = VerifierFixture::start(&[]).await;
    let name = "x".repeat(4000);
    export_spans(&verifier, (1..=1500).map(|id| build_span(1, id, id - 1, &name, "a")).collect())
        .await;
    let trace = get_trace(&verifier, "a", &[], 0).await.unwrap();
    assert!(trace.omitted_spans > 0);
    assert_eq!(trace.spans.len() + trace.omitted_spans as usize, 1500);
}

#[tokio::test]
async fn cli_prints_the_waterfall_with_control_characters_escaped() {
    let verifier = VerifierFixture::start(&[]).await;
    let spans = [(1, 0, "accept"), (2, 1, "wait"), (4, 1, "a\n\x1b[2Jb")];
    export_spans(
        &verifier,
        spans.map(|(id, parent, name)| build_span(0xabc, id, parent, name, "a")).into(),
    )
    .await;
    let run_trace_command = async |args: &[&str]| {
        let mut trace = build_command("hookproof");
        trace
            .args(["trace", "--verifier", verifier.process.get_address("grpc")])
            .args(args)
            .output()
            .await
            .unwrap()
    };
    let expected = r"trace 00000000000000000000000000000abc: 3 spans over 400ms

span              service  start  took
accept                     0ms    100ms  │██████████                              │
  wait                     100ms  100ms  │          ··········                    │
  a\n\u{1b}[2Jb            300ms  100ms  │                              ██████████│
";
    assert_eq!(String::from_utf8(run_trace_command(&["a"]).await.stdout).unwrap(), expected);
    let json = run_trace_command(&["a", "--await", "wait", "--format", "json"]).await.stdout;
    assert_eq!(
        serde_json::from_slice::<serde_json::Value>(&json).unwrap()["spans"][1]["name"],
        "wait"
    );
    let unknown = run_trace_command(&["nothing"]).await;
    assert_eq!(unknown.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&unknown.stderr).contains("no trace is known"));
}

#[tokio::test]
async fn trace_command_masks_credentials_and_sorts_attributes() {
    let verifier = VerifierFixture::start(&[]).await;
    let mut span = build_span(1, 1, 0, "GET /hook?key=MARKER", "a");
    let keys: Vec<_> = (0..10).map(|index| format!("app.token{index}")).collect();
    span.attributes.extend(keys.iter().map(|key| KeyValue {
        key: key.clone(),
        value: Some(AnyValue { value: Some(Value::StringValue("MARKER".into())) }),
        ..Default::default()
    }));
    export_spans(&verifier, vec![span]).await;
    for (flag, marker_count) in [("--attributes", 0), ("--format=json", 0), ("--unmasked", 1)] {
        let mut command = build_command("hookproof");
        command.args(["trace", "a", "--timeout=10s", flag, "--verifier"]);
        let output = command.arg(verifier.process.get_address("grpc")).output().await.unwrap();
        assert!(output.status.success(), "{output:?}");
        let stdout = String::from_utf8(output.stdout).unwrap();
        assert_eq!(stdout.matches("MARKER").count(), marker_count, "{stdout}");
        if marker_count == 0 {
            assert!(keys.iter().map(|key| stdout.find(key).unwrap()).is_sorted(), "{stdout}");
        }
    }
}

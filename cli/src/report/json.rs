//! Renders a report as JSON. The keys are documented in docs/reports.md.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{
    description::{format_details, format_message},
    evidence::{Evidence, Exchange, RecordedMessage, Sequence},
    finding::{Finding, StatementTrace},
    model::{Report, ReportEntry, format_time},
};

pub fn render_report(report: &Report) -> Value {
    let mut json = json!({
        "passed": report.has_passed(),
        "verdict": report.get_verdict(),
        "checks": report.checks.iter().map(render_check).collect::<Vec<_>>(),
        "start_time": format_time(report.start_time),
        "seconds": report.duration.as_secs_f64(),
    });
    if let Some(error) = &report.error {
        json["error"] = error.as_str().into();
    }
    json
}

fn render_check(check: &ReportEntry) -> Value {
    let mut json = json!({
        "name": check.name,
        "status": check.status.as_str(),
        "message": format_message(check),
        "details": format_details(check),
        "seconds": check.duration.as_secs_f64(),
    });
    if let Some(finding) = &check.finding {
        json["finding"] = render_finding(finding, &check.evidence);
    }
    json
}

fn render_finding(finding: &Finding, evidence: &Evidence) -> Value {
    let requests =
        evidence.iter_marked().map(|(sequence, marked)| render_exchange(sequence, marked));
    json!({
        "expected": finding.expected,
        "observed": finding.observed,
        "fix": finding.advice,
        "steps": finding.steps,
        "statements": finding.statements.as_ref().map(render_statements),
        "requests": requests.collect::<Vec<_>>(),
    })
}

fn render_statements(trace: &StatementTrace) -> Value {
    let rows = trace.rows.iter().map(|row| {
        let request = &trace.request_labels[row.request_index];
        json!({ "request": request, "text": row.text, "fault": row.is_fault })
    });
    json!({
        "rows": rows.collect::<Vec<_>>(),
        "omitted_before": trace.earlier_count,
        "omitted_after": trace.later_count,
    })
}

fn render_exchange(sequence: &Sequence, exchange: &Exchange) -> Value {
    let mut request = render_message(&exchange.request);
    request["method"] = exchange.method.as_str().into();
    request["target"] = exchange.target.as_str().into();
    let mut response = render_message(&exchange.response);
    response["status"] = exchange.status.into();
    response["summary"] = exchange.response_summary.as_str().into();
    json!({
        sequence.subject: sequence.id,
        "outcome": sequence.outcome,
        "label": exchange.label,
        "mark": exchange.mark,
        "time": format_time(exchange.time),
        "request": request,
        "response": response,
    })
}

fn render_message(message: &RecordedMessage) -> Value {
    let headers =
        message.headers.iter().map(|header| json!({ "name": header.name, "value": header.value }));
    let mut json =
        json!({ "headers": headers.collect::<Vec<_>>(), "body_size": message.body_size });
    match str::from_utf8(&message.body) {
        Ok(text) => json["body"] = text.into(),
        Err(_) => json["body_base64"] = BASE64_STANDARD.encode(&message.body).into(),
    }
    json
}

//! `redaction`: the receiver's output must have no signing secret, and should have no payload.

use crate::{
    drill::{
        check::{Check, Procedure, Stage},
        context::CheckContext,
        error::{CheckError, CheckResult},
        file::{Drill, generate_id},
        mutations::{append_field, truncate_json},
        test_run::TestRun,
    },
    process::secret_forms::{MIN_UNDELIMITED_BYTES, contains_form, list_secret_forms},
};

const CHECK: Check<'static> = Check {
    name: "redaction",
    stage: Stage::Output,
    advice: "remove the secret from log statements and error messages, and rotate any real secret \
        that this code has logged",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

const PAYLOAD_ADVICE: &str = "log the event's id and type, and not its body";

/// Returns the check if the drill captures the receiver's output, and no case has its name.
pub fn select_check(drill: &Drill) -> Option<Check<'static>> {
    let is_replaced = drill.cases.iter().any(|case| case.name == CHECK.name);
    (drill.has_managed_receiver() && !is_replaced).then_some(CHECK)
}

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    context.run_test(test_output).await
}

async fn test_output(test_run: &TestRun<'_>) -> CheckResult {
    let marker = format!("marker{}", generate_id());
    let is_marker_sent = send_marked_requests(test_run, &marker).await?;
    let process = test_run.session.receiver_process.expect("select_check requires receiver.start");
    let output = process.read_output().map_err(|error| {
        CheckError::new_skip(format!("cannot read the receiver's output: {error}"))
    })?;

    let drill = test_run.drill;
    let mut has_ambiguous_match = false;
    for (key, secrets) in
        [("secrets", &drill.signing.secrets), ("retired_secrets", &drill.retired_secrets)]
    {
        for (index, secret) in secrets.iter().enumerate() {
            let mut forms = list_secret_forms(secret);
            forms.retain(|form| contains_form(&output, &form.text));
            has_ambiguous_match |= !forms.is_empty();
            if let Some(form) = forms.iter().find(|form| !is_word_of_events(drill, &form.text)) {
                return Err(CheckError::new_failure(
                    "the receiver's output contains a signing secret",
                    "no signing secret in standard output or standard error",
                    format!("signing.{key}[{index}], {}", form.encoding),
                ));
            }
        }
    }
    if output.contains(&marker) {
        let failure = CheckError::new_failure(
            "the receiver's output contains a payload",
            "no payload in standard output or standard error",
            format!("{marker}, which was sent in the field hookproof_note"),
        );
        return Err(failure
            .with_advice(PAYLOAD_ADVICE)
            .downgrade_to_warning("real payloads have personal data"));
    }
    if has_ambiguous_match {
        return Err(CheckError::new_skip(
            "the output has a short secret that is also a word in the events; use a longer secret",
        ));
    }
    let subject = if is_marker_sent { "secret or payload" } else { "secret" };
    Ok(format!("no signing {subject} in {} bytes of output", output.len()))
}

/// Whether a receiver that logs its events would print `text`, as `example` in `example.com`.
fn is_word_of_events(drill: &Drill, text: &str) -> bool {
    let contents = drill.events.iter().map(|event| &event.content);
    let mut templates =
        contents.flat_map(|content| content.headers.values().chain([&content.body]));
    text.len() < MIN_UNDELIMITED_BYTES
        && templates.any(|template| contains_form(&template.render_sample(), text))
}

/// Sends `marker` in a forged, a malformed and a genuine request, because error paths often log
/// more. Other checks evaluate such responses. Returns false if the body can take no extra field.
async fn send_marked_requests(test_run: &TestRun<'_>, marker: &str) -> Result<bool, CheckError> {
    let request = test_run.advance_to_event(test_run.session.get_primary_event_index()).await?;
    let original = &request.shot.payload;
    let is_form = original.contains(&b'=') && !original.iter().any(|byte| b" <[{".contains(byte));
    let marked_payload = append_field(original, marker).or_else(|| {
        is_form.then(|| [&original[..], b"&hookproof_note=", marker.as_bytes()].concat())
    });
    let is_marked = marked_payload.is_some();
    let payload = marked_payload.unwrap_or_else(|| original.to_vec());
    let genuine = request.with_mutation("with a marker", |shot| shot.payload = payload.into());
    let forged = genuine.with_mutation("and a wrong signature", |shot| {
        shot.signed_payload = Some("{}".into());
    });
    let malformed = genuine.with_mutation("and truncated", |shot| {
        shot.payload = truncate_json(&shot.payload).into();
    });
    for request in [genuine, forged, malformed] {
        test_run.send_until(&request, |_| true).await?;
    }
    // A worker or a buffered logger writes after the response.
    tokio::time::sleep(test_run.session.get_settle_delay()).await;
    Ok(is_marked)
}

//! `unknown-event-type`: an event of a type that has no handler should be acknowledged. Providers
//! add types, and disable an endpoint that keeps failing.

use serde_json::Value;

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::{CheckError, CheckResult},
    request::Request,
    test_run::TestRun,
    variant::send_until_conclusive,
};

pub const CHECK: Check<'static> = Check {
    name: "unknown-event-type",
    stage: Stage::Concurrent,
    advice: "respond with 2xx to an authentic event that has no handler",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

const UNKNOWN_TYPE: &str = "hookproof.unknown";
const TYPE_HEADERS: [&str; 3] = ["x-github-event", "x-gitlab-event", "x-shopify-topic"];
/// Nested types come first, because the `type` beside them names only the envelope.
const TYPE_POINTERS: [&str; 8] = [
    "/event/type",
    "/event-data/event",
    "/0/event",
    "/type",
    "/event_type",
    "/eventType",
    "/event",
    "/topic",
];

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    context.run_test(test_unknown_type).await?;
    Ok(format!("acknowledged an event of the type {UNKNOWN_TYPE}"))
}

async fn test_unknown_type(test_run: &TestRun<'_>) -> Result<(), CheckError> {
    let genuine = test_run.advance_to_event(test_run.session.get_primary_event_index()).await?;
    let request = replace_type(&genuine).ok_or_else(|| {
        CheckError::new_skip(format!("{} has no field or header for its type", genuine.label))
    })?;
    let response = send_until_conclusive(test_run, &request).await?;
    response.expect_success(&request).map_err(|failure| match response.get_status() {
        0 => failure,
        _ => failure.downgrade_to_warning("the provider counts that as a failed delivery"),
    })
}

/// Returns `None` if neither a header nor the body of `genuine` has a type.
fn replace_type(genuine: &Request) -> Option<Request> {
    let request = genuine.with_mutation(format!("with the type {UNKNOWN_TYPE}"), |shot| {
        for (name, value) in &mut shot.set_headers {
            if TYPE_HEADERS.contains(&name.to_ascii_lowercase().as_str()) {
                *value = UNKNOWN_TYPE.into();
            }
        }
        let mut body: Value = serde_json::from_slice(&shot.payload).unwrap_or_default();
        let is_text = |pointer: &&str| body.pointer(pointer).is_some_and(Value::is_string);
        if let Some(pointer) = TYPE_POINTERS.into_iter().find(is_text)
            && let Some(event_type) = body.pointer_mut(pointer)
        {
            *event_type = UNKNOWN_TYPE.into();
            shot.payload = body.to_string().into();
        }
    });
    (request.shot != genuine.shot).then_some(request)
}

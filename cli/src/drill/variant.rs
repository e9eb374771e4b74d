//! Delivers harmless variants of the primary event, such as one with text in an extra field.

use super::{
    context::CheckContext, error::CheckError, mutations::append_field, request::Request,
    response::Response, test_run::TestRun,
};

/// A transient error rarely repeats this often.
const CONCLUSIVE_ATTEMPT_COUNT: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum BodyFormat {
    Json,
    Form,
}

/// What the receiver does with an event that has an extra field of plain ASCII. Only that much
/// can be required for other text.
#[derive(Clone, Copy, PartialEq)]
enum Handling {
    Applied,
    /// A strict schema may quarantine the event.
    Acknowledged,
}

pub struct ExtraField<'a> {
    context: &'a CheckContext<'a>,
    pub format: BodyFormat,
    handling: Handling,
}

/// Returns the format of the primary event's body, or `Skipped` if it is neither JSON nor a form.
pub fn require_body_format(context: &CheckContext<'_>) -> Result<BodyFormat, CheckError> {
    let event = &context.drill.events[context.session.get_primary_event_index()];
    if event.content.parse_sample_json().is_some() {
        return Ok(BodyFormat::Json);
    }
    let body = event.content.body.render_sample();
    if body.contains('=') && !body.trim_end().contains(['<', '"', '\n']) {
        return Ok(BodyFormat::Form);
    }
    Err(CheckError::new_skip(format!("the body of {} is neither JSON nor a form", event.label)))
}

impl<'a> ExtraField<'a> {
    /// Sends a control request. Returns `None` if the receiver rejects every extra field, or the
    /// body has no object to add one to.
    pub async fn detect_support(context: &'a CheckContext<'a>) -> Result<Option<Self>, CheckError> {
        let format = require_body_format(context)?;
        let event = &context.drill.events[context.session.get_primary_event_index()];
        if append_text(format, event.content.body.render_sample().as_bytes(), "").is_none() {
            return Ok(None);
        }
        let field = Self { context, format, handling: Handling::Applied };
        match field.send_text("with an extra field", "plain").await {
            Ok(()) => Ok(Some(field)),
            Err(CheckError::Failed(finding)) if finding.get_last_status() != 0 => {
                let is_acknowledged = (200..300).contains(&finding.get_last_status());
                Ok(is_acknowledged.then_some(Self { handling: Handling::Acknowledged, ..field }))
            }
            Err(error) => Err(error),
        }
    }

    pub async fn require_support(context: &'a CheckContext<'a>) -> Result<Self, CheckError> {
        let reason = "the receiver takes no extra field, so put such text in an event";
        Self::detect_support(context).await?.ok_or_else(|| CheckError::new_skip(reason))
    }

    /// Delivers the primary event for a new object. `raw_text` is already encoded for `format`.
    pub async fn send_text(&self, description: &str, raw_text: &str) -> Result<(), CheckError> {
        self.send_mutated(description, raw_text, |request| request).await
    }

    /// Like `send_text`, but passes the request through `mutate` first.
    pub async fn send_mutated(
        &self,
        description: &str,
        raw_text: &str,
        mutate: impl FnOnce(Request) -> Request,
    ) -> Result<(), CheckError> {
        let test = async |test_run: &TestRun<'_>| {
            let event_index = test_run.session.get_primary_event_index();
            let genuine = test_run.advance_to_event(event_index).await?;
            let request = mutate(genuine.with_mutation(description, |shot| {
                if let Some(body) = append_text(self.format, &shot.payload, raw_text) {
                    shot.payload = body.into();
                }
            }));
            test_run.deliver_request(&request).await?;
            if self.handling == Handling::Applied {
                wait_for_effect(test_run, &request).await?;
            }
            Ok(())
        };
        self.context.run_test(test).await
    }
}

/// Delivers a variant of the primary event for a new object, and requires that it is applied.
pub async fn apply_variant(
    context: &CheckContext<'_>,
    build_variant: impl FnOnce(Request) -> Request,
) -> Result<(), CheckError> {
    let test = async |test_run: &TestRun<'_>| {
        let genuine = test_run.advance_to_event(context.session.get_primary_event_index()).await?;
        let request = build_variant(genuine);
        test_run.deliver_request(&request).await?;
        wait_for_effect(test_run, &request).await
    };
    context.run_test(test).await
}

/// Sends a `request` that the receiver may reject at every attempt. Waits for the retry timeout
/// only while the receiver is overloaded or unreachable.
pub async fn send_until_conclusive(
    test_run: &TestRun<'_>,
    request: &Request,
) -> Result<Response, CheckError> {
    let mut attempt_count = 0;
    let is_final = |status| {
        attempt_count += usize::from(!matches!(status, 0 | 429 | 503));
        (200..300).contains(&status) || attempt_count == CONCLUSIVE_ATTEMPT_COUNT
    };
    test_run.send_until(request, is_final).await
}

/// Unlike `wait_until_applied`, leaves the advice to the check, which knows what `request` varies.
async fn wait_for_effect(test_run: &TestRun<'_>, request: &Request) -> Result<(), CheckError> {
    let event = &test_run.drill.events[test_run.session.get_primary_event_index()];
    let problem = format!("{} was acknowledged, but not applied as expected", request.label);
    test_run.wait_for_state(&[&event.expect], problem).await?;
    Ok(())
}

fn append_text(format: BodyFormat, body: &[u8], raw_text: &str) -> Option<Vec<u8>> {
    match format {
        BodyFormat::Json => append_field(body, raw_text),
        BodyFormat::Form => {
            Some([body.trim_ascii_end(), b"&hookproof_note=", raw_text.as_bytes()].concat())
        }
    }
}

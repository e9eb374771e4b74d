//! Response bodies that real receivers send. None of them may affect a sender's decision.

use hookproof_proto::{limits::KIB, v1};

struct ResponseBody {
    /// Completes the label of a response, as in "200 with an HTML body".
    description: &'static str,
    content_type: Option<&'static str>,
    content: &'static [u8],
}

const JSON: Option<&str> = Some("application/json");
/// Exceeds the 64 KiB of a pipe's buffer and of many clients' read buffers.
const LARGE_BODY_BYTES: usize = 72 * KIB;

static RESPONSE_BODIES: [ResponseBody; 7] = [
    ResponseBody { description: "an empty body", content_type: None, content: b"" },
    ResponseBody { description: "a JSON body", content_type: JSON, content: br#"{"ok":true}"# },
    ResponseBody {
        description: "an HTML body",
        content_type: Some("text/html; charset=utf-8"),
        content: b"<!DOCTYPE html>\n<html><body><h1>Webhooks</h1></body></html>\n",
    },
    ResponseBody { description: "invalid JSON", content_type: JSON, content: b"OK" },
    ResponseBody {
        description: "an error in JSON",
        content_type: JSON,
        content: br#"{"ok":false,"success":false,"error":"internal_error","status":500}"#,
    },
    ResponseBody {
        description: "a Latin-1 body",
        content_type: Some("text/plain; charset=iso-8859-1"),
        content: b"re\xe7u \xe0 l'instant",
    },
    ResponseBody {
        description: "a large body",
        content_type: Some("text/plain"),
        content: &[b'.'; LARGE_BODY_BYTES],
    },
];

impl ResponseBody {
    /// Returns `step` with this body. Its `content-length` marks that the body has been chosen.
    fn apply_to_step(&self, mut step: v1::Step) -> v1::Step {
        step.body = self.content.into();
        step.headers.insert("content-length".into(), self.content.len().to_string());
        step.headers.extend(self.content_type.map(|value| ("content-type".into(), value.into())));
        step
    }
}

/// Lists one response with `status` for each body.
pub fn list_body_steps(status: u16) -> impl Iterator<Item = v1::Step> {
    let step = v1::Step { status: status.into(), ..Default::default() };
    RESPONSE_BODIES.iter().map(move |body| body.apply_to_step(step.clone()))
}

/// Gives a body to each step of `script` that can have one and has none. The choice depends only
/// on the script, so a rerun of a scenario receives the same responses.
pub fn vary_bodies(script: &mut [v1::Step]) {
    let mut index = 0;
    for step in script {
        index += step.status as usize + step.times as usize;
        let can_have_body =
            step.fault() == v1::Fault::Unspecified && !matches!(step.status, 204 | 205 | 304);
        if can_have_body && step.body.is_empty() && !step.headers.contains_key("content-length") {
            *step = RESPONSE_BODIES[index % RESPONSE_BODIES.len()].apply_to_step(step.clone());
        }
    }
}

/// Returns `None` unless `step` has one of the non-empty [`RESPONSE_BODIES`].
pub fn describe_body(step: &v1::Step) -> Option<&'static str> {
    let mut bodies = RESPONSE_BODIES.iter().filter(|body| !body.content.is_empty());
    Some(bodies.find(|body| step.body == body.content)?.description)
}

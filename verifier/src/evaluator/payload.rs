//! Checks that every attempt carries the same body, and that it equals `expect_body`.

use hookproof_proto::FindingRule;

use super::{body::BodyDigest, context::Evaluation};

pub fn check_payloads(evaluation: &mut Evaluation) {
    let Evaluation { options, run, verdict, .. } = evaluation;
    let mut bodies = run.attempts.iter().filter_map(|attempt| {
        let received = attempt.received.as_ref().filter(|received| received.is_scripted())?;
        if received.is_redirected_get {
            return None;
        }
        let request = &received.request;
        Some((attempt.number, BodyDigest::from_request(request), request.content_hash))
    });
    let Some((first_number, first_body, first_content_hash)) = bodies.next() else { return };
    if let Some(expected) = &options.expect_body
        && let Some(difference) = first_body.describe_difference(expected)
    {
        let message =
            format!("the body of attempt {first_number} is not expect_body: {difference}");
        verdict.add_finding(FindingRule::PayloadMismatch, first_number, message);
    }
    for (number, body, content_hash) in bodies {
        if content_hash.is_some() && content_hash == first_content_hash {
            continue;
        }
        if let Some(difference) = body.describe_difference(&first_body) {
            let message = format!(
                "the body of attempt {number} is not that of attempt {first_number}: {difference}"
            );
            verdict.add_finding(FindingRule::PayloadChanged, number, message);
        }
    }
}

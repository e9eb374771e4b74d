//! Runs one of the file's `[[cases]]` as a check.

use std::time::Duration;

use hookproof_proto::{
    text::{format_count, quote_text},
    time, v1,
};

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::{CheckError, CheckResult},
    file::{Case, CaseExpectation, CaseRequest, Ids, generate_id},
    request::Request,
    response::{Response, is_retryable},
    state::format_truncated,
    test_run::TestRun,
};

pub fn define_check(case: &Case) -> Check<'_> {
    Check {
        name: &case.name,
        stage: if case.sum_advances().is_zero() { Stage::Concurrent } else { Stage::Clock },
        advice: "",
        procedure: Procedure::Case(case),
    }
}

pub async fn run_case(context: &CheckContext<'_>, case: &Case) -> CheckResult {
    if case.given_event_count > context.session.count_applied_events() {
        return Err(CheckError::new_skip(
            "its given events are not applied; see the ordering check",
        ));
    }
    context.run_test(async |test_run| test_case(test_run, case).await).await?;
    if case.expect.is_some() && context.session.probe.is_none() {
        return Err(CheckError::new_skip(
            "its statuses are correct, but its expect needs a [probe]",
        ));
    }
    let state_observation = match case.expect {
        None => "",
        Some(CaseExpectation::State(_)) => ", and the state is as expected",
        Some(CaseExpectation::Unchanged) => ", and nothing changed",
    };
    let requests = format_count(case.requests.len(), "request");
    let time_observation = match case.sum_advances() {
        Duration::ZERO => String::new(),
        duration => format!(" over {} of virtual time", time::format(duration)),
    };
    Ok(format!("{requests} got the expected status{time_observation}{state_observation}"))
}

async fn test_case(test_run: &TestRun<'_>, case: &Case) -> Result<(), CheckError> {
    test_run.apply_events(0..case.given_event_count).await?;
    let requests = build_requests(test_run, case);
    let state_before = test_run.read_state_after(case.given_event_count).await?;
    send_requests(test_run, case, &requests).await?;
    match &case.expect {
        None => Ok(()),
        Some(CaseExpectation::State(expectation)) => {
            test_run
                .wait_for_stable_state(&[expectation], "the requests left the wrong state")
                .await
        }
        Some(CaseExpectation::Unchanged) => {
            let state_after = test_run.read_settled_state().await?;
            let problem = "the requests changed the state";
            test_run.expect_tracked_values_unchanged(&state_before, &state_after, problem)?;
            test_run.expect_all_values_unchanged(&state_before, &state_after, problem).await
        }
    }
}

/// Each request gets its own event id by default. In its `event_id` key, `{{event_id}}` is the
/// default id of the first request.
fn build_requests(test_run: &TestRun<'_>, case: &Case) -> Vec<Request> {
    let first_ids = Ids { event: generate_id(), ..test_run.get_ids() };
    let mut requests = Vec::new();
    for (number, definition) in (1..).zip(&case.requests) {
        let event_id = match &definition.event_id {
            Some(template) => template.render(&first_ids),
            None if number == 1 => first_ids.event.clone(),
            None => generate_id(),
        };
        test_run.set_current_event(&event_id);
        let signed_payload =
            definition.signed_payload.as_ref().map(|body| body.render(&test_run.get_ids()).into());
        let mut request =
            test_run.build_request(&format!("request {number}"), &definition.content, &event_id);
        request.shot = v1::Shot {
            event_id,
            payload: request.shot.payload,
            set_headers: request.shot.set_headers,
            signed_payload,
            ..definition.overrides.clone()
        };
        request.query = definition.query.as_ref().map(|query| query.render(&test_run.get_ids()));
        requests.push(request);
    }
    requests
}

/// A simultaneous request that gets an unexpected but retryable status is retried on its own.
async fn send_requests(
    test_run: &TestRun<'_>,
    case: &Case,
    requests: &[Request],
) -> Result<(), CheckError> {
    let simultaneous_responses = if case.is_simultaneous {
        test_run.send_simultaneously("all requests simultaneously", requests).await?
    } else {
        Vec::new()
    };
    let mut simultaneous_responses = simultaneous_responses.into_iter();
    for ((request, definition), advance) in requests.iter().zip(&case.requests).zip(&case.advances)
    {
        test_run.advance_clock(*advance).await?;
        let is_expected =
            |status| request.shot.abandon || definition.expected_statuses.contains_status(status);
        let is_final = |status| is_expected(status) || !is_retryable(status);
        let response = match simultaneous_responses.next() {
            Some(response) if is_final(response.get_status()) => response,
            _ => test_run.send_until(request, is_expected).await?,
        };
        if !is_expected(response.get_status()) {
            return Err(response.to_failure(request, &definition.expected_statuses));
        }
        let ids = Ids { event: request.shot.event_id.clone(), ..test_run.get_ids() };
        expect_response_body(test_run, definition, &ids, &response).map_err(
            |(expected, body)| {
                let problem = format!("{} was answered with the wrong body", request.label);
                CheckError::new_failure(problem, expected, body)
                    .with_exchange(response.exchange_index)
            },
        )?;
    }
    test_run.advance_clock(case.advances[requests.len()]).await
}

/// An error has the expected and the observed body.
fn expect_response_body(
    test_run: &TestRun<'_>,
    definition: &CaseRequest,
    ids: &Ids,
    response: &Response,
) -> Result<(), (String, String)> {
    let body = String::from_utf8_lossy(&response.reply.body);
    // Values are masked before they are quoted, which may escape or truncate them.
    let masker = &test_run.drill.masker;
    let format_body = || format_truncated(&masker.mask_text(&body).into(), masker);
    if let Some(text) = definition.response_text.as_ref().map(|text| text.render(ids))
        && !body.contains(&text)
    {
        let expected = quote_text(&masker.mask_text(&text));
        return Err((format!("a body that contains {expected}"), format_body()));
    }
    if let Some(expectation) = &definition.response_json
        && !serde_json::from_str(&body).is_ok_and(|json| expectation.matches_state(ids, &json))
    {
        let expected = expectation.render(ids).format_values(masker);
        return Err((format!("JSON with {expected}"), format_body()));
    }
    Ok(())
}

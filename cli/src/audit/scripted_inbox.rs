//! An inbox that assigns queued scripts to events in order of arrival, so that the audit does not
//! need an event's id in advance.

use std::cell::{Cell, RefCell};

use anyhow::bail;
use hookproof_proto::{
    FindingRule, describe,
    text::escape_controls,
    v1::{self, watch_response::Event},
};
use hookproof_runtime::dial::VerifierClient;

use super::{
    alteration::find_body_damage,
    response_bodies::vary_bodies,
    scenario::{REDIRECT_TARGET, Scenario},
    scenario_result::{ScenarioResult, UncorrelatedRequest, get_receive_time},
};
use crate::{client::attempt_pages::AttemptPages, config::contract::Contract};

/// The name of the inbox that receives every path of a fixed URL.
pub const FIXED_INBOX_NAME: &str = "audit";

pub struct ScriptedInbox {
    pub name: String,
    pub url: String,
    /// Every scenario uses this inbox, because the sender's URL is fixed.
    pub is_shared: bool,
    /// Whether a request that is no event's attempt is expected, and therefore not an error.
    allows_rejections: bool,
    queued_script_count: Cell<usize>,
    has_events: Cell<bool>,
    last_rejection: RefCell<Option<String>>,
    verifier: VerifierClient,
}

impl ScriptedInbox {
    pub async fn new(
        mut verifier: VerifierClient,
        contract: &Contract,
        name: String,
    ) -> anyhow::Result<Self> {
        let match_filter =
            contract.sender.as_ref().map(|sender| sender.match_filter.clone()).unwrap_or_default();
        let is_shared = contract.get_fixed_address().is_some();
        let allows_rejections = is_shared || !match_filter.is_empty();
        let request = v1::CreateInboxRequest {
            name,
            event_id: Some(v1::Locator { place: Some(contract.get_event_id_location()) }),
            r#match: match_filter,
            volatile: contract
                .sender
                .iter()
                .flat_map(|sender| sender.volatile_pointers.clone())
                .chain(
                    (contract.build_signer().iter())
                        .flat_map(|signer| signer.scheme.list_volatile_pointers())
                        .map(ToString::to_string),
                )
                .collect(),
            ..Default::default()
        };
        let response = verifier.create_inbox(request).await?.into_inner();
        Ok(Self {
            name: response.name,
            url: response.url,
            is_shared,
            allows_rejections,
            queued_script_count: Cell::new(0),
            has_events: Cell::new(false),
            last_rejection: RefCell::new(None),
            verifier,
        })
    }

    pub fn count_queued_scripts(&self) -> usize {
        self.queued_script_count.get()
    }

    pub fn has_events(&self) -> bool {
        self.has_events.get()
    }

    /// Returns why the inbox rejected the latest request that was no event's attempt.
    pub fn get_last_rejection(&self) -> Option<String> {
        self.last_rejection.borrow().clone()
    }

    /// Returns the script of `scenario` with a body for each response, and a target for each redirect.
    pub fn build_script(&self, scenario: &Scenario) -> Vec<v1::Step> {
        let mut script = scenario.script.clone();
        vary_bodies(&mut script);
        for step in script.iter_mut().filter(|step| (300..400).contains(&step.status)) {
            let location = format!("{}{REDIRECT_TARGET}/{}", self.url, step.status);
            step.headers.insert("location".into(), location);
        }
        script
    }

    /// Returns the number, counted from 1, of the event that will receive the script.
    pub async fn queue_script(&self, scenario: &Scenario) -> anyhow::Result<u64> {
        let request = v1::SetScriptRequest {
            inbox: self.name.clone(),
            script: self.build_script(scenario),
            once: true,
            ..Default::default()
        };
        self.queued_script_count.update(|count| count + 1);
        Ok(self.verifier.clone().set_script(request).await?.get_ref().event_number)
    }

    /// Waits for the first attempt of event `event_number`, and returns the event's id.
    pub async fn wait_for_event(&self, event_number: u64) -> anyhow::Result<String> {
        let request = v1::WatchRequest { inbox: self.name.clone(), ..Default::default() };
        let mut stream = self.verifier.clone().watch(request).await?.into_inner();
        let mut event_count = 0;
        while let Some(message) = stream.message().await? {
            match message.event {
                Some(Event::Attempt(attempt)) if attempt.number == 1 => {
                    self.has_events.set(true);
                    event_count += 1;
                    if event_count == event_number {
                        return Ok(attempt.event_id);
                    }
                }
                Some(Event::Attempt(attempt)) if attempt.number == 0 => {
                    // After an event's first attempt, this can be a retry that lost its id.
                    self.record_rejection(&attempt, self.allows_rejections || event_count > 0)?;
                }
                Some(Event::Outcome(outcome)) if event_count == 0 => {
                    let outcome = describe::append_detail(
                        describe::format_outcome(&outcome),
                        &outcome.detail,
                    );
                    bail!("no attempt arrived, and the delivery was {outcome}");
                }
                Some(Event::Attempt(_) | Event::Outcome(_) | Event::Answered(_)) | None => {}
            }
        }
        bail!("the verifier closed the Watch stream before event {event_number} arrived")
    }

    fn record_rejection(
        &self,
        request: &v1::ReceivedAttempt,
        is_allowed: bool,
    ) -> anyhow::Result<()> {
        // The text after the semicolon is advice for callers of the verifier's API.
        let mut reason = escape_controls(request.detail.split(';').next().unwrap_or_default());
        if let Some(damage) = find_body_damage(request) {
            reason = format!("{reason} ({damage})");
        }
        if !is_allowed {
            bail!("a request arrived with {reason}; say where the id is with event_id in [sender]");
        }
        self.last_rejection.replace(Some(reason));
        Ok(())
    }

    pub async fn list_attempts(
        &self,
        event_id: &str,
        with_full_bodies: bool,
    ) -> anyhow::Result<Vec<v1::ReceivedAttempt>> {
        let mut requests = self.list_requests(event_id, with_full_bodies).await?;
        // A request that `match` excluded has the number 0, and may have the same event id.
        requests.retain(|request| request.number > 0);
        Ok(requests)
    }

    /// An empty `event_id` selects every request.
    pub async fn list_requests(
        &self,
        event_id: &str,
        with_full_bodies: bool,
    ) -> anyhow::Result<Vec<v1::ReceivedAttempt>> {
        Ok(AttemptPages::new(self.verifier.clone(), &self.name, event_id, with_full_bodies)
            .fetch_all_pages()
            .await?)
    }

    pub async fn find_uncorrelated_request(
        &self,
        result: &ScenarioResult,
    ) -> anyhow::Result<Option<(UncorrelatedRequest, v1::ReceivedAttempt)>> {
        let watches_redirect_target = result.scenario.watches_redirect_target;
        let is_retry_missing = result.has_finding(FindingRule::RetryMissing);
        if !watches_redirect_target && result.verdict.passed {
            return Ok(None);
        }
        let requests = self.list_requests("", false).await?;
        // A shared inbox also has the requests that followed a redirect with another status.
        let target = format!("{REDIRECT_TARGET}/{}", result.scenario.get_first_step().status);
        if watches_redirect_target
            && let Some(request) = requests.iter().find(|request| request.path.contains(&target))
        {
            return Ok(Some((UncorrelatedRequest::FollowedRedirect, request.clone())));
        }
        // A shared inbox also has the events of other scenarios. There, a new id identifies a
        // retry only if no retry of any event has kept its id.
        let preserves_ids = self.is_shared && requests.iter().any(|request| request.number > 1);
        let accepts_other_body = is_retry_missing && !preserves_ids;
        if let Some(retry) = find_retry_without_id(result, &requests, accepts_other_body) {
            let header_names = retry.headers.iter().map(|header| header.name.clone()).collect();
            return Ok(Some((UncorrelatedRequest::RetryWithoutId { header_names }, retry.clone())));
        }
        if !accepts_other_body {
            return Ok(None);
        }
        let last_attempt_time = *result.get_time_span().end();
        let surplus_event = requests
            .into_iter()
            .filter(|request| request.number == 1)
            .skip(self.count_queued_scripts())
            .find(|request| get_receive_time(request) > last_attempt_time);
        Ok(surplus_event.map(|request| {
            (UncorrelatedRequest::RetryWithNewId(request.event_id.clone()), request)
        }))
    }
}

/// Finds a request without an id that repeats the first attempt of a failed `result`.
fn find_retry_without_id<'a>(
    result: &ScenarioResult,
    requests: &'a [v1::ReceivedAttempt],
    accepts_other_body: bool,
) -> Option<&'a v1::ReceivedAttempt> {
    let first = result.attempts.first().filter(|_| !result.verdict.passed)?;
    requests.iter().find(|request| {
        // A request with another body can be a different kind of event, which `match` excluded.
        let is_unmatched = request.answer.as_ref().is_some_and(|answer| answer.status == 200);
        let has_own_body = request.body == first.body
            || (accepts_other_body && (!is_unmatched || request.body.is_empty()));
        request.event_id.is_empty()
            && request.method == first.method
            && has_own_body
            && get_receive_time(request) > get_receive_time(first)
    })
}

//! Builds and sends the requests of a test run, and retries them as a provider would.

use std::{ops::Range, slice};

use hookproof_proto::{
    retry_on::is_success,
    v1::{self, Failure},
};
use serde_json::Value;
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    backoff::Backoff,
    object::{SentRequest, TestRun},
};
use crate::drill::{
    error::{CheckError, InfrastructureError},
    file::{Ids, RequestContent},
    request::Request,
    response::{Response, is_retryable},
};

const MANUAL_REDELIVERY_ADVICE: &str = "store the event and respond with 2xx, then retry the work \
    yourself. If a job of yours requests redeliveries, set provider.redeliver = \"any\"";

impl TestRun<'_> {
    /// Makes the event at `event_index` the current one, and returns its genuine request.
    ///
    /// The `before` commands up to this event run first, in the file's order, because the events
    /// occurred in that order regardless of the order of delivery.
    pub async fn prepare_event(&self, event_index: usize) -> Result<Request, CheckError> {
        for index in self.prepared_event_count.get()..=event_index {
            self.set_current_event(&self.event_ids[index]);
            self.run_hook(self.drill.events[index].before.as_ref()).await?;
            self.prepared_event_count.set(index + 1);
        }
        let event = &self.drill.events[event_index];
        let event_id = &self.event_ids[event_index];
        self.set_current_event(event_id);
        Ok(self.build_request(&event.label, &event.content, event_id))
    }

    /// Builds a request for this object that is signed with the newest secret.
    pub fn build_request(&self, label: &str, content: &RequestContent, event_id: &str) -> Request {
        let ids = Ids { event: event_id.into(), ..self.get_ids() };
        let headers =
            content.headers.iter().map(|(name, value)| (name.clone(), value.render(&ids)));
        let shot = v1::Shot {
            event_id: event_id.into(),
            payload: content.body.render(&ids).into(),
            set_headers: headers.collect(),
            ..Default::default()
        };
        let secrets = self.drill.signing.secrets[..1].into();
        Request {
            label: format!("{label}{}", self.label_suffix),
            shot,
            secrets,
            retry_number: 0,
            query: None,
        }
    }

    /// Applies the events before `event_index`, and returns the request for that event unsent.
    pub async fn advance_to_event(&self, event_index: usize) -> Result<Request, CheckError> {
        self.apply_events(0..event_index).await?;
        self.prepare_event(event_index).await
    }

    /// Delivers the events in order, and waits for each to be applied.
    pub async fn apply_events(&self, event_indexes: Range<usize>) -> Result<(), CheckError> {
        for event_index in event_indexes {
            let request = self.prepare_event(event_index).await?;
            self.apply_request(event_index, &request).await?;
        }
        Ok(())
    }

    /// Delivers `request`, and returns the state once the event at `event_index` is applied.
    pub async fn apply_request(
        &self,
        event_index: usize,
        request: &Request,
    ) -> Result<Value, CheckError> {
        self.deliver_request(request).await?;
        self.wait_until_applied(event_index, request).await
    }

    /// Sends `request` until it is acknowledged, and returns that response.
    pub async fn deliver_request(&self, request: &Request) -> Result<Response, CheckError> {
        let mut response = self.send_attempts(request, is_success, true).await?;
        // A failure that is not transient rarely ends, so it gets only one redelivery.
        let status = response.get_status();
        if response.causes_redelivery() && !is_retryable(status) && self.session.has_baseline() {
            // `request` may test a skewed clock, so the redelivery keeps its timestamp offset.
            let mut redelivery = request.with_label_suffix("redelivered");
            redelivery.retry_number += 1;
            response = self.send_attempts(&redelivery, is_success, true).await?;
        }
        response.expect_success(request)?;
        Ok(response)
    }

    /// Sends `request` until its status satisfies `is_final` or is not retryable. At the retry
    /// timeout, returns the response of the last attempt that connected.
    pub async fn send_until(
        &self,
        request: &Request,
        is_final: impl FnMut(u32) -> bool,
    ) -> Result<Response, CheckError> {
        self.send_attempts(request, is_final, false).await
    }

    /// Sends a genuine `request` once. The check warns if the provider would not redeliver it.
    pub async fn send_first_attempt(&self, request: &Request) -> Result<Response, CheckError> {
        let response = self.send_until(request, |_| true).await?;
        if !response.causes_redelivery() {
            self.record_manual_redelivery(request, &response);
        }
        Ok(response)
    }

    pub fn is_acknowledged(&self, request: &Request) -> bool {
        self.acknowledged_event_ids.borrow().contains(&request.shot.event_id)
    }

    /// Implements `send_until`. `is_genuine` means that the provider could have sent `request`.
    async fn send_attempts(
        &self,
        request: &Request,
        mut is_final: impl FnMut(u32) -> bool,
        is_genuine: bool,
    ) -> Result<Response, CheckError> {
        let mut attempt = request.clone();
        let step_index = self.record_step(&request.label);
        let mut backoff = Backoff::for_redelivery();
        let mut retry_window = None;
        // If the request crashes the receiver, this response says more than the connection
        // errors that follow it.
        let mut last_connected_response: Option<Response> = None;
        loop {
            let response =
                self.send_for_step(step_index, slice::from_ref(&attempt)).await?.remove(0);
            if is_final(response.get_status()) || !is_retryable(response.get_status()) {
                self.session.record_progress();
                return Ok(response);
            }

            if is_genuine && !response.causes_redelivery() {
                self.record_manual_redelivery(request, &response);
            }
            attempt.retry_number += 1;

            // The window starts at the first failure, whose Retry-After extends it.
            let retry_after = response.get_retry_after();
            let (first_failure_at, timeout) = *retry_window.get_or_insert_with(|| {
                (Instant::now(), self.session.get_retry_timeout() + retry_after)
            });
            let detail = response.reply.detail.clone();
            if response.reply.failure() != Failure::Connect {
                last_connected_response = Some(response);
            } else if let Some(earlier_response) = &mut last_connected_response {
                earlier_response.is_receiver_down = true;
            }
            if self.session.has_timed_out(first_failure_at, timeout) {
                return last_connected_response.ok_or_else(|| self.build_unreachable_error(detail));
            }
            sleep(backoff.take_delay(retry_after)).await;
        }
    }

    /// The drill resends the event as an operator would, so that the check can finish. The check
    /// then warns, unless the provider's delivery had already succeeded.
    fn record_manual_redelivery(&self, request: &Request, response: &Response) {
        if !self.is_acknowledged(request)
            && response.get_status() != 0
            && let Err(failure) = response.expect_success(request)
        {
            let warning = failure
                .with_advice(MANUAL_REDELIVERY_ADVICE)
                .downgrade_to_warning("it is lost unless someone redelivers it manually");
            self.context.manual_redelivery.borrow_mut().get_or_insert(self.attach_steps(warning));
        }
    }

    /// Sends each of `requests` once, simultaneously, as one step that `action` describes.
    pub async fn send_simultaneously(
        &self,
        action: &str,
        requests: &[Request],
    ) -> Result<Vec<Response>, CheckError> {
        self.send_for_step(self.record_step(action), requests).await
    }

    /// All `requests` use the URL and the secrets of the first.
    async fn send_for_step(
        &self,
        step_index: usize,
        requests: &[Request],
    ) -> Result<Vec<Response>, CheckError> {
        let Request { shot, secrets, query, retry_number, .. } = &requests[0];
        let ids = Ids { event: shot.event_id.clone(), ..self.get_ids() };
        let retry_after_deadline = self.retry_after_deadlines.borrow_mut().remove(&ids.event);
        if let Some(deadline) = retry_after_deadline.filter(|_| *retry_number > 0) {
            sleep_until(deadline).await;
        }
        let provider = &self.drill.provider;
        let finish_shot =
            |request: &Request| provider.finish_shot(&request.shot, request.retry_number, &ids);
        let shots = requests.iter().map(finish_shot).collect();
        self.sent_requests.borrow_mut().extend(requests.iter().map(|request| SentRequest {
            label: request.label.clone(),
            event_id: request.shot.event_id.clone(),
            started_at: std::time::Instant::now(),
        }));
        let results = self.session.send_shots(&ids, secrets, shots, query.as_deref()).await?;
        let mut responses = Vec::new();
        for (request, (result, encoded)) in requests.iter().zip(results) {
            let mut response = Response::from(result).with_rules(&provider.rules);
            if matches!(response.reply.failure(), Failure::Dns | Failure::Tls | Failure::Blocked) {
                return Err(self.build_unreachable_error(response.reply.detail));
            }
            let mut step_log = self.step_log.borrow_mut();
            let mut exchange_log = self.context.exchange_log.borrow_mut();
            let index =
                exchange_log.add_exchange(step_log.get_sequence_id(), request, &encoded, &response);
            step_log.add_response(step_index, index, response.to_string());
            response.exchange_index = Some(index);
            self.last_exchange_index.set(Some(index));
            self.record_delivery(request, &response);
            responses.push(response);
        }
        Ok(responses)
    }

    fn record_delivery(&self, request: &Request, response: &Response) {
        let event_id = request.shot.event_id.clone();
        let retry_after = response.get_retry_after();
        if response.is_acknowledged() || request.shot.abandon {
            self.acknowledged_event_ids.borrow_mut().insert(event_id);
        } else if !retry_after.is_zero() {
            self.retry_after_deadlines.borrow_mut().insert(event_id, Instant::now() + retry_after);
        }
    }

    fn build_unreachable_error(&self, detail: String) -> CheckError {
        InfrastructureError::Unreachable { origin: self.drill.format_origin(), detail }.into()
    }
}

//! Executes one script step: hold, then forward, then delay, then respond or inject a fault.

use std::{future::pending, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::StreamExt;
use hookproof_proto::{limits::KIB, v1::Fault};
use hookproof_runtime::virtual_time::{self, VirtualInstant, get_wall_time};
use http::{
    Response, StatusCode,
    header::{CONTENT_LENGTH, DATE, LOCATION, RETRY_AFTER},
};
use http_body::Frame;
use http_body_util::{Either, StreamBody};
use tokio::{sync::watch, time::sleep};
use tracing::Span;

use super::{
    connection::RequestGuard,
    forwarder::{ForwardRequest, Forwarder},
    response::{AbortError, FrameStream, HttpResponse, build_text_response, to_http_response},
    span::{annotate_error, annotate_response},
};
use crate::{
    inbox::{AttemptHandle, Inbox, Step},
    record::{RecordedResponse, RedirectTarget, RetryAfter, is_body_fault},
};

const DRIP_INTERVAL: Duration = Duration::from_millis(100);
/// Lets hyper flush the headers and the start of a truncated body before the connection closes.
const TRUNCATE_DELAY: Duration = Duration::from_millis(10);
/// The `content-length` of a truncated body exceeds the step's body by this much.
const TRUNCATED_BYTES: usize = 100;
static FLOOD_CHUNK: [u8; 16 * KIB] = [b'.'; 16 * KIB];

/// A recorded attempt and its connection. Dropping it before completion records the attempt as
/// abandoned, since hyper drops it when the sender disconnects.
pub struct Exchange {
    inbox: Arc<Inbox>,
    handle: AttemptHandle,
    guard: RequestGuard,
    span: Span,
    is_complete: bool,
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if !self.is_complete {
            self.inbox.log.lock().complete_attempt(&self.handle, VirtualInstant::now(), true);
            annotate_error(&self.span, "abandoned");
        }
    }
}

impl Exchange {
    pub fn new(inbox: Arc<Inbox>, handle: AttemptHandle, guard: RequestGuard, span: Span) -> Self {
        Self { inbox, handle, guard, span, is_complete: false }
    }

    /// Waits for the step's barrier, forwarded response and delay, and then applies the step.
    pub async fn run_deferred_step(
        self,
        step: Arc<Step>,
        barrier: Option<watch::Receiver<bool>>,
        forward: Option<(Arc<Forwarder>, ForwardRequest)>,
    ) -> Result<HttpResponse, AbortError> {
        let wait_for_step = async {
            if let Some(mut barrier) = barrier {
                let _ = barrier.wait_for(|is_released| *is_released).await;
            }
            let forwarded = match forward {
                Some((forwarder, request)) => self.forward_request(forwarder, request).await,
                None => None,
            };
            if !step.delay.is_zero() {
                virtual_time::sleep_until(VirtualInstant::now() + step.delay).await;
            }
            if step.fault == Fault::Hang {
                pending::<()>().await;
            }
            forwarded
        };
        let forwarded = tokio::select! {
            biased;
            forwarded = wait_for_step => forwarded,
            () = self.wait_for_interruption() => return Err(AbortError),
        };
        self.apply_step(&step, forwarded)
    }

    /// The step's status, headers and body override those of the `forwarded` response.
    pub fn apply_step(
        mut self,
        step: &Step,
        forwarded: Option<Response<Bytes>>,
    ) -> Result<HttpResponse, AbortError> {
        if matches!(step.fault, Fault::Reset | Fault::Close | Fault::Garbage) {
            let now = VirtualInstant::now();
            self.record_response(RecordedResponse {
                fault: step.fault,
                ..RecordedResponse::new(0, now)
            });
            // Closing a shared HTTP/2 socket would also fail the requests of other events.
            if !self.guard.connection.is_shared() {
                self.guard.connection.close_socket(step.fault);
            }
            return Err(AbortError);
        }
        let mut response = forwarded.unwrap_or_default();
        if let Some(status) = step.status {
            *response.status_mut() = status;
        }
        if !step.headers.is_empty() {
            response.headers_mut().extend(step.headers.clone());
        }
        if !step.body.is_empty() {
            *response.body_mut() = step.body.clone();
        }
        if let Some(value) = step.build_retry_after_header() {
            response.headers_mut().insert(RETRY_AFTER, value);
        }
        // hyper's own `Date` is real, and a sender may count a Retry-After date from it.
        if virtual_time::are_steps_enabled()
            && let Ok(date) = httpdate::fmt_http_date(get_wall_time()).try_into()
        {
            response.headers_mut().entry(DATE).or_insert(date);
        }
        if !is_body_fault(step.fault) {
            return Ok(self.send_response(response));
        }
        self.record_response(self.build_recorded_response(&response, step.fault));
        if step.fault == Fault::Truncate {
            let declared_length = response.body().len() + TRUNCATED_BYTES;
            response.headers_mut().insert(CONTENT_LENGTH, declared_length.into());
        }
        Ok(response.map(|prefix| {
            Either::Right(StreamBody::new(self.stream_faulty_body(prefix, step.fault)))
        }))
    }

    pub fn send_response(mut self, response: Response<Bytes>) -> HttpResponse {
        self.record_response(self.build_recorded_response(&response, Fault::Unspecified));
        // Retry delays are measured only from failures, so a success needs no flush time.
        if !response.status().is_success() {
            self.guard.connection.track_flush(self.inbox.clone(), self.handle.clone());
        }
        to_http_response(response)
    }

    /// Returns the response from the inbox's `forward_url`, or a 502 if there is none.
    async fn forward_request(
        &self,
        forwarder: Arc<Forwarder>,
        request: ForwardRequest,
    ) -> Option<Response<Bytes>> {
        let url = self.inbox.forward_url.clone()?;
        let inbox = self.inbox.clone();
        let handle = self.handle.clone();
        // A separate task completes the request to the receiver even if the sender disconnects.
        let task = tokio::spawn(async move {
            match forwarder.send_request(&inbox, &url, request).await {
                Ok(response) => {
                    inbox.log.lock().record_forward_result(&handle, Ok(response.status().as_u16()));
                    response
                }
                Err(error) => {
                    let cause = error.to_string();
                    inbox.log.lock().record_forward_result(&handle, Err(cause));
                    build_text_response(StatusCode::BAD_GATEWAY, "forward_url did not respond")
                }
            }
        });
        task.await.ok()
    }

    /// Returns when the sender disconnects or the inbox is closed.
    async fn wait_for_interruption(&self) {
        self.inbox.closed.run_until_cancelled(self.guard.connection.wait_for_disconnect()).await;
    }

    /// Returns `false` if the exchange is interrupted before the next byte of a drip is due.
    async fn wait_for_drip(&self) -> bool {
        let deadline = VirtualInstant::now() + DRIP_INTERVAL;
        virtual_time::run_until(deadline, self.wait_for_interruption()).await.is_none()
    }

    fn build_recorded_response(
        &self,
        response: &Response<Bytes>,
        fault: Fault,
    ) -> RecordedResponse {
        let now = VirtualInstant::now();
        let (status, headers) = (response.status().as_u16(), response.headers());
        let retry_after = (headers.get(RETRY_AFTER))
            .map(|header| RetryAfter::new(header, headers.get(DATE), get_wall_time()));
        let location = RedirectTarget::is_redirect_status(status).then(|| headers.get(LOCATION));
        let redirect = location.flatten().and_then(|location| {
            self.inbox.record_redirect(&self.handle, &String::from_utf8_lossy(location.as_bytes()))
        });
        RecordedResponse { fault, retry_after, redirect, ..RecordedResponse::new(status, now) }
    }

    fn record_response(&mut self, response: RecordedResponse) {
        annotate_response(&self.span, response.status, response.fault);
        let is_streaming = is_body_fault(response.fault);
        self.is_complete = !is_streaming;
        self.inbox.log.lock().record_response(&self.handle, response, is_streaming);
    }

    /// Streams `prefix`, and then truncates, drips, floods or stalls the body as `fault` says.
    fn stream_faulty_body(mut self, prefix: Bytes, fault: Fault) -> FrameStream {
        let frames = async_stream::stream! {
            yield Ok(Frame::data(if prefix.is_empty() { Bytes::from_static(b"{") } else { prefix }));
            if fault == Fault::Truncate {
                sleep(TRUNCATE_DELAY).await;
                self.inbox.log.lock().complete_attempt(&self.handle, VirtualInstant::now(), false);
                self.is_complete = true;
            }
            while !self.is_complete && !self.inbox.closed.is_cancelled() {
                if fault == Fault::Flood {
                    tokio::task::consume_budget().await;
                    yield Ok(Frame::data(Bytes::from_static(&FLOOD_CHUNK)));
                } else if fault == Fault::Stall {
                    self.wait_for_interruption().await;
                    break;
                } else if self.wait_for_drip().await {
                    yield Ok(Frame::data(Bytes::from_static(b" ")));
                } else {
                    break;
                }
            }
            yield Err(AbortError);
        };
        frames.boxed()
    }
}

//! AwaitDelivery. It follows the delivery's events instead of reading its state again, because a
//! Replay or Purge can replace an outcome before the next read.

use std::{sync::Arc, time::Duration};

use hookproof_proto::{error::build_error_status, text::format_count, time, v1};
use hookproof_runtime::grpc::build_shutdown_status;
use tokio::time::{Instant, timeout_at};
use tonic::{Code, Status};

use super::service::Service;
use crate::{
    domain::{event_log::Cursor, time::WallTime},
    engine::EngineError,
    notify::Topic,
    repository::{Filter, RequestError, apply_event},
};

impl Service {
    /// Returns the delivery `name` as it was at the end of its current run.
    pub(super) async fn wait_for_outcome(
        &self,
        name: &str,
        timeout: Duration,
    ) -> Result<v1::Delivery, Status> {
        let deadline = Instant::now() + timeout;
        let to_not_found = || Status::from(RequestError::DeliveryNotFound { name: name.into() });
        let topic = Topic::from_delivery_name(name).ok_or_else(to_not_found)?;
        let subscription = self.engine.notifier.subscribe_to(vec![topic]);
        let owned_name = name.to_owned();
        let first_read = self.engine.run_read(move |repository| {
            let metadata = repository.store.get_metadata()?;
            let delivery = repository.get_delivery(&owned_name, false)?;
            Ok((delivery, Cursor::new(&metadata, metadata.last_event)))
        });
        let (mut delivery, mut cursor) = first_read.await?;
        let filter = Arc::new(Filter { delivery_names: vec![name.into()], ..Filter::default() });
        let mut is_caught_up = true;
        while delivery.outcome.is_none() {
            if is_caught_up {
                if Instant::now() >= deadline {
                    let current = self.read_delivery(name, false).await?;
                    return match current.outcome {
                        Some(_) => Ok(current),
                        None => Err(build_timeout_status(&current, timeout)),
                    };
                }
                let notified = timeout_at(deadline, subscription.wait_for_notification());
                let result = self.shutdown.run_until_cancelled(notified).await;
                let _ = result.ok_or_else(build_shutdown_status)?;
            }
            let page = match self.engine.read_watch_page(filter.clone(), cursor).await {
                Err(EngineError::Request(RequestError::Cursor(_))) => return Err(to_not_found()),
                result => result?,
            };
            for entry in page.entries {
                apply_event(&mut delivery, entry.event.kind);
            }
            (cursor, is_caught_up) = (page.next_cursor, page.is_caught_up);
            if is_caught_up && delivery.outcome.is_none() && !page.missing_names.is_empty() {
                return Err(to_not_found());
            }
        }
        Ok(delivery)
    }
}

fn build_timeout_status(delivery: &v1::Delivery, timeout: Duration) -> Status {
    let (timeout, progress) = (time::format(timeout), describe_progress(delivery));
    let message = format!("delivery {} has not ended after {timeout}: {progress}", delivery.id);
    build_error_status(Code::DeadlineExceeded, "NOT_ENDED", message)
}

/// Describes a pending delivery, for the error of an AwaitDelivery call that has timed out.
fn describe_progress(delivery: &v1::Delivery) -> String {
    let attempt_count = delivery.attempts.last().map_or(0, |attempt| attempt.number);
    let last_result = match delivery.attempts.last().and_then(|attempt| attempt.reply.as_ref()) {
        None => String::new(),
        Some(v1::Reply { status: 0, detail, .. }) => {
            format!("; attempt {attempt_count} failed ({detail})")
        }
        Some(v1::Reply { status, .. }) => format!("; attempt {attempt_count} got {status}"),
    };
    let due_at = delivery.next_attempt_time.map(WallTime::from_timestamp);
    let next_state = match due_at.map(|due_at| due_at.saturating_duration_since(WallTime::now())) {
        None => "in flight".to_owned(),
        Some(Duration::ZERO) => "due, and is queued".to_owned(),
        Some(delay) => format!("scheduled in {}", time::format(delay)),
    };
    let (attempts, next_number) = (format_count(attempt_count, "attempt"), attempt_count + 1);
    format!("it has made {attempts}{last_result}; attempt {next_number} is {next_state}")
}

//! WatchDeliveries: a cursor over the stored log, read only as fast as the client receives.

use std::{sync::Arc, time::Duration};

use futures_util::stream::BoxStream;
use hookproof_proto::{
    ValidationError,
    limits::KIB,
    v1::{
        self,
        watch_deliveries_response::{Checkpoint, Event},
    },
};
use hookproof_runtime::{
    grpc::build_shutdown_status,
    response_budget::{Reservation, ResponseBudget},
};
use tokio::time::{Instant, timeout_at};
use tonic::Status;

use super::service::Service;
use crate::{
    domain::{
        event_log::{Cursor, LogEventKind},
        ids::LogPosition,
        metadata::StoreMetadata,
        time::WallTime,
    },
    notify::Topic,
    repository::{Filter, LogEntry, Repository, RequestError, WatchPage},
};

/// A stream that has sent nothing for this long sends a checkpoint, if the log has advanced.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(5);
const SHORT_PAGE_BYTES: usize = 16 * KIB;

pub type EventStream = BoxStream<'static, Result<v1::WatchDeliveriesResponse, Status>>;

fn list_topics(filter: &Filter) -> Vec<Topic> {
    match (&filter.delivery_names[..], filter.event_id.as_str()) {
        ([], "") => vec![Topic::ANY],
        ([], event_id) => vec![Topic::from_event_id(event_id)],
        (names, _) => names.iter().filter_map(|name| Topic::from_delivery_name(name)).collect(),
    }
}

fn check_deliveries_stored(missing_names: &[String]) -> Result<(), RequestError> {
    match missing_names.first() {
        Some(name) => Err(RequestError::DeliveryNotFound { name: name.clone() }),
        None => Ok(()),
    }
}

/// `cursor` is that of the page which contains `entry`.
fn build_event_response(
    metadata: &StoreMetadata,
    mut cursor: Cursor,
    entry: LogEntry,
) -> v1::WatchDeliveriesResponse {
    let LogEntry { position, event, spec } = entry;
    cursor.after = position;
    v1::WatchDeliveriesResponse {
        cursor: cursor.to_string(),
        time: Some(event.time.to_timestamp()),
        delivery_id: metadata.format_delivery_name(event.delivery),
        event_id: spec.event_id.clone(),
        url: spec.redacted_url.clone(),
        event: Some(match event.kind {
            LogEventKind::Accepted => Event::Accepted(Default::default()),
            LogEventKind::Attempt { attempt, .. } => Event::Attempt(attempt),
            LogEventKind::Outcome(outcome) => Event::Outcome(outcome),
            LogEventKind::Replayed(record) => Event::Replayed(record),
        }),
    }
}

/// The responses of one page. A subscriber that stops reading keeps it, so it holds no spec.
struct ResponsePage {
    responses: Vec<(LogPosition, v1::WatchDeliveriesResponse)>,
    next_cursor: Cursor,
    is_caught_up: bool,
    missing_names: Vec<String>,
    reservation: Option<Reservation>,
}

impl ResponsePage {
    /// While `budget` is used up, keeps only the first `SHORT_PAGE_BYTES` of `page`.
    fn new(page: WatchPage, metadata: &StoreMetadata, budget: &ResponseBudget) -> Self {
        let WatchPage { mut entries, mut next_cursor, mut is_caught_up, missing_names } = page;
        let sizes = entries
            .iter()
            .map(|entry| entry.estimate_response_size() + size_of::<v1::WatchDeliveriesResponse>());
        let reservation = budget.try_reserve_bytes(sizes.clone().sum());
        let mut total_bytes = 0;
        let is_within_short_page = |size: &usize| {
            total_bytes += size;
            total_bytes <= SHORT_PAGE_BYTES
        };
        let short_count = sizes.take_while(is_within_short_page).count().max(1);
        if reservation.is_none() && short_count < entries.len() {
            entries = entries.drain(..short_count).collect();
            next_cursor.after = entries[short_count - 1].position;
            is_caught_up = false;
        }
        let to_response =
            |entry: LogEntry| (entry.position, build_event_response(metadata, next_cursor, entry));
        let responses = entries.into_iter().map(to_response).collect();
        Self { responses, next_cursor, is_caught_up, missing_names, reservation }
    }
}

fn build_checkpoint_response(cursor: Cursor, caught_up: bool) -> v1::WatchDeliveriesResponse {
    v1::WatchDeliveriesResponse {
        cursor: cursor.to_string(),
        time: Some(WallTime::now().to_timestamp()),
        event: Some(Event::Checkpoint(Checkpoint { caught_up })),
        ..Default::default()
    }
}

impl Service {
    pub(super) async fn open_event_stream(
        &self,
        request: v1::WatchDeliveriesRequest,
    ) -> Result<EventStream, Status> {
        let filter = request.filter.unwrap_or_default();
        if !filter.states.is_empty() {
            let problem = "cannot be watched, since states change; read the outcome events";
            return Err(ValidationError::new("filter.states", problem).into());
        }
        let requested_cursor = match request.after_cursor.as_str() {
            "" => None,
            text => Some(text.parse::<Cursor>()?),
        };
        if requested_cursor.is_some() && request.live_only {
            let problem = "cannot be set together with after_cursor; keep one of them";
            return Err(ValidationError::new("live_only", problem).into());
        }
        let filter = Arc::new(Filter::new(filter)?);
        let (engine, shutdown) = (self.engine.clone(), self.shutdown.clone());
        let budget = self.watch_budget.clone();
        let subscription = engine.notifier.subscribe_to(list_topics(&filter));
        let metadata = engine.get_metadata().await?;
        let start = if request.live_only { metadata.last_event } else { LogPosition::START };
        let cursor = requested_cursor.unwrap_or(Cursor::new(&metadata, start));
        let name_count = filter.delivery_names.len();
        // The engine converts the page, because a stalled stream would not receive it to do so.
        let read_page = move |cursor| {
            let (engine, filter, budget) = (engine.clone(), filter.clone(), budget.clone());
            let read = move |repository: &mut Repository| {
                Ok(ResponsePage::new(
                    repository.read_watch_page(&filter, cursor)?,
                    &metadata,
                    &budget,
                ))
            };
            async move { engine.run_background_read(read).await }
        };
        // The first page is read here, so that an expired cursor fails the call itself.
        let mut page = read_page(cursor).await?;
        if requested_cursor.is_none() {
            check_deliveries_stored(&page.missing_names)?;
        }

        Ok(Box::pin(async_stream::try_stream! {
            let mut last_sent = cursor.after;
            let mut must_report_caught_up = request.report_caught_up;
            let mut next_checkpoint_at = Instant::now() + CHECKPOINT_INTERVAL;
            loop {
                let ResponsePage { responses, next_cursor, is_caught_up, missing_names, reservation } = page;
                for (position, response) in responses {
                    last_sent = position;
                    next_checkpoint_at = Instant::now() + CHECKPOINT_INTERVAL;
                    yield response;
                }
                drop(reservation);
                if must_report_caught_up && next_cursor.after >= metadata.last_event {
                    must_report_caught_up = false;
                    last_sent = next_cursor.after;
                    yield build_checkpoint_response(next_cursor, true);
                }
                if Instant::now() >= next_checkpoint_at {
                    next_checkpoint_at = Instant::now() + CHECKPOINT_INTERVAL;
                    if last_sent != next_cursor.after {
                        last_sent = next_cursor.after;
                        yield build_checkpoint_response(next_cursor, false);
                    }
                }
                if is_caught_up {
                    // No event can follow once every named delivery has been removed.
                    if missing_names.len() == name_count {
                        check_deliveries_stored(&missing_names)?;
                    }
                    let notified = timeout_at(next_checkpoint_at, subscription.wait_for_notification());
                    let _ = shutdown.run_until_cancelled(notified).await.ok_or_else(build_shutdown_status)?;
                }
                page = read_page(next_cursor).await?;
            }
        }))
    }
}

//! The gRPC client that follows a Hookproof sender. It records the sender's attempts, outcomes
//! and replays in the inboxes that they were addressed to.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use hookproof_proto::{
    error::get_reason,
    headers::EVENT_ID,
    time,
    v1::{self, watch_deliveries_response::Event},
};
use hookproof_runtime::virtual_time::VirtualInstant;
use hookproof_runtime::{Connection, stall_intervals::StallIntervals};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tonic::{Code, Response, Status};
use url::Url;

use crate::{
    accepted_deliveries::AcceptedDeliveries,
    error::RequestError,
    inbox::{EventLog, Inbox, InboxRegistry},
    record::{
        DeliveryId, EventHistory, OutcomeSource, ReportedAttempt, ReportedOutcome, SenderEvent,
        to_system_time,
    },
    resync::Resync,
    sender_clock::SenderClock,
};

const MIN_RECONNECT_DELAY: Duration = Duration::from_millis(10);
const MAX_RECONNECT_DELAY: Duration = Duration::from_millis(250);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
/// The limit for a lookup that a call can do without.
pub const OPTIONAL_LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);
const LOOKUP_PAGE_SIZE: u32 = 1000;
/// Bounds a lookup that does not name an event, on a sender with many deliveries.
const MAX_LISTED_DELIVERIES: usize = 10_000;
/// The codes with which the sender rejects an expired cursor, or one from another store.
const STALE_CURSOR_CODES: [Code; 3] =
    [Code::OutOfRange, Code::InvalidArgument, Code::FailedPrecondition];

pub struct SenderWatcher {
    connection: Connection,
    inboxes: Arc<InboxRegistry>,
    /// The sender can reach this port under any host name.
    webhook_port: u16,
    outages: Mutex<StallIntervals>,
}

/// The state that persists across reconnections.
#[derive(Default)]
struct WatchProgress {
    cursor: String,
    /// The commit time of the newest event that was read.
    read_through: Option<SystemTime>,
    clock: SenderClock,
    accepted_deliveries: AcceptedDeliveries,
    /// Set while the sender's log is read from its start.
    resync: Option<Resync>,
    /// Set until `resync` ends, if subscriptions from before this time may have missed an outcome.
    gap_time: Option<VirtualInstant>,
    /// When the last stream failed, until another is open.
    disconnected_at: Option<VirtualInstant>,
    /// Zero until an error follows the latest message.
    reconnect_delay: Duration,
    /// The code of the last logged error, so that a repeated error is logged once.
    logged_code: Option<Code>,
}

impl SenderWatcher {
    pub fn new(connection: Connection, inboxes: Arc<InboxRegistry>, webhook_port: u16) -> Self {
        Self { connection, inboxes, webhook_port, outages: Mutex::default() }
    }

    /// Returns a snapshot of the intervals in which the sender was unreachable.
    pub fn get_outages(&self) -> StallIntervals {
        self.outages.lock().clone()
    }

    /// Reads the sender's event stream and reconnects after errors, until the future is dropped.
    pub async fn watch_deliveries(&self) {
        let mut progress = WatchProgress::default();
        loop {
            let Err(status) = self.read_stream(&mut progress).await else { continue };
            let disconnected_at = *progress.disconnected_at.get_or_insert_with(VirtualInstant::now);
            if STALE_CURSOR_CODES.contains(&status.code()) && !progress.cursor.is_empty() {
                tracing::warn!("the sender rejected the cursor; reading from its oldest event");
                // A replaced store took no new deliveries after the stream failed. Otherwise the
                // sender kept running, and the removed events can be more recent.
                let is_expired = get_reason(&status).as_deref() == Some("CURSOR_EXPIRED");
                progress.gap_time =
                    Some(if is_expired { VirtualInstant::now() } else { disconnected_at });
                progress.cursor.clear();
                continue;
            }
            self.outages.lock().begin(Instant::now());
            if progress.logged_code != Some(status.code()) {
                progress.logged_code = Some(status.code());
                let cause = match status.code() {
                    Code::Unauthenticated => "it requires a token; set --sender-token-file",
                    _ => status.message(),
                };
                tracing::warn!(cause, "cannot follow the sender; trying again");
            }
            progress.reconnect_delay =
                (progress.reconnect_delay * 2).clamp(MIN_RECONNECT_DELAY, MAX_RECONNECT_DELAY);
            sleep(progress.reconnect_delay).await;
        }
    }

    /// Reads one stream until it fails. Returns `Ok` if it must be reopened to include history.
    async fn read_stream(&self, progress: &mut WatchProgress) -> Result<(), Status> {
        // While no inbox exists, nothing in the sender's history can be addressed to one.
        let live_only = progress.cursor.is_empty() && self.inboxes.count_inboxes() == 0;
        if progress.cursor.is_empty() {
            progress.resync = Some(Resync::new(VirtualInstant::now(), progress.read_through));
        }
        let request = v1::WatchDeliveriesRequest {
            filter: None,
            after_cursor: progress.cursor.clone(),
            live_only,
            report_caught_up: progress.resync.is_some(),
        };
        let mut stream = self.connection.sender().watch_deliveries(request).await?.into_inner();
        if live_only && self.inboxes.count_inboxes() > 0 {
            return Ok(());
        }
        self.outages.lock().end(Instant::now());
        progress.disconnected_at = None;
        tracing::info!("following the sender");
        while let Some(mut message) = stream.message().await? {
            progress.cursor = std::mem::take(&mut message.cursor);
            progress.reconnect_delay = Duration::ZERO;
            progress.logged_code = None;
            self.handle_message(message, progress);
        }
        Err(Status::unavailable("the stream ended"))
    }

    fn handle_message(&self, message: v1::WatchDeliveriesResponse, progress: &mut WatchProgress) {
        let (Some(kind), Some(time)) = (message.event, to_system_time(message.time)) else {
            return;
        };
        if let Event::Checkpoint(checkpoint) = kind {
            if let Some(resync) = progress.resync.take_if(|_| checkpoint.caught_up) {
                progress.accepted_deliveries.record_losses(resync.started_at);
                resync.record_losses(&self.inboxes, progress.gap_time.take());
            }
            return;
        }
        progress.read_through = progress.read_through.max(Some(time));
        progress.clock.add_sample(time, SystemTime::now());
        let Some(inbox) = self.find_destination_inbox(&message.url, &message.event_id) else {
            return;
        };
        if matches!(kind, Event::Accepted(_)) {
            progress.accepted_deliveries.insert_delivery(&inbox, &message.event_id);
            if progress.resync.is_none() {
                return;
            }
        } else {
            progress.accepted_deliveries.remove_delivery(&inbox, &message.event_id);
        }
        let event = SenderEvent { delivery_id: DeliveryId(message.delivery_id), time, kind };
        let mut log = inbox.log.lock();
        let event_id = log.resolve_alias(&message.event_id).to_owned();
        let resync = progress.resync.as_mut();
        if resync.is_none_or(|resync| resync.track_event(&inbox.name, &mut log, &event_id, &event))
        {
            record_event(&inbox, &mut log, &event_id, event, &progress.clock);
        }
        drop(log);
        self.inboxes.enforce_memory_budget();
    }

    /// Returns the inbox to which a delivery of `sender_event_id` to `url` is addressed.
    fn find_destination_inbox(&self, url: &str, sender_event_id: &str) -> Option<Arc<Inbox>> {
        let url = Url::parse(url).ok()?;
        let inbox = self.inboxes.find_by_path(url.path())?;
        let is_this_verifier = url.origin() == self.inboxes.base_url.origin()
            || url.port_or_known_default() == Some(self.webhook_port);
        // Behind a proxy or tunnel the address differs, and only an arrival proves the destination.
        (is_this_verifier || inbox.has_received_event(sender_event_id)).then_some(inbox)
    }

    /// Returns the sender's latest delivery of the event `event_id` to `inbox`.
    pub async fn fetch_delivery(
        &self,
        inbox: &Arc<Inbox>,
        event_id: &str,
    ) -> Result<Option<v1::Delivery>, RequestError> {
        let event_id = get_sender_event_id(inbox, event_id).unwrap_or_else(|| event_id.into());
        if event_id.is_empty() {
            return Ok(None);
        }
        let filter = v1::DeliveryFilter { event_id, ..Default::default() };
        let deliveries = self.list_deliveries(filter).await?.into_iter();
        let addressed = deliveries.filter(|delivery| self.is_addressed_to(delivery, inbox));
        Ok(addressed.max_by_key(|delivery| to_system_time(delivery.accept_time)))
    }

    /// Returns the id of an event that has a pending delivery to `inbox`, but no request there.
    /// An empty `event_id` selects any event. Returns `None` if the sender does not respond.
    pub async fn find_unreceived_event(
        &self,
        inbox: &Arc<Inbox>,
        event_id: &str,
    ) -> Option<String> {
        let filter = v1::DeliveryFilter {
            event_id: event_id.into(),
            states: vec![v1::State::Scheduled.into(), v1::State::InFlight.into()],
            ..Default::default()
        };
        let lookup = timeout(OPTIONAL_LOOKUP_TIMEOUT, self.list_deliveries(filter));
        let unreceived = lookup.await.ok()?.ok()?.into_iter().find(|delivery| {
            self.is_addressed_to(delivery, inbox) && !inbox.has_received_event(&delivery.event_id)
        });
        Some(unreceived?.event_id)
    }

    pub fn is_addressed_to(&self, delivery: &v1::Delivery, inbox: &Arc<Inbox>) -> bool {
        let destination = self.find_destination_inbox(&delivery.url, &delivery.event_id);
        destination.is_some_and(|destination| Arc::ptr_eq(&destination, inbox))
    }

    pub fn is_addressed_to_any_inbox(&self, delivery: &v1::Delivery) -> bool {
        self.find_destination_inbox(&delivery.url, &delivery.event_id).is_some()
    }

    /// Lists the deliveries that satisfy `filter`, oldest first. Unless `filter` names an event,
    /// the list ends after about `MAX_LISTED_DELIVERIES`.
    pub async fn list_deliveries(
        &self,
        filter: v1::DeliveryFilter,
    ) -> Result<Vec<v1::Delivery>, RequestError> {
        let max_count = if filter.event_id.is_empty() { MAX_LISTED_DELIVERIES } else { usize::MAX };
        let mut request = v1::ListDeliveriesRequest {
            filter: Some(filter),
            page_size: LOOKUP_PAGE_SIZE,
            ..Default::default()
        };
        let mut deliveries = Vec::new();
        loop {
            let page =
                call_sender(self.connection.sender().list_deliveries(request.clone())).await?;
            deliveries.extend(page.deliveries);
            if page.next_page_token.is_empty() || deliveries.len() >= max_count {
                return Ok(deliveries);
            }
            request.page_token = page.next_page_token;
        }
    }

    pub async fn find_unmatched_events(
        &self,
        request: v1::FindUnmatchedEventsRequest,
    ) -> Result<v1::FindUnmatchedEventsResponse, RequestError> {
        call_sender(self.connection.endpoints().find_unmatched_events(request)).await
    }

    /// Returns the first page of the endpoints of `tenant`.
    pub async fn list_endpoints(&self, tenant: &str) -> Result<Vec<v1::Endpoint>, RequestError> {
        let request = v1::ListEndpointsRequest { tenant: tenant.into(), ..Default::default() };
        Ok(call_sender(self.connection.endpoints().list_endpoints(request)).await?.endpoints)
    }
}

async fn call_sender<T>(
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, RequestError> {
    match timeout(LOOKUP_TIMEOUT, call).await {
        Ok(Ok(response)) => Ok(response.into_inner()),
        Ok(Err(status)) if status.code() == Code::Unauthenticated => {
            Err(RequestError::SenderUnauthenticated)
        }
        Ok(Err(status)) => Err(RequestError::SenderUnavailable { cause: status.message().into() }),
        Err(_) => {
            let cause = format!("the call timed out after {}", time::format(LOOKUP_TIMEOUT));
            Err(RequestError::SenderUnavailable { cause })
        }
    }
}

fn record_event(
    inbox: &Inbox,
    log: &mut EventLog,
    event_id: &str,
    event: SenderEvent,
    clock: &SenderClock,
) {
    // An older event is for an earlier inbox of the same name, unless the sender's clock is behind.
    if event.time < inbox.created_at {
        let may_be_newer = clock.compute_lower_bound(inbox.created_at) <= Some(event.time);
        let history = log.get_history(event_id);
        if !(may_be_newer && history.is_some_and(|history| is_continued_by(history, &event))) {
            return;
        }
    }
    let SenderEvent { delivery_id, time, kind } = event;
    let now = VirtualInstant::now();
    match kind {
        Event::Attempt(attempt) => {
            let mut reported = ReportedAttempt::new(delivery_id, attempt);
            reported.predates_inbox = reported.started_at < Some(inbox.created_at);
            log.record_reported_attempt(event_id, reported, now);
        }
        Event::Outcome(outcome) => {
            let source = OutcomeSource::Sender { delivery_id, time };
            log.record_outcome(event_id, ReportedOutcome { outcome, source }, now);
        }
        Event::Replayed(_) => log.record_replay(event_id, now),
        Event::Accepted(_) | Event::Checkpoint(_) => {}
    }
}

/// Whether `event` concerns an attempt in `history`, or follows one.
fn is_continued_by(history: &EventHistory, event: &SenderEvent) -> bool {
    match &event.kind {
        Event::Attempt(attempt) => history.attempts.iter().any(|received| {
            received.get_sender_number().is_some_and(|number| number <= attempt.number)
        }),
        _ => history
            .iter_reported_attempts()
            .any(|(_, reported)| reported.delivery_id == event.delivery_id),
    }
}

/// Returns the `x-event-id` of the event's latest attempt, which can differ from the inbox's id.
fn get_sender_event_id(inbox: &Inbox, event_id: &str) -> Option<String> {
    let log = inbox.log.lock();
    let latest_attempt = log.get_history(event_id)?.attempts.back()?;
    latest_attempt.request.get_header(&EVENT_ID).map(str::to_owned)
}

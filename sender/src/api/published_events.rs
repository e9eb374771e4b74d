//! Assembles the responses of ListEvents and FindUnmatchedEvents from batches, each of which is one
//! short read.

use std::sync::Arc;

use hookproof_proto::{
    ValidationError,
    limits::{MAX_RESPONSE_BYTES, clamp_page_size},
    text::quote_text,
    v1,
};
use prost::Message;
use prost_types::Timestamp;
use tonic::Status;

use super::{service::Service, validation::ValidationResult};
use crate::{
    domain::time::WallTime,
    repository::{EventCursor, EventRange, Repository},
};

const MAX_SCANNED_UNMATCHED_EVENTS: usize = 10_000;
const MAX_LISTED_UNMATCHED_EVENTS: usize = 100;

pub fn build_event_range(
    tenant: String,
    published_after: Option<Timestamp>,
    published_before: Option<Timestamp>,
) -> ValidationResult<EventRange> {
    let after = published_after.map_or(WallTime::MIN, WallTime::from_timestamp);
    let before = published_before.map_or(WallTime::MAX, WallTime::from_timestamp);
    if after > before {
        let problem = "is later than published_before, so no event can match";
        return Err(ValidationError::new("published_after", problem));
    }
    Ok(EventRange { tenant, after: EventCursor::from_time(after), before })
}

impl Service {
    pub(super) async fn search_unmatched_events(
        &self,
        request: v1::FindUnmatchedEventsRequest,
    ) -> Result<v1::FindUnmatchedEventsResponse, Status> {
        let get_time = |time: Option<_>| time.map_or(WallTime::MIN, WallTime::from_timestamp);
        let published_after = get_time(request.published_after);
        let mut events = Vec::new();
        let mut scanned_count = 0;
        let mut next_key = Some(Vec::new());
        while let Some(after_key) =
            next_key.take_if(|_| scanned_count < MAX_SCANNED_UNMATCHED_EVENTS)
        {
            let event_id = request.event_id.clone();
            let read = move |repository: &mut Repository| {
                repository.list_unmatched_events(&event_id, &after_key)
            };
            let batch;
            (batch, next_key) = self.engine.run_read(read).await?;
            scanned_count += batch.len();
            let recent =
                batch.into_iter().filter(|event| get_time(event.publish_time) > published_after);
            events.extend(recent.map(|event| v1::PublishedEvent { labels: [].into(), ..event }));
            events.sort_by_key(|event| get_time(event.publish_time));
            events.drain(..events.len().saturating_sub(MAX_LISTED_UNMATCHED_EVENTS));
        }
        Ok(v1::FindUnmatchedEventsResponse { events, incomplete: next_key.is_some() })
    }

    /// The caller has validated the tenant and the event types of `request`.
    pub(super) async fn read_event_page(
        &self,
        request: v1::ListEventsRequest,
    ) -> Result<v1::ListEventsResponse, Status> {
        let v1::ListEventsRequest {
            tenant,
            event_types,
            published_after,
            published_before,
            page_size,
            page_token,
        } = request;
        let mut range = build_event_range(tenant, published_after, published_before)?;
        if !page_token.is_empty() {
            let cursor = EventCursor::from_page_token(&page_token).ok_or_else(|| {
                let problem = format!("{} is not from this list", quote_text(&page_token));
                ValidationError::new("page_token", problem)
            })?;
            range.after = range.after.max(cursor);
        }
        let (event_types, page_size) = (Arc::new(event_types), clamp_page_size(page_size));
        let mut response = v1::ListEventsResponse::default();
        let mut response_bytes = 0;
        let mut last_listed: Option<EventCursor> = None;
        loop {
            let (batch_range, event_types) = (range.clone(), event_types.clone());
            let read = move |repository: &mut Repository| {
                repository.list_events(&batch_range, &event_types)
            };
            let batch = self.engine.run_read(read).await?;
            for (cursor, event) in batch.events {
                response_bytes += event.encoded_len();
                if let Some(last_listed) = last_listed
                    && (response.events.len() == page_size || response_bytes > MAX_RESPONSE_BYTES)
                {
                    response.next_page_token = last_listed.to_page_token();
                    return Ok(response);
                }
                response.events.push(event);
                last_listed = Some(cursor);
            }
            let Some(cursor) = batch.next_cursor else { return Ok(response) };
            range.after = cursor;
        }
    }
}

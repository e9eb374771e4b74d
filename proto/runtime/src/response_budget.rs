//! Bounds the memory of large gRPC responses, from before they are read until they are sent.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use hookproof_proto::limits::MIB;
use http_body_util::BodyExt;
use prost::Message;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use tonic::{Response, Status, body::Body};

use crate::request_limit::build_overload_status;

/// A larger response takes the whole budget.
const BUDGET_BYTES: usize = 40 * MIB;
/// A client that does not read its response keeps its share, so others do not wait without limit.
const WAIT_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct ResponseBudget(Arc<Semaphore>);

impl Default for ResponseBudget {
    fn default() -> Self {
        Self(Semaphore::new(BUDGET_BYTES).into())
    }
}

impl ResponseBudget {
    pub fn try_reserve_bytes(&self, bytes: usize) -> Option<Reservation> {
        self.0.clone().try_acquire_many_owned(bytes.min(BUDGET_BYTES) as u32).ok().map(Reservation)
    }

    /// Waits until a response of at most `max_bytes` fits.
    pub async fn reserve_bytes(&self, max_bytes: usize) -> Result<Reservation, Status> {
        let permit = self.0.clone().acquire_many_owned(max_bytes.min(BUDGET_BYTES) as u32);
        match timeout(WAIT_TIMEOUT, permit).await {
            Ok(Ok(permit)) => Ok(Reservation(permit)),
            _ => Err(build_overload_status("responses that their clients have not read")),
        }
    }
}

pub struct Reservation(OwnedSemaphorePermit);

impl Reservation {
    /// Releases the part of the reservation that `message` does not need.
    pub fn build_response<M: Message>(mut self, message: M) -> Response<M> {
        drop(self.0.split(self.0.num_permits().saturating_sub(message.encoded_len())));
        let mut response = Response::new(message);
        response.extensions_mut().insert(SharedPermit { _permit: self.0.into() });
        response
    }
}

#[derive(Clone)]
struct SharedPermit {
    _permit: Arc<OwnedSemaphorePermit>,
}

/// A frame's data, which keeps its response's reservation until the connection has written it.
struct ReservedData {
    data: Bytes,
    _permit: SharedPermit,
}

impl AsRef<[u8]> for ReservedData {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

/// Moves the reservation of `response`, if it has one, to the frames of its body.
pub(crate) fn attach_reservation(mut response: http::Response<Body>) -> http::Response<Body> {
    let Some(permit) = response.extensions_mut().remove::<SharedPermit>() else { return response };
    response.map(|body| {
        Body::new(body.map_frame(move |frame| {
            frame.map_data(|data| Bytes::from_owner(ReservedData { data, _permit: permit.clone() }))
        }))
    })
}

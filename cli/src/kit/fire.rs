//! Raw requests, which are sent once and not stored.

use hookproof_proto::v1;
use hookproof_runtime::Connection;

use super::{
    destination::Destination,
    error::{CallFuture, Result},
};

/// Requests that are sent when this is awaited. The result is their replies, in order.
#[must_use = "await it to fire"]
pub struct Fire {
    sender: Connection,
    request: v1::FireRequest,
}

impl Fire {
    pub(super) fn new(sender: Connection, destination: Destination, shots: Vec<v1::Shot>) -> Self {
        Self {
            sender,
            request: v1::FireRequest {
                signing: destination.get_signing(),
                url: destination.url,
                shots,
                ..Default::default()
            },
        }
    }

    /// Sets the signing of each request, before a shot's overrides apply.
    pub fn signing(mut self, signing: v1::Signing) -> Self {
        self.request.signing = Some(signing);
        self
    }

    /// Completes all requests at the same instant, to force a race.
    pub fn together(mut self) -> Self {
        self.request.together = true;
        self
    }
}

impl IntoFuture for Fire {
    type Output = Result<Vec<v1::Reply>>;
    type IntoFuture = CallFuture<Vec<v1::Reply>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let results = self.sender.sender().fire(self.request).await?.into_inner().results;
            Ok(results.into_iter().map(|result| result.reply.unwrap_or_default()).collect())
        })
    }
}

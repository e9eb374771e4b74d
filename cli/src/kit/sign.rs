//! Signed requests, which the test sends itself.

use bytes::Bytes;
use hookproof_proto::v1;
use hookproof_runtime::Connection;

use super::error::{CallFuture, Result};

/// A request that is signed when this is awaited. The result has its headers and body.
#[must_use = "await it to sign"]
pub struct Sign {
    verifier: Connection,
    /// The underlying request, for the fields that have no builder method.
    pub request: v1::SignRequest,
}

impl Sign {
    pub(super) fn new(verifier: Connection, payload: Bytes, signing: v1::Signing) -> Self {
        let request = v1::SignRequest { signing: Some(signing), payload, ..Default::default() };
        Self { verifier, request }
    }

    /// Sets the event id, for a scheme that sends it in a header. It is otherwise generated.
    pub fn event_id(mut self, id: impl Into<String>) -> Self {
        self.request.event_id = id.into();
        self
    }

    /// Sets the URL, for a scheme that signs it.
    pub fn url(mut self, url: impl Into<String>) -> Self {
        self.request.url = url.into();
        self
    }

    /// Sets the content type, which is otherwise `application/json`.
    pub fn content_type(mut self, content_type: impl Into<String>) -> Self {
        self.request.content_type = content_type.into();
        self
    }

    /// Moves the signed timestamp by `seconds`. A negative value is the past.
    pub fn timestamp_offset(mut self, seconds: i64) -> Self {
        self.request.timestamp_offset = Some(prost_types::Duration { seconds, nanos: 0 });
        self
    }
}

impl IntoFuture for Sign {
    type Output = Result<v1::SignResponse>;
    type IntoFuture = CallFuture<v1::SignResponse>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { Ok(self.verifier.verifier().sign(self.request).await?.into_inner()) })
    }
}

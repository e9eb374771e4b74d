//! A request body whose unread part is discarded when it is dropped.
//!
//! hyper closes an HTTP/1 connection whose request was not read to its end. After an early error,
//! a client would then fail its upload and miss the error, or reuse the closed connection.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Version};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::{runtime::Handle, time::timeout};

const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct RequestBody {
    /// `None` after the last frame.
    body: Option<Incoming>,
    is_http1: bool,
}

impl RequestBody {
    pub fn wrap_request(request: Request<Incoming>) -> Request<Self> {
        let is_http1 = request.version() < Version::HTTP_2;
        request.map(|body| Self { body: Some(body), is_http1 })
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(body).poll_frame(context));
        if frame.is_none() {
            self.body = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

impl Drop for RequestBody {
    fn drop(&mut self) {
        if self.is_http1
            && let Some(mut body) = self.body.take().filter(|body| !body.is_end_stream())
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(async move {
                let discard = async { while let Some(Ok(_)) = body.frame().await {} };
                let _ = timeout(DISCARD_TIMEOUT, discard).await;
            });
        }
    }
}

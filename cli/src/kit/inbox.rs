//! Creates inboxes, and reads their events.

use hookproof_proto::v1::{self, locator::Place, watch_response::Event};
use hookproof_runtime::Connection;
use tonic::{Status, Streaming};

use super::{
    builders::{Step, build_script},
    error::{CallFuture, Result},
    matching::{MatchEvents, Matcher},
    verify::Verify,
};
use crate::client::attempt_pages::AttemptPages;

/// An inbox that is created when this is awaited.
#[must_use = "await it to create the inbox"]
pub struct NewInbox {
    sender: Connection,
    verifier: Connection,
    request: v1::CreateInboxRequest,
}

impl NewInbox {
    pub(super) fn new(sender: Connection, verifier: Connection, script: Vec<v1::Step>) -> Self {
        Self { sender, verifier, request: v1::CreateInboxRequest { script, ..Default::default() } }
    }

    /// Responds 401 to an invalid signature. `send` and `fire` use the same signing by default.
    pub fn signing(mut self, signing: v1::Signing) -> Self {
        self.request.signing = Some(signing);
        self
    }

    /// Requires the event id at `location`. By default the inbox recognises the providers' ids, and
    /// otherwise groups identical requests.
    pub fn event_id(mut self, location: Place) -> Self {
        self.request.event_id = Some(v1::Locator { place: Some(location) });
        self
    }

    /// Evaluates only the requests whose JSON body has `value` at `pointer`.
    pub fn matching(mut self, pointer: &str, value: &str) -> Self {
        self.request.r#match.insert(pointer.into(), value.into());
        self
    }

    /// Lets the value at `pointer` differ between the attempts of one event.
    pub fn volatile(mut self, pointer: &str) -> Self {
        self.request.volatile.push(pointer.into());
        self
    }

    /// Sets the URL of the real receiver, for [`Step::forward`].
    pub fn forward_to(mut self, url: impl Into<String>) -> Self {
        self.request.forward_url = url.into();
        self
    }
}

impl IntoFuture for NewInbox {
    type Output = Result<Inbox>;
    type IntoFuture = CallFuture<Inbox>;

    fn into_future(self) -> CallFuture<Inbox> {
        Box::pin(async move {
            let Self { sender, verifier, request } = self;
            let signing = request.signing.clone();
            let created = verifier.verifier().create_inbox(request).await?.into_inner();
            Ok(Inbox { name: created.name, url: created.url, signing, sender, verifier })
        })
    }
}

/// An HTTP endpoint that sends scripted responses and records each request.
#[derive(Clone)]
pub struct Inbox {
    /// The inbox's name in the verifier's API.
    pub name: String,
    /// The URL to give to a sender.
    pub url: String,
    pub(super) signing: Option<v1::Signing>,
    pub(super) sender: Connection,
    pub(super) verifier: Connection,
}

impl Inbox {
    /// Overrides the inbox's script for the event `event_id`.
    pub async fn script(
        &self,
        event_id: &str,
        script: impl IntoIterator<Item = impl Into<Step>>,
    ) -> Result {
        let request = v1::SetScriptRequest {
            inbox: self.name.clone(),
            event_id: event_id.into(),
            script: build_script(script),
            ..Default::default()
        };
        self.verifier.verifier().set_script(request).await?;
        Ok(())
    }

    /// Opens `barrier` for held and later requests. Returns the number of requests that it held.
    pub async fn release(&self, barrier: &str) -> Result<u32> {
        let request = v1::ReleaseRequest { inbox: self.name.clone(), barrier: barrier.into() };
        Ok(self.verifier.verifier().release(request).await?.get_ref().released)
    }

    /// Streams the inbox's past events, and then its live events.
    pub async fn events(&self) -> Result<Events> {
        let request =
            v1::WatchRequest { inbox: self.name.clone(), whole_bodies: true, ..Default::default() };
        Ok(Events(self.verifier.verifier().watch(request).await?.into_inner()))
    }

    /// Returns the requests recorded so far, with their complete bodies.
    pub async fn attempts(&self) -> Result<Vec<v1::ReceivedAttempt>> {
        Ok(AttemptPages::new(self.verifier.verifier(), &self.name, "", true)
            .fetch_all_pages()
            .await?)
    }

    /// Evaluates your own sender's attempts against its declared `policy`.
    pub fn verify(&self, policy: impl Into<v1::RetryPolicy>) -> Verify {
        self.verify_event().policy(policy)
    }

    /// Evaluates an event against the policy of its delivery, unless the result is given another.
    /// Your own sender needs no policy if its first attempt succeeds.
    pub fn verify_event(&self) -> Verify {
        Verify::new(self.verifier.clone(), &self.name)
    }

    /// Records how your own sender ended an event, which is the only proof of a dead letter.
    pub async fn report_outcome(&self, event_id: &str, state: v1::State) -> Result {
        let request = v1::ReportOutcomeRequest {
            inbox: self.name.clone(),
            event_id: event_id.into(),
            outcome: Some(v1::Outcome { state: state.into(), ..Default::default() }),
        };
        self.verifier.verifier().report_outcome(request).await?;
        Ok(())
    }

    /// Returns the request that the three assertions on events use, to adjust or to await.
    pub fn match_events(&self, matcher: Matcher) -> MatchEvents {
        MatchEvents::new(self.verifier.clone(), &self.name, matcher)
    }

    /// Returns the first request that satisfies `matcher`, or panics with the closest one.
    pub async fn assert_event(&self, matcher: Matcher) -> v1::ReceivedAttempt {
        self.match_events(matcher).assert_passed().await.matches.swap_remove(0)
    }

    /// Panics unless exactly `count` events satisfy `matcher`. Returns one request of each, for at
    /// most 100 events.
    pub async fn assert_events(&self, count: u32, matcher: Matcher) -> Vec<v1::ReceivedAttempt> {
        self.match_events(matcher).count(count).assert_passed().await.matches
    }

    /// Panics if an event that satisfies `matcher` has arrived, or arrives within 500 ms.
    pub async fn assert_no_event(&self, matcher: Matcher) {
        self.assert_events(0, matcher).await;
    }
}

/// An inbox's events, in order and with no gap.
pub struct Events(Streaming<v1::WatchResponse>);

impl Events {
    /// Waits for the next event. Returns `None` once the inbox is deleted.
    pub async fn next(&mut self) -> Result<Option<v1::WatchResponse>> {
        Ok(self.0.message().await?)
    }

    /// Waits for the next request, skipping other events. It returns before the response is sent.
    pub async fn next_attempt(&mut self) -> Result<v1::ReceivedAttempt> {
        while let Some(message) = self.next().await? {
            if let Some(Event::Attempt(attempt)) = message.event {
                return Ok(attempt);
            }
        }
        Err(Status::not_found("the inbox was deleted before another attempt arrived").into())
    }
}

//! Attributes a request that follows a redirect to the redirected event. After a 301, 302 or 303
//! that request is a GET with no body, so it may have neither an event id nor a valid signature.

use hookproof_proto::v1::{EventIdSource, SignatureCheck};

use super::{
    classify::Classification,
    event_log::{AttemptHandle, EventLog},
    state::Inbox,
};
use crate::record::{Disposition, EventId, IdOrigin, RecordedRequest, RedirectTarget};

/// The limit for each inbox. The oldest redirect is dropped first.
const MAX_PENDING_REDIRECTS: usize = 1024;

impl Inbox {
    /// Resolves the `location` of the response to the attempt `handle`, and expects a request to it.
    pub fn record_redirect(
        &self,
        handle: &AttemptHandle,
        location: &str,
    ) -> Option<RedirectTarget> {
        let mut log = self.log.lock();
        let attempt = log.get_history(&handle.event_id)?.get_attempt(handle.attempt_index)?;
        let target = RedirectTarget::new(location, &attempt.request, &self.name)?;
        if log.pending_redirects.len() == MAX_PENDING_REDIRECTS {
            log.pending_redirects.pop_front();
        }
        log.pending_redirects.push_back((target, handle.clone()));
        Some(target)
    }

    /// Makes `request`, a GET with no body, the next request of the event whose redirect it follows.
    /// Returns false if it follows none.
    pub fn reclassify_if_redirected(
        &self,
        request: &RecordedRequest,
        classification: &mut Classification<'_>,
    ) -> bool {
        let target = RedirectTarget::from_request(request);
        let has_own_id = (classification.id_origin.as_ref())
            .is_some_and(|origin| origin.source != EventIdSource::RequestHash);
        let own_id = if has_own_id { &*classification.event_id } else { "" };
        let event_id = self.log.lock().take_redirected_event(target, own_id);
        let Some(event_id) = event_id else { return false };
        if *event_id != *own_id {
            classification.id_origin = Some(IdOrigin::new(EventIdSource::Redirect, ""));
        }
        classification.event_id = event_id.to_string().into();
        classification.disposition = Disposition::Scripted;
        classification.signature = SignatureCheck::Unspecified;
        classification.rejection = None;
        true
    }
}

impl EventLog {
    /// Returns the event `event_id` if its last response redirected to `target`. If the log has no
    /// such event id, returns the event that was redirected there first.
    fn take_redirected_event(&mut self, target: RedirectTarget, event_id: &str) -> Option<EventId> {
        let is_id_known = !event_id.is_empty() && self.get_event(event_id).is_some();
        let index = self.pending_redirects.iter().position(|(pending_target, handle)| {
            *pending_target == target
                && (!is_id_known || *handle.event_id == *event_id)
                && self
                    .get_history(&handle.event_id)
                    .is_some_and(|history| history.get_attempt(handle.attempt_index + 1).is_none())
        })?;
        self.pending_redirects.remove(index).map(|(_, handle)| handle.event_id)
    }
}

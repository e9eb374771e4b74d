//! VerifierService: validates each request, and passes it to an inbox.

use std::task::Poll;

use futures_util::{
    FutureExt, StreamExt, TryStreamExt,
    future::Fuse,
    stream::{BoxStream, poll_fn},
};
use hookproof_proto::{
    ValidationError,
    v1::{self, verifier_service_server::VerifierService},
};
use hookproof_runtime::virtual_time::VirtualInstant;
use tonic::{Request, Response, Status};

use super::{
    sign::sign_request,
    validation::{validate_event_id, validate_not_empty, validate_outcome},
};
use crate::{
    earlier_outcome::detect_earlier_outcome,
    inbox::Script,
    matching::match_events,
    record::{OutcomeSource, ReportedOutcome},
    state::VerifierState,
    verify::{select_latest_run, verify_run, wait_for_inbox_delivery},
};

type RpcResult<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl VerifierService for VerifierState {
    async fn create_inbox(
        &self,
        request: Request<v1::CreateInboxRequest>,
    ) -> RpcResult<v1::CreateInboxResponse> {
        let inbox = self.inboxes.create_inbox(request.get_ref())?;
        self.inboxes.enforce_memory_budget();
        let url = self.inboxes.build_url(&inbox);
        Ok(Response::new(v1::CreateInboxResponse { name: inbox.name.clone(), url }))
    }

    async fn delete_inbox(
        &self,
        request: Request<v1::DeleteInboxRequest>,
    ) -> RpcResult<v1::DeleteInboxResponse> {
        self.inboxes.delete_inbox(&request.get_ref().inbox)?;
        Ok(Response::new(v1::DeleteInboxResponse {}))
    }

    async fn list_inboxes(
        &self,
        request: Request<v1::ListInboxesRequest>,
    ) -> RpcResult<v1::ListInboxesResponse> {
        Ok(Response::new(self.inboxes.list_summaries(request.get_ref())))
    }

    async fn set_script(
        &self,
        request: Request<v1::SetScriptRequest>,
    ) -> RpcResult<v1::SetScriptResponse> {
        let request = request.into_inner();
        let inboxes = &self.inboxes;
        let inbox = inboxes.get_inbox(&request.inbox)?;
        validate_event_id(&request.event_id)?;
        let can_forward = inbox.forward_url.is_some();
        let script = Script::new(&request.script, can_forward, &inboxes.limits, &inboxes.memory)?;
        let mut response = v1::SetScriptResponse::default();
        match (request.event_id.as_str(), request.once) {
            ("", true) => response.event_number = inbox.log.lock().queue_script(script),
            ("", false) => inbox.log.lock().default_script = script,
            (event_id, false) => {
                inbox.log.lock().set_event_script(event_id, script, VirtualInstant::now())
            }
            (_, true) => {
                let problem = "is true, but event_id names an event";
                return Err(ValidationError::new("once", problem).into());
            }
        }
        inboxes.enforce_memory_budget();
        Ok(Response::new(response))
    }

    async fn release(
        &self,
        request: Request<v1::ReleaseRequest>,
    ) -> RpcResult<v1::ReleaseResponse> {
        let request = request.into_inner();
        let inbox = self.inboxes.get_inbox(&request.inbox)?;
        validate_not_empty("barrier", &request.barrier)?;
        let released = inbox.release_barrier(&request.barrier, &self.inboxes.memory)? as u32;
        Ok(Response::new(v1::ReleaseResponse { released }))
    }

    type WatchStream = BoxStream<'static, Result<v1::WatchResponse, Status>>;

    async fn watch(&self, request: Request<v1::WatchRequest>) -> RpcResult<Self::WatchStream> {
        let request = request.into_inner();
        validate_event_id(&request.event_id)?;
        let inbox = self.inboxes.get_inbox(&request.inbox)?;
        let awaits_first_run = !request.event_id.is_empty() && request.after_cursor.is_empty();
        let mut earlier_outcome = match self.sender_watcher.as_ref().filter(|_| awaits_first_run) {
            Some(watcher) => {
                let event_id = request.event_id.clone();
                detect_earlier_outcome(watcher.clone(), inbox.clone(), event_id).boxed().fuse()
            }
            None => Fuse::terminated(),
        };
        let mut entries = inbox.watch_entries(request)?.boxed();
        let stream = poll_fn(move |context| match entries.poll_next_unpin(context) {
            Poll::Pending => earlier_outcome.poll_unpin(context).map(|error| Some(Err(error))),
            ready => ready,
        });
        Ok(Response::new(stream.map_err(Status::from).boxed()))
    }

    async fn list_attempts(
        &self,
        request: Request<v1::ListAttemptsRequest>,
    ) -> RpcResult<v1::ListAttemptsResponse> {
        let request = request.into_inner();
        Ok(Response::new(self.inboxes.get_inbox(&request.inbox)?.list_attempts(&request)?))
    }

    async fn verify(&self, request: Request<v1::VerifyRequest>) -> RpcResult<v1::VerifyResponse> {
        let mut request = request.into_inner();
        validate_event_id(&request.event_id)?;
        select_latest_run(self, &mut request).await?;
        Ok(Response::new(verify_run(self, request).await?))
    }

    async fn report_outcome(
        &self,
        request: Request<v1::ReportOutcomeRequest>,
    ) -> RpcResult<v1::ReportOutcomeResponse> {
        let request = request.into_inner();
        let inbox = self.inboxes.get_inbox(&request.inbox)?;
        validate_not_empty("event_id", &request.event_id)?;
        validate_event_id(&request.event_id)?;
        let outcome = validate_outcome(request.outcome)?;
        let reported = ReportedOutcome { outcome, source: OutcomeSource::Client };
        inbox.log.lock().record_outcome(&request.event_id, reported, VirtualInstant::now());
        self.inboxes.enforce_memory_budget();
        Ok(Response::new(v1::ReportOutcomeResponse {}))
    }

    async fn match_events(
        &self,
        request: Request<v1::MatchEventsRequest>,
    ) -> RpcResult<v1::MatchEventsResponse> {
        let request = request.into_inner();
        validate_event_id(&request.event_id)?;
        Ok(Response::new(match_events(self, request).await?))
    }

    async fn find_delivery(
        &self,
        request: Request<v1::FindDeliveryRequest>,
    ) -> RpcResult<v1::FindDeliveryResponse> {
        let request = request.into_inner();
        validate_event_id(&request.event_id)?;
        Ok(Response::new(wait_for_inbox_delivery(self, request).await?))
    }

    async fn sign(&self, request: Request<v1::SignRequest>) -> RpcResult<v1::SignResponse> {
        Ok(Response::new(sign_request(request.into_inner())?))
    }
}

//! Pages through ListAttempts.

use hookproof_proto::v1;
use hookproof_runtime::dial::VerifierClient;
use tonic::Status;

const PAGE_SIZE: u32 = 1000;

/// Reads an inbox's recorded requests page by page, oldest first.
pub struct AttemptPages {
    verifier: VerifierClient,
    /// `None` after the last page.
    next_request: Option<v1::ListAttemptsRequest>,
}

impl AttemptPages {
    /// An empty `event_id` selects every event.
    pub fn new(verifier: VerifierClient, inbox: &str, event_id: &str, whole_bodies: bool) -> Self {
        let request = v1::ListAttemptsRequest {
            inbox: inbox.into(),
            event_id: event_id.into(),
            page_size: PAGE_SIZE,
            page_token: String::new(),
            whole_bodies,
        };
        Self { verifier, next_request: Some(request) }
    }

    /// Returns `None` after the last page.
    pub async fn fetch_next_page(&mut self) -> Result<Option<Vec<v1::ReceivedAttempt>>, Status> {
        let Some(request) = self.next_request.take() else { return Ok(None) };
        let page = self.verifier.list_attempts(request.clone()).await?.into_inner();
        if !page.next_page_token.is_empty() {
            self.next_request =
                Some(v1::ListAttemptsRequest { page_token: page.next_page_token, ..request });
        }
        Ok(Some(page.attempts))
    }

    pub async fn fetch_all_pages(mut self) -> Result<Vec<v1::ReceivedAttempt>, Status> {
        let mut attempts = Vec::new();
        while let Some(page) = self.fetch_next_page().await? {
            attempts.extend(page);
        }
        Ok(attempts)
    }
}

//! All inboxes, by name and by URL path.

use std::sync::Arc;

use foldhash::HashMap;
use hookproof_proto::{ValidationError, limits::clamp_page_size, text::quote_text, v1};
use parking_lot::{Mutex, RwLock};
use tokio_util::sync::CancellationToken;
use url::Url;

use super::{eviction::evict_to_budget, state::Inbox};
use crate::{
    config::Limits, error::RequestError, memory::MemoryTracker, record::INBOX_PATH_PREFIX,
};

const MAX_NAME_BYTES: usize = 200;

pub struct InboxRegistry {
    by_name: RwLock<HashMap<String, Arc<Inbox>>>,
    /// The URL at which senders reach the webhook port.
    pub base_url: Url,
    default_inbox_name: Option<String>,
    pub limits: Limits,
    pub memory: Arc<MemoryTracker>,
    /// Allows one thread at a time to evict.
    eviction_lock: Mutex<()>,
    shutdown: CancellationToken,
}

pub fn validate_inbox_name(field: &str, name: &str) -> Result<(), ValidationError> {
    let is_url_safe =
        name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte));
    if is_url_safe && name.len() <= MAX_NAME_BYTES && !matches!(name, "" | "." | "..") {
        return Ok(());
    }
    let problem = format!(
        "{} cannot be part of a URL; use up to {MAX_NAME_BYTES} letters, digits and - _ . ~",
        quote_text(name)
    );
    Err(ValidationError::new(field, problem))
}

/// Anyone who knows an inbox's name can post to it, so a generated name must not be guessable.
fn generate_inbox_name() -> String {
    format!("{:016x}", getrandom::u64().unwrap_or_else(|_| fastrand::u64(..)))
}

impl InboxRegistry {
    pub fn new(
        base_url: Url,
        default_inbox_name: Option<String>,
        limits: Limits,
        shutdown: CancellationToken,
    ) -> Self {
        Self {
            by_name: RwLock::default(),
            base_url,
            default_inbox_name,
            limits,
            memory: MemoryTracker::new(limits.max_memory),
            eviction_lock: Mutex::default(),
            shutdown,
        }
    }

    pub fn create_inbox(
        &self,
        request: &v1::CreateInboxRequest,
    ) -> Result<Arc<Inbox>, RequestError> {
        let name = match request.name.as_str() {
            "" => generate_inbox_name(),
            name => name.to_owned(),
        };
        validate_inbox_name("name", &name)?;
        let inbox =
            Arc::new(Inbox::new(name, request, &self.limits, &self.memory, &self.shutdown)?);
        let mut by_name = self.by_name.write();
        if by_name.contains_key(&inbox.name) {
            return Err(RequestError::InboxExists { name: inbox.name.clone() });
        }
        by_name.insert(inbox.name.clone(), inbox.clone());
        Ok(inbox)
    }

    pub fn get_inbox(&self, name: &str) -> Result<Arc<Inbox>, RequestError> {
        if name.is_empty() {
            let problem = "is empty; give the name from CreateInbox";
            return Err(ValidationError::new("inbox", problem).into());
        }
        let inbox = self.by_name.read().get(name).cloned();
        inbox.ok_or_else(|| RequestError::InboxNotFound { name: name.into() })
    }

    pub fn delete_inbox(&self, name: &str) -> Result<(), RequestError> {
        self.get_inbox(name)?.closed.cancel();
        self.by_name.write().remove(name);
        Ok(())
    }

    pub fn list_inboxes(&self) -> Vec<Arc<Inbox>> {
        self.by_name.read().values().cloned().collect()
    }

    /// Returns one page, in the order of names. A page token is the last name of the previous page.
    pub fn list_summaries(&self, request: &v1::ListInboxesRequest) -> v1::ListInboxesResponse {
        let mut inboxes = self.list_inboxes();
        inboxes.retain(|inbox| inbox.name > request.page_token);
        inboxes.sort_unstable_by(|left, right| left.name.cmp(&right.name));
        let page_size = clamp_page_size(request.page_size);
        let next_page_token = match inboxes.len() > page_size {
            true => inboxes[page_size - 1].name.clone(),
            false => String::new(),
        };
        let summarize_inbox = |inbox: &Arc<Inbox>| {
            let url = self.build_url(inbox);
            let log = inbox.log.lock();
            v1::InboxSummary {
                name: inbox.name.clone(),
                url,
                create_time: Some(inbox.created_at.into()),
                event_count: log.count_started_events(),
                request_count: log.count_requests(),
            }
        };
        let inboxes = inboxes.iter().take(page_size).map(summarize_inbox).collect();
        v1::ListInboxesResponse { inboxes, next_page_token }
    }

    pub fn count_inboxes(&self) -> usize {
        self.by_name.read().len()
    }

    pub fn build_url(&self, inbox: &Inbox) -> String {
        let mut url = self.base_url.clone();
        url.set_path(&format!("{}{INBOX_PATH_PREFIX}{}", self.get_base_path(), inbox.name));
        url.into()
    }

    /// Returns the inbox that receives requests to `path`. The path of `base_url` is optional,
    /// because a tunnel can keep or strip it.
    pub fn find_by_path(&self, path: &str) -> Option<Arc<Inbox>> {
        let relative_path = path
            .strip_prefix(self.get_base_path())
            .and_then(|path| path.strip_prefix(INBOX_PATH_PREFIX))
            .or_else(|| path.strip_prefix(INBOX_PATH_PREFIX));
        let name = relative_path.and_then(|path| path.split('/').next());
        let by_name = self.by_name.read();
        match name.and_then(|name| by_name.get(name)) {
            Some(inbox) => Some(inbox.clone()),
            None => by_name.get(self.default_inbox_name.as_ref()?).cloned(),
        }
    }

    /// Evicts records if they exceed the memory budget. The caller must not hold a log's lock.
    pub fn enforce_memory_budget(&self) {
        if self.memory.get_total_usage() > self.memory.get_budget() {
            let _guard = self.eviction_lock.lock();
            evict_to_budget(self.list_inboxes(), &self.memory);
        }
    }

    fn get_base_path(&self) -> &str {
        self.base_url.path().trim_end_matches('/')
    }
}

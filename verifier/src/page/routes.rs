//! Maps a path and a query to a page or a download.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use http::StatusCode;
use maud::html;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::{
    commands::CommandBuilder,
    content::{PageContent, PageError, Query, render_copyable},
    downloads::{Download, build_download},
    event::EventPage,
    event_list::EventListPage,
    facets::render_time_form,
    filter::EventFilter,
    inbox_list::{render_inbox_list_page, render_unfiltered_navigation},
    index::{EventIndex, IndexedInbox},
    layout::render_layout,
    run_snapshot::take_snapshot,
    sample_request::format_signed_config,
};
use crate::{
    inbox::{Inbox, validate_inbox_name},
    state::VerifierState,
};

/// The index is outside `--max-memory`, so it is freed when no page has been open for this long.
const INDEX_IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const EVENT_LIST_PATHS: [&str; 3] = ["/", "/inbox", "/search"];

pub struct Router {
    state: Arc<VerifierState>,
    commands: CommandBuilder,
    index: Mutex<EventIndex>,
    /// When `index` was last used, or `None` if it is empty.
    index_used_at: Mutex<Option<Instant>>,
}

impl Router {
    pub fn new(state: Arc<VerifierState>, commands: CommandBuilder) -> Arc<Self> {
        Arc::new(Self { state, commands, index: Mutex::default(), index_used_at: Mutex::default() })
    }

    /// Runs until the future is dropped.
    pub async fn release_idle_index(self: Arc<Self>) {
        loop {
            sleep(INDEX_IDLE_TIMEOUT).await;
            let is_idle = |time: &mut Instant| time.elapsed() >= INDEX_IDLE_TIMEOUT;
            if self.index_used_at.lock().take_if(is_idle).is_some() {
                self.run_blocking(|router| router.index.lock().release_memory()).await;
            }
        }
    }

    /// Returns the status and the HTML of a page, which can be an error page.
    pub async fn render_page(self: &Arc<Self>, path: &str, query: &Query) -> (StatusCode, String) {
        let (status, content) = match self.render_content(path, query.clone()).await {
            Ok(content) => (StatusCode::OK, content),
            Err(error) => (error.get_status(), self.render_error(error, path, query.clone()).await),
        };
        let has_filter = status.is_success() && EVENT_LIST_PATHS.contains(&path);
        (status, render_layout(&self.state, &content, query, has_filter))
    }

    pub async fn build_download(self: &Arc<Self>, query: Query) -> Result<Download, PageError> {
        let inbox = self.get_inbox(&query)?;
        let max_payload = self.state.inboxes.limits.max_payload;
        self.run_blocking(move |router| {
            build_download(&router.commands, &inbox, &query, max_payload)
        })
        .await
    }

    pub fn format_sample_config(&self, query: &Query) -> Result<String, PageError> {
        format_signed_config(&self.commands, &*self.get_inbox(query)?)
    }

    async fn render_content(
        self: &Arc<Self>,
        path: &str,
        query: Query,
    ) -> Result<PageContent, PageError> {
        match path {
            _ if EVENT_LIST_PATHS.contains(&path) => self.render_event_list(&query).await,
            "/inboxes" => {
                Ok(self.read_index(move |_, inboxes| render_inbox_list_page(inboxes, &query)).await)
            }
            "/event" => self.render_event(query).await,
            _ => Err(PageError::UnknownPath),
        }
    }

    async fn render_event_list(self: &Arc<Self>, query: &Query) -> Result<PageContent, PageError> {
        let filter = EventFilter::parse(query)?;
        let inbox = (!filter.inbox_name.is_empty()).then(|| self.get_inbox(query)).transpose()?;
        let trace = match query.get_value("q").trim() {
            "" => None,
            id => self.state.traces.find_trace(id, &[]).await.ok(),
        };
        let content = self.read_index(move |Self { state, commands, .. }, inboxes| {
            let (filter, inbox) = (&filter, inbox.as_deref());
            EventListPage { state, commands, inboxes, filter, inbox, trace }.render_page()
        });
        Ok(content.await)
    }

    async fn render_event(self: &Arc<Self>, query: Query) -> Result<PageContent, PageError> {
        let inbox = self.get_inbox(&query)?;
        let snapshot = take_snapshot(&inbox, &query)?;
        let page = EventPage::load_page(&self.state, inbox, &query, snapshot).await;
        let content = self.read_index(move |router, inboxes| PageContent {
            title: page.format_title(),
            navigation: render_unfiltered_navigation(inboxes, query.get_value("inbox")),
            main: page.render_main(&router.state, &router.commands),
        });
        Ok(content.await)
    }

    async fn render_error(
        self: &Arc<Self>,
        error: PageError,
        path: &str,
        query: Query,
    ) -> PageContent {
        let title = match error {
            PageError::InvalidParameter { .. } => "Invalid parameter",
            PageError::EventEvicted { .. } => "Evicted",
            _ => "Not found",
        };
        let main = html! {
            h1 { (title) }
            section .card {
                p { (error) }
                @if matches!(error, PageError::InvalidParameter { name: "since" | "before", .. })
                    && EVENT_LIST_PATHS.contains(&path)
                {
                    (render_time_form(&query, true))
                }
                @if let PageError::InboxNotFound { name } = &error
                    && validate_inbox_name("inbox", name).is_ok()
                {
                    (render_copyable(&self.commands.format_create_command(Some(name)), "the command"))
                }
            }
        };
        let navigation = self.read_index(move |_, inboxes| {
            render_unfiltered_navigation(inboxes, query.get_value("inbox"))
        });
        PageContent { title: title.into(), navigation: navigation.await, main }
    }

    fn get_inbox(&self, query: &Query) -> Result<Arc<Inbox>, PageError> {
        let name = query.get_value("inbox");
        self.state
            .inboxes
            .get_inbox(name)
            .map_err(|_| PageError::InboxNotFound { name: name.into() })
    }

    /// Updates the index, and calls `read` with it.
    async fn read_index<T: Send + 'static>(
        self: &Arc<Self>,
        read: impl FnOnce(&Self, &[IndexedInbox]) -> T + Send + 'static,
    ) -> T {
        *self.index_used_at.lock() = Some(Instant::now());
        self.run_blocking(|router| read(router, &router.index.lock().update_inboxes(&router.state)))
            .await
    }

    /// The runtime's threads also record requests, so work that grows with the records leaves them.
    async fn run_blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let router = self.clone();
        match tokio::task::spawn_blocking(move || work(&router)).await {
            Ok(result) => result,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is shutting down, and drops this future.
            Err(_) => std::future::pending().await,
        }
    }
}

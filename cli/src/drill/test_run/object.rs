//! The state of a test run: the ids of its object and events, and its step log.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    rc::Rc,
};

use tokio::time::Instant;

use super::step_log::StepLog;
use crate::{
    drill::{
        context::CheckContext,
        error::CheckError,
        file::{Drill, Ids, generate_id},
        session::Session,
    },
    process::shell::ChildProcess,
};

pub struct TestRun<'a> {
    pub context: &'a CheckContext<'a>,
    pub session: &'a Session<'a>,
    pub drill: &'a Drill,
    /// The ids of the object and of the current event, which hooks and the probe receive.
    ids: RefCell<Ids>,
    /// The id of each of the file's events.
    pub(super) event_ids: Vec<String>,
    /// How many events, from the first, have had their `before` command run.
    pub(super) prepared_event_count: Cell<usize>,
    /// Appended to the label of each request, to distinguish objects that share a step log.
    pub(super) label_suffix: &'static str,
    pub(super) step_log: Rc<RefCell<StepLog>>,
    /// The index of this object's last request in `CheckContext::exchange_log`.
    pub(super) last_exchange_index: Cell<Option<usize>>,
    /// The ids of the events that the receiver has acknowledged, or may have.
    pub(super) acknowledged_event_ids: RefCell<BTreeSet<String>>,
    /// For each event id, when the latest Retry-After of its responses ends.
    pub(super) retry_after_deadlines: RefCell<BTreeMap<String, Instant>>,
    pub(super) sent_requests: RefCell<Vec<SentRequest>>,
    /// When statements without an id last counted as work on this object.
    pub(super) watched_span: RefCell<Option<Range<std::time::Instant>>>,
    /// Hooks that have exited. Dropping them kills the background processes that they started.
    pub(super) hook_processes: RefCell<Vec<ChildProcess>>,
}

pub(super) struct SentRequest {
    pub label: String,
    pub event_id: String,
    pub started_at: std::time::Instant,
}

impl<'a> TestRun<'a> {
    /// Generates new ids, and runs `hooks.setup` for them.
    pub(super) async fn create_object(
        context: &'a CheckContext<'a>,
        step_log: Rc<RefCell<StepLog>>,
        label_suffix: &'static str,
    ) -> Result<Self, CheckError> {
        let event_ids: Vec<_> = context.drill.events.iter().map(|_| generate_id()).collect();
        let ids = Ids::generate_object(event_ids[0].clone());
        step_log.borrow_mut().first_object_id.get_or_insert_with(|| ids.object.clone());
        let test_run = Self {
            context,
            session: context.session,
            drill: context.drill,
            ids: RefCell::new(ids),
            event_ids,
            prepared_event_count: Cell::new(0),
            label_suffix,
            step_log,
            last_exchange_index: Cell::new(None),
            acknowledged_event_ids: RefCell::default(),
            retry_after_deadlines: RefCell::default(),
            sent_requests: RefCell::default(),
            watched_span: RefCell::default(),
            hook_processes: RefCell::default(),
        };
        test_run.run_hook(context.drill.hooks.setup.as_ref()).await?;
        Ok(test_run)
    }

    /// Creates another object, whose steps go to the step log of this test run.
    pub async fn create_sibling(&self, label_suffix: &'static str) -> Result<Self, CheckError> {
        Self::create_object(self.context, self.step_log.clone(), label_suffix).await
    }

    pub fn get_ids(&self) -> Ids {
        self.ids.borrow().clone()
    }

    pub fn set_current_event(&self, event_id: &str) {
        event_id.clone_into(&mut self.ids.borrow_mut().event);
    }

    /// Makes `{{now}}` one second earlier from here on, so that the next event has the same time
    /// as the current one.
    pub fn decrement_creation_time(&self) {
        self.ids.borrow_mut().created_at -= 1;
    }

    /// Returns the index of the new step.
    pub fn record_step(&self, action: impl Into<String>) -> usize {
        self.step_log.borrow_mut().add_step(action.into())
    }

    /// Removes the `step_count` steps before the last, which did not contribute to a finding.
    pub fn discard_previous_steps(&self, step_count: usize) {
        self.step_log.borrow_mut().discard_previous_steps(step_count);
    }

    /// Adds the object id, the steps so far and their requests to the finding in `error`,
    /// unless it has steps.
    pub fn attach_steps(&self, mut error: CheckError) -> CheckError {
        if let Some(finding) = error.get_finding_mut()
            && finding.steps.is_empty()
        {
            finding.object_id = self.get_ids().object;
            let step_log = self.step_log.borrow();
            finding.steps = step_log.format_steps();
            finding.statements =
                self.session.database.and_then(|database| self.trace_statements(database));
            let exchange_log = self.context.exchange_log.borrow();
            finding.last_reply =
                self.last_exchange_index.get().map(|index| exchange_log.get_reply(index).clone());
            let find_mark = |index| match finding.exchange_index {
                Some(offending_index) => {
                    (index == offending_index).then(|| "unexpected response".into())
                }
                None => step_log.find_step_number(index).map(|number| format!("step {number}")),
            };
            finding.sequence = exchange_log.build_sequence(step_log.get_sequence_id(), find_mark);
        }
        error
    }
}

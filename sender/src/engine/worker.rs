//! The engine's loop: receive commands, commit them as a group, respond, and dispatch attempts.

use std::{
    collections::VecDeque,
    sync::mpsc::{Receiver, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use hookproof_proto::{limits::MIB, retry_on::is_success};
use tokio::{
    runtime::Handle,
    sync::{mpsc::UnboundedSender, watch},
};

use super::{
    command::{Command, PendingRead, PendingWrite, WriteHint},
    slow_results::SlowResults,
};
use crate::{
    domain::{
        ids::AttemptId,
        scheduler::{AttemptSummary, Scheduler},
        time::{ClockReading, MonotonicTime},
    },
    notify::Notifier,
    repository::{
        AttemptCompletion, ClaimedAttempt, CommittedTransaction, Repository, is_group_full,
    },
    store::{Result, Store, StoreError},
};

/// A group takes no further write once it reaches either limit, so that attempts continue between
/// large requests and retries stay on time.
const MAX_GROUP_ROWS: usize = 256;
const MAX_GROUP_BYTES: usize = 4 * MIB;
/// The same for the deliveries that it has inserted, which the hint of a Publish cannot predict.
const MAX_INSERTED_BYTES: usize = 4 * MIB;
/// No further read starts after this much time between two commits.
const READ_TIME_BUDGET: Duration = Duration::from_millis(2);
/// With this many attempts in flight, waiting `BATCHING_DELAY` lets more results share a commit.
const MIN_IN_FLIGHT_FOR_BATCHING: usize = 96;
const BATCHING_DELAY: Duration = Duration::from_micros(300);
const RECOVERY_SCAN_INTERVAL: Duration = Duration::from_secs(1);
/// After a transient store error, results and claims wait this long before they are retried.
const STORE_RETRY_DELAY: Duration = Duration::from_millis(250);

type QueuedWrite = (WriteHint, Box<dyn PendingWrite>);

/// Takes the cause of the damage, and returns the repaired store.
pub type RepairStore = Box<dyn FnMut(&str) -> Result<Box<dyn Store>> + Send>;

pub struct EngineOutputs {
    /// Receives the claimed attempts. Setting it to `None` stops claiming and closes the channel.
    pub dispatcher: Option<UnboundedSender<Vec<ClaimedAttempt>>>,
    /// The runtime on which callers wait for their responses.
    pub runtime: Handle,
    /// Whether the store is reachable.
    pub is_available: watch::Sender<bool>,
    pub notifier: Notifier,
    /// Is called with each committed transaction and the time that it took.
    pub on_commit: Box<dyn Fn(CommittedTransaction, Duration) + Send>,
    /// `None` if damage stops the daemon.
    pub repair_store: Option<RepairStore>,
}

pub(super) struct Worker {
    repository: Repository,
    scheduler: Scheduler,
    outputs: EngineOutputs,
    writes: VecDeque<QueuedWrite>,
    reads: VecDeque<PendingRead>,
    /// This and `abandoned_attempts` are retained until a transaction that includes them commits.
    completions: Vec<AttemptCompletion>,
    abandoned_attempts: Vec<AttemptId>,
    slow_results: SlowResults<AttemptCompletion>,
    /// The store's clock at the last transaction.
    clock: Option<ClockReading>,
    next_scan_at: Instant,
    /// Set from a transient store error until the next successful commit.
    retry_at: Option<Instant>,
    /// Whether the store can hold damage records, which a repair leaves for the next transaction.
    may_have_damage_records: bool,
    is_stopping: bool,
}

impl Worker {
    pub fn new(repository: Repository, scheduler: Scheduler, outputs: EngineOutputs) -> Self {
        Self {
            repository,
            scheduler,
            outputs,
            writes: VecDeque::new(),
            reads: VecDeque::new(),
            completions: Vec::new(),
            abandoned_attempts: Vec::new(),
            slow_results: SlowResults::new(Instant::now()),
            clock: None,
            next_scan_at: Instant::now(),
            retry_at: None,
            may_have_damage_records: true,
            is_stopping: false,
        }
    }

    pub fn run_loop(mut self, commands: &Receiver<Command>) -> Result<()> {
        while !self.is_stopping {
            self.receive_commands(commands);
            match self.run_iteration() {
                Err(StoreError::Damaged(cause)) if self.outputs.repair_store.is_some() => {
                    self = self.repair_store(&cause)?;
                }
                result => result?,
            }
        }
        match self.repository.store.close() {
            // Every commit is already durable, so a full disk does not fail the shutdown.
            Err(error) if error.is_transient() => Ok(()),
            result => result,
        }
    }

    fn run_iteration(&mut self) -> Result<()> {
        let is_paced = self.is_claiming() && self.scheduler.has_recent_fast_success();
        for completion in self.slow_results.take_batch(Instant::now(), is_paced) {
            self.accept_completion(completion);
        }
        if Instant::now() >= self.next_scan_at {
            self.next_scan_at = Instant::now() + RECOVERY_SCAN_INTERVAL;
            self.run_recovery_scan().or_else(|error| self.handle_store_error(error))?;
        }
        if !self.writes.is_empty()
            || self.get_next_transaction_time().is_some_and(|time| time <= Instant::now())
        {
            self.commit_next_group().or_else(|error| self.handle_store_error(error))?;
        }
        self.run_reads().or_else(|error| self.handle_store_error(error))
    }

    fn run_reads(&mut self) -> Result<()> {
        let deadline = Instant::now() + READ_TIME_BUDGET;
        self.repository.share_log_reads(|repository| {
            while let Some(read) = self.reads.pop_front_if(|_| Instant::now() < deadline) {
                match read(repository) {
                    // This only tells a backup to start over.
                    Err(StoreError::Repairing) => {}
                    result => result?,
                }
            }
            Ok(())
        })
    }

    fn repair_store(mut self, cause: &str) -> Result<Self> {
        let Some(repair_store) = &mut self.outputs.repair_store else { return Ok(self) };
        self.outputs.is_available.send_replace(false);
        self.repository = self.repository.replace_store(|| repair_store(cause))?;
        // The attempts that the new store reports as abandoned are still in flight.
        for (queue, due_at) in self.repository.store.run_recovery_scan()?.queues {
            self.scheduler.schedule_wakeup(queue, due_at);
        }
        self.may_have_damage_records = true;
        self.retry_at = Some(Instant::now());
        Ok(self)
    }

    /// Returns when results, abandoned attempts or due deliveries next require a transaction.
    fn get_next_transaction_time(&self) -> Option<Instant> {
        if self.retry_at.is_some() {
            return self.retry_at;
        }
        // The store's clock is unknown until the first transaction reads it.
        let Some(clock) = self.clock else { return Some(Instant::now()) };
        if !self.completions.is_empty() || !self.abandoned_attempts.is_empty() {
            return Some(Instant::now());
        }
        let due_at = self.scheduler.get_next_due_time().filter(|_| self.is_claiming())?;
        Some(clock.predict_instant(due_at))
    }

    fn is_claiming(&self) -> bool {
        self.outputs.dispatcher.is_some()
    }

    fn has_waiting_callers(&self) -> bool {
        !self.writes.is_empty() || !self.reads.is_empty()
    }

    fn receive_commands(&mut self, commands: &Receiver<Command>) {
        if !self.has_waiting_callers() {
            let deadline = self
                .get_next_transaction_time()
                .into_iter()
                .chain(self.slow_results.get_next_batch_time())
                .fold(self.next_scan_at, Instant::min);
            match commands.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(command) => self.handle_command(command),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => self.handle_command(Command::Stop),
            }
        }
        self.handle_queued_commands(commands);
        let has_only_results = !self.has_waiting_callers() && !self.completions.is_empty();
        if has_only_results && self.scheduler.count_in_flight() >= MIN_IN_FLIGHT_FOR_BATCHING {
            thread::sleep(BATCHING_DELAY);
        }
        self.handle_queued_commands(commands);
    }

    fn handle_queued_commands(&mut self, commands: &Receiver<Command>) {
        for command in commands.try_iter() {
            self.handle_command(command);
        }
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Write(hint, write) => self.writes.push_back((hint, write)),
            Command::Read(read) => self.reads.push_back(read),
            Command::ReleasePayload(payload) => self.scheduler.release_payload(payload),
            Command::ReleaseSlot(slot) => {
                self.scheduler.release_slot(slot, None);
                self.scheduler.schedule_wakeup(slot.queue, MonotonicTime::MIN);
            }
            Command::CompleteAttempt(completion) => {
                if completion.slot.is_fast(completion.result.compute_duration()) {
                    self.accept_completion(completion);
                } else {
                    self.slow_results.push_result(completion, Instant::now());
                }
            }
            Command::StopClaiming => self.outputs.dispatcher = None,
            Command::Stop => {
                self.outputs.dispatcher = None;
                self.is_stopping = true;
            }
        }
    }

    /// Releases the attempt's slot, and adds its result to the next transaction.
    fn accept_completion(&mut self, completion: AttemptCompletion) {
        let result = &completion.result;
        let summary = self.clock.map(|clock| AttemptSummary {
            is_success: is_success(result.reply.status),
            duration: result.compute_duration(),
            ended_at: clock.convert_instant(result.ended),
        });
        self.scheduler.release_slot(completion.slot, summary);
        self.completions.push(completion);
    }

    fn run_recovery_scan(&mut self) -> Result<()> {
        let scan = self.repository.store.run_recovery_scan()?;
        for (queue, due_at) in scan.queues {
            self.scheduler.schedule_wakeup(queue, due_at);
        }
        self.abandoned_attempts.extend(scan.abandoned_attempts);
        Ok(())
    }

    fn take_next_group(&mut self) -> Vec<QueuedWrite> {
        let (mut row_count, mut byte_count) = (0, 0);
        let mut group = Vec::new();
        while row_count < MAX_GROUP_ROWS
            && byte_count < MAX_GROUP_BYTES
            && let Some((hint, write)) = self.writes.pop_front()
        {
            row_count += hint.row_count.max(1);
            byte_count += hint.byte_count;
            group.push((hint, write));
        }
        group
    }

    fn commit_next_group(&mut self) -> Result<()> {
        let mut group = self.take_next_group();
        let started_at = Instant::now();
        let mut attempts = Vec::new();
        let result = loop {
            match self.run_transaction(&mut group, &mut attempts) {
                Err(StoreError::Conflict) => {
                    tracing::debug!("repeating a transaction that conflicts with another sender's");
                    for attempt in attempts.drain(..) {
                        self.scheduler.release_slot(attempt.slot, None);
                    }
                }
                result => break result,
            }
        };
        let committed = match result {
            Ok(committed) => committed,
            Err(error) => {
                let is_repairable =
                    matches!(error, StoreError::Damaged(_)) && self.outputs.repair_store.is_some();
                let reported_error = if is_repairable { &StoreError::Repairing } else { &error };
                // The queued writes fail too, since each would otherwise wait for the same error.
                for (_, write) in group.into_iter().chain(self.writes.drain(..)) {
                    write.send_response(Err(reported_error));
                }
                for attempt in attempts {
                    self.scheduler.release_slot(attempt.slot, None);
                    self.scheduler.schedule_wakeup(attempt.slot.queue, MonotonicTime::MIN);
                    // The repaired store can hold this commit, whose attempts are never sent.
                    self.abandoned_attempts.extend(is_repairable.then(|| attempt.get_attempt_id()));
                }
                return Err(error);
            }
        };
        if let Some(dispatcher) = &self.outputs.dispatcher
            && !attempts.is_empty()
        {
            let _ = dispatcher.send(attempts);
        }
        if !group.is_empty() {
            // Callers that are woken from this thread each make their own write to the socket.
            // When they are woken from their own runtime, they share one.
            self.outputs.runtime.spawn(async {
                for (_, write) in group {
                    write.send_response(Ok(()));
                }
            });
        }
        self.outputs.notifier.notify_topics(committed.changes.list_topics());
        (self.outputs.on_commit)(committed, started_at.elapsed());
        self.completions.clear();
        self.abandoned_attempts.clear();
        self.may_have_damage_records = false;
        if self.retry_at.take().is_some() {
            tracing::info!("the store works again");
            self.outputs.is_available.send_replace(true);
        }
        Ok(())
    }

    fn run_transaction(
        &mut self,
        group: &mut Vec<QueuedWrite>,
        attempts: &mut Vec<ClaimedAttempt>,
    ) -> Result<CommittedTransaction> {
        let (is_claiming, is_shared) = (self.is_claiming(), self.repository.is_shared());
        let lookups = Vec::from_iter(group.iter().map(|(hint, _)| &hint.lookups[..]));
        let mut transaction = self.repository.begin_group(&self.completions, &lookups)?;
        self.clock = Some(transaction.now);
        transaction.complete_attempts(&self.completions)?;
        transaction.interrupt_attempts(&self.abandoned_attempts)?;
        if self.may_have_damage_records {
            transaction.end_damaged_deliveries()?;
        }
        let (mut applied_count, initial_count) = (0, transaction.count_deliveries());
        while applied_count < group.len()
            && transaction.inserted_bytes < MAX_INSERTED_BYTES
            && !is_group_full(applied_count, transaction.count_deliveries() - initial_count)
        {
            group[applied_count].1.apply_to(&mut transaction, is_shared)?;
            applied_count += 1;
        }
        for deferred_write in group.drain(applied_count..).rev() {
            self.writes.push_front(deferred_write);
        }
        let mut polled_queues = Vec::new();
        if is_claiming {
            polled_queues = transaction.claim_attempts(&mut self.scheduler, attempts)?;
        }
        transaction.commit().inspect_err(|_| {
            for queue in polled_queues {
                self.scheduler.schedule_wakeup(queue, MonotonicTime::MIN);
            }
        })
    }

    /// Schedules a retry after a transient `error`. Any other is returned, and stops the daemon.
    fn handle_store_error(&mut self, error: StoreError) -> Result<()> {
        if !error.is_transient() {
            return Err(error);
        }
        if self.retry_at.is_none() {
            tracing::error!(%error, "deliveries wait until the store works again");
        }
        self.retry_at = Some(Instant::now() + STORE_RETRY_DELAY);
        self.outputs.is_available.send_replace(!matches!(error, StoreError::Unavailable(_)));
        Ok(())
    }
}

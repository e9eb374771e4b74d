//! Follows the messages of one connection only far enough to find its statements and their results.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Instant,
};

use bytes::{Buf, Bytes};

use crate::drill::database::{
    monitor::{FaultTrigger, LogEntry, Monitor, Outcome},
    statement::Statement,
};

/// A message that the server has yet to answer.
enum Pending {
    /// It ends with its own result.
    Execute(LogEntry),
    /// It can have several results, and ends with ReadyForQuery.
    Query(LogEntry),
    Sync,
}

pub struct Tracker {
    monitor: Arc<Monitor>,
    connection_id: u64,
    transaction_id: u64,
    is_transaction_relevant: bool,
    /// The SQL of each prepared statement, and the statement of each portal, by name.
    prepared: HashMap<Bytes, String>,
    portals: HashMap<Bytes, Arc<Statement>>,
    pending: VecDeque<Pending>,
}

impl Tracker {
    pub fn new(monitor: Arc<Monitor>) -> Self {
        Self {
            connection_id: monitor.generate_id(),
            transaction_id: monitor.generate_id(),
            monitor,
            is_transaction_relevant: false,
            prepared: HashMap::new(),
            portals: HashMap::new(),
            pending: VecDeque::new(),
        }
    }

    /// Returns the fault that the message triggers, with the entry of its statement. A malformed
    /// message is ignored, so that the server reports it.
    pub fn read_client_message(
        &mut self,
        tag: u8,
        mut body: Bytes,
    ) -> Option<(FaultTrigger, LogEntry)> {
        let statement = match tag {
            b'Q' => Arc::new(Statement::new(to_text(&take_string(&mut body)?), Vec::new())),
            b'E' => self.portals.get(&take_string(&mut body)?)?.clone(),
            b'P' => {
                self.prepared.insert(take_name(&mut body)?, to_text(&take_string(&mut body)?));
                return None;
            }
            b'B' => {
                let portal = take_name(&mut body)?;
                // A statement that SQL's PREPARE has created has no text here.
                let name = take_string(&mut body)?;
                let sql = self.prepared.get(&name).cloned().unwrap_or_else(|| to_text(&name));
                self.portals
                    .insert(portal, Arc::new(Statement::new(sql, take_parameters(&mut body)?)));
                return None;
            }
            b'S' => {
                self.pending.push_back(Pending::Sync);
                return None;
            }
            _ => return None,
        };
        let (is_relevant, trigger) =
            self.monitor.admit_statement(&statement, self.is_transaction_relevant);
        self.is_transaction_relevant |= is_relevant;
        let entry = LogEntry {
            statement,
            connection_id: self.connection_id,
            transaction_id: self.transaction_id,
            started_at: Instant::now(),
            outcome: Outcome::Completed(String::new()),
            is_relevant,
            has_relevant_result: false,
        };
        let fault = trigger.map(|trigger| (trigger, entry.clone()));
        self.pending.push_back(if tag == b'Q' {
            Pending::Query(entry)
        } else {
            Pending::Execute(entry)
        });
        fault
    }

    pub fn read_server_message(&mut self, tag: u8, mut body: Bytes) {
        let outcome = match tag {
            b'C' => Outcome::Completed(to_text(&take_string(&mut body).unwrap_or_default())),
            // An empty query, or a portal that has reached its row limit.
            b'I' | b's' => Outcome::Completed(String::new()),
            b'E' => {
                let code = body.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(b"C"));
                Outcome::Failed(to_text(code.unwrap_or_default()))
            }
            b'D' => return self.read_row(&body),
            b'Z' => return self.finish_batch(body.starts_with(b"I")),
            _ => return,
        };
        if let Some(Pending::Execute(entry) | Pending::Query(entry)) = self.pending.front_mut() {
            entry.outcome = outcome;
        }
        if let Some(Pending::Execute(entry)) =
            self.pending.pop_front_if(|pending| matches!(pending, Pending::Execute(_)))
        {
            self.record_entry(entry);
        }
    }

    /// Whether the server has answered every message.
    pub fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }

    fn read_row(&mut self, row: &[u8]) {
        if let Some(Pending::Execute(entry) | Pending::Query(entry)) = self.pending.front_mut()
            && self.monitor.is_result_relevant(row)
        {
            (entry.has_relevant_result, self.is_transaction_relevant) = (true, true);
        }
    }

    /// After an error, the server has skipped the other statements of the batch.
    fn finish_batch(&mut self, is_transaction_finished: bool) {
        while let Some(pending) = self.pending.pop_front() {
            match pending {
                Pending::Execute(_) => continue,
                Pending::Query(entry) => self.record_entry(entry),
                Pending::Sync => {}
            }
            break;
        }
        if is_transaction_finished {
            self.transaction_id = self.monitor.generate_id();
            self.is_transaction_relevant &= !self.pending.is_empty();
        }
    }

    /// A pipelined statement may have been sent before the previous transaction ended.
    fn record_entry(&self, entry: LogEntry) {
        self.monitor.record_entry(LogEntry { transaction_id: self.transaction_id, ..entry });
    }
}

fn to_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn take_string(body: &mut Bytes) -> Option<Bytes> {
    let text = body.split_to(memchr::memchr(0, body)?);
    body.advance(1);
    Some(text)
}

/// The copy lets the message's buffer be freed.
fn take_name(body: &mut Bytes) -> Option<Bytes> {
    take_string(body).map(|name| Bytes::copy_from_slice(&name))
}

/// Reads the rest of a Bind message, up to its last parameter.
fn take_parameters(body: &mut Bytes) -> Option<Vec<Option<Bytes>>> {
    for _ in 0..body.try_get_u16().ok()? {
        body.try_get_u16().ok()?;
    }
    let mut parameters = Vec::new();
    for _ in 0..body.try_get_u16().ok()? {
        // NULL has the length -1.
        parameters.push(match usize::try_from(body.try_get_i32().ok()?) {
            Ok(length) if length > body.len() => return None,
            Ok(length) => Some(Bytes::copy_from_slice(&body.split_to(length))),
            Err(_) => None,
        });
    }
    Some(parameters)
}

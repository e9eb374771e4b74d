//! Delivers the events to a few objects, and records their rows after each event.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use tokio::time::sleep;

use crate::drill::{
    context::CheckContext,
    database::{
        Database,
        effects::{
            classify::History,
            links::{Row, infer_links},
            normalize::Cells,
            queries::Layout,
        },
        monitor::{LogEntry, Outcome},
        object_ids::ObjectIds,
        payload_values::list_fields,
    },
    error::CheckError,
    test_run::TestRun,
};

/// The last of them gets each event twice.
const OBJECT_COUNT: usize = 4;
const POLL_INTERVAL: Duration = Duration::from_millis(25);
/// The first event's work has ended when nothing has changed for this long.
const FIRST_QUIET_PERIOD: Duration = Duration::from_millis(2200);
const MIN_QUIET_PERIOD: Duration = Duration::from_millis(500);
/// How long an event that was only stored is awaited, unless the file has a timeout.
const DEFAULT_WORKER_TIMEOUT: Duration = Duration::from_secs(6);

#[derive(Default)]
pub struct ObjectSample {
    /// After each event, the rows of each table.
    pub rows: Vec<Vec<Vec<Cells>>>,
    pub calls: Vec<Vec<String>>,
}

#[derive(Default)]
pub struct Samples {
    pub layout: Layout,
    pub objects: Vec<ObjectSample>,
    pub changed_indexes: BTreeSet<usize>,
    pub has_statements: bool,
    /// A duplicate omitted some write of the first delivery.
    pub skips_duplicates: bool,
    pub has_unlinked_calls: bool,
    /// The longest time from a response to an effect, if the receiver has background work.
    pub lag: Option<Duration>,
}

pub struct Sampler<'a> {
    database: &'a Database,
    worker_timeout: Duration,
    started_at: Instant,
    /// The ids of the objects, and then those of the object that warms the receiver up.
    ids: Vec<ObjectIds>,
    /// The values of the requests that contain an id, such as `in_` and the object's id.
    keys: Vec<String>,
    /// For each table, every version of a row that was seen. A later event may delete it.
    seen_rows: Vec<BTreeMap<String, Row>>,
    samples: Samples,
}

impl ObjectSample {
    pub fn get_history(&self, table_index: usize) -> History {
        self.rows.iter().map(|tables| tables[table_index].clone()).collect()
    }
}

impl<'a> Sampler<'a> {
    pub async fn collect_samples(
        context: &'a CheckContext<'a>,
        database: &'a Database,
    ) -> Result<Samples, CheckError> {
        // A receiver may create its tables or its connections at its first request.
        let warm_up = context.create_test_run().await?;
        warm_up.deliver_request(&warm_up.prepare_event(0).await?).await?;
        let layout = database.reader.read_layout().await?;
        let started_at = Instant::now();
        let mut test_runs = Vec::new();
        for _ in 0..OBJECT_COUNT {
            test_runs.push(context.create_test_run().await?);
        }
        let timeout = context.drill.database.as_ref().and_then(|config| config.timeout);
        let mut sampler = Self {
            database,
            worker_timeout: timeout.unwrap_or(DEFAULT_WORKER_TIMEOUT),
            started_at,
            ids: test_runs.iter().chain([&warm_up]).map(TestRun::get_object_ids).collect(),
            keys: Vec::new(),
            seen_rows: vec![BTreeMap::new(); layout.tables.len()],
            samples: Samples { layout, ..Default::default() },
        };
        sampler.samples.objects.resize_with(OBJECT_COUNT, Default::default);
        for event_index in 0..context.drill.events.len() {
            sampler.deliver_event(&test_runs, event_index).await?;
            sampler
                .wait_until_quiet(if event_index == 0 {
                    FIRST_QUIET_PERIOD
                } else {
                    MIN_QUIET_PERIOD
                })
                .await?;
            sampler.record_objects().await?;
        }
        Ok(sampler.finish_samples())
    }

    async fn deliver_event(
        &mut self,
        test_runs: &[TestRun<'_>],
        event_index: usize,
    ) -> Result<(), CheckError> {
        for (index, test_run) in test_runs.iter().enumerate() {
            let request = test_run.prepare_event(event_index).await?;
            let fields = list_fields(&String::from_utf8_lossy(&request.shot.payload)).into_iter();
            let values =
                fields.map(|(_, value)| value).chain(request.shot.set_headers.values().cloned());
            self.keys.extend(values.filter(|value| self.ids[index].find_id(value).is_some()));
            test_run.deliver_request(&request).await?;
            if index == OBJECT_COUNT - 1 {
                // `duplicate` evaluates the response.
                test_run.send_until(&request.to_duplicate(), |_| true).await?;
            }
        }
        Ok(())
    }

    /// Returns when the objects' rows and calls have not changed for `min_period`, nor for two of
    /// the receiver's polls.
    async fn wait_until_quiet(&mut self, min_period: Duration) -> Result<(), CheckError> {
        let delivered_at = Instant::now();
        let initial_progress = self.measure_progress();
        self.read_changes().await?;
        let (mut progress, mut changed_at) = (self.measure_progress(), None);
        let mut quiet_since = Instant::now();
        loop {
            sleep(POLL_INTERVAL).await;
            let read_at = Instant::now();
            self.read_changes().await?;
            if self.measure_progress() != progress {
                (progress, changed_at, quiet_since) =
                    (self.measure_progress(), Some(read_at), Instant::now());
            }
            let lag = self.samples.lag.unwrap_or_default();
            let quiet_period = min_period
                .max(lag * 2)
                .max(self.measure_poll_interval().min(self.worker_timeout) * 2);
            // An event that has only been stored may be waiting for a worker's next poll.
            let is_only_stored =
                progress.0 == initial_progress.0 && delivered_at.elapsed() < self.worker_timeout;
            if read_at - quiet_since > quiet_period && !is_only_stored {
                break;
            }
        }
        // The last statements of a handler can follow its last visible change.
        let idle_since = quiet_since + MIN_QUIET_PERIOD / 2;
        self.database.monitor.learn_background(idle_since);
        let entries = self.database.monitor.list_entries(idle_since);
        let has_background_work = entries.iter().any(|entry| !entry.statement.is_housekeeping());
        let lag = changed_at
            .map(|time| time - delivered_at)
            .or(has_background_work.then_some(POLL_INTERVAL));
        self.samples.lag = self.samples.lag.max(lag);
        Ok(())
    }

    /// Counts the calls and row versions of the objects: those outside claims, and all of them.
    fn measure_progress(&self) -> (usize, usize) {
        let call_count: usize =
            self.ids.iter().map(|ids| self.database.side_effects.list_calls(ids).len()).sum();
        let count_rows = |includes_claims: bool| {
            let links = self
                .samples
                .layout
                .links
                .iter()
                .filter(|(_, link)| includes_claims || !link.is_unique_per_event);
            call_count + links.map(|(index, _)| self.seen_rows[*index].len()).sum::<usize>()
        };
        (count_rows(false), count_rows(true))
    }

    /// Returns the longest time between the last two runs of a statement that finds no work.
    fn measure_poll_interval(&self) -> Duration {
        let mut times = BTreeMap::<_, Vec<_>>::new();
        let entries = self.database.monitor.list_entries(self.started_at);
        let object_transactions: BTreeSet<_> = (entries.iter())
            .filter(|entry| self.ids.iter().any(|ids| entry.statement.mentions_object(ids)))
            .map(|entry| entry.transaction_id)
            .collect();
        for entry in &entries {
            let is_empty = matches!(&entry.outcome, Outcome::Completed(tag) if tag.ends_with(" 0"));
            if is_empty
                && !object_transactions.contains(&entry.transaction_id)
                && !entry.statement.is_housekeeping()
            {
                times.entry(&entry.statement.key).or_default().push(entry.started_at);
            }
        }
        let intervals = times
            .values()
            .filter_map(|times| times.last_chunk().map(|[previous, last]| *last - *previous));
        intervals.max().unwrap_or_default()
    }

    /// Adds the changed rows to `seen_rows`, and infers the links again.
    async fn read_changes(&mut self) -> Result<(), CheckError> {
        let layout = &mut self.samples.layout;
        let objects = &self.ids[..OBJECT_COUNT];
        let query = layout.build_change_query(objects, &self.keys);
        let mut has_new_rows = false;
        for (index, rows) in self
            .database
            .reader
            .read_rows(&query, layout.tables.len())
            .await?
            .into_iter()
            .enumerate()
        {
            for row in rows {
                has_new_rows |= self.seen_rows[index]
                    .insert(serde_json::Value::from(row.clone()).to_string(), row)
                    .is_none();
            }
        }
        if has_new_rows {
            let rows: Vec<Vec<_>> =
                self.seen_rows.iter().map(|rows| rows.values().cloned().collect()).collect();
            layout.links = infer_links(&layout.tables, &rows, objects);
        }
        Ok(())
    }

    async fn record_objects(&mut self) -> Result<(), CheckError> {
        // A large table with no useful index may have put its new rows into old pages.
        let entries = self.database.monitor.list_entries(self.started_at);
        let layout = &mut self.samples.layout;
        let has_missed_rows = |index: &usize| {
            let name = layout.tables[*index].get_short_name();
            let inserted_count: usize =
                entries.iter().filter_map(|entry| count_inserted_rows(entry, name)).sum();
            layout.can_miss_rows(*index) && self.seen_rows[*index].len() < inserted_count
        };
        let missed_indexes: Vec<_> = (0..layout.tables.len()).filter(has_missed_rows).collect();
        if !missed_indexes.is_empty() {
            layout.scanned_indexes.extend(missed_indexes);
            self.read_changes().await?;
        }
        let Samples { layout, objects, .. } = &mut self.samples;
        for (object, ids) in objects.iter_mut().zip(&self.ids) {
            object.rows.push(
                self.database.read_object_rows(layout, layout.links.keys().copied(), ids).await?,
            );
            object.calls.push(self.database.side_effects.list_calls(ids));
        }
        Ok(())
    }

    fn finish_samples(self) -> Samples {
        let Database { monitor, side_effects, .. } = self.database;
        let count_writes = |ids| {
            let mut counts = BTreeMap::<_, usize>::new();
            for entry in monitor.list_object_entries(self.started_at, ids, None) {
                *counts.entry(entry.statement.key.clone()).or_default() +=
                    usize::from(entry.statement.is_write());
            }
            counts
        };
        let (single_counts, duplicated_counts) =
            (count_writes(&self.ids[0]), count_writes(&self.ids[OBJECT_COUNT - 1]));
        let linked_call_count: usize =
            self.ids.iter().map(|ids| side_effects.list_calls(ids).len()).sum();
        let entries = monitor.list_entries(self.started_at);
        Samples {
            changed_indexes: (0..self.seen_rows.len())
                .filter(|index| !self.seen_rows[*index].is_empty())
                .collect(),
            has_statements: entries
                .iter()
                .any(|entry| !entry.statement.is_call && !entry.statement.is_housekeeping()),
            skips_duplicates: (single_counts.iter())
                .any(|(key, count)| *count > 0 && duplicated_counts.get(key) == Some(count)),
            has_unlinked_calls: side_effects.count_calls() > linked_call_count,
            ..self.samples
        }
    }
}

/// Returns `None` unless `entry` is an insert into the table named `table_name`.
fn count_inserted_rows(entry: &LogEntry, table_name: &str) -> Option<usize> {
    let Outcome::Completed(tag) = &entry.outcome else { return None };
    let text = entry.statement.text.to_lowercase();
    let target =
        text.split_once("into")?.1.split([' ', '\n', '(']).find(|word| !word.is_empty())?;
    let is_match = target.rsplit('.').next()?.trim_matches('"').eq_ignore_ascii_case(table_name);
    tag.strip_prefix("INSERT 0 ").filter(|_| is_match)?.parse().ok()
}

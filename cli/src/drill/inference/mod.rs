//! Infers each event's expected effect from the database, before the checks run.
//!
//! Several new objects get the events in order. What they have in common is expected of every
//! object, and what differs between them is ignored. One more object gets each event twice, which
//! tells logs from effects.

mod sampling;

use std::{collections::BTreeSet, time::Duration};

use anyhow::{bail, ensure};
use hookproof_proto::text::quote_text;
use serde_json::Value;

use self::sampling::{Sampler, Samples};
use super::{
    context::{CheckContext, Concurrency},
    database::{
        Database,
        effects::{
            catalog::Table,
            classify::{Role, TableSample, classify_tables},
            expectations::{list_entries, list_order_independent_entries},
            model::{EffectModel, LINK_ADVICE},
        },
        payload_values::{list_amounts, list_fields},
    },
    error::CheckError,
    file::{Drill, Expectation, ProbeSource},
    session::Session,
};

/// A receiver with no background work has committed its effects when it responds.
const SYNCHRONOUS_TIMEOUT: Duration = Duration::from_secs(2);

pub struct InferredBaseline {
    /// The state after each event.
    states: Vec<Value>,
    /// The longest time from a response to an effect, if the receiver has background work.
    lag: Option<Duration>,
}

/// Returns `None` if the file has a probe, or if `accepts-valid` has a failure to report.
pub async fn infer_baseline(
    session: &Session<'_>,
    database: &Database,
) -> anyhow::Result<Option<InferredBaseline>> {
    let context = CheckContext::new(session, Concurrency::Exclusive);
    let samples = match Sampler::collect_samples(&context, database).await {
        Ok(samples) => samples,
        Err(CheckError::Infrastructure(error)) => return Err(error.into()),
        Err(_) => return Ok(None),
    };
    ensure!(
        samples.has_statements,
        "the receiver acknowledged the events, but none of their statements passed through the \
         drill's proxy. It must connect to the URL in DATABASE_URL, and not to one in its own \
         settings; if it does, the events never reach its database"
    );
    if session.drill.probe.is_some() {
        return Ok(None);
    }
    let listed_names = session.drill.database.as_ref().and_then(|config| config.tables.as_deref());
    let lag = samples.lag;
    let (model, states) = build_model(samples, listed_names, &list_amounts(session.drill))?;
    database.model.get_or_init(|| model);
    Ok(Some(InferredBaseline { states, lag }))
}

fn build_model(
    samples: Samples,
    listed_names: Option<&[String]>,
    amounts: &[f64],
) -> anyhow::Result<(EffectModel, Vec<Value>)> {
    let Samples { layout, objects, changed_indexes, skips_duplicates, has_unlinked_calls, .. } =
        samples;
    let listed_indexes =
        listed_names.map(|names| find_tables(&layout.tables, names)).transpose()?;
    let is_selected =
        |index: &usize| listed_indexes.as_ref().is_none_or(|indexes| indexes.contains(index));
    let (duplicated, singles) = objects.split_last().expect("there are several objects");
    let (indexes, table_samples): (Vec<_>, Vec<_>) =
        (layout.links.iter().filter(|(index, _)| is_selected(index)))
            .map(|(&index, link)| {
                let sample = TableSample {
                    name: layout.tables[index].get_short_name(),
                    is_listed: listed_indexes.is_some(),
                    is_unique_per_event: link.is_unique_per_event,
                    amounts,
                    histories: singles.iter().map(|object| object.get_history(index)).collect(),
                    duplicated_history: duplicated.get_history(index),
                };
                (index, sample)
            })
            .unzip();
    let has_calls = singles[0].calls.iter().any(|calls| !calls.is_empty());
    let classes = classify_tables(&table_samples, skips_duplicates, has_calls);
    let unlinked_indexes = changed_indexes
        .iter()
        .filter(|index| is_selected(index) && !layout.links.contains_key(index));
    let model = EffectModel {
        classes: indexes.into_iter().zip(classes).collect(),
        unlinked_names: unlinked_indexes.map(|index| layout.tables[*index].name.clone()).collect(),
        row_counts: singles[0]
            .rows
            .iter()
            .map(|tables| tables.iter().map(Vec::len).collect())
            .collect(),
        layout,
        has_calls,
        has_unlinked_calls,
    };
    ensure!(
        listed_names.is_none() || model.unlinked_names.is_empty(),
        "database.tables has {}, whose changed rows do not refer to the drill's object: {LINK_ADVICE}",
        model.unlinked_names.join(", ")
    );
    if !has_calls && model.iter_indexes(Role::Effect).next().is_none() {
        let scope = if listed_names.is_some() { " in database.tables" } else { "" };
        let summary = model.format_summary();
        bail!(
            "the events changed no row{scope} that refers to their object, so the drill cannot see an \
             effect. Check that the receiver handles these event types, and that the rows which \
             they need exist (hooks.setup). A row must have {{{{object_id}}}} or {{{{event_id}}}}, \
             or a foreign key to one that has; otherwise write a [probe]{}{summary}",
            if summary.is_empty() { "" } else { "\n" }
        );
    }
    let states = singles[0]
        .rows
        .iter()
        .zip(&singles[0].calls)
        .map(|(rows, calls)| model.build_state(rows, calls))
        .collect();
    Ok((model, states))
}

fn find_tables(tables: &[Table], names: &[String]) -> anyhow::Result<BTreeSet<usize>> {
    let mut indexes = BTreeSet::new();
    for name in names {
        let simplify = |name: &str| name.trim().replace('"', "").to_lowercase();
        let is_match = |table: &Table| {
            let names = [
                table.name.clone(),
                table.get_short_name().into(),
                format!("public.{}", table.name),
            ];
            names.iter().any(|other| simplify(other) == simplify(name))
        };
        let matches: Vec<_> = (0..tables.len()).filter(|index| is_match(&tables[*index])).collect();
        ensure!(
            !matches.is_empty(),
            "database.tables has {}, which is no table that this user can read",
            quote_text(name)
        );
        indexes.extend(matches);
    }
    Ok(indexes)
}

impl InferredBaseline {
    /// Gives `drill` its probe, and an `expect` for each event that has none.
    pub fn apply_to_drill(self, drill: &mut Drill) {
        let is_order_defined = drill.events.iter().any(|event| event.expect_reordered.is_some());
        let last_event = drill.events.last_mut().expect("a drill has an event");
        if last_event.expect.is_empty() && !is_order_defined {
            let fields = list_fields(&last_event.content.body.render_sample());
            let field_names: Vec<_> = fields.into_iter().map(|(name, _)| name).collect();
            let entries = list_order_independent_entries(&self.states, &field_names);
            last_event.expect_reordered = Some(Expectation::from_values(entries));
        }
        for (event, state) in
            drill.events.iter_mut().zip(&self.states).filter(|(event, _)| event.expect.is_empty())
        {
            event.expect = Expectation::from_values(list_entries(state));
        }
        let timing = &mut drill.probe_timing;
        let inferred_timeout =
            self.lag.map_or(SYNCHRONOUS_TIMEOUT, |lag| timing.timeout * 2 + lag * 3);
        timing.timeout =
            drill.database.as_ref().and_then(|config| config.timeout).unwrap_or(inferred_timeout);
        timing.settle = timing.settle.max(self.lag.unwrap_or_default());
        drill.probe = Some(ProbeSource::Database);
    }
}

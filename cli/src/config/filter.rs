//! The flags that select deliveries.

use std::time::SystemTime;

use anyhow::ensure;
use hookproof_proto::{text::quote_text, time, v1};

use super::request::parse_key_value;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Filter (all that are given must match)")]
pub struct FilterFlags {
    /// Only these deliveries
    #[arg(value_name = "DELIVERY_ID")]
    delivery_ids: Vec<String>,
    /// Only deliveries of this event
    #[arg(long, value_name = "ID")]
    event_id: Option<String>,
    /// scheduled, in-flight, delivered, dead-lettered or cancelled
    #[arg(long, value_name = "STATE", value_delimiter = ',', value_parser = parse_state)]
    state: Vec<v1::State>,
    /// Only deliveries whose URL starts with this
    #[arg(long, value_name = "URL")]
    url_prefix: Option<String>,
    /// Only deliveries with this label
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    label: Vec<(String, String)>,
    /// Accepted after this time (2030-01-31T12:00:00Z), or this long ago (2h)
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<SystemTime>,
    /// Accepted before this time, or this long ago
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    before: Option<SystemTime>,
}

impl FilterFlags {
    /// Rejects an empty value, so that an unset shell variable cannot make `purge` match more.
    pub fn build_filter(&self) -> anyhow::Result<v1::DeliveryFilter> {
        let mut values = self.delivery_ids.iter().chain(&self.event_id).chain(&self.url_prefix);
        ensure!(
            values.all(|value| !value.is_empty()),
            "an id or --url-prefix is empty; give a value or omit it"
        );
        Ok(v1::DeliveryFilter {
            delivery_ids: self.delivery_ids.clone(),
            event_id: self.event_id.clone().unwrap_or_default(),
            states: self.state.iter().map(|state| (*state).into()).collect(),
            url_prefix: self.url_prefix.clone().unwrap_or_default(),
            labels: self.label.iter().cloned().collect(),
            accepted_after: self.since.map(Into::into),
            accepted_before: self.before.map(Into::into),
        })
    }

    /// Rejects an empty filter, so that a command cannot modify every delivery by accident.
    pub fn build_nonempty_filter(&self) -> anyhow::Result<v1::DeliveryFilter> {
        let filter = self.build_filter()?;
        ensure!(
            filter != v1::DeliveryFilter::default(),
            "say which deliveries: give their ids, or a filter such as --state dead-lettered"
        );
        Ok(filter)
    }
}

fn parse_state(keyword: &str) -> Result<v1::State, String> {
    v1::State::from_keyword(keyword).ok_or_else(|| {
        format!(
            "{} is not scheduled, in-flight, delivered, dead-lettered or cancelled",
            quote_text(keyword)
        )
    })
}

/// Parses a duration before now, an RFC 3339 time, or a date, which means midnight in UTC.
pub fn parse_time(text: &str) -> Result<SystemTime, &'static str> {
    time::parse_point(text, SystemTime::now())
}

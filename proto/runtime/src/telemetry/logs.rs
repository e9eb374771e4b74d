//! The subscriber that writes a daemon's logs and turns its spans into OpenTelemetry's.

use std::{
    env,
    io::{IsTerminal, stderr},
};

use opentelemetry_sdk::trace::Tracer;
use tracing::{Dispatch, Level};
use tracing_subscriber::{
    EnvFilter, Layer,
    filter::{LevelFilter, filter_fn},
    layer::SubscriberExt,
};

use crate::{
    error::Error,
    flags::{DaemonFlags, LogFormat},
};

pub(super) fn build_dispatch(
    flags: &DaemonFlags,
    tracer: Option<Tracer>,
) -> Result<Dispatch, Error> {
    let builder = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into());
    let level = match &flags.log {
        Some(level) if !level.contains('=') && level.parse::<LevelFilter>().is_err() => {
            let levels = "off, error, warn, info, debug or trace";
            return Err(Error::daemon(format!("--log {level:?} is not {levels}")));
        }
        Some(level) => builder.parse(level).map_err(Error::daemon)?,
        None => builder.parse_lossy(env::var("RUST_LOG").unwrap_or_default()),
    };
    let format = tracing_subscriber::fmt::layer().with_writer(stderr).log_internal_errors(false);
    let logs = match flags.log_format {
        LogFormat::Text => format.with_ansi(stderr().is_terminal()).with_target(false).boxed(),
        LogFormat::Json => format.json().flatten_event(true).with_span_list(false).boxed(),
    };
    let max_level = level.max_level_hint().unwrap_or(LevelFilter::TRACE);
    let max_level = if tracer.is_some() { max_level.max(LevelFilter::INFO) } else { max_level };
    let spans = tracer.map(|tracer| {
        tracing_opentelemetry::layer()
            .with_tracer(tracer)
            .with_location(false)
            .with_threads(false)
            .with_target(false)
            .with_tracked_inactivity(false)
            .with_filter(filter_fn(|item| item.is_span() && *item.level() <= Level::INFO))
    });
    // Libraries log URLs, headers and bodies at verbose levels, so all of their events are dropped.
    // This filter is global, so a callsite that it disables costs nothing.
    let own_targets =
        filter_fn(move |item| item.target().starts_with("hookproof") && *item.level() <= max_level);
    let layers = logs.with_filter(level).and_then(spans);
    Ok(Dispatch::new(
        tracing_subscriber::registry()
            .with(layers)
            .with(own_targets.with_max_level_hint(max_level)),
    ))
}

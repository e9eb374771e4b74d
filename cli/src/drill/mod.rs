//! `hookproof drill`: tests a receiver with forged, repeated and reordered requests, and faults.
//!
//! A check consists of one or more test runs. A test run sends a short sequence of requests for a
//! new object, and compares the state that the probe returns with the file's expectation.
//!
//! ```text
//! runner -> checks/* -> test_run -> session -> client (requests), probe or database (state)
//! ```

mod baseline;
mod breakpoint;
mod check;
mod checks;
mod client;
mod context;
mod database;
mod error;
mod evidence;
mod exchange_log;
mod faults;
mod file;
mod forgery;
mod inference;
mod managed_receiver;
mod masking;
mod mutations;
mod permutations;
mod preconditions;
mod probe;
mod profile;
mod report_entry;
mod request;
mod response;
mod root_cause;
mod runner;
mod session;
mod state;
mod sweep;
mod test_run;
mod truncation;
mod variant;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use hookproof_proto::text::format_count;
use hookproof_runtime::daemon::raise_file_limit;

pub use self::profile::render_template;
use self::{
    breakpoint::ActiveBreakpoint,
    database::Database,
    file::{Drill, parse_url_template},
    session::Session,
};
use crate::{
    config::{
        file::{Table, parse_text, read_text},
        variables::register_variables,
    },
    output,
    process::{clock::VirtualClock, signals::run_until_signal},
    report::{ReportFlags, Reporter},
};

/// The commented example file that `hookproof init drill` writes.
pub const TEMPLATE: &str = include_str!("template.toml");

#[derive(clap::Args)]
pub struct Args {
    /// The drill file; `hookproof init drill` writes one
    file: PathBuf,
    /// The receiver, instead of the file's url. A probe.url on the same server moves with it
    #[arg(long, value_name = "URL")]
    url: Option<String>,
    #[command(flatten)]
    report: ReportFlags,
}

pub async fn run_command(args: Args) -> anyhow::Result<ExitCode> {
    let mut report = Reporter::new(args.report, "drill", &args.file)?;
    let (mut drill, port) = match load_drill(&args.file, args.url) {
        Ok(loaded) => loaded,
        Err(error) => return report.write_report(Err(error), None).await,
    };
    let check_names: Vec<_> = checks::list_checks(&drill).iter().map(|check| check.name).collect();
    if let Err(error) = report.select_checks(&check_names) {
        return report.write_report(Err(error), None).await;
    }
    report.set_masker(drill.masker.clone());
    // Over a hundred test runs can be active at once, and each keeps its hooks' files open.
    raise_file_limit();

    let active_breakpoint = ActiveBreakpoint::default();
    let exit_status = run_until_signal(async {
        // A signal that arrives while its handler is being installed can be lost, so a caller
        // that waits for the heading must not see it earlier.
        report.print_heading(describe_drill(&drill))?;
        let result = run_drill(&mut drill, port, &active_breakpoint, &report).await;
        report.write_report(result, None).await
    })
    .await;

    // A breakpoint is still set only if a signal interrupted a check.
    let (Some(breakpoint), Some(release_hook)) = (active_breakpoint.take(), &drill.hooks.release)
    else {
        return exit_status;
    };
    output::print_status("Releasing the paused handler; interrupt again to leave it paused.");
    run_until_signal(async {
        if let Err(error) = breakpoint.run_hook(release_hook, drill.get_hook_timeout()).await {
            output::print_error(error);
        }
        exit_status
    })
    .await
}

/// Starts what `drill` needs, completes it from the database if it has one, and runs its checks.
async fn run_drill(
    drill: &mut Drill,
    port: Option<u16>,
    active_breakpoint: &ActiveBreakpoint,
    report: &Reporter,
) -> anyhow::Result<()> {
    let clock = drill.has_virtual_clock().then(VirtualClock::start).transpose()?;
    let database = match &drill.database {
        Some(config) => Some(Database::start(config, drill).await?),
        None => None,
    };
    let env = database.iter().flat_map(|database| database.variables.clone()).collect();
    let process = managed_receiver::start_receiver(drill, port, clock.as_ref(), env).await?;
    let (process, clock, database) = (process.as_ref(), clock.as_ref(), database.as_ref());
    let result = async {
        if let Some(database) = database {
            let session =
                Session::new(drill, active_breakpoint, process, clock, Some(database)).await?;
            let baseline = inference::infer_baseline(&session, database).await?;
            drop(session);
            if let Some(baseline) = baseline {
                baseline.apply_to_drill(drill);
            }
        }
        let session = Session::new(drill, active_breakpoint, process, clock, database).await?;
        runner::run_checks(&session, &checks::list_checks(drill), report).await
    }
    .await;
    match process {
        Some(process) => managed_receiver::attach_output(process, report, result),
        None => result,
    }
}

/// Also returns the value of `{{port}}`, if the file has that placeholder.
fn load_drill(path: &Path, url_flag: Option<String>) -> anyhow::Result<(Drill, Option<u16>)> {
    let url = url_flag.map(parse_url_template).transpose();
    let url = url.map_err(|problem| anyhow::anyhow!("--url: {problem}"))?;
    let mut text = read_text(path)?;
    let port = managed_receiver::assign_port(&mut text)?;
    let drill = parse_text(path, &text, |table| parse_drill(table, url))?;
    masking::register_secrets(&drill);
    register_variables(&text, &drill.masker);
    Ok((drill, port))
}

/// Parses the top-level table of a drill file. `url_flag` replaces its `url`.
pub fn parse_drill(table: &mut Table<'_>, url_flag: Option<file::Template>) -> Option<Drill> {
    Drill::from_table(table, checks::list_built_in_names(), url_flag)
}

fn describe_drill(drill: &Drill) -> String {
    let evidence = match drill.probe {
        Some(_) => "evaluated by the state that the probe returns",
        None if drill.database.is_some() => "evaluated by the rows that they change",
        None => {
            "evaluated by status codes alone.\nA [probe] would also show forgeries that are \
             rejected but applied, repeated effects, rolled-back state and lost events"
        }
    };
    let event_count = format_count(drill.events.len(), "event");
    let clock_line = match drill.has_virtual_clock() {
        true => "\nThe receiver runs on the virtual clock, so every timestamp is virtual.",
        false => "",
    };
    format!(
        "{}, {}, {event_count}, {evidence}.{clock_line}",
        drill.format_origin(),
        drill.signer.scheme.name
    )
}

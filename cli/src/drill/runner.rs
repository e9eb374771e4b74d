//! Runs the checks stage by stage, and records their results in the report.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use tokio::time::sleep;

use super::{
    check::{Check, Procedure, Stage},
    checks::{custom_case, ordering},
    context::{CheckContext, Concurrency},
    error::{CheckError, CheckResult, Finding, InfrastructureError},
    report_entry::build_report_entry,
    root_cause::{Symptom, find_cause, find_crash_cause, is_receiver_down},
    session::Session,
};
use crate::report::{CheckStatus, ReportEntry, Reporter};

const EXIT_REPORT_DELAY: Duration = Duration::from_millis(500);
const EXIT_ADVICE: &str =
    "catch the error that the output shows; one request must not end the process";

struct Runner<'a> {
    session: &'a Session<'a>,
    report: &'a Reporter,
    has_failure: Cell<bool>,
    /// Whether several checks are running, so that an exit of the receiver has no known cause.
    is_overlapping: Cell<bool>,
    /// How often `receiver.start` has exited while one check ran alone.
    attributed_exit_count: Cell<usize>,
    /// The name and the error of each reported check that did not pass.
    errors: RefCell<Vec<(String, CheckError)>>,
    /// The first such error. All checks that start after it are skipped.
    infrastructure_error: RefCell<Option<InfrastructureError>>,
}

#[derive(PartialEq)]
enum Completion {
    Finished,
    NeedsExclusiveRerun,
    /// `receiver.start` exited while this check and others were running.
    Interrupted,
}

/// Returns an error if the drill could not be completed and no check has failed.
pub async fn run_checks(
    session: &Session<'_>,
    checks: &[Check<'_>],
    report: &Reporter,
) -> anyhow::Result<()> {
    let runner = Runner {
        session,
        report,
        has_failure: Cell::new(false),
        is_overlapping: Cell::new(false),
        attributed_exit_count: Cell::new(0),
        errors: RefCell::default(),
        infrastructure_error: RefCell::new(None),
    };
    // The baseline runs even if it is not selected, because every other check depends on it.
    let (baseline_checks, mut selected_checks): (Vec<&Check<'_>>, Vec<_>) =
        checks.iter().partition(|check| check.stage == Stage::Baseline);
    selected_checks.retain(|check| report.is_selected(check.name));
    let list_stage = |stage| -> Vec<_> {
        selected_checks.iter().copied().filter(|check| check.stage == stage).collect()
    };

    runner.run_exclusively(baseline_checks).await;
    if runner.has_failure.get() && session.baseline.borrow().in_order_failure.is_none() {
        for check in selected_checks {
            let reason = "accepts-valid failed, and this check depends on it";
            report.record_check(ReportEntry::new(check.name, CheckStatus::Skipped, reason));
        }
        return Ok(());
    }

    runner.run_exclusively(list_stage(Stage::Isolation)).await;
    // After a failure, objects may affect each other, so no checks may overlap.
    if runner.has_failure.get() {
        runner.run_exclusively(list_stage(Stage::Concurrent)).await;
    } else {
        runner.run_concurrently(list_stage(Stage::Concurrent)).await;
    }
    runner.run_exclusively(list_stage(Stage::Exclusive)).await;
    runner.run_exclusively(list_stage(Stage::Restart)).await;
    if let Some(clock) = session.clock {
        // A server that was used only at the start, such as a package registry, stores no key.
        clock.get_processes().take_foreign_connection();
    }
    runner.run_exclusively(list_stage(Stage::Clock)).await;
    runner.run_exclusively(list_stage(Stage::Output)).await;
    runner.attribute_consequences();

    // If a check has crashed the receiver, the result is that failure and not the errors after it.
    match runner.infrastructure_error.into_inner() {
        Some(error) if !runner.has_failure.get() => Err(error.into()),
        _ => Ok(()),
    }
}

impl Runner<'_> {
    /// Reports each finding that follows from the failure of another check as a skip.
    fn attribute_consequences(&self) {
        let errors = self.errors.borrow();
        let mut symptoms = Vec::new();
        for (check_name, error) in errors.iter() {
            if let CheckError::Failed(finding) | CheckError::Warned(finding) = error {
                let is_failure = matches!(error, CheckError::Failed(_));
                symptoms.push(Symptom { check_name, finding, is_failure });
            }
        }
        let is_body_signed = self.session.drill.signer.scheme.signs_body();
        let describe_outage =
            |cause| format!("interrupted: the receiver went down, as {cause} reports");
        for symptom in &symptoms {
            if let Some(cause) = find_cause(symptom, &symptoms, is_body_signed) {
                let message = if is_receiver_down(symptom.finding) {
                    describe_outage(cause)
                } else {
                    format!("follows from {cause}: {}", symptom.finding.problem)
                };
                self.report.replace_with_skip(symptom.check_name, message);
            }
        }
        let Some(cause) = find_crash_cause(&symptoms) else { return };
        for (check_name, error) in errors.iter() {
            if matches!(error, CheckError::Infrastructure(_)) {
                self.report.replace_with_skip(check_name, describe_outage(cause));
            }
        }
    }

    async fn run_exclusively(&self, checks: Vec<&Check<'_>>) {
        for check in checks {
            self.run_check(check, Concurrency::Exclusive).await;
        }
    }

    /// Runs all `checks` at once. Then reruns, one at a time, those that an exit of the receiver
    /// interrupted, and exclusively those that reported interference.
    async fn run_concurrently(&self, checks: Vec<&Check<'_>>) {
        self.is_overlapping.set(checks.len() > 1);
        let runs = checks.iter().map(|check| self.run_check(check, Concurrency::Concurrent));
        let completions = join_all(runs).await;
        self.is_overlapping.set(false);
        let exit = self.restart_exited_receiver().await;
        let earlier_exit_count = self.attributed_exit_count.get();
        for (check, mut completion) in checks.iter().zip(completions) {
            if completion == Completion::Interrupted {
                completion = self.run_check(check, Concurrency::Concurrent).await;
            }
            if completion == Completion::NeedsExclusiveRerun {
                self.run_check(check, Concurrency::Exclusive).await;
            }
        }
        if let Some(exit) = exit
            && self.attributed_exit_count.get() == earlier_exit_count
        {
            let error = InfrastructureError::UnreproducedExit(exit);
            self.infrastructure_error.borrow_mut().get_or_insert(error);
        }
    }

    /// If `receiver.start` has exited, starts it again, and returns the description of that exit.
    async fn restart_exited_receiver(&self) -> Option<String> {
        let exit = self.session.describe_receiver_exit()?;
        if self.infrastructure_error.borrow().is_some() {
            return None;
        }
        if let Err(error) = self.session.receiver_process?.restart_after_exit().await {
            self.infrastructure_error.replace(Some(error.into()));
        }
        Some(exit)
    }

    async fn run_check(&self, check: &Check<'_>, concurrency: Concurrency) -> Completion {
        let has_earlier_error = self.infrastructure_error.borrow().is_some();
        if has_earlier_error && !self.session.has_baseline() {
            // The report of a drill that could not start has only the error.
            return Completion::Finished;
        }
        let context = CheckContext::new(self.session, concurrency);
        let mut result = if has_earlier_error {
            Err(CheckError::new_skip("an earlier check could not run"))
        } else {
            self.run_procedure(check, &context).await
        };

        let has_error = matches!(result, Err(CheckError::Infrastructure(_)));
        if has_error && let Some(process) = self.session.receiver_process {
            // A hook can fail on a closed port before the exit of the receiver is reported.
            let wait = sleep(EXIT_REPORT_DELAY).map(Ok::<_, InfrastructureError>);
            let _ = process.run_while_alive(wait).await;
        }
        if self.is_overlapping.get() && self.session.describe_receiver_exit().is_some() {
            return Completion::Interrupted;
        }
        // After a start, an error with an exit means that the receiver could not start.
        let has_failed_to_start =
            has_error && matches!(check.stage, Stage::Baseline | Stage::Restart);
        let exit = if has_failed_to_start || self.is_overlapping.get() {
            None
        } else {
            self.restart_exited_receiver().await
        };
        if exit.is_some() {
            self.attributed_exit_count.update(|count| count + 1);
            result = Err(build_exit_failure(result));
        }

        let is_reported = match &result {
            Err(CheckError::Interference { .. }) if !context.is_exclusive() => {
                return Completion::NeedsExclusiveRerun;
            }
            Err(CheckError::Failed(_)) => {
                self.has_failure.set(true);
                true
            }
            Err(CheckError::Infrastructure(error)) => {
                self.infrastructure_error.borrow_mut().get_or_insert_with(|| error.clone());
                check.stage != Stage::Baseline
            }
            Ok(_)
            | Err(
                CheckError::Warned(_) | CheckError::Skipped(_) | CheckError::Interference { .. },
            ) => self.report.is_selected(check.name),
        };
        if is_reported {
            if let Err(error) = &result {
                self.errors.borrow_mut().push((check.name.into(), error.clone()));
            }
            let mut entry = build_report_entry(check, &context, result);
            entry.output = exit.unwrap_or_default();
            self.report.record_check(entry);
        }
        Completion::Finished
    }

    async fn run_procedure(&self, check: &Check<'_>, context: &CheckContext<'_>) -> CheckResult {
        let result = match check.procedure {
            Procedure::BuiltIn(procedure) => procedure(context).await,
            Procedure::Case(case) => custom_case::run_case(context, case).await,
        };
        // `ordering` reports an event that the baseline lost. If it is not selected, the baseline
        // check must report that itself.
        if check.stage == Stage::Baseline
            && !self.report.is_selected(ordering::CHECK.name)
            && let Some(failure) = &self.session.baseline.borrow().in_order_failure
        {
            return Err(failure.clone());
        }
        result.and_then(|observation| context.manual_redelivery.take().map_or(Ok(observation), Err))
    }
}

/// Returns the failure of a check during which the receiver exited, whatever its `result` is.
fn build_exit_failure(result: CheckResult) -> CheckError {
    const PROBLEM: &str = "the receiver exited while only this check ran";
    let finding = match result {
        Err(CheckError::Failed(finding) | CheckError::Warned(finding)) => {
            Finding { problem: format!("{PROBLEM}: {}", finding.problem), ..*finding }
        }
        _ => Finding {
            problem: PROBLEM.into(),
            expected: "a process that keeps running".into(),
            observed: "an exit".into(),
            ..Default::default()
        },
    };
    CheckError::Failed(Box::new(Finding {
        advice: Some(EXIT_ADVICE),
        has_caused_exit: true,
        ..finding
    }))
}

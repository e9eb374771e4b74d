//! Conditions that checks need in order to detect their bugs. Each returns `Skipped` if unmet.

use super::{
    context::CheckContext, error::CheckError, evidence::observe_second_effect, file::Expectation,
};
use crate::process::shell::UserCommand;

/// Requires that the probe shows the effect of an event. `purpose` is what the check must observe.
pub fn require_observable_event(
    context: &CheckContext<'_>,
    purpose: &str,
) -> Result<(), CheckError> {
    if context.session.probe.is_none() {
        return Err(CheckError::new_skip(format!("needs a [probe], which would show {purpose}")));
    }
    if !context.session.baseline.borrow().has_observable_event() {
        return Err(CheckError::new_skip(format!(
            "needs an expect that holds only once its event is applied, to show {purpose}"
        )));
    }
    Ok(())
}

/// Requires evidence that a repeated effect would be visible. Checks call this after their test
/// runs, because a status or a state can prove a bug without a count, but cannot prove its absence.
pub async fn require_effect_count(context: &CheckContext<'_>) -> Result<(), CheckError> {
    require_observable_event(context, "a second effect")?;
    // Every row of the object is compared, so any repeated write is visible.
    if context.session.get_effect_model().is_some() {
        return Ok(());
    }
    let observe = async || match observe_second_effect(context).await {
        // This result is not kept, because the checks run again after a restart.
        Err(error) if context.session.describe_receiver_exit().is_some() => Err(error),
        evidence => Ok(evidence),
    };
    context.session.effect_evidence.get_or_try_init(observe).await?.clone()
}

/// Requires two events that lead to distinguishable states.
pub fn require_observable_order(context: &CheckContext<'_>) -> Result<(), CheckError> {
    let [_, .., last_event] = &context.drill.events[..] else {
        return Err(CheckError::new_skip("needs a second event in [[events]]"));
    };
    require_observable_event(context, "whether an older event overwrites a newer one")?;
    let baseline = context.session.baseline.borrow();
    if baseline.in_order_failure.is_some() {
        let reason = "the events are not applied even in order; see the ordering check";
        return Err(CheckError::new_skip(reason));
    }
    let is_undetermined = last_event.expect_reordered.as_ref().is_some_and(Expectation::is_empty);
    if is_undetermined && context.session.get_effect_model().is_some() {
        return Err(CheckError::new_skip(
            "needs a last event that changes a value which an earlier one has set",
        ));
    }
    if baseline.count_observable_events() < 2 || last_event.expect.is_empty() {
        let reason = "needs a last event whose expect differs from an earlier one's";
        return Err(CheckError::new_skip(reason));
    }
    Ok(())
}

/// Requires that the body of the primary event is JSON.
pub fn require_json_body(context: &CheckContext<'_>) -> Result<(), CheckError> {
    let event = &context.drill.events[context.session.get_primary_event_index()];
    if event.content.parse_sample_json().is_none() {
        return Err(CheckError::new_skip(format!("the body of {} is not JSON", event.label)));
    }
    Ok(())
}

/// `description` names the hook and its purpose.
pub fn require_hook<'a>(
    hook: Option<&'a UserCommand>,
    description: &str,
) -> Result<&'a UserCommand, CheckError> {
    hook.ok_or_else(|| CheckError::new_skip(format!("needs {description}")))
}

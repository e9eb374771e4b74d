//! Runs the file's hooks for a test run.

use hookproof_proto::text::escape_controls;

use super::object::TestRun;
use crate::{
    drill::{breakpoint::Breakpoint, error::CheckError, request::Request},
    process::shell::{ChildProcess, CommandError, UserCommand},
};

impl TestRun<'_> {
    /// Runs `hook` if the file defines it. Its background processes end with the test run.
    pub async fn run_hook(&self, hook: Option<&UserCommand>) -> Result<(), CheckError> {
        let Some(hook) = hook else { return Ok(()) };
        let _permit = self.session.acquire_connection_permit().await;
        let mut process = self.start_hook(hook)?;
        process.wait_for_output(self.drill.get_hook_timeout()).await?;
        self.hook_processes.borrow_mut().push(process);
        Ok(())
    }

    pub(super) async fn run_drain_hook(&self) -> Result<(), CheckError> {
        let Some(hook) = &self.drill.hooks.drain else { return Ok(()) };
        let _permit = self.session.acquire_drain_permit().await;
        hook.run_to_completion(&self.get_ids().to_environment(), self.drill.get_hook_timeout())
            .await?;
        Ok(())
    }

    /// Makes the handler pause at `point` for the current event, whose request is `request`.
    pub async fn set_breakpoint(&self, request: &Request, point: &str) -> Result<(), CheckError> {
        let breakpoint = Breakpoint { ids: self.get_ids(), point: point.into() };
        self.session.active_breakpoint.replace(Some(breakpoint));
        self.record_step(format!(
            "hooks.hold, to pause {} at {}",
            request.label,
            escape_controls(point)
        ));
        self.run_hook(self.drill.hooks.hold.as_ref()).await
    }

    /// Waits until the handler is paused. If it does not pause, the check is skipped.
    pub async fn wait_for_breakpoint(&self) -> Result<(), CheckError> {
        let hook = self.drill.hooks.held.as_ref().expect("the check has required hooks.held");
        let mut process = self.start_hook(hook)?;
        match process.wait_for_output(self.session.get_retry_timeout()).await {
            Ok(_) => Ok(()),
            Err(error) => {
                Err(CheckError::new_skip(format!("the handler was not observed to pause: {error}")))
            }
        }
    }

    /// Does nothing if no breakpoint is set.
    pub async fn release_breakpoint(&self) -> Result<(), CheckError> {
        if self.session.active_breakpoint.borrow().is_none() {
            return Ok(());
        }
        self.record_step("hooks.release");
        let result = self.run_hook(self.drill.hooks.release.as_ref()).await;
        self.session.active_breakpoint.replace(None);
        result
    }

    /// A hook that operates on the paused handler receives the ids and the point of the active
    /// breakpoint. Any other hook receives the current ids and an empty point.
    pub(super) fn start_hook(&self, hook: &UserCommand) -> Result<ChildProcess, CommandError> {
        match &*self.session.active_breakpoint.borrow() {
            Some(breakpoint) if self.drill.hooks.is_breakpoint_hook(hook) => {
                breakpoint.start_hook(hook)
            }
            _ => Breakpoint { ids: self.get_ids(), point: String::new() }.start_hook(hook),
        }
    }
}

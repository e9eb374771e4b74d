//! A point in the receiver's handler at which `hooks.hold` pauses one event.

use std::{cell::RefCell, time::Duration};

use super::file::Ids;
use crate::process::shell::{ChildProcess, CommandError, UserCommand};

#[derive(Clone)]
pub struct Breakpoint {
    pub ids: Ids,
    /// One of `hooks.points`.
    pub point: String,
}

/// Checks that set a breakpoint run exclusively, so there is at most one. It outlives the checks,
/// so that an interrupted drill can still release the handler.
pub type ActiveBreakpoint = RefCell<Option<Breakpoint>>;

impl Breakpoint {
    /// Starts `hook` with the ids and the point in its environment.
    pub fn start_hook(&self, hook: &UserCommand) -> Result<ChildProcess, CommandError> {
        let mut environment = self.ids.to_environment().to_vec();
        environment.push(("HOOKPROOF_POINT", &self.point));
        hook.start_process(&environment)
    }

    pub async fn run_hook(
        &self,
        hook: &UserCommand,
        timeout: Duration,
    ) -> Result<(), CommandError> {
        self.start_hook(hook)?.wait_for_output(timeout).await?;
        Ok(())
    }
}

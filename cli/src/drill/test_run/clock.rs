//! Advances the virtual clock for a test run.

use std::time::Duration;

use hookproof_proto::time;

use super::object::TestRun;
use crate::{
    drill::error::{CheckError, InfrastructureError},
    process::clock::build_unreached_error,
};

impl TestRun<'_> {
    /// Returns when the receiver has done all that is due within `duration`. If some part of it
    /// stays on real time, the drill ends, because neither a pass nor a failure would be valid.
    /// A `duration` above zero requires the virtual clock and `Stage::Clock`.
    pub async fn advance_clock(&self, duration: Duration) -> Result<(), CheckError> {
        if duration.is_zero() {
            return Ok(());
        }
        let clock = self.session.clock.expect("the check or the file's parser requires the clock");
        self.record_step(format!("the virtual clock advances by {}", time::format(duration)));
        let result = clock.run_while_advancing(async {
            // A pool closes its idle connections during the steps, so this search precedes them.
            let processes = clock.get_processes();
            let mut cause =
                processes.find_foreign_server().or_else(|| processes.take_foreign_connection());
            if cause.is_none() {
                clock.advance_by(duration).await;
                cause = (clock.get_unreached_timer())
                    .or_else(|| processes.find_unreached_timer())
                    .or_else(|| clock.get_foreign_server());
            }
            cause.map_or(Ok(()), |cause| Err(build_unreached_error("the receiver", cause)))
        });
        result.await.map_err(|error| InfrastructureError::Clock(error.to_string()).into())
    }
}

//! Restarts the receiver, and observes whether `hooks.restart` really stopped it.

use std::{future::pending, pin::pin, time::Duration};

use futures_util::future::maybe_done;
use hookproof_proto::v1;
use tokio::{
    io::AsyncReadExt,
    net::TcpStream,
    time::{Instant, sleep, timeout},
};

use super::object::TestRun;
use crate::{
    drill::{
        error::{CheckError, InfrastructureError},
        response::Response,
    },
    process::shell::{CommandError, UserCommand},
};

/// Applies to `hooks.restart`, and then again to the receiver's first response.
const RESTART_TIMEOUT: Duration = Duration::from_mins(1);
const READINESS_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// An idle connection is replaced after this time, so that it neither reaches the receiver's idle
/// timeout, nor blocks a single-threaded receiver or a graceful shutdown for longer.
const IDLE_CONNECTION_LIFETIME: Duration = Duration::from_secs(1);
/// How long after `hooks.restart` has returned the receiver may still stop.
const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_millis(500);

impl TestRun<'_> {
    /// Kills the receiver, starts it again, and waits until it responds.
    pub async fn restart_receiver(&self) -> Result<(), CheckError> {
        let has_exited = self.session.describe_receiver_exit().is_some();
        if let Some(hook) = &self.drill.hooks.restart {
            self.record_step("hooks.restart");
            if !self.run_restart_hook(hook).await? {
                self.session.unobserved_restart_count.update(|count| count + 1);
            }
        } else if has_exited {
            self.record_step("the receiver exits, then receiver.start");
        } else {
            self.record_step("SIGKILL, then receiver.start");
        }
        if let Some(process) =
            self.session.receiver_process.filter(|_| has_exited && self.session.database.is_some())
        {
            process.restart_after_exit().await.map_err(InfrastructureError::from)?;
        } else if let Some(process) = self.session.receiver_process {
            process.restart_program().await.map_err(InfrastructureError::from)?;
            process.wait_until_ready().await.map_err(InfrastructureError::from)?;
        }
        let started_at = Instant::now();
        while !self.is_receiver_ready().await? {
            if started_at.elapsed() > RESTART_TIMEOUT {
                return Err(
                    InfrastructureError::NotReadyAfterRestart { timeout: RESTART_TIMEOUT }.into()
                );
            }
            sleep(READINESS_POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Returns whether the receiver was observed to stop.
    async fn run_restart_hook(&self, hook: &UserCommand) -> Result<bool, CheckError> {
        let connection = self.open_idle_connection().await;
        let mut outage = pin!(maybe_done(async {
            tokio::select! {
                () = self.wait_for_disconnect(connection) => {}
                () = self.wait_until_unavailable() => {}
            }
        }));
        let mut process = self.start_hook(hook)?;
        let watch_receiver = async {
            outage.as_mut().await;
            pending().await
        };
        let result = tokio::select! {
            result = process.wait_for_output(RESTART_TIMEOUT) => result,
            result = watch_receiver => result,
        };
        match result {
            Ok(_) => process.detach_group().await,
            Err(error @ CommandError::TimedOut { .. }) => {
                return Err(InfrastructureError::RestartHookTimedOut(error).into());
            }
            Err(error) => return Err(error.into()),
        }
        Ok(timeout(SHUTDOWN_GRACE_PERIOD, outage).await.is_ok())
    }

    async fn open_idle_connection(&self) -> Option<TcpStream> {
        let connection = TcpStream::connect(self.drill.format_authority());
        timeout(RESTART_TIMEOUT, connection).await.ok()?.ok()
    }

    /// A process that ends closes its connections, however quickly its successor is listening.
    async fn wait_for_disconnect(&self, mut connection: Option<TcpStream>) {
        while let Some(stream) = &mut connection {
            match timeout(IDLE_CONNECTION_LIFETIME, stream.read_u8()).await {
                Ok(Ok(_)) => {}
                Ok(Err(_)) => return,
                Err(_) => connection = self.open_idle_connection().await,
            }
        }
    }

    /// Behind a reverse proxy, only a status shows that the receiver has stopped.
    async fn wait_until_unavailable(&self) {
        while !matches!(self.is_receiver_ready().await, Ok(false)) {
            sleep(READINESS_POLL_INTERVAL).await;
        }
    }

    /// Sends an unsigned request that is not an event. The statuses 502 to 504 do not count,
    /// because a reverse proxy sends them while the receiver is down.
    async fn is_receiver_ready(&self) -> Result<bool, CheckError> {
        let ids = self.get_ids();
        let readiness_request = v1::Shot {
            event_id: format!("ready{}", ids.object),
            payload: "{}".into(),
            remove_headers: vec![self.drill.signer.scheme.signature_header.to_string()],
            ..Default::default()
        };
        let secrets = &self.drill.signing.secrets;
        let mut results =
            self.session.send_shots(&ids, secrets, vec![readiness_request], None).await?;
        Ok(!matches!(Response::from(results.remove(0).0).get_status(), 0 | 502..=504))
    }
}

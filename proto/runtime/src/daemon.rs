//! Starts and stops a daemon. Each daemon has its own threads, logs and telemetry, so that it
//! behaves the same in its own process and embedded in another program.

use std::{
    io::{self, Write},
    net::SocketAddr,
    process::ExitCode,
    sync::Arc,
    thread,
    time::Duration,
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    runtime::{Builder, Runtime},
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};
use tokio_util::sync::CancellationToken;
use tracing::Dispatch;

use crate::{
    auth::Auth,
    error::Error,
    flags::DaemonFlags,
    grpc::{GrpcMiddleware, GrpcPort, Health},
    metrics_port::MetricsPort,
    request_limit::RequestLimiter,
    telemetry::Telemetry,
};

const MAX_DEFAULT_THREADS: usize = 8;

/// Where a daemon listens. As JSON, this is its ready line.
#[derive(Debug, Clone, serde::Serialize)]
pub struct Ready {
    pub grpc: SocketAddr,
    /// The verifier's webhook port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub http: Option<SocketAddr>,
    /// The URL of the verifier's live page.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub page: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metrics: Option<SocketAddr>,
}

/// The shared services that a daemon's main function receives.
pub struct Context {
    /// Cancelled when the daemon must stop.
    pub shutdown: CancellationToken,
    pub telemetry: Arc<Telemetry>,
    pub access: Auth,
    pub health: Health,
    /// Add the daemon's other ports, then call `report_ready`.
    pub ready: Ready,
    grpc: GrpcPort,
    ready_sender: oneshot::Sender<Ready>,
}

impl Context {
    /// Reports the daemon as ready, and returns the gRPC port for the caller to serve.
    pub fn report_ready(self) -> GrpcPort {
        self.health.set_serving(true);
        tracing::info!(grpc = %self.ready.grpc, "ready");
        let _ = self.ready_sender.send(self.ready);
        self.grpc
    }
}

/// The names that identify a daemon.
pub struct ServiceInfo {
    /// The program's name, and its `service.name` in telemetry.
    pub name: &'static str,
    /// The full names of its gRPC services.
    pub services: &'static [&'static str],
}

/// A running daemon. Dropping it stops the daemon and joins its thread.
pub struct Daemon {
    pub ready: Ready,
    handle: DaemonHandle,
}

struct DaemonHandle {
    shutdown: CancellationToken,
    exit_result: oneshot::Receiver<Result<(), Error>>,
    thread: Option<thread::JoinHandle<()>>,
}

impl Drop for DaemonHandle {
    fn drop(&mut self) {
        self.shutdown.cancel();
        if let Some(thread) = self.thread.take() {
            // `wait_for_exit` reports a panic of the thread.
            let _ = thread.join();
        }
    }
}

impl Daemon {
    /// Runs `daemon_main` on the daemon's own threads, and returns once it has reported ready.
    pub async fn start<F, Fut>(
        service_info: ServiceInfo,
        listen: SocketAddr,
        flags: DaemonFlags,
        daemon_main: F,
    ) -> Result<Self, Error>
    where
        F: FnOnce(Context) -> Fut + Send + 'static,
        Fut: Future<Output = Result<(), Error>> + Send + 'static,
    {
        raise_file_limit();
        let shutdown = CancellationToken::new();
        let (ready_sender, ready_receiver) = oneshot::channel();
        let (exit_sender, exit_result) = oneshot::channel();
        let thread_shutdown = shutdown.clone();
        let thread = thread::Builder::new().name(service_info.name.into()).spawn(move || {
            let _ = exit_sender.send(run_daemon(
                &service_info,
                listen,
                &flags,
                thread_shutdown,
                ready_sender,
                daemon_main,
            ));
        })?;
        let mut handle = DaemonHandle { shutdown, exit_result, thread: Some(thread) };
        match ready_receiver.await {
            Ok(ready) => Ok(Self { ready, handle }),
            Err(_) => Err((&mut handle.exit_result)
                .await
                .ok()
                .and_then(Result::err)
                .unwrap_or(Error::Panicked)),
        }
    }

    /// Waits until the daemon exits. Unless it is stopped, it exits only on an error.
    pub async fn wait_for_exit(&mut self) -> Result<(), Error> {
        if self.handle.exit_result.is_terminated() {
            return Ok(());
        }
        (&mut self.handle.exit_result).await.unwrap_or(Err(Error::Panicked))
    }

    /// Shuts down cleanly.
    pub async fn stop(mut self) -> Result<(), Error> {
        self.handle.shutdown.cancel();
        self.wait_for_exit().await
    }
}

fn run_daemon<F, Fut>(
    service_info: &ServiceInfo,
    listen: SocketAddr,
    flags: &DaemonFlags,
    shutdown: CancellationToken,
    ready_sender: oneshot::Sender<Ready>,
    daemon_main: F,
) -> Result<(), Error>
where
    F: FnOnce(Context) -> Fut,
    Fut: Future<Output = Result<(), Error>> + Send + 'static,
{
    let access = Auth::new(flags)?;
    let listener = access.listen(listen)?;
    let telemetry = Arc::new(Telemetry::new(service_info.name, flags, listener.address)?);
    let _logs = tracing::dispatcher::set_default(&telemetry.dispatch);
    let runtime = build_runtime(service_info.name, flags, telemetry.dispatch.clone())?;
    let result = runtime.block_on(async {
        let metrics = flags.metrics_listen.map(|address| access.listen(address)).transpose()?;
        let health = Health::new(service_info.services, shutdown.clone());
        let ready = Ready {
            grpc: listener.address,
            http: None,
            page: None,
            metrics: metrics.as_ref().map(|listener| listener.address),
        };
        if let Some(listener) = metrics {
            let port = MetricsPort {
                access: access.clone(),
                health: health.clone(),
                telemetry: telemetry.clone(),
            };
            tokio::spawn(port.serve_requests(listener, shutdown.clone()));
        }
        let request_limiter = RequestLimiter::new(flags.max_request);
        let middleware = GrpcMiddleware {
            access: access.clone(),
            request_limiter,
            telemetry: telemetry.clone(),
        };
        let grpc =
            GrpcPort { listener, middleware, health: health.clone(), shutdown: shutdown.clone() };
        let context = Context {
            shutdown,
            telemetry: telemetry.clone(),
            access,
            health,
            ready,
            grpc,
            ready_sender,
        };
        tokio::spawn(daemon_main(context)).await.unwrap_or(Err(Error::Panicked))
    });
    // Spans end when their tasks are dropped, so this comes before the flush.
    runtime.shutdown_timeout(Duration::from_millis(100));
    telemetry.flush();
    result
}

fn build_runtime(name: &str, flags: &DaemonFlags, dispatch: Dispatch) -> io::Result<Runtime> {
    let cores = thread::available_parallelism()?.get();
    // With few cores, one thread is faster than two work-stealing threads.
    let mut builder = match flags.threads.map_or((cores / 2).min(MAX_DEFAULT_THREADS), usize::from)
    {
        0 | 1 => Builder::new_current_thread(),
        threads => {
            let mut builder = Builder::new_multi_thread();
            builder.worker_threads(threads);
            builder
        }
    };
    // The guard is leaked, so that the dispatcher stays set until the thread exits.
    let set_log_dispatcher = move || std::mem::forget(tracing::dispatcher::set_default(&dispatch));
    builder.thread_name(name).on_thread_start(set_log_dispatcher).enable_all().build()
}

/// Raises the soft limit on file descriptors. The default of 1,024 is too low for a daemon.
pub fn raise_file_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let target_limit = maximum.unwrap_or(u64::MAX).min(65_536);
    if current.is_some_and(|current| current < target_limit) {
        // A failure is harmless, because a daemon derives its concurrency from the actual limit.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(target_limit), maximum });
    }
}

/// Implements a daemon's `main`: starts it, prints the ready line, and stops it on
/// SIGTERM or SIGINT.
pub fn main(name: &str, start: impl Future<Output = Result<Daemon, Error>>) -> ExitCode {
    let supervise = async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut daemon = start.await?;
        let line = serde_json::to_string(&daemon.ready).map_err(Error::daemon)?;
        // A closed standard output is not a reason to stop the daemon.
        let _ = writeln!(io::stdout(), "{line}");
        tokio::select! {
            result = daemon.wait_for_exit() => return result,
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        daemon.stop().await
    };
    let runtime = Builder::new_current_thread().enable_all().build();
    report_exit(name, runtime.map_err(Error::from).and_then(|runtime| runtime.block_on(supervise)))
}

/// Prints an error to standard error, and returns the program's exit status.
pub fn report_exit(name: &str, result: Result<(), Error>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{name}: {error}");
            ExitCode::FAILURE
        }
    }
}

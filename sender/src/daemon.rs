//! Connects the sender's components, runs them, and shuts them down in order.

use std::{
    pin::pin,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use hookproof_runtime::{
    Context, Error, response_budget::ResponseBudget, telemetry::FLUSH_TIMEOUT,
};
use rustix::process::{Resource, getrlimit};
use tokio::{
    runtime::Handle,
    sync::{mpsc, watch},
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    api::Service,
    config::Config,
    dispatcher::dispatch_attempts,
    domain::scheduler::Scheduler,
    engine::{
        Engine, EngineOutputs, ReadRepositories, RepairStore,
        key_rotation::run_key_rotation,
        maintenance::{enforce_retention, maintain_search_index, sample_queues},
    },
    notify::Notifier,
    readiness::report_readiness,
    repair::StoreOpener,
    repository::Repository,
    store::{Store, StoreError, monitor::StoreMonitor, postgres::PostgresStore},
    telemetry::{CommitRecorder, Tracer, export_spans, register_gauges},
    transport::Transport,
};

/// At shutdown, attempts in flight get this long to finish. The rest are repeated after a restart.
const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_secs(3);
/// When the store fails, the calls that met the error get this long to receive it.
const ERROR_RESPONSE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_IDLE_CONNECTIONS: usize = 8192;

pub async fn run_daemon(config: Config, context: Context) -> Result<(), Error> {
    let (telemetry, shutdown) = (context.telemetry.clone(), context.shutdown.clone());
    let max_sockets = compute_socket_budget();
    let transport = Arc::new(Transport::new(&config, max_sockets.min(MAX_IDLE_CONNECTIONS))?);
    let max_in_flight = max_sockets.min(config.max_in_flight as usize);
    let scheduler = Scheduler::new(max_in_flight, config.max_in_flight_per_destination);

    let notifier = Notifier::default();
    let monitor = StoreMonitor::new(config.stall_timeout, telemetry.is_metered);
    let (repository, read_repositories, repair_store) =
        open_repository(&config, &notifier, monitor.clone()).await?;
    let (attempt_sender, attempt_receiver) = mpsc::unbounded_channel();
    let (is_available, availability) = watch::channel(true);
    let recorder = CommitRecorder::new(telemetry.is_metered.then_some(&telemetry.meter));
    let outputs = EngineOutputs {
        dispatcher: Some(attempt_sender),
        runtime: Handle::current(),
        is_available,
        notifier,
        on_commit: Box::new(move |committed, elapsed| recorder.record_commit(committed, elapsed)),
        repair_store,
    };
    let (engine, mut engine_exit) =
        Engine::start(repository, read_repositories, scheduler, outputs)?;
    let is_rotation_pending = Arc::new(AtomicBool::new(config.secret_key_file.is_some()));
    register_gauges(&telemetry.meter, &monitor, is_rotation_pending.clone());
    if telemetry.is_metered {
        let mut delay = sample_queues(&engine, &monitor).await;
        let (engine, monitor) = (engine.clone(), monitor.clone());
        tokio::spawn(async move {
            loop {
                sleep(delay).await;
                delay = sample_queues(&engine, &monitor).await;
            }
        });
    }
    if config.secret_key_file.is_some() {
        tokio::spawn(run_key_rotation(engine.clone(), is_rotation_pending));
    }

    let dispatcher =
        tokio::spawn(dispatch_attempts(attempt_receiver, transport.clone(), engine.clone()));
    let stop_export = CancellationToken::new();
    let exporter =
        tokio::spawn(export_spans(engine.clone(), telemetry.clone(), stop_export.clone()));
    tokio::spawn(transport.clone().close_expired_connections());
    tokio::spawn(enforce_retention(engine.clone(), config.retention));
    tokio::spawn(maintain_search_index(engine.clone()));

    let backup_dir = config.backup_dir.unwrap_or_else(|| config.data_dir.join("backups"));
    let service = Service {
        engine: engine.clone(),
        transport,
        tracer: Tracer::new(&telemetry),
        limits: config.limits,
        response_budget: ResponseBudget::default(),
        watch_budget: ResponseBudget::default(),
        backup_dir: config.database_url.is_none().then_some(backup_dir),
        shutdown: shutdown.clone(),
    };
    let health = context.health.clone();
    let serve =
        context.report_ready().serve(crate::api::build_routes(service, config.daemon.max_request));
    tokio::spawn(report_readiness(monitor, availability, health));
    let drain = async {
        shutdown.cancelled().await;
        engine.stop_claiming();
        let _ = timeout(SHUTDOWN_GRACE_PERIOD, dispatcher).await;
        stop_export.cancel();
        let _ = timeout(FLUSH_TIMEOUT, exporter).await;
    };
    let mut serve_and_drain = pin!(async { tokio::join!(serve, drain).0 });
    let serve_result = tokio::select! {
        result = &mut serve_and_drain => result,
        result = &mut engine_exit => {
            shutdown.cancel();
            let _ = timeout(ERROR_RESPONSE_TIMEOUT, serve_and_drain).await;
            return Ok(result.map_err(|_| Error::Panicked)??);
        }
    };
    engine.stop();
    engine_exit.await.map_err(|_| Error::Panicked)??;
    serve_result
}

/// Attempts and idle connections may each use three eighths of the file descriptor limit. The
/// remainder is for gRPC clients.
fn compute_socket_budget() -> usize {
    let max_open_files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (max_open_files / 8 * 3).clamp(1, 1 << 20) as usize
}

async fn open_repository(
    config: &Config,
    notifier: &Notifier,
    monitor: StoreMonitor,
) -> Result<(Repository, Option<ReadRepositories>, Option<RepairStore>), Error> {
    let cipher = config.load_keys()?;
    let postgres_config = config.parse_database_url()?;
    let (data_dir, disk_reserve) = (config.data_dir.clone(), config.disk_reserve);
    let open = move || -> Result<_, StoreError> {
        let mut background_connection = None;
        let mut readers = None;
        let mut repair_store: Option<RepairStore> = None;
        let store: Box<dyn Store> = match postgres_config {
            Some(config) => {
                let store = PostgresStore::open(config)?;
                background_connection = Some(store.build_background_connection());
                let open_reader =
                    || Repository::open_read_only(Box::new(store.open_reader()?), &cipher);
                readers = Some(ReadRepositories {
                    foreground: open_reader()?,
                    background: open_reader()?,
                });
                Box::new(store)
            }
            None => {
                let (mut opener, store) =
                    StoreOpener::open_store(&data_dir, disk_reserve, cipher.clone())?;
                let monitor = monitor.clone();
                repair_store = Some(Box::new(move |cause| {
                    monitor.report_failure();
                    Ok(monitor.wrap_store(Box::new(opener.repair_in_place(cause)?)))
                }));
                Box::new(store)
            }
        };
        let mut repository = Repository::open(monitor.wrap_store(store), cipher)?;
        repository.check_runnable()?;
        Ok((repository, readers, repair_store, background_connection))
    };
    let (repository, readers, repair_store, background_connection) =
        spawn_blocking(open).await.map_err(Error::daemon)??;
    if let Some(connection) = background_connection {
        tokio::spawn(connection.run_loop(notifier.clone()));
    }
    Ok((repository, readers, repair_store))
}

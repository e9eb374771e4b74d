//! Validates the configuration, binds the ports and starts the background tasks.

use std::{net::Ipv4Addr, sync::Arc};

use hookproof_proto::{
    headers::parse_url,
    limits::MIB,
    v1::{trace_service_server, verifier_service_server},
};
use hookproof_runtime::{
    Context, Daemon, Dial, Error, daemon::ServiceInfo, listener::Listener, stall_intervals, tls,
};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::{
    api,
    config::Config,
    http::{WebhookServer, build_tls_acceptor},
    inbox::{InboxRegistry, validate_inbox_name},
    metrics::{Metrics, register_metrics},
    page::{CommandBuilder, serve_page},
    sender_watcher::SenderWatcher,
    state::VerifierState,
    traces::TraceStore,
    verify::Observer,
};

const MIN_MEMORY_LIMIT: usize = MIB;

/// Starts a verifier on its own threads, and returns once it is ready.
pub async fn start_verifier(config: Config) -> Result<Daemon, Error> {
    Ok(start_observed_verifier(config).await?.0)
}

/// Like [`start_verifier`], and also gives this process direct access to the recorded runs.
pub async fn start_observed_verifier(config: Config) -> Result<(Daemon, Observer), Error> {
    let services = &[verifier_service_server::SERVICE_NAME, trace_service_server::SERVICE_NAME];
    let info = ServiceInfo { name: "hookproof-verifier", services };
    let (observer_sender, observer) = oneshot::channel();
    let daemon = Daemon::start(info, config.listen, config.daemon.clone(), |context| {
        run_daemon(config, context, observer_sender)
    });
    Ok((daemon.await?, observer.await.map_err(Error::daemon)?))
}

async fn run_daemon(
    config: Config,
    mut context: Context,
    observer_sender: oneshot::Sender<Observer>,
) -> Result<(), Error> {
    validate_config(&config)?;
    let public_url = config.public_url.as_deref().map(|url| parse_url("--public-url", url));
    let public_url = public_url.transpose().map_err(Error::daemon)?;
    let tls_acceptor = build_tls_acceptor(&config, public_url.as_ref())?;
    let webhook_listener = Listener::bind(config.http_listen, tls_acceptor)?;
    let base_url = match public_url {
        Some(url) => url,
        None => format_local_origin(&webhook_listener).parse().map_err(Error::daemon)?,
    };

    let shutdown = context.shutdown.clone();
    let inboxes =
        InboxRegistry::new(base_url, config.default_inbox.clone(), config.limits, shutdown.clone());
    let inboxes = Arc::new(inboxes);
    let state = Arc::new(VerifierState {
        traces: TraceStore::new(&inboxes.memory, shutdown.clone()),
        sender_watcher: build_sender_watcher(&config, &inboxes, webhook_listener.address.port())?,
        inboxes,
        stalls: Mutex::default(),
        metrics: Arc::new(Metrics::default()),
    });
    // The receiver is gone only if the start was cancelled.
    let _ = observer_sender.send(Observer(state.clone()));
    register_metrics(&context.telemetry.meter, &state.metrics, &state.inboxes);
    spawn_background_tasks(&state, &shutdown);

    if let Some(address) = config.page_listen {
        let listener = context.access.listen(address)?;
        context.ready.page = Some(format_local_origin(&listener) + "/");
        let auth = context.access.clone();
        let hosts = config.page_host.clone();
        let commands = CommandBuilder::new(
            &config,
            context.ready.grpc,
            webhook_listener.address,
            listener.address,
        );
        tokio::spawn(serve_page(state.clone(), commands, auth, hosts, listener, shutdown.clone()));
    }
    context.ready.http = Some(webhook_listener.address);
    let scheme = get_scheme(&webhook_listener);
    let server = WebhookServer::new(state.clone(), context.telemetry.clone(), &config, scheme);
    tokio::spawn(server.serve_listener(webhook_listener, shutdown));

    let routes = api::build_routes(state, context.telemetry.clone(), config.daemon.max_request);
    context.report_ready().serve(routes).await
}

fn validate_config(config: &Config) -> Result<(), Error> {
    if let Some(name) = &config.default_inbox {
        validate_inbox_name("--default-inbox", name).map_err(Error::daemon)?;
    }
    if let Some(path) = &config.forward_ca_file {
        tls::read_certificates("a CA file", path)?;
    }
    let max_memory = config.limits.max_memory;
    if max_memory < MIN_MEMORY_LIMIT {
        let message = format!("--max-memory is {max_memory} bytes; give at least 1MiB");
        return Err(Error::daemon(message));
    }
    if config.limits.upload_timeout.is_zero() {
        return Err(Error::daemon("--upload-timeout is 0s; give a duration above zero"));
    }
    Ok(())
}

fn build_sender_watcher(
    config: &Config,
    inboxes: &Arc<InboxRegistry>,
    webhook_port: u16,
) -> Result<Option<Arc<SenderWatcher>>, Error> {
    let Some(address) = config.sender.clone() else { return Ok(None) };
    let dial = Dial {
        address,
        token_file: config.sender_token_file.clone(),
        ca_file: config.sender_ca_file.clone(),
    };
    Ok(Some(Arc::new(SenderWatcher::new(dial.connect()?, inboxes.clone(), webhook_port))))
}

fn spawn_background_tasks(state: &Arc<VerifierState>, shutdown: &CancellationToken) {
    let stall_state = state.clone();
    tokio::spawn(async move { stall_intervals::measure_stalls(&stall_state.stalls).await });
    let watcher_state = state.clone();
    tokio::spawn(shutdown.clone().run_until_cancelled_owned(async move {
        if let Some(watcher) = &watcher_state.sender_watcher {
            watcher.watch_deliveries().await;
        }
    }));
}

fn get_scheme(listener: &Listener) -> &'static str {
    if listener.is_tls() { "https" } else { "http" }
}

/// Returns the origin at which this machine reaches `listener`.
fn format_local_origin(listener: &Listener) -> String {
    let mut address = listener.address;
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    format!("{}://{address}", get_scheme(listener))
}

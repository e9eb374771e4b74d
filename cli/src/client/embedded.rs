//! Starts the daemons inside this process, on free ports and with a temporary store.

use std::{
    env,
    net::{Ipv4Addr, SocketAddr},
};

use hookproof_runtime::{Connection, Daemon, DaemonFlags, Dial, Error, Ready, flags::TraceTarget};
use tempfile::TempDir;
use tokio::{
    net::TcpSocket,
    runtime::{Builder, Runtime},
};

pub const FREE_PORT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// Configures a sender that listens on a free port and may deliver to loopback.
pub fn build_sender_config() -> hookproof_sender::Config {
    let mut config = hookproof_sender::Config { listen: FREE_PORT, ..Default::default() };
    config.allow_net = vec!["loopback".parse().expect("loopback is a named network")];
    set_default_log_level(&mut config.daemon);
    config
}

/// Configures a verifier that listens on free ports.
pub fn build_verifier_config() -> hookproof_verifier::Config {
    let mut config = hookproof_verifier::Config {
        listen: FREE_PORT,
        http_listen: FREE_PORT,
        ..Default::default()
    };
    set_default_log_level(&mut config.daemon);
    config
}

/// Logs only errors by default, because tests fail deliveries on purpose and each failure warns.
fn set_default_log_level(flags: &mut DaemonFlags) {
    flags.log = Some(env::var("HOOKPROOF_LOG").unwrap_or_else(|_| "error".into()));
}

/// A daemon in this process. Dropping it stops it and removes its store.
pub struct EmbeddedDaemon {
    pub connection: Connection,
    _client_runtime: ClientRuntime,
    daemon: Daemon,
    /// Dropped after the daemon that writes to it.
    _store_directory: Option<TempDir>,
}

/// Drives the connection to a daemon, and closes it before the daemon stops. The caller's runtime
/// is blocked during `drop`, so a connection on it would stay open and delay graceful shutdown.
struct ClientRuntime(Option<Runtime>);

impl Drop for ClientRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

impl EmbeddedDaemon {
    /// Replaces `config.data_dir` with a temporary directory.
    pub async fn start_sender(mut config: hookproof_sender::Config) -> Result<Self, Error> {
        let store_directory = TempDir::with_prefix("hookproof-")
            .map_err(|error| Error::file("a temporary directory", env::temp_dir(), error))?;
        config.data_dir = store_directory.path().join("store");
        Self::new(hookproof_sender::start_sender(config).await?, Some(store_directory))
    }

    pub async fn start_verifier(config: hookproof_verifier::Config) -> Result<Self, Error> {
        Self::new(hookproof_verifier::start_verifier(config).await?, None)
    }

    pub async fn start_observed_verifier(
        config: hookproof_verifier::Config,
    ) -> Result<(Self, hookproof_verifier::Observer), Error> {
        let (daemon, observer) = hookproof_verifier::start_observed_verifier(config).await?;
        Ok((Self::new(daemon, None)?, observer))
    }

    fn new(daemon: Daemon, store_directory: Option<TempDir>) -> Result<Self, Error> {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let connection = {
            let _runtime_guard = runtime.enter();
            Dial::plain(daemon.ready.grpc).connect()
        };
        let client_runtime = ClientRuntime(Some(runtime));
        Ok(Self {
            connection: connection?,
            _client_runtime: client_runtime,
            daemon,
            _store_directory: store_directory,
        })
    }

    pub fn get_addresses(&self) -> &Ready {
        &self.daemon.ready
    }
}

/// A sender, and a verifier that follows it and stores the traces of both.
pub struct DaemonPair {
    /// Dropped first, so that it can still export its last spans to the verifier.
    pub sender: EmbeddedDaemon,
    pub verifier: EmbeddedDaemon,
}

impl DaemonPair {
    pub async fn start(
        mut sender: hookproof_sender::Config,
        mut verifier: hookproof_verifier::Config,
    ) -> Result<Self, Error> {
        // Each daemon needs the other's address to start, so the verifier's port is reserved first.
        let reservation =
            if verifier.listen.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        reservation.set_reuseaddr(true)?;
        let address = verifier.listen;
        reservation.bind(address).map_err(|cause| Error::Listen { address, cause })?;
        verifier.listen = reservation.local_addr()?;
        verifier.daemon.paired_verifier = Some(TraceTarget::Own);
        sender.daemon.paired_verifier = Some(TraceTarget::At(verifier.listen));
        let sender = EmbeddedDaemon::start_sender(sender).await?;
        verifier.sender = Some(sender.get_addresses().grpc.to_string());
        // Only Linux lets the verifier listen on the port while the reservation is still bound.
        if cfg!(not(target_os = "linux")) {
            drop(reservation);
        }
        Ok(Self { sender, verifier: EmbeddedDaemon::start_verifier(verifier).await? })
    }

    /// Waits until either daemon exits without being stopped, which happens only on a failure.
    pub async fn wait_for_failure(&mut self) -> Error {
        let result = tokio::select! {
            result = self.sender.daemon.wait_for_exit() => result,
            result = self.verifier.daemon.wait_for_exit() => result,
        };
        result.err().unwrap_or(Error::Panicked)
    }
}

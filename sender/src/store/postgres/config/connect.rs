//! Tries each host, each of its addresses, and each encryption that `sslmode` permits.

use std::{env, io, net::IpAddr, path::Path, sync::Arc, time::Duration};

use hookproof_runtime::Error;
use rustls::ClientConfig;
use tokio::{net::lookup_host, time::timeout};
use tokio_postgres::{Client, Connection, Socket, config::SslMode, tls::MakeTlsConnect};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{
    error::ConfigError,
    parameters::Parameters,
    stream::{PostgresStream, open_stream},
    target::{Target, list_targets},
    tls::{TlsMode, load_tls_config},
};
use crate::store::{
    error::StoreError,
    postgres::error::{format_error, is_handshake_error, is_permanent},
};

/// libpq waits indefinitely by default, which would keep a sender from trying the next host.
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const TLS_ADVICE: &str = "; name the server's CA with sslrootcert=FILE, or choose another sslmode";

type PgConnection = Connection<Socket, <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream>;

#[derive(Clone)]
pub struct PostgresConfig {
    targets: Arc<[(Target, Arc<ClientConfig>)]>,
    /// Applies to each address separately.
    connect_timeout: Duration,
    is_order_random: bool,
}

/// What a client needs, besides an address, to log in as a [`PostgresConfig`] does.
pub struct PostgresLogin {
    pub user: String,
    pub password: Option<String>,
    pub database: String,
    pub options: Option<String>,
}

struct ConnectError {
    cause: String,
    is_permanent: bool,
}

impl ConnectError {
    fn transient(cause: impl ToString) -> Self {
        Self { cause: cause.to_string(), is_permanent: false }
    }
}

impl PostgresConfig {
    /// Reads the `PG*` variables, and the files that they or `connection_string` name.
    pub fn new(connection_string: &str, ca_file: Option<&Path>) -> Result<Self, Error> {
        Parameters::resolve(connection_string, env::home_dir(), |name| env::var(name).ok())
            .and_then(|parameters| Self::from_parameters(&parameters, ca_file))
            .map_err(Error::daemon)
    }

    fn from_parameters(
        parameters: &Parameters,
        ca_file: Option<&Path>,
    ) -> Result<Self, ConfigError> {
        let mut targets = Vec::new();
        for mut target in list_targets(parameters)? {
            let tls_config = match load_tls_config(parameters, target.tls_mode, ca_file) {
                // This mode tries plaintext first, which needs none of the files.
                Err(error) if target.tls_mode == TlsMode::Allow => {
                    tracing::warn!(%error, "connecting to the database without TLS");
                    target.tls_mode = TlsMode::Disable;
                    load_tls_config(parameters, target.tls_mode, ca_file)?
                }
                result => result?,
            };
            targets.push((target, Arc::new(tls_config)));
        }
        let connect_timeout = match parameters.get_integer::<i32>("connect_timeout")? {
            None => DEFAULT_CONNECT_TIMEOUT,
            Some(..=0) => Duration::MAX,
            Some(seconds) => Duration::from_secs(seconds as u64),
        };
        let choices = [("disable", false), ("random", true)];
        let is_order_random = parameters.get_choice("load_balance_hosts", &choices)? == Some(true);
        Ok(Self { targets: targets.into(), connect_timeout, is_order_random })
    }

    /// As in libpq, a server that rejects the login ends the search.
    pub async fn open_connection(&self) -> Result<(Client, PgConnection), StoreError> {
        let mut causes = Vec::new();
        for (target, tls) in self.order_items(self.targets.iter().collect()) {
            let error = match self
                .connect_to_target(target, &MakeRustlsConnect::new((**tls).clone()))
                .await
            {
                Ok(connection) => return Ok(connection),
                Err(error) => error,
            };
            let cause = format!("{} port {}: {}", target.host, target.port, error.cause);
            if error.is_permanent {
                return Err(StoreError::Rejected(cause));
            }
            causes.push(cause);
        }
        Err(StoreError::Unavailable(causes.join("; ")))
    }

    /// Connects to the first host that accepts, and negotiates TLS, but does not log in.
    pub async fn open_stream(&self) -> io::Result<Box<dyn PostgresStream>> {
        let mut result = Err(io::ErrorKind::NotFound.into());
        for (target, tls) in &*self.targets {
            result = timeout(self.connect_timeout, open_stream(target, tls.clone()))
                .await
                .map_err(io::Error::from)
                .flatten();
            if result.is_ok() {
                break;
            }
        }
        result
    }

    pub fn get_login(&self) -> PostgresLogin {
        let config = &self.targets[0].0.driver_config;
        let user = config.get_user().unwrap_or_default();
        PostgresLogin {
            user: user.into(),
            password: config
                .get_password()
                .map(|password| String::from_utf8_lossy(password).into()),
            database: config.get_dbname().unwrap_or(user).into(),
            options: config.get_options().map(String::from),
        }
    }

    async fn connect_to_target(
        &self,
        target: &Target,
        tls: &MakeRustlsConnect,
    ) -> Result<(Client, PgConnection), ConnectError> {
        let mut last_error = ConnectError::transient("the host has no address");
        for address in self.order_items(self.run_with_timeout(list_addresses(target)).await?) {
            match self.run_with_timeout(connect_to_address(target, address, tls)).await {
                Err(error) if !error.is_permanent => last_error = error,
                result => return result,
            }
        }
        Err(last_error)
    }

    fn order_items<T>(&self, mut items: Vec<T>) -> Vec<T> {
        if self.is_order_random {
            fastrand::shuffle(&mut items);
        }
        items
    }

    async fn run_with_timeout<T>(
        &self,
        future: impl Future<Output = Result<T, ConnectError>>,
    ) -> Result<T, ConnectError> {
        let duration = self.connect_timeout;
        timeout(duration, future).await.map_err(|_| {
            ConnectError::transient(format!("timed out after {duration:?}; see connect_timeout"))
        })?
    }
}

/// The address of a Unix socket is `None`.
async fn list_addresses(target: &Target) -> Result<Vec<Option<IpAddr>>, ConnectError> {
    if target.address.is_some() || target.is_unix_socket() {
        return Ok(vec![target.address]);
    }
    let addresses = lookup_host((target.host.as_str(), target.port)).await;
    Ok(addresses.map_err(ConnectError::transient)?.map(|address| Some(address.ip())).collect())
}

async fn connect_to_address(
    target: &Target,
    address: Option<IpAddr>,
    tls: &MakeRustlsConnect,
) -> Result<(Client, PgConnection), ConnectError> {
    // The driver's `Prefer` continues in plaintext only if the server does not offer TLS.
    let ssl_modes: &[SslMode] = match target.tls_mode {
        TlsMode::Disable => &[SslMode::Disable],
        TlsMode::Allow => &[SslMode::Disable, SslMode::Prefer],
        TlsMode::Prefer => &[SslMode::Prefer, SslMode::Disable],
        TlsMode::Require | TlsMode::VerifyCa | TlsMode::VerifyFull => &[SslMode::Require],
    };
    let mut config = target.driver_config.clone();
    if let Some(address) = address {
        config.hostaddr(address);
    }
    let mut causes = Vec::new();
    let mut are_all_permanent = true;
    for ssl_mode in ssl_modes {
        let error = match config.ssl_mode(*ssl_mode).connect(tls.clone()).await {
            Ok(connection) => return Ok(connection),
            Err(error) => error,
        };
        let (is_permanent, is_handshake_error) = (is_permanent(&error), is_handshake_error(&error));
        let advice = if is_permanent && is_handshake_error { TLS_ADVICE } else { "" };
        causes.push(format_error(&error) + advice);
        are_all_permanent &= is_permanent;
        if !is_permanent && !is_handshake_error {
            break;
        }
    }
    causes.dedup();
    Err(ConnectError { cause: causes.join("; then "), is_permanent: are_all_permanent })
}

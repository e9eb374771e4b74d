//! Turns the merged settings into the servers to try, and the driver's settings for each.

use std::{net::IpAddr, path::Path, time::Duration};

use tokio_postgres::{
    Config,
    config::{ChannelBinding, SslNegotiation, TargetSessionAttrs},
};

use super::{
    error::{ConfigError, Result},
    parameters::Parameters,
    password_file::{find_password, read_password_file},
    tls::{TlsMode, select_tls_mode},
};

const DEFAULT_PORT: u16 = 5432;
/// Debian's and Red Hat's builds of libpq use the first, and other builds the second.
const SOCKET_DIRECTORIES: [&str; 2] = ["/var/run/postgresql", "/tmp"];
/// The default of `keepalives_idle` and `tcp_user_timeout`. The kernel's would take hours.
const DEAD_PEER_TIMEOUT: Duration = Duration::from_secs(10);

/// Requirements that the driver cannot enforce: the keyword, the values that require nothing, and
/// advice. Ignoring one would make a connection weaker than the user asked for.
const UNSUPPORTED_SETTINGS: [(&str, &[&str], &str); 5] = [
    ("gssencmode", &["disable", "prefer"], "use sslmode=verify-full"),
    ("replication", &["0", "false", "no", "off"], "remove it"),
    ("require_auth", &[], "to require SCRAM, use channel_binding=require"),
    ("requirepeer", &[], "restrict access to the socket's directory instead"),
    ("sslcertmode", &["allow", "disable"], "require the certificate in pg_hba.conf"),
];

/// One item of the `host` list.
pub struct Target {
    /// A host name, an address, or the directory of a Unix socket.
    pub host: String,
    /// The value of `hostaddr`, which replaces the lookup of `host`.
    pub address: Option<IpAddr>,
    pub port: u16,
    pub tls_mode: TlsMode,
    pub driver_config: Config,
}

impl Target {
    pub fn is_unix_socket(&self) -> bool {
        self.address.is_none() && self.host.starts_with('/')
    }

    fn is_loopback(&self) -> bool {
        let is_loopback_host = self.host == "localhost"
            || self.host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        is_loopback_host && self.address.is_none_or(|address| address.is_loopback())
    }
}

pub fn list_targets(parameters: &Parameters) -> Result<Vec<Target>> {
    for (keyword, allowed_values, advice) in UNSUPPORTED_SETTINGS {
        if parameters.get_text(keyword).is_some_and(|value| !allowed_values.contains(&value)) {
            return Err(ConfigError::Unsupported { keyword, advice });
        }
    }
    let [hosts, addresses, ports] =
        ["host", "hostaddr", "port"].map(|keyword| parameters.get_list(keyword));
    let target_count = hosts.len().max(addresses.len()).max(1);
    if !hosts.is_empty() && !addresses.is_empty() && hosts.len() != addresses.len() {
        return Err(ConfigError::invalid_value("hostaddr", "one address for each host"));
    }
    if ports.len() > 1 && ports.len() != target_count {
        return Err(ConfigError::invalid_value("port", "one port, or one for each host"));
    }
    let driver_config = build_driver_config(parameters)?;
    let mut targets = Vec::new();
    for index in 0..target_count {
        let [host, address, port] =
            [hosts.get(index), addresses.get(index), ports.get(index).or(ports.first())]
                .map(|item| item.copied().filter(|item| !item.is_empty()));
        targets.push(build_target(parameters, host, address, port, driver_config.clone())?);
    }
    set_passwords(parameters, &mut targets);
    Ok(targets)
}

fn build_target(
    parameters: &Parameters,
    host: Option<&str>,
    address: Option<&str>,
    port: Option<&str>,
    mut driver_config: Config,
) -> Result<Target> {
    let host = host.or(address).unwrap_or_else(|| find_socket_directory());
    if host.contains('@') && !host.starts_with('/') {
        let expected = "a name, an address or a directory; in a URL's password, write @ as %40";
        return Err(ConfigError::invalid_value("host", expected));
    }
    let address = address.map(str::parse).transpose();
    let address = address.map_err(|_| ConfigError::invalid_value("hostaddr", "an IP address"))?;
    let port = port.map_or(Some(DEFAULT_PORT), |port| port.trim().parse().ok());
    let port = port
        .filter(|port| *port > 0)
        .ok_or_else(|| ConfigError::invalid_value("port", "a number from 1 to 65535"))?;
    driver_config.host(host).port(port);
    let mut target =
        Target { host: host.into(), address, port, tls_mode: TlsMode::Disable, driver_config };
    if !target.is_unix_socket() {
        target.tls_mode = select_tls_mode(parameters, target.is_loopback())?;
    }
    Ok(target)
}

fn find_socket_directory() -> &'static str {
    let [preferred, fallback] = SOCKET_DIRECTORIES;
    if Path::new(preferred).is_dir() { preferred } else { fallback }
}

fn set_passwords(parameters: &Parameters, targets: &mut [Target]) {
    if let Some(password) = parameters.get_text("password") {
        for target in targets {
            target.driver_config.password(password);
        }
        return;
    }
    let path = parameters.get_path("passfile", ".pgpass");
    let Some(file_text) = path.and_then(|path| read_password_file(&path)) else { return };
    for Target { host, port, driver_config, .. } in targets {
        let host = if *host == find_socket_directory() { "localhost" } else { host.as_str() };
        let user = driver_config.get_user().unwrap_or_default();
        let dbname = driver_config.get_dbname().unwrap_or(user);
        if let Some(password) = find_password(&file_text, [host, &port.to_string(), dbname, user]) {
            driver_config.password(password);
        }
    }
}

/// Builds the settings that all targets share.
fn build_driver_config(parameters: &Parameters) -> Result<Config> {
    let mut config = Config::new();
    let user = parameters.get_text("user").map(String::from).or_else(|| whoami::username().ok());
    config.user(user.ok_or_else(|| {
        ConfigError::invalid_value("user", "set, because this process's user has no name")
    })?);
    if let Some(dbname) = parameters.get_text("dbname") {
        config.dbname(dbname);
    }
    if let Some(options) = parameters.get_text("options") {
        config.options(options);
    }
    let application_name = parameters
        .get_text("application_name")
        .or(parameters.get_text("fallback_application_name"));
    config.application_name(application_name.unwrap_or("hookproof-sender"));

    let choices = [
        ("disable", ChannelBinding::Disable),
        ("prefer", ChannelBinding::Prefer),
        ("require", ChannelBinding::Require),
    ];
    if let Some(channel_binding) = parameters.get_choice("channel_binding", &choices)? {
        config.channel_binding(channel_binding);
    }
    let choices = [("postgres", SslNegotiation::Postgres), ("direct", SslNegotiation::Direct)];
    config.ssl_negotiation(parameters.get_choice("sslnegotiation", &choices)?.unwrap_or_default());
    // The sender writes, so it cannot use the values that accept only a read-only server.
    let choices = [
        ("any", TargetSessionAttrs::Any),
        ("read-write", TargetSessionAttrs::ReadWrite),
        ("primary", TargetSessionAttrs::ReadWrite),
        ("prefer-standby", TargetSessionAttrs::ReadWrite),
    ];
    if let Some(attributes) = parameters.get_choice("target_session_attrs", &choices)? {
        config.target_session_attrs(attributes);
    }
    set_socket_options(parameters, &mut config)?;
    Ok(config)
}

fn set_socket_options(parameters: &Parameters, config: &mut Config) -> Result<()> {
    let get_positive = |keyword| -> Result<Option<u32>> {
        Ok(parameters
            .get_integer::<i32>(keyword)?
            .filter(|value| *value > 0)
            .map(|value| value as u32))
    };
    let from_seconds = |seconds: u32| Duration::from_secs(seconds.into());
    config.keepalives(parameters.get_integer::<i32>("keepalives")? != Some(0));
    config
        .keepalives_idle(get_positive("keepalives_idle")?.map_or(DEAD_PEER_TIMEOUT, from_seconds));
    if let Some(seconds) = get_positive("keepalives_interval")? {
        config.keepalives_interval(from_seconds(seconds));
    }
    if let Some(count) = get_positive("keepalives_count")? {
        config.keepalives_retries(count);
    }
    match parameters.get_integer::<i32>("tcp_user_timeout")? {
        None => config.tcp_user_timeout(DEAD_PEER_TIMEOUT),
        // Zero selects the kernel's default.
        Some(millis) => config.tcp_user_timeout(Duration::from_millis(millis.max(0) as u64)),
    };
    Ok(())
}

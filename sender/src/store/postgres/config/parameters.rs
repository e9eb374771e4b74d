//! Merges libpq's sources of settings. The connection string overrides the service file, which
//! overrides the `PG*` variables.

use std::{collections::BTreeMap, fs, io::ErrorKind, path::PathBuf, str::FromStr};

use super::{
    connection_string::{Pairs, parse_connection_string},
    error::{ConfigError, Result},
};

/// Each keyword with its environment variable, if it has one.
const KEYWORDS: &[(&str, Option<&str>)] = &[
    ("application_name", Some("PGAPPNAME")),
    ("channel_binding", Some("PGCHANNELBINDING")),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT")),
    ("dbname", Some("PGDATABASE")),
    ("fallback_application_name", None),
    ("gssencmode", Some("PGGSSENCMODE")),
    ("host", Some("PGHOST")),
    ("hostaddr", Some("PGHOSTADDR")),
    ("keepalives", None),
    ("keepalives_count", None),
    ("keepalives_idle", None),
    ("keepalives_interval", None),
    ("load_balance_hosts", Some("PGLOADBALANCEHOSTS")),
    ("options", Some("PGOPTIONS")),
    ("passfile", Some("PGPASSFILE")),
    ("password", Some("PGPASSWORD")),
    ("port", Some("PGPORT")),
    ("replication", None),
    ("require_auth", Some("PGREQUIREAUTH")),
    ("requirepeer", Some("PGREQUIREPEER")),
    ("service", Some("PGSERVICE")),
    ("servicefile", Some("PGSERVICEFILE")),
    ("ssl_max_protocol_version", Some("PGSSLMAXPROTOCOLVERSION")),
    ("ssl_min_protocol_version", Some("PGSSLMINPROTOCOLVERSION")),
    ("sslcert", Some("PGSSLCERT")),
    ("sslcertmode", Some("PGSSLCERTMODE")),
    ("sslcrl", Some("PGSSLCRL")),
    ("sslcrldir", Some("PGSSLCRLDIR")),
    ("sslkey", Some("PGSSLKEY")),
    ("sslmode", Some("PGSSLMODE")),
    ("sslnegotiation", Some("PGSSLNEGOTIATION")),
    ("sslrootcert", Some("PGSSLROOTCERT")),
    ("sslsni", Some("PGSSLSNI")),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS")),
    ("tcp_user_timeout", None),
    ("user", Some("PGUSER")),
];
/// These configure features that the sender does not use. Ignoring them weakens no connection.
const IGNORED_KEYWORDS: &[&str] = &[
    "client_encoding",
    "gssdelegation",
    "gsslib",
    "krbsrvname",
    "max_protocol_version",
    "min_protocol_version",
    "oauth_client_id",
    "oauth_client_secret",
    "oauth_issuer",
    "oauth_scope",
    "sslcompression",
    "sslkeylogfile",
    "sslpassword",
];
/// The default of `PGSYSCONFDIR` in Debian's build of libpq.
const SYSTEM_CONFIG_DIRECTORY: &str = "/etc/postgresql-common";

pub struct Parameters {
    values: BTreeMap<&'static str, String>,
    home_directory: Option<PathBuf>,
}

impl Parameters {
    pub fn resolve(
        connection_string: &str,
        home_directory: Option<PathBuf>,
        get_variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self> {
        let explicit_values = index_pairs(parse_connection_string(connection_string)?)?;
        let mut parameters = Self { values: BTreeMap::new(), home_directory };
        if get_variable("PGREQUIRESSL").is_some_and(|value| value.starts_with('1')) {
            parameters.values.insert("sslmode", "require".into());
        }
        parameters.values.extend(
            KEYWORDS.iter().filter_map(|(keyword, name)| Some((*keyword, get_variable((*name)?)?))),
        );
        parameters.values.extend(explicit_values.clone());
        if let Some(service) = parameters.get_text("service") {
            let directory = get_variable("PGSYSCONFDIR").unwrap_or(SYSTEM_CONFIG_DIRECTORY.into());
            let user_file = parameters.get_path("servicefile", ".pg_service.conf");
            let system_file = PathBuf::from(directory).join("pg_service.conf");
            let pairs = read_service(service, user_file.into_iter().chain([system_file]))?;
            parameters.values.extend(index_pairs(pairs)?);
            parameters.values.extend(explicit_values);
        }
        Ok(parameters)
    }

    /// An empty value overrides the sources below it, and selects the default.
    pub fn get_text(&self, keyword: &str) -> Option<&str> {
        self.values.get(keyword).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Splits the value at commas. An empty item selects the default.
    pub fn get_list(&self, keyword: &str) -> Vec<&str> {
        self.get_text(keyword).map(|value| value.split(',').collect()).unwrap_or_default()
    }

    /// `default_path` is relative to the home directory.
    pub fn get_path(&self, keyword: &str, default_path: &str) -> Option<PathBuf> {
        let path = self.get_text(keyword).map(PathBuf::from);
        path.or_else(|| Some(self.home_directory.as_ref()?.join(default_path)))
    }

    pub fn get_integer<T: FromStr>(&self, keyword: &'static str) -> Result<Option<T>> {
        let result = self.get_text(keyword).map(|value| value.trim().parse()).transpose();
        result.map_err(|_| ConfigError::invalid_value(keyword, "an integer"))
    }

    pub fn get_choice<T: Copy>(
        &self,
        keyword: &'static str,
        choices: &[(&str, T)],
    ) -> Result<Option<T>> {
        let Some(value) = self.get_text(keyword) else { return Ok(None) };
        match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value)) {
            Some((_, choice)) => Ok(Some(*choice)),
            None => {
                let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
                Err(ConfigError::invalid_value(keyword, format!("one of {}", names.join(", "))))
            }
        }
    }
}

fn index_pairs(pairs: Pairs) -> Result<BTreeMap<&'static str, String>> {
    let mut values = BTreeMap::new();
    let mut follows_password = false;
    for (keyword, value) in pairs {
        let (keyword, value) = match keyword.as_str() {
            "requiressl" if value.starts_with('1') => ("sslmode", "require".into()),
            "requiressl" => ("sslmode", "prefer".into()),
            // The driver's name for this setting.
            "keepalives_retries" => ("keepalives_count", value),
            keyword => (keyword, value),
        };
        if let Some((keyword, _)) = KEYWORDS.iter().find(|(known, _)| *known == keyword) {
            values.insert(*keyword, value);
        } else if !IGNORED_KEYWORDS.contains(&keyword) {
            // The keyword could be the rest of a password that was not quoted or encoded.
            let is_word = keyword.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_');
            return Err(if is_word && !follows_password {
                ConfigError::UnknownKeyword(keyword.into())
            } else {
                ConfigError::Syntax("it has an unknown keyword")
            });
        }
        follows_password = keyword.ends_with("password");
    }
    Ok(values)
}

/// Returns the settings of `service` from the first of `paths` that defines it.
fn read_service(service: &str, paths: impl Iterator<Item = PathBuf>) -> Result<Pairs> {
    let header = format!("[{service}]");
    for path in paths {
        let text = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            result => result.map_err(|error| ConfigError::file("servicefile", &path, error))?,
        };
        let mut lines =
            text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        if !lines.any(|line| line.starts_with(&header)) {
            continue;
        }
        let parse_line = |line: &str| match line.split_once('=') {
            Some((keyword, value)) => Ok((keyword.into(), value.into())),
            None => Err(ConfigError::file("servicefile", &path, "a line is not keyword=value")),
        };
        let lines: Vec<_> = lines.take_while(|line| !line.starts_with('[')).collect();
        // In a service file, the first value of a keyword applies.
        return lines.into_iter().rev().map(parse_line).collect();
    }
    Err(ConfigError::ServiceNotFound(service.into()))
}

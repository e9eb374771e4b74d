//! The `[database]` table.

use std::time::Duration;

use super::fields::{require_exactly_one, require_positive};
use crate::config::{
    file::Table,
    variables::{read_env_secret, resolve_secret},
};

pub struct DatabaseConfig {
    /// It can have a password.
    pub url: String,
    /// The value of `url_env`. The receiver gets the proxy's URL in this variable too.
    pub url_variable: Option<String>,
    /// The tables that have the effects. `None` lets the drill decide.
    pub tables: Option<Vec<String>>,
    /// How long an effect may take to appear. `None` derives it from the baseline.
    pub timeout: Option<Duration>,
}

pub fn read_database(table: &mut Table<'_>) -> Option<DatabaseConfig> {
    let url = table.convert_value("url", resolve_secret);
    let variable = table
        .convert_value("url_env", |name: String| read_env_secret(&name).map(|url| (name, url)));
    require_exactly_one(table, "url", "url_env");
    let tables = table.convert_value("tables", |names: Vec<String>| match names.is_empty() {
        true => Err("is empty; name the tables that have the effects, or remove it"),
        false => Ok(names),
    });
    let timeout = table.convert_value("timeout", require_positive);
    let (url_variable, variable_url) = variable.unzip();
    Some(DatabaseConfig { url: url.or(variable_url)?.trim().into(), url_variable, tables, timeout })
}

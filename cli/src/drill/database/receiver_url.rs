//! Turns the database's URL into the drill's own settings, and into the URL of the proxy.

use std::net::SocketAddr;

use hookproof_sender::PostgresLogin;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// Parameters that only some drivers know, such as Prisma's. The receiver gets them unchanged.
const DRIVER_PARAMETERS: [&str; 5] =
    ["schema", "connection_limit", "pool_timeout", "pgbouncer", "statement_cache_size"];

/// Splits a URL's query into the parameters of libpq, and those of other drivers.
fn split_query(url: &str) -> (&str, Vec<&str>, Vec<&str>) {
    let (base, query) = url.split_once('?').filter(|_| url.contains("://")).unwrap_or((url, ""));
    let is_libpq_parameter =
        |pair: &&str| !DRIVER_PARAMETERS.contains(&pair.split('=').next().unwrap_or_default());
    let (libpq, others) =
        query.split('&').filter(|pair| !pair.is_empty()).partition(is_libpq_parameter);
    (base, libpq, others)
}

/// Removes what libpq would reject, such as the driver in SQLAlchemy's `postgresql+psycopg://`.
pub fn to_libpq_url(url: &str) -> String {
    let (base, parameters, _) = split_query(url);
    let query =
        if parameters.is_empty() { String::new() } else { format!("?{}", parameters.join("&")) };
    match base.split_once("://") {
        Some((scheme, rest)) if scheme.starts_with("postgres") => {
            format!("postgresql://{rest}{query}")
        }
        _ => format!("{base}{query}"),
    }
}

/// Lists `DATABASE_URL`, and then libpq's variables, for the proxy at `address`.
pub fn list_proxy_variables(
    url: &str,
    login: &PostgresLogin,
    address: SocketAddr,
) -> Vec<(String, String)> {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-');
    let encode = |text: &str| utf8_percent_encode(text, RESERVED).to_string();
    let scheme = url.split_once("://").map_or("postgresql", |(scheme, _)| scheme);
    let password = login
        .password
        .as_deref()
        .map(|password| format!(":{}", encode(password)))
        .unwrap_or_default();
    let mut parameters: Vec<_> = split_query(url).2.into_iter().map(String::from).collect();
    parameters
        .extend(login.options.as_deref().map(|options| format!("options={}", encode(options))));
    let query =
        if parameters.is_empty() { String::new() } else { format!("?{}", parameters.join("&")) };
    let proxy_url = format!(
        "{scheme}://{}{password}@{address}/{}{query}",
        encode(&login.user),
        encode(&login.database)
    );
    let variables = [
        ("DATABASE_URL", proxy_url),
        ("PGHOST", address.ip().to_string()),
        ("PGHOSTADDR", address.ip().to_string()),
        ("PGPORT", address.port().to_string()),
        ("PGUSER", login.user.clone()),
        ("PGDATABASE", login.database.clone()),
        ("PGSSLMODE", "disable".into()),
        ("PGCHANNELBINDING", "disable".into()),
    ];
    let password = login.password.clone().map(|password| ("PGPASSWORD", password));
    variables.into_iter().chain(password).map(|(name, value)| (name.into(), value)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_side_gets_only_the_parameters_that_apply_to_it() {
        let url = "postgresql+psycopg://app:p%40ss@db/shop?sslmode=require&schema=billing";
        assert_eq!(to_libpq_url(url), "postgresql://app:p%40ss@db/shop?sslmode=require");
        let login = PostgresLogin {
            user: "app".into(),
            password: Some("p@ss".into()),
            database: "shop".into(),
            options: None,
        };
        let variables = list_proxy_variables(url, &login, ([127, 0, 0, 1], 4000).into());
        assert_eq!(
            variables[0].1,
            "postgresql+psycopg://app:p%40ss@127.0.0.1:4000/shop?schema=billing"
        );
    }
}

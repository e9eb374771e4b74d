//! Parses libpq's connection strings: a URL, `keyword=value` pairs, or the name of a database.

use percent_encoding::percent_decode_str;

use super::error::{ConfigError, Result};

/// Keywords with their values, in order. A later pair overrides an earlier one.
pub type Pairs = Vec<(String, String)>;

pub fn parse_connection_string(text: &str) -> Result<Pairs> {
    if let Some(url) = text.strip_prefix("postgres://").or(text.strip_prefix("postgresql://")) {
        parse_url(url)
    } else if text.trim().is_empty() {
        // This is more likely an unset shell variable than a request for every default.
        Err(ConfigError::Syntax("it is empty; to use only the PG* variables, give postgres://"))
    } else if text.contains('=') || text.contains([':', '/', '@']) {
        parse_keyword_pairs(text)
    } else {
        Ok(vec![("dbname".into(), text.into())])
    }
}

fn parse_keyword_pairs(text: &str) -> Result<Pairs> {
    let mut pairs = Pairs::new();
    let mut rest = text.trim_ascii_start();
    while !rest.is_empty() {
        let (keyword, value_text) =
            rest.split_once('=').ok_or(ConfigError::Syntax("a keyword has no \"=\" after it"))?;
        let value;
        (value, rest) = split_value(value_text.trim_ascii_start())?;
        pairs.push((keyword.trim_ascii_end().into(), value));
        rest = rest.trim_ascii_start();
    }
    Ok(pairs)
}

/// Returns the value at the start of `text`, without quotes and escapes, and the text after it.
fn split_value(text: &str) -> Result<(String, &str)> {
    let quoted_text = text.strip_prefix('\'');
    let is_quoted = quoted_text.is_some();
    let mut characters = quoted_text.unwrap_or(text).chars();
    let mut value = String::new();
    loop {
        match characters.next() {
            None if is_quoted => return Err(ConfigError::Syntax("a quote is not closed")),
            None => break,
            Some('\\') => value.extend(characters.next()),
            Some('\'') if is_quoted => break,
            Some(character) if !is_quoted && character.is_ascii_whitespace() => break,
            Some(character) => value.push(character),
        }
    }
    Ok((value, characters.as_str()))
}

/// `url` is the text after the scheme.
fn parse_url(url: &str) -> Result<Pairs> {
    let (credentials, rest) = split_credentials(url);
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (addresses, dbname) = rest.split_once('/').unwrap_or((rest, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) =
        addresses.split(',').map(split_host_and_port).collect::<Result<_>>()?;
    let (host, port) = (hosts.join(","), ports.join(","));

    let mut pairs = Pairs::new();
    let components = [
        ("user", user),
        ("password", password),
        ("host", &host),
        ("port", &port),
        ("dbname", dbname),
    ];
    for (keyword, value) in components.into_iter().filter(|(_, value)| !value.is_empty()) {
        pairs.push((keyword.into(), decode_component(value)?));
    }
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        let (keyword, value) = parameter
            .split_once('=')
            .ok_or(ConfigError::Syntax("a query parameter has no \"=\""))?;
        // libpq accepts this one parameter of JDBC.
        let (keyword, value) =
            if parameter == "ssl=true" { ("sslmode", "require") } else { (keyword, value) };
        pairs.push((decode_component(keyword)?, decode_component(value)?));
    }
    Ok(pairs)
}

/// As in libpq, an `@` after a `/` ends no credentials. The exception is a URL that would then have
/// an invalid port: there the `/` is part of the password.
fn split_credentials(url: &str) -> (&str, &str) {
    let Some((credentials, rest)) = url.split_once('@') else { return ("", url) };
    let Some((authority, _)) = credentials.split_once('/') else { return (credentials, rest) };
    let addresses = authority.split_once('?').map_or(authority, |(addresses, _)| addresses);
    let has_valid_ports = addresses.split(',').all(|address| {
        split_host_and_port(address)
            .is_ok_and(|(_, port)| port.bytes().all(|byte| byte.is_ascii_digit()))
    });
    if has_valid_ports { ("", url) } else { (credentials, rest) }
}

fn split_host_and_port(address: &str) -> Result<(&str, &str)> {
    let Some(bracketed) = address.strip_prefix('[') else {
        return Ok(address.split_once(':').unwrap_or((address, "")));
    };
    bracketed
        .split_once("]:")
        .or(bracketed.strip_suffix(']').map(|host| (host, "")))
        .ok_or(ConfigError::Syntax("an IPv6 address is not of the form [address]:port"))
}

fn decode_component(text: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8();
    Ok(decoded.map_err(|_| ConfigError::Syntax("a percent-encoded value is not UTF-8"))?.into())
}

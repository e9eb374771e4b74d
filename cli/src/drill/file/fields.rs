//! Parsers for values that occur in several tables.

use std::{collections::BTreeMap, time::Duration};

use hookproof_proto::headers;

use super::template::Template;
use crate::config::file::Table;

pub fn parse_url_template(text: String) -> Result<Template, String> {
    let template = Template::parse(text.trim())?;
    let parse_origin = |url: String| match headers::parse_url("url", &url) {
        Ok(url) => Ok(url.origin()),
        // `error` may quote the URL.
        Err(_) if template.has_variable() => {
            Err("is not an http or https URL after its variables are replaced".into())
        }
        Err(error) => Err(error.problem),
    };
    if parse_origin(template.render_sample())? != parse_origin(template.render_alternate_sample())?
    {
        return Err(
            "has a placeholder in its host; use placeholders only in the path or query".into()
        );
    }
    Ok(template)
}

pub fn require_positive(duration: Duration) -> Result<Duration, &'static str> {
    if duration.is_zero() { Err("must be above zero") } else { Ok(duration) }
}

/// Reads the headers at `key`, with their names in lower case.
pub fn read_headers(table: &mut Table<'_>, key: &'static str) -> BTreeMap<String, Template> {
    let validate = |templates: BTreeMap<String, Template>| -> Result<_, String> {
        let samples = templates.iter().map(|(name, value)| (name.clone(), value.render_sample()));
        headers::parse(key, &samples.collect()).map_err(|error| error.problem)?;
        Ok(templates.into_iter().map(|(name, value)| (name.to_lowercase(), value)).collect())
    };
    table.convert_value(key, validate).unwrap_or_default()
}

pub fn validate_header_names(names: Vec<String>) -> Result<Vec<String>, String> {
    for name in &names {
        headers::parse_name("remove_headers", name).map_err(|error| error.problem)?;
    }
    Ok(names)
}

/// Reports an error unless `table` has exactly one of `key` and `alternative_key`.
pub fn require_exactly_one(table: &Table<'_>, key: &str, alternative_key: &str) {
    match (table.has_key(key), table.has_key(alternative_key)) {
        (true, true) => {
            table.report_error(alternative_key, format!("cannot be set with {key}; keep one"))
        }
        (false, false) => {
            table.report_error(key, format!("is required, or {alternative_key} instead"))
        }
        (true, false) | (false, true) => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_placeholder_is_accepted_in_the_path_and_query_but_not_in_the_host() {
        assert!(
            parse_url_template("http://receiver.test/{{object_id}}?{{event_id}}".into()).is_ok()
        );
        let error = parse_url_template("http://{{object_id}}.receiver.test".into()).unwrap_err();
        assert!(error.contains("placeholder in its host"), "{error}");
    }
}

//! References to environment variables in a file, written `{{env:NAME}}`.

use std::env;

use hookproof_proto::text::quote_text;

use crate::process::masker::SecretMasker;

/// A shorter value, such as a port number, would also match unrelated text in a report.
const MIN_MASKED_BYTES: usize = 6;

/// Reads a secret from the environment variable `name`. An empty variable counts as unset.
pub fn read_env_secret(name: &str) -> Result<String, String> {
    if let Ok(secret) = env::var(name)
        && !secret.is_empty()
    {
        return Ok(secret);
    }
    // A `name` that does not look like a variable name may be the secret itself, so it is omitted.
    let is_variable_name =
        name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
    let displayed_name = if is_variable_name { quote_text(name) } else { "of that name".into() };
    Err(format!("the environment variable {displayed_name} is not set; export the secret in it"))
}

/// Returns `NAME` for `env:NAME`, which is the text between the braces of a reference.
pub fn parse_variable_name(text: &str) -> Option<&str> {
    let (prefix, name) = text.split_once(':')?;
    prefix.trim().eq_ignore_ascii_case("env").then(|| name.trim())
}

/// Returns the variable's value if all of `text` is one reference, and otherwise `text`.
pub fn resolve_secret(text: String) -> Result<String, String> {
    let reference = text.trim().strip_prefix("{{").and_then(|rest| rest.strip_suffix("}}"));
    match reference.and_then(parse_variable_name) {
        Some(name) => read_env_secret(name),
        None => Ok(text),
    }
}

pub fn resolve_secrets(texts: Vec<String>) -> Result<Vec<String>, String> {
    texts.into_iter().map(resolve_secret).collect()
}

/// Masks the value of each variable that the file `text` refers to, because it may be a secret.
pub fn register_variables(text: &str, masker: &SecretMasker) {
    let references = text.split("{{").filter_map(|segment| segment.split_once("}}"));
    for name in references.filter_map(|(reference, _)| parse_variable_name(reference)) {
        if let Ok(value) = read_env_secret(name)
            && value.len() >= MIN_MASKED_BYTES
        {
            masker.add_variable(name, &value);
        }
    }
}

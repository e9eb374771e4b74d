//! A validated `RequestMatcher`, and its comparison with a recorded request.

use hookproof_proto::{
    ValidationError,
    headers::parse_name,
    masking::mask_query,
    text::{escape_controls, format_count, quote_text},
    v1,
};
use http::{HeaderMap, HeaderName};
use serde_json::Value;

use super::{
    differences::Differences,
    format::{
        format_header_value, format_json_document, format_json_value, format_pointer, truncate_text,
    },
    json_diff::{Comparison, compare_json, count_leaves},
};
use crate::{
    evaluator::BodyDigest,
    inbox::read_document,
    record::{INBOX_PATH_PREFIX, RecordedRequest},
};

/// Schema errors are counted up to this number, which is also the weight of a body with no JSON.
const MAX_SCHEMA_ERRORS: usize = 1000;
const MAX_SCHEMA_ERROR_CHARS: usize = 300;
const MAX_PATH_CHARS: usize = 200;

enum HeaderCondition {
    Equals(String),
    Present,
    Absent,
}

pub struct RequestMatcher {
    /// The path of the inbox's URL, below the verifier's base path.
    inbox_path: String,
    /// The limit on a decompressed body.
    max_content_bytes: usize,
    method: Option<String>,
    path: Option<String>,
    headers: Vec<(HeaderName, HeaderCondition)>,
    body: Option<BodyDigest>,
    documents: Vec<(Comparison, Value)>,
    schema: Option<jsonschema::Validator>,
}

pub enum MatchResult {
    Matched,
    Mismatched(Differences),
    /// Every other condition holds, but the JSON conditions cannot be evaluated.
    BodyEvicted,
}

impl RequestMatcher {
    pub fn new(
        matcher: &v1::RequestMatcher,
        inbox_name: &str,
        max_content_bytes: usize,
    ) -> Result<Self, ValidationError> {
        if !matcher.path.is_empty() && !matcher.path.starts_with('/') {
            let problem = format!("{} does not start with a slash", quote_text(&matcher.path));
            return Err(ValidationError::new("path", problem));
        }
        let mut headers = Vec::new();
        for (name, value) in &matcher.headers {
            headers.push((parse_name("headers", name)?, HeaderCondition::Equals(value.clone())));
        }
        for name in &matcher.present_headers {
            headers.push((parse_name("present_headers", name)?, HeaderCondition::Present));
        }
        for name in &matcher.absent_headers {
            headers.push((parse_name("absent_headers", name)?, HeaderCondition::Absent));
        }
        let equal = parse_json("json", &matcher.json)?.map(|json| (Comparison::Equal, json));
        let subset =
            parse_json("json_subset", &matcher.json_subset)?.map(|json| (Comparison::Subset, json));
        let schema = parse_json("json_schema", &matcher.json_schema)?;
        Ok(Self {
            inbox_path: format!("{INBOX_PATH_PREFIX}{inbox_name}"),
            max_content_bytes,
            method: (!matcher.method.is_empty()).then(|| matcher.method.to_ascii_uppercase()),
            path: (!matcher.path.is_empty()).then(|| matcher.path.clone()),
            headers,
            body: matcher.body.clone().map(BodyDigest::new),
            documents: equal.into_iter().chain(subset).collect(),
            schema: schema.as_ref().map(compile_schema).transpose()?,
        })
    }

    pub fn match_request(&self, request: &RecordedRequest) -> MatchResult {
        let mut differences = Differences::default();
        let headers = request.to_header_map();
        self.compare_request_line(request, &mut differences);
        self.compare_headers(&headers, &mut differences);
        if let Some(expected) = &self.body
            && let Some(difference) =
                BodyDigest::from_request(request).describe_difference(expected)
        {
            differences.add_difference(1, || format!("body: {difference}"));
        }
        if !self.documents.is_empty() || self.schema.is_some() {
            match request.get_complete_body() {
                Some(body) => self.compare_document(&headers, body, &mut differences),
                None if differences.is_empty() => return MatchResult::BodyEvicted,
                None => {}
            }
        }
        if differences.is_empty() {
            MatchResult::Matched
        } else {
            MatchResult::Mismatched(differences)
        }
    }

    /// Describes each condition in one line.
    pub fn list_conditions(&self) -> Vec<String> {
        let mut lines = Vec::new();
        lines.extend(self.method.iter().map(|method| format!("method {}", quote_text(method))));
        lines.extend(self.path.iter().map(|path| format!("path {}", format_path(path))));
        lines.extend(self.headers.iter().map(|(name, condition)| match condition {
            HeaderCondition::Equals(value) => {
                format!("header {name}: {}", format_header_value(name.as_str(), value))
            }
            HeaderCondition::Present => format!("header {name}"),
            HeaderCondition::Absent => format!("no header {name}"),
        }));
        lines.extend(self.body.iter().map(|_| "the given body".to_owned()));
        lines.extend(self.documents.iter().map(|(comparison, document)| match comparison {
            Comparison::Equal => format!("JSON equal to {}", format_json_document(document)),
            Comparison::Subset => format!("JSON that contains {}", format_json_document(document)),
        }));
        lines.extend(self.schema.iter().map(|_| "JSON that satisfies the schema".to_owned()));
        lines
    }

    /// Formats the method, the path and the body of `request` in one line.
    pub fn describe_request(&self, request: &RecordedRequest) -> String {
        let document = request.get_complete_body().and_then(|body| {
            read_document(&request.to_header_map(), body, self.max_content_bytes).ok()
        });
        let body = match document {
            Some(document) => format_json_document(&document),
            // Credentials cannot be located in a body of unknown structure.
            None => format!("({})", format_count(request.body_size, "byte")),
        };
        let method = escape_controls(&request.get_method());
        format!("{method} {} {body}", format_path(&self.get_relative_target(request)))
    }

    /// Returns the path below the inbox's URL, with the query. A request that reached the default
    /// inbox keeps its whole path.
    fn get_relative_target(&self, request: &RecordedRequest) -> String {
        let target = request.get_path();
        let (path, query) = target.split_at(target.find('?').unwrap_or(target.len()));
        match path.split_once(&self.inbox_path) {
            Some((_, "")) => format!("/{query}"),
            Some((_, rest)) if rest.starts_with('/') => format!("{rest}{query}"),
            _ => target.into_owned(),
        }
    }

    fn compare_request_line(&self, request: &RecordedRequest, differences: &mut Differences) {
        let method = request.get_method();
        if let Some(expected) = self.method.as_ref().filter(|m| !m.eq_ignore_ascii_case(&method)) {
            differences.add_difference(1, || {
                format!("method: expected {}, got {}", quote_text(expected), quote_text(&method))
            });
        }
        let Some(expected) = &self.path else { return };
        let target = self.get_relative_target(request);
        let actual = match target.split_once('?') {
            Some((path, _)) if !expected.contains('?') => path,
            _ => &target,
        };
        if actual != expected {
            differences.add_difference(1, || {
                format!("path: expected {}, got {}", format_path(expected), format_path(actual))
            });
        }
    }

    fn compare_headers(&self, headers: &HeaderMap, differences: &mut Differences) {
        for (name, condition) in &self.headers {
            let values = headers.get_all(name);
            let format_value = |value: &str| format_header_value(name.as_str(), value);
            let expected = match condition {
                HeaderCondition::Equals(expected) if !values.iter().any(|v| v == expected) => {
                    format_value(expected)
                }
                HeaderCondition::Present if !headers.contains_key(name) => "a value".into(),
                HeaderCondition::Absent if headers.contains_key(name) => "nothing".into(),
                _ => continue,
            };
            differences.add_difference(1, || {
                let actual: Vec<_> = (values.iter())
                    .map(|value| format_value(&String::from_utf8_lossy(value.as_bytes())))
                    .collect();
                let actual = if actual.is_empty() { "nothing".into() } else { actual.join(", ") };
                format!("header {name}: expected {expected}, got {actual}")
            });
        }
    }

    fn compare_document(&self, headers: &HeaderMap, body: &[u8], differences: &mut Differences) {
        let document = match read_document(headers, body, self.max_content_bytes) {
            Ok(document) => document,
            Err(error) => {
                let leaf_count: usize =
                    self.documents.iter().map(|(_, expected)| count_leaves(expected)).sum();
                let weight = leaf_count + MAX_SCHEMA_ERRORS;
                return differences.add_difference(weight, || error.to_string());
            }
        };
        for (comparison, expected) in &self.documents {
            compare_json(expected, &document, *comparison, differences);
        }
        let Some(schema) = &self.schema else { return };
        for error in schema.iter_errors(&document).take(MAX_SCHEMA_ERRORS) {
            differences.add_difference(1, || {
                let pointer = error.instance_path().as_str();
                let message = error.masked_with(format_json_value(pointer, error.instance()));
                let message = truncate_text(&message.to_string(), MAX_SCHEMA_ERROR_CHARS);
                format!("{}: {message}", format_pointer(pointer))
            });
        }
    }
}

fn format_path(target: &str) -> String {
    match target.split_once('?') {
        Some((path, query)) => {
            truncate_text(&format!("{path}?{}", mask_query(query)), MAX_PATH_CHARS)
        }
        None => truncate_text(target, MAX_PATH_CHARS),
    }
}

/// Returns `None` if the field is unset.
fn parse_json(field: &str, text: &str) -> Result<Option<Value>, ValidationError> {
    let result = (!text.is_empty()).then(|| serde_json::from_str(text)).transpose();
    result.map_err(|error| ValidationError::new(field, format!("is not JSON: {error}")))
}

fn compile_schema(schema: &Value) -> Result<jsonschema::Validator, ValidationError> {
    // `offline` also holds if another crate in the build enables jsonschema's retrievers.
    jsonschema::options().offline().should_validate_formats(true).build(schema).map_err(|error| {
        let cause = truncate_text(&error.to_string(), MAX_SCHEMA_ERROR_CHARS);
        let problem = format!("is not a valid, self-contained JSON Schema: {cause}");
        ValidationError::new("json_schema", problem)
    })
}

//! Validates a `FireRequest`, and encodes each of its shots as an HTTP/1.1 request.

use std::{mem, sync::Arc, time::Duration};

use bytes::Bytes;
use hookproof_proto::{
    ValidationError, headers,
    policy::DEFAULT_ATTEMPT_TIMEOUT,
    signing::{Mechanism, Message, RequestChanges, to_unix_seconds},
    time, v1,
};
use hookproof_runtime::virtual_time::get_wall_time;
use http::{HeaderMap, Method, header};
use url::Url;

use crate::{
    config::Limits,
    domain::delivery_config::DeliveryConfig,
    identifiers::resolve_event_id,
    parsed_config::ParsedConfig,
    transport::{
        request_encoder::{encode_head_with_names, route_request},
        signed_headers::{build_unsigned_headers, sign_request},
    },
};

const MAX_START_DELAY: Duration = Duration::from_mins(1);
const MAX_SPLIT_OFFSETS: usize = 64;
const MAX_HEADER_NAMES: usize = 100;

/// A validated `FireRequest`. It has at least one request, and each has an event id.
pub struct RawRequestBatch {
    pub requests: Vec<RawRequest>,
    pub is_simultaneous: bool,
    /// Applies to each request separately.
    pub timeout: Duration,
}

pub struct RawRequest {
    config: Arc<ParsedConfig>,
    shot: v1::Shot,
    header_overrides: HeaderMap,
    pub start_delay: Duration,
}

impl RawRequestBatch {
    pub fn new(request: v1::FireRequest, limits: &Limits) -> Result<Self, ValidationError> {
        let v1::FireRequest { url, signing, mut shots, together, timeout } = request;
        let nest_in_shot = |index, error: ValidationError| error.nest_in(format!("shots[{index}]"));
        ValidationError::check_limit(
            "shots",
            shots.len(),
            limits.max_shots,
            "shots",
            "--max-shots",
        )?;
        if shots.is_empty() {
            return Err(ValidationError::new("shots", "is empty; give at least one"));
        }
        for (index, shot) in shots.iter_mut().enumerate() {
            normalize_shot(shot, limits).map_err(|error| nest_in_shot(index, error))?;
        }

        let config = DeliveryConfig { url, signing, ..DeliveryConfig::default() };
        let parsed_config = Arc::new(ParsedConfig::new(config.clone())?);
        let mut requests = Vec::with_capacity(shots.len());
        for (index, shot) in shots.into_iter().enumerate() {
            let request = RawRequest::new(shot, &config, &parsed_config);
            requests.push(request.map_err(|error| nest_in_shot(index, error))?);
        }
        let timeout = time::from_positive_proto_or("timeout", timeout, DEFAULT_ATTEMPT_TIMEOUT)?;
        Ok(Self { requests, is_simultaneous: together, timeout })
    }
}

/// Generates an event id if `shot` has none, and checks the shot against `limits`.
fn normalize_shot(shot: &mut v1::Shot, limits: &Limits) -> Result<(), ValidationError> {
    shot.event_id = resolve_event_id(mem::take(&mut shot.event_id))?;
    if shot.method.is_empty() {
        shot.method = "POST".into();
    }
    if Method::from_bytes(shot.method.as_bytes()).is_err() {
        return Err(ValidationError::new("method", "is not an HTTP method, such as POST or GET"));
    }
    let (offsets, payload_bytes) = (&shot.split_offsets, shot.payload.len());
    if offsets.len() > MAX_SPLIT_OFFSETS
        || !offsets.is_sorted()
        || offsets.last().is_some_and(|offset| *offset as usize > payload_bytes)
    {
        let problem = format!(
            "must be at most {MAX_SPLIT_OFFSETS} ascending offsets from 0 to {payload_bytes}, the \
             size of payload"
        );
        return Err(ValidationError::new("split_offsets", problem));
    }
    if shot.header_names.len() > MAX_HEADER_NAMES {
        let problem = format!("has more than {MAX_HEADER_NAMES} names");
        return Err(ValidationError::new("header_names", problem));
    }
    limits.check_map_size("set_headers", &shot.set_headers)?;
    limits.check_payload_size("payload", &shot.payload)
}

impl RawRequest {
    fn new(
        shot: v1::Shot,
        batch_config: &DeliveryConfig,
        parsed_batch_config: &Arc<ParsedConfig>,
    ) -> Result<Self, ValidationError> {
        let config = match &shot.secret {
            Some(secret) => Arc::new(parse_config_with_secret(batch_config, secret)?),
            None => parsed_batch_config.clone(),
        };
        for name in &shot.remove_headers {
            headers::parse_name("remove_headers", name)?;
        }
        for name in &shot.header_names {
            headers::parse_name("header_names", name)?;
        }
        let start_delay =
            time::from_optional_proto("start_delay", shot.start_delay)?.unwrap_or_default();
        if start_delay > MAX_START_DELAY {
            let problem = format!("is longer than {}", time::format(MAX_START_DELAY));
            return Err(ValidationError::new("start_delay", problem));
        }
        if shot.timestamp.as_ref().is_some_and(|text| text.contains(char::is_control)) {
            return Err(ValidationError::new("timestamp", "has a line break or control character"));
        }
        let header_overrides = headers::parse("set_headers", &shot.set_headers)?;
        Ok(Self { config, shot, header_overrides, start_delay })
    }

    pub fn get_url(&self) -> &Url {
        &self.config.url
    }

    /// Whether the connection is to be closed without reading the response.
    pub fn is_abandoned(&self) -> bool {
        self.shot.abandon
    }

    /// Returns, for each split offset, the number of bytes after it. None of them is zero.
    pub fn list_split_remainders(&self) -> Vec<usize> {
        let payload_bytes = self.shot.payload.len();
        let offsets = self.shot.split_offsets.iter();
        offsets.map(|offset| payload_bytes - *offset as usize).filter(|count| *count > 0).collect()
    }

    /// Signs with the current time unless the shot overrides it. Returns the headers before the
    /// shot's `set_headers` and `remove_headers` are applied.
    pub fn sign_shot(&self) -> Result<(HeaderMap, RequestChanges), ValidationError> {
        let shot = &self.shot;
        let offset_seconds = shot.timestamp_offset.map_or(0, |offset| offset.seconds);
        let now_seconds = to_unix_seconds(get_wall_time()) as i64;
        let timestamp = now_seconds.saturating_add(offset_seconds).to_string();
        let message = Message {
            id: &shot.event_id,
            timestamp: shot.timestamp.as_deref().unwrap_or(&timestamp),
            body: shot.signed_payload.as_ref().unwrap_or(&shot.payload),
        };
        let mut headers = build_unsigned_headers(&self.config, &shot.event_id, 1)?;
        if let Some(content_type) = self.header_overrides.get(header::CONTENT_TYPE) {
            headers.insert(header::CONTENT_TYPE, content_type.clone());
        }
        let changes = self.sign_message(message, &mut headers)?;
        Ok((headers, changes))
    }

    /// Returns the complete request.
    pub fn sign_and_encode(&self, proxy: Option<&Url>) -> Result<Bytes, ValidationError> {
        let shot = &self.shot;
        let (mut headers, changes) = self.sign_shot()?;
        let body = changes.body.as_deref().unwrap_or(&shot.payload);
        let url = changes.url.as_ref().unwrap_or(self.get_url());
        let target = route_request(url, proxy, &mut headers);
        headers.insert(header::CONTENT_LENGTH, body.len().into());
        headers.extend(self.header_overrides.clone());
        for name in &shot.remove_headers {
            headers.remove(name);
        }
        let cased_names: Vec<&str> =
            shot.set_headers.keys().chain(&shot.header_names).map(String::as_str).collect();
        let head = encode_head_with_names(&shot.method, target, &headers, &cased_names);
        Ok([&head[..], body].concat().into())
    }

    /// A signature inside the body is omitted if the shot removes it, or the body cannot hold it.
    fn sign_message(
        &self,
        message: Message<'_>,
        headers: &mut HeaderMap,
    ) -> Result<RequestChanges, ValidationError> {
        let Some(signer) = &self.config.signer else { return Ok(RequestChanges::default()) };
        if signer.scheme.mechanism != Mechanism::BodySignature {
            return sign_request(&self.config, message, headers);
        }
        let name = signer.scheme.signature_header.as_str();
        let is_removed =
            self.shot.remove_headers.iter().any(|removed| removed.eq_ignore_ascii_case(name));
        if is_removed || !signer.can_sign_body(headers, &self.shot.payload) {
            return Ok(RequestChanges::default());
        }
        sign_request(&self.config, Message { body: &self.shot.payload, ..message }, headers)
    }
}

/// Parses `config` with `secret` as its only secret.
fn parse_config_with_secret(
    config: &DeliveryConfig,
    secret: &str,
) -> Result<ParsedConfig, ValidationError> {
    let Some(signing) = &config.signing else {
        return Err(ValidationError::new("secret", "needs signing to be set, to name the scheme"));
    };
    let signing = Some(v1::Signing { secrets: vec![secret.into()], ..signing.clone() });
    ParsedConfig::new(DeliveryConfig { signing, ..config.clone() })
        .map_err(|error| ValidationError::new("secret", error.problem))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    fn build_batch(url: &str, shots: Vec<v1::Shot>) -> Result<RawRequestBatch, ValidationError> {
        let limits = Limits { max_shots: 2, max_payload: 4, ..Config::default().limits };
        RawRequestBatch::new(
            v1::FireRequest { url: url.into(), shots, ..Default::default() },
            &limits,
        )
    }

    #[test]
    fn a_validation_error_names_the_shot_and_its_field() {
        let valid = v1::Shot::default;
        for (shots, expected_field) in [
            (vec![], "shots"),
            (vec![valid(); 3], "shots"),
            (vec![valid(), v1::Shot { payload: "12345".into(), ..valid() }], "shots[1].payload"),
            (vec![v1::Shot { event_id: "é".into(), ..valid() }], "shots[0].event_id"),
            (vec![v1::Shot { method: "GET /".into(), ..valid() }], "shots[0].method"),
            (vec![v1::Shot { split_offsets: vec![1], ..valid() }], "shots[0].split_offsets"),
            (vec![v1::Shot { secret: Some("a".into()), ..valid() }], "shots[0].secret"),
            (vec![v1::Shot { timestamp: Some("1\r\n".into()), ..valid() }], "shots[0].timestamp"),
        ] {
            let error = build_batch("http://receiver.test", shots).err().unwrap();
            assert_eq!(error.field, expected_field);
        }
    }

    #[test]
    fn proxy_credentials_are_never_sent_inside_a_tunnel() {
        let proxy = "http://user:password@proxy.test".parse().unwrap();
        let encode_request = |url| {
            let batch = build_batch(url, vec![v1::Shot::default()]).unwrap();
            String::from_utf8(batch.requests[0].sign_and_encode(Some(&proxy)).unwrap().into())
                .unwrap()
        };
        let proxied = encode_request("http://receiver.test/a?b");
        assert!(proxied.starts_with("POST http://receiver.test/a?b HTTP/1.1\r\n"), "{proxied}");
        assert!(proxied.contains("proxy-authorization: Basic "), "{proxied}");
        let tunnelled = encode_request("https://receiver.test/a?b");
        assert!(tunnelled.starts_with("POST /a?b HTTP/1.1\r\n"), "{tunnelled}");
        assert!(!tunnelled.contains("proxy-authorization"), "{tunnelled}");
    }
}

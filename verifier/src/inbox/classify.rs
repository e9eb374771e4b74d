//! Classifies a request before any script applies: its event id, its signature and `match`.

use std::{borrow::Cow, num::NonZeroU64, sync::Arc, time::SystemTime};

use hookproof_proto::{
    Signer, ValidationError,
    signing::{Mechanism, rebuild_url},
    v1::{self, SignatureCheck},
};
use http::{
    StatusCode,
    header::{CONTENT_ENCODING, HOST},
    request::Parts,
};
use serde_json::Value;

use super::{
    content_encoding::{DecodeError, decode_body},
    document::{convert_form, parse_document, remove_boundary},
    id_locator::{IdLocator, LocatedId, is_valid_body_id},
};
use crate::{
    json_pointer::JsonPointer,
    record::{Disposition, IdOrigin, hash_bytes},
};

pub struct Classifier {
    pub id_locator: IdLocator,
    signing: Option<v1::Signing>,
    signer: Option<Signer>,
    /// The inbox's `match`: the value that each pointer must have.
    required_values: Vec<(JsonPointer, String)>,
    volatile_pointers: Vec<JsonPointer>,
    /// Whether the id, `match` or `volatile` reads the body.
    reads_body: bool,
    /// The limit on a decompressed body.
    max_content_bytes: usize,
}

pub struct Classification<'a> {
    /// Empty if the request carries none.
    pub event_id: Cow<'a, str>,
    /// `None` if `event_id` is empty.
    pub id_origin: Option<Arc<IdOrigin>>,
    /// See `RecordedRequest::content_hash`.
    pub content_hash: Option<NonZeroU64>,
    pub disposition: Disposition,
    pub signature: SignatureCheck,
    /// Set unless the disposition is `Scripted`.
    pub rejection: Option<Rejection>,
}

/// The response to a request that uses no step.
pub struct Rejection {
    pub status: StatusCode,
    pub reason: String,
}

fn split_located_id(id: Option<LocatedId<'_>>) -> (Cow<'_, str>, Option<Arc<IdOrigin>>) {
    id.map(|LocatedId { id, origin }| (id, Some(origin))).unwrap_or_default()
}

fn hash_content(content: &[u8]) -> Option<NonZeroU64> {
    Some(NonZeroU64::MIN | hash_bytes(content))
}

fn build_request_url(head: &Parts, url_scheme: &str) -> String {
    let authority = head.uri.authority().map(|authority| authority.as_str());
    let authority = authority.or_else(|| head.headers.get(HOST)?.to_str().ok());
    let target = head.uri.path_and_query().map_or("", |target| target.as_str());
    rebuild_url(url_scheme, authority.unwrap_or_default(), target, &head.headers)
}

impl Classifier {
    pub fn new(
        request: &v1::CreateInboxRequest,
        max_payload: usize,
    ) -> Result<Self, ValidationError> {
        let signer = request.signing.as_ref().map(Signer::new).transpose();
        let signer = signer.map_err(|error| error.nest_in("signing"))?;
        let place = request.event_id.as_ref().and_then(|locator| locator.place.as_ref());
        let id_locator = IdLocator::new(place, signer.as_ref().map(|signer| &signer.scheme))?;
        let mut required_values = Vec::new();
        for (pointer, value) in &request.r#match {
            required_values.push((JsonPointer::new("match", pointer)?, value.clone()));
        }
        let signature_pointers =
            signer.iter().flat_map(|signer| signer.scheme.list_volatile_pointers()).copied();
        let volatile_pointers: Vec<_> = (request.volatile.iter().map(String::as_str))
            .chain(signature_pointers.map(|pointer| -> &str { pointer }))
            .map(|pointer| JsonPointer::new("volatile", pointer))
            .collect::<Result<_, _>>()?;
        Ok(Self {
            reads_body: id_locator.reads_body()
                || !required_values.is_empty()
                || !volatile_pointers.is_empty(),
            id_locator,
            signing: request.signing.clone(),
            signer,
            required_values,
            volatile_pointers,
            max_content_bytes: max_payload,
        })
    }

    pub fn get_signing(&self) -> Option<&v1::Signing> {
        self.signing.as_ref()
    }

    /// Whether the inbox's secrets can create a signature, which a public key cannot.
    pub fn can_sign(&self) -> bool {
        self.signing.as_ref().is_some_and(|signing| Signer::for_sending(signing).is_ok())
    }

    pub fn get_required_values(&self) -> &[(JsonPointer, String)] {
        &self.required_values
    }

    pub fn has_match_filter(&self) -> bool {
        !self.required_values.is_empty()
    }

    /// `is_known` returns whether an event has had an attempt. It is called only for a batch.
    pub fn classify_request<'a>(
        &self,
        head: &'a Parts,
        url_scheme: &str,
        body: &[u8],
        now: SystemTime,
        is_known: impl Fn(&str) -> bool,
    ) -> Classification<'a> {
        let headers = &head.headers;
        // gzip has a timestamp, so attempts are compared by their decompressed content.
        let decoded = (self.reads_body || headers.contains_key(CONTENT_ENCODING))
            .then(|| decode_body(headers, body, self.max_content_bytes));
        let (content, decode_error) = match decoded {
            Some(Err(_)) if !self.reads_body => (Cow::Borrowed(body), None),
            None => (Cow::Borrowed(body), None),
            Some(Ok(content)) => (content, None),
            // A body with a wrong `Content-Encoding` can still be plain JSON.
            Some(Err(error @ DecodeError::Invalid)) => (Cow::Borrowed(body), Some(error)),
            // The hash of the encoded body identifies the event as well.
            Some(Err(DecodeError::TooLarge { .. }))
                if self.id_locator.is_body_hash() && !self.has_match_filter() =>
            {
                (Cow::Borrowed(body), None)
            }
            Some(Err(error @ DecodeError::TooLarge { .. })) => {
                let rejection =
                    Rejection { status: StatusCode::PAYLOAD_TOO_LARGE, reason: error.to_string() };
                return self.classify_incomplete_request(head, rejection);
            }
        };
        let prepend_decode_error = |reason: String| match &decode_error {
            Some(error) => format!("{error}; {reason}"),
            None => reason,
        };
        // A multipart form has a new boundary on each attempt, so only its fields are compared.
        let may_be_multipart = content.starts_with(b"--");
        let reads_form = self.reads_body
            || (may_be_multipart
                && self.id_locator.is_default()
                && self.id_locator.find_id(head, None).is_none());
        let json = match reads_form {
            true => convert_form(headers, &content, self.id_locator.is_form_field()),
            false => Cow::Borrowed(&*content),
        };
        let document = self.parse_stable_document(&json);
        let batch_event =
            document.as_ref().and_then(|document| self.select_batch_event(document, is_known));
        let element = batch_event.as_ref().map(|(_, element)| *element);
        let stable_json = element.or(document.as_ref()).map(Value::to_string);
        let content_hash = match (&stable_json, &json, &content) {
            (Some(stable_json), ..) => hash_content(stable_json.as_bytes()),
            _ if self.id_locator.is_url() && self.volatile_pointers.is_empty() => hash_content(&[]),
            (_, Cow::Owned(_), _) if may_be_multipart => hash_content(&json),
            (_, _, Cow::Owned(decompressed)) => hash_content(decompressed),
            _ => None,
        };
        let is_hashed_form =
            may_be_multipart && self.id_locator.is_default() && matches!(json, Cow::Owned(_));
        let parts = is_hashed_form.then(|| remove_boundary(&content));
        let stable_content =
            stable_json.as_ref().map(String::as_bytes).or(parts.as_deref()).unwrap_or(&content);
        let event_id = (batch_event.map(|(id, _)| id))
            .or_else(|| self.id_locator.find_id(head, Some(&json)))
            .or_else(|| self.id_locator.derive_id(head, stable_content));
        let signature_result = self.signer.as_ref().map(|signer| {
            let signs_url = signer.scheme.mechanism == Mechanism::UrlSignature;
            let url = signs_url.then(|| build_request_url(head, url_scheme));
            signer.verify_request(url.as_deref(), headers, body, now)
        });
        let signature = match &signature_result {
            None => SignatureCheck::Unspecified,
            Some(Ok(())) => SignatureCheck::Valid,
            Some(Err(error)) => error.check,
        };
        let mismatch = self.required_values.iter().find(|(pointer, expected)| {
            let value = match element {
                Some(element) if pointer.has_wildcard() => pointer.read_element_value(element),
                _ => pointer.read_value(&json),
            };
            value.as_ref() != Some(expected)
        });
        let rejection = if let Some(Err(error)) = signature_result {
            Some(Rejection { status: StatusCode::UNAUTHORIZED, reason: error.detail })
        } else if let Some((pointer, _)) = mismatch {
            let reason = format!("the value at {pointer} does not satisfy the inbox's match");
            Some(Rejection { status: StatusCode::OK, reason: prepend_decode_error(reason) })
        } else if event_id.is_none() {
            let reason = prepend_decode_error(self.id_locator.describe_missing_id());
            Some(Rejection { status: StatusCode::BAD_REQUEST, reason })
        } else {
            None
        };
        let disposition = match (mismatch, &rejection) {
            (Some(_), _) => Disposition::Unmatched,
            (None, Some(_)) => Disposition::Rejected,
            (None, None) => Disposition::Scripted,
        };
        let (event_id, id_origin) = split_located_id(event_id);
        Classification { event_id, id_origin, content_hash, disposition, signature, rejection }
    }

    /// Returns the document without its volatile values. Only those and batches need the tree, so
    /// any other inbox gets `None`.
    fn parse_stable_document(&self, json: &[u8]) -> Option<Value> {
        if self.volatile_pointers.is_empty() && self.id_locator.get_batch_pointer().is_none() {
            return None;
        }
        let mut document = parse_document(json)?;
        for pointer in &self.volatile_pointers {
            pointer.remove_values(&mut document);
        }
        Some(document)
    }

    /// Returns the id and the element of the event that a batch is an attempt of: the first known
    /// one, since a sender may regroup events for a retry, or else the first that satisfies `match`.
    fn select_batch_event<'a>(
        &self,
        document: &'a Value,
        is_known: impl Fn(&str) -> bool,
    ) -> Option<(LocatedId<'static>, &'a Value)> {
        let (id_pointer, origin) = self.id_locator.get_batch_pointer()?;
        let is_match = |element: &Value| {
            let mut filters =
                self.required_values.iter().filter(|(pointer, _)| pointer.has_wildcard());
            filters
                .all(|(pointer, value)| pointer.read_element_value(element).as_ref() == Some(value))
        };
        (id_pointer.list_elements(document).iter())
            .filter_map(|element| Some((id_pointer.read_element_value(element)?, element)))
            .filter(|(id, _)| is_valid_body_id(id))
            .min_by_key(|(id, element)| (!is_match(element), !is_known(id)))
            .map(|(id, element)| (LocatedId { id: id.into(), origin: origin.clone() }, element))
    }

    /// Classifies a request whose body could not be read.
    pub fn classify_incomplete_request<'a>(
        &self,
        head: &'a Parts,
        rejection: Rejection,
    ) -> Classification<'a> {
        let (event_id, id_origin) = split_located_id(self.id_locator.find_id(head, None));
        Classification {
            event_id,
            id_origin,
            content_hash: None,
            disposition: Disposition::Rejected,
            signature: SignatureCheck::Unspecified,
            rejection: Some(rejection),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::{Compression, write::GzEncoder};
    use hookproof_proto::v1::locator::Place;
    use sha2::{Digest, Sha256};

    use super::*;

    #[test]
    fn body_hash_covers_the_encoded_body_if_the_decoded_body_is_too_large() {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(&[b' '; 2000]).unwrap();
        let body = encoder.finish().unwrap();
        let http_request = http::Request::builder().header(CONTENT_ENCODING, "gzip").body(());
        let (head, ()) = http_request.unwrap().into_parts();
        let event_id = Some(v1::Locator { place: Some(Place::BodyHash(true)) });
        let mut request = v1::CreateInboxRequest { event_id, ..Default::default() };
        let classify = |request: &_| {
            Classifier::new(request, 1000).unwrap().classify_request(
                &head,
                "http",
                &body,
                SystemTime::now(),
                |_| false,
            )
        };
        let accepted = classify(&request);
        assert!(accepted.rejection.is_none());
        assert_eq!(accepted.event_id, hex::encode(Sha256::digest(&body)));

        request.r#match.insert("/type".into(), "paid".into());
        assert_eq!(classify(&request).rejection.unwrap().status, StatusCode::PAYLOAD_TOO_LARGE);
    }
}

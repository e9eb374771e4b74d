//! Where an inbox looks for the event id of a request.

use std::{
    borrow::Cow,
    sync::{Arc, LazyLock},
};

use hookproof_proto::{
    ValidationError,
    headers::{ATTEMPT, EVENT_ID, parse_name},
    signing::Scheme,
    text::quote_text,
    v1::{EventIdSource, locator::Place},
};
use http::{HeaderMap, HeaderName, request::Parts, uri::PathAndQuery};
use sha2::{Digest, Sha256};
use url::form_urlencoded;

use crate::{
    json_pointer::JsonPointer,
    record::{IdOrigin, MAX_EVENT_ID_BYTES},
};

/// Headers whose value is the same on each attempt of an event, in order of precedence.
/// `x-request-id` and `x-webhook-id` are omitted: they often identify an attempt or a subscription.
const USUAL_ID_HEADERS: [&str; 15] = [
    "x-event-id",
    "webhook-id",
    "svix-id",
    "x-github-delivery",
    "x-gitea-delivery",
    "x-shopify-webhook-id",
    "x-shopify-event-id",
    "i-twilio-idempotency-token",
    "twitch-eventsub-message-id",
    "x-amz-sns-message-id",
    "linear-delivery",
    "ce-id",
    "idempotency-key",
    "x-idempotency-key",
    "x-gitlab-event-uuid",
];
const REQUEST_HASH_BYTES: usize = 12;

static USUAL_CANDIDATES: LazyLock<Vec<Candidate>> = LazyLock::new(|| {
    USUAL_ID_HEADERS.map(|name| Candidate::from_header(HeaderName::from_static(name))).into()
});

pub enum Location {
    Header(HeaderName),
    Pointer(JsonPointer),
    /// A pointer into the object that `convert_form` builds.
    FormField(JsonPointer),
    Query(String),
    Url,
    BodyHash,
}

struct Candidate {
    location: Location,
    origin: Arc<IdOrigin>,
}

pub struct IdLocator {
    /// The inbox's `event_id`, or else the locations of its signature scheme.
    candidates: Vec<Candidate>,
    /// Whether the inbox has no `event_id`. The usual headers and the request's hash then follow
    /// `candidates`.
    is_default: bool,
}

pub struct LocatedId<'a> {
    pub id: Cow<'a, str>,
    pub origin: Arc<IdOrigin>,
}

/// Returns `None` for a missing or empty header. Invalid UTF-8 is replaced.
pub fn get_header_text<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<Cow<'a, str>> {
    let value = headers.get(name).filter(|value| !value.is_empty())?.as_bytes();
    // `from_utf8` is faster than `from_utf8_lossy` for valid input.
    Some(str::from_utf8(value).map_or_else(|_| String::from_utf8_lossy(value), Cow::Borrowed))
}

pub fn is_valid_body_id(id: &str) -> bool {
    (1..=MAX_EVENT_ID_BYTES).contains(&id.len()) && id != "null"
}

/// Replaces the query with its hash, because a query can contain a secret and ids are not masked.
fn format_url_id(target: &PathAndQuery) -> Cow<'_, str> {
    let Some(query) = target.query() else { return target.path().into() };
    let digest = Sha256::digest(query);
    format!("{}#{}", target.path(), hex::encode(&digest[..REQUEST_HASH_BYTES])).into()
}

fn require_name(field: &str, name: &str) -> Result<(), ValidationError> {
    if name.is_empty() {
        return Err(ValidationError::new(field, "has no name; give one such as \"id\""));
    }
    Ok(())
}

impl Candidate {
    fn new(location: Location, source: EventIdSource, name: &str) -> Self {
        Self { location, origin: IdOrigin::new(source, name) }
    }

    fn from_header(name: HeaderName) -> Self {
        Self::new(Location::Header(name.clone()), EventIdSource::Header, name.as_str())
    }

    fn from_pointer(field: &str, pointer: &str) -> Result<Self, ValidationError> {
        let location = Location::Pointer(JsonPointer::new(field, pointer)?);
        Ok(Self::new(location, EventIdSource::JsonPointer, pointer))
    }

    /// Returns `None` if `place` selects no location.
    fn from_proto(place: &Place) -> Result<Option<Self>, ValidationError> {
        Ok(Some(match place {
            Place::Header(name) => Self::from_header(parse_name("event_id.header", name)?),
            Place::JsonPointer(pointer) => Self::from_pointer("event_id.json_pointer", pointer)?,
            Place::FormField(field) => {
                require_name("event_id.form_field", field.split('/').next().unwrap_or_default())?;
                let pointer = JsonPointer::new("event_id.form_field", &format!("/{field}"))?;
                Self::new(Location::FormField(pointer), EventIdSource::FormField, field)
            }
            Place::Query(name) => {
                require_name("event_id.query", name)?;
                Self::new(Location::Query(name.clone()), EventIdSource::Query, name)
            }
            Place::Url(true) => Self::new(Location::Url, EventIdSource::Url, ""),
            Place::BodyHash(true) => Self::new(Location::BodyHash, EventIdSource::BodyHash, ""),
            Place::Url(false) | Place::BodyHash(false) => return Ok(None),
        }))
    }

    fn read_id<'a>(&self, head: &'a Parts, json: Option<&[u8]>) -> Option<LocatedId<'a>> {
        let id = match &self.location {
            Location::Header(name) => get_header_text(&head.headers, name)?,
            Location::Pointer(pointer) | Location::FormField(pointer) => {
                pointer.read_value(json?).filter(|id| is_valid_body_id(id))?.into()
            }
            Location::Query(name) => form_urlencoded::parse(head.uri.query()?.as_bytes())
                .find_map(|(key, id)| (key == *name && !id.is_empty()).then_some(id))?,
            Location::Url => format_url_id(head.uri.path_and_query()?),
            Location::BodyHash => return None,
        };
        (id.len() <= MAX_EVENT_ID_BYTES).then(|| LocatedId { id, origin: self.origin.clone() })
    }
}

impl IdLocator {
    pub fn new(place: Option<&Place>, scheme: Option<&Scheme>) -> Result<Self, ValidationError> {
        if let Some(candidate) = place.map(Candidate::from_proto).transpose()?.flatten() {
            return Ok(Self { candidates: vec![candidate], is_default: false });
        }
        let mut candidates = Vec::new();
        if let Some(pointer) = scheme.and_then(|scheme| scheme.id_pointer) {
            candidates.push(Candidate::from_pointer("signing", pointer)?);
        }
        if let Some(name) = scheme.and_then(|scheme| scheme.id_header.as_ref()) {
            candidates.push(Candidate::from_header(name.clone()));
            // A white-labelled Svix sends `webhook-id` instead.
            if name == "svix-id" {
                candidates.push(Candidate::from_header(HeaderName::from_static("webhook-id")));
            }
        }
        Ok(Self { candidates, is_default: true })
    }

    pub fn is_default(&self) -> bool {
        self.is_default
    }

    /// Whether an event of Hookproof's sender has the same id in the inbox as in that sender.
    pub fn keeps_sender_ids(&self) -> bool {
        self.is_default
            || matches!(self.get_first_location(), Some(Location::Header(name)) if *name == EVENT_ID)
    }

    pub fn reads_body(&self) -> bool {
        matches!(
            self.get_first_location(),
            Some(Location::Pointer(_) | Location::FormField(_) | Location::BodyHash)
        )
    }

    pub fn is_form_field(&self) -> bool {
        matches!(self.get_first_location(), Some(Location::FormField(_)))
    }

    pub fn is_url(&self) -> bool {
        matches!(self.get_first_location(), Some(Location::Url))
    }

    pub fn is_body_hash(&self) -> bool {
        matches!(self.get_first_location(), Some(Location::BodyHash))
    }

    /// Returns the id's pointer and origin, if a request is a batch of events.
    pub fn get_batch_pointer(&self) -> Option<(&JsonPointer, &Arc<IdOrigin>)> {
        let Candidate { location, origin } = self.candidates.first()?;
        match location {
            Location::Pointer(pointer) | Location::FormField(pointer) if pointer.has_wildcard() => {
                Some((pointer, origin))
            }
            _ => None,
        }
    }

    /// Finds any id but that of a batch or a hash. Without `json`, it searches only `head`.
    pub fn find_id<'a>(&self, head: &'a Parts, json: Option<&[u8]>) -> Option<LocatedId<'a>> {
        if !self.is_default {
            return self.candidates.first()?.read_id(head, json);
        }
        // Hookproof's sender sets both headers on every attempt, and reports outcomes under
        // `x-event-id`, whatever the body contains.
        let json = json.filter(|_| {
            get_header_text(&head.headers, &EVENT_ID).is_none()
                || !head.headers.contains_key(ATTEMPT)
        });
        let mut candidates = self.candidates.iter().chain(USUAL_CANDIDATES.iter());
        candidates.find_map(|candidate| candidate.read_id(head, json))
    }

    /// Derives the id of a request for which [`Self::find_id`] found none. `content` is the part
    /// of its body that is the same on each attempt. Returns `None` if the inbox requires an id.
    pub fn derive_id(&self, head: &Parts, content: &[u8]) -> Option<LocatedId<'static>> {
        static REQUEST_HASH_ORIGIN: LazyLock<Arc<IdOrigin>> =
            LazyLock::new(|| IdOrigin::new(EventIdSource::RequestHash, ""));
        if self.is_body_hash() {
            let origin = self.candidates.first()?.origin.clone();
            return Some(LocatedId { id: hex::encode(Sha256::digest(content)).into(), origin });
        }
        self.is_default.then(|| {
            // Headers are omitted, because a timestamp, a signature or a trace id differs each time.
            let target = head.uri.path_and_query().map_or("", |target| target.as_str());
            let request_line = format!("{} {target}\n", head.method);
            let digest = Sha256::new().chain_update(request_line).chain_update(content).finalize();
            let id = format!("req_{}", hex::encode(&digest[..REQUEST_HASH_BYTES]));
            LocatedId { id: id.into(), origin: REQUEST_HASH_ORIGIN.clone() }
        })
    }

    pub fn describe_missing_id(&self) -> String {
        let location = match self.get_first_location() {
            Some(Location::Header(name)) => format!("the {name} header"),
            Some(Location::Pointer(pointer)) => format!("the JSON body at {pointer}"),
            Some(Location::FormField(pointer)) => format!("the form body at {pointer}"),
            Some(Location::Query(name)) => format!("the query parameter {}", quote_text(name)),
            Some(Location::Url) => "the path and query".into(),
            Some(Location::BodyHash) | None => "the request".into(),
        };
        format!(
            "no event id of 1 to {MAX_EVENT_ID_BYTES} bytes in {location}; \
             set the inbox's event_id to where the sender puts it"
        )
    }

    pub fn get_first_location(&self) -> Option<&Location> {
        Some(&self.candidates.first()?.location)
    }
}

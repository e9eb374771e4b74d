//! An endpoint's settings, secrets and health.

use std::{mem, time::Duration};

use hookproof_proto::{
    ValidationError, headers::mask_password, masking::MASK, signing::MAX_SECRETS, text::quote_text,
    v1,
};
use url::Url;

use super::{
    delivery_config::DeliveryConfig, endpoint_health::EndpointHealth, ids::QueueId,
    time::MonotonicTime,
};

#[derive(Clone, Default, PartialEq)]
pub struct Endpoint {
    /// The settings from PutEndpoint, with defaults and secrets filled in.
    pub settings: v1::Endpoint,
    /// Rotated secrets that still sign, newest first.
    pub previous_secrets: Vec<PreviousSecret>,
    pub health: EndpointHealth,
}

#[derive(Clone, PartialEq)]
pub struct PreviousSecret {
    pub secret: String,
    pub expires_at: MonotonicTime,
}

impl Endpoint {
    pub fn compute_queue_id(&self) -> QueueId {
        QueueId::from_endpoint(&self.settings.tenant, &self.settings.id)
    }

    /// Endpoints are stored by a hash of their name, so every lookup must compare the name too.
    pub fn has_name(&self, tenant: &str, id: &str) -> bool {
        self.settings.tenant == tenant && self.settings.id == id
    }

    /// Returns the URL, the headers and the secrets that sign at `now`.
    pub fn build_config(&self, now: MonotonicTime) -> DeliveryConfig {
        let mut signing = self.settings.signing.clone().unwrap_or_default();
        let unexpired = self.previous_secrets.iter().filter(|previous| previous.expires_at > now);
        signing.secrets.extend(unexpired.map(|previous| previous.secret.clone()));
        signing.secrets.truncate(MAX_SECRETS);
        DeliveryConfig {
            url: self.settings.url.clone(),
            headers: self.settings.headers.clone(),
            policy: None,
            signing: Some(signing),
        }
    }

    /// Returns the settings without passwords, header values or secrets.
    pub fn to_redacted_settings(&self) -> v1::Endpoint {
        let mut settings = self.settings.clone();
        settings.url = mask_password(&settings.url);
        for value in settings.headers.values_mut() {
            *value = MASK.into();
        }
        if let Some(signing) = &mut settings.signing {
            signing.secrets.clear();
        }
        settings
    }

    /// Copies from `stored` the values that a client cannot read, and so cannot put back. A
    /// password or header value is copied only if it would go to the same destination.
    pub fn inherit_hidden_values(&mut self, stored: &Self) {
        let (new, old) = (&mut self.settings, &stored.settings);
        if is_same_destination(new, old) {
            if let Some(url) = unmask_url(&new.url, &old.url) {
                new.url = url;
            }
            for (name, value) in new.headers.iter_mut().filter(|(_, value)| *value == MASK) {
                if let Some(old_value) = find_header(old, name) {
                    old_value.clone_into(value);
                }
            }
        }
        let old_signing = old.signing.clone().unwrap_or_default();
        let signing = new.signing.get_or_insert_with(|| old_signing.clone());
        if signing.secrets.is_empty() || signing.secrets == old_signing.secrets {
            signing.secrets = old_signing.secrets;
            self.previous_secrets.clone_from(&stored.previous_secrets);
        }
        if new.url == old.url && !old.disabled {
            self.health.clone_from(&stored.health);
        }
        if new.rate_limit != old.rate_limit {
            self.health.next_permit_at = None;
        }
    }

    /// Fails if a mask remains for which no stored value exists.
    pub fn reject_masks(&self) -> Result<(), ValidationError> {
        let build_error = |field, subject: &str| {
            let problem = format!(
                "{subject} is the mask {MASK}; give the real one, because a stored value is kept \
                 only for the same scheme, host, port and Host header"
            );
            ValidationError::new(field, problem)
        };
        if let Some((name, _)) = self.settings.headers.iter().find(|(_, value)| *value == MASK) {
            let subject = format!("the value of {}", quote_text(name));
            return Err(build_error("endpoint.headers", &subject));
        }
        if Url::parse(&self.settings.url).is_ok_and(|url| url.password() == Some(MASK)) {
            return Err(build_error("endpoint.url", "its password"));
        }
        Ok(())
    }

    /// Makes `secret` the current one. The secrets that it replaces sign for `overlap` more.
    pub fn rotate_secret(&mut self, secret: &str, now: MonotonicTime, overlap: Duration) {
        let expires_at = now + overlap;
        // A short overlap is how a leaked secret is revoked, so it shortens earlier overlaps too.
        for previous in &mut self.previous_secrets {
            previous.expires_at = previous.expires_at.min(expires_at);
        }
        let secrets = &mut self.settings.signing.get_or_insert_default().secrets;
        let replaced = mem::replace(secrets, vec![secret.to_owned()]);
        let replaced = replaced.into_iter().map(|secret| PreviousSecret { secret, expires_at });
        self.previous_secrets.splice(..0, replaced);
        self.previous_secrets.retain(|old| old.expires_at > now && old.secret != secret);
        self.previous_secrets.truncate(MAX_SECRETS - 1);
    }
}

/// Whether requests with `new` reach the same server as with `old`. Behind a shared proxy or CDN,
/// the Host header selects the server.
fn is_same_destination(new: &v1::Endpoint, old: &v1::Endpoint) -> bool {
    let parse_origin = |settings: &v1::Endpoint| Some(Url::parse(&settings.url).ok()?.origin());
    let new_host = find_header(new, "host");
    parse_origin(new).is_some_and(|origin| Some(origin) == parse_origin(old))
        && (new_host == Some(MASK) || new_host == find_header(old, "host"))
}

fn find_header<'a>(settings: &'a v1::Endpoint, name: &str) -> Option<&'a str> {
    let (_, value) = settings.headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
    Some(value)
}

/// Returns `new_url` with the password of `stored_url` in place of the mask, where that applies.
fn unmask_url(new_url: &str, stored_url: &str) -> Option<String> {
    if new_url == mask_password(stored_url) {
        return Some(stored_url.to_owned());
    }
    let (mut url, stored) = (Url::parse(new_url).ok()?, Url::parse(stored_url).ok()?);
    if url.password() != Some(MASK) || url.username() != stored.username() {
        return None;
    }
    url.set_password(Some(stored.password()?)).ok()?;
    Some(url.into())
}

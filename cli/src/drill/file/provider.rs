//! The `[provider]` table, whose defaults are the profile of the file's scheme.

use std::{collections::BTreeMap, time::Duration};

use hookproof_proto::{headers, v1};

use super::{
    fields::{read_headers, require_positive, validate_header_names},
    ids::Ids,
    status_set::StatusSet,
    template::Template,
};
use crate::{
    config::file::{FromToml, Table, Value},
    drill::profile::{Profile, Redelivery},
};

const FORM_CONTENT_TYPE: &str = "application/x-www-form-urlencoded";
const RETRY_NUMBER_PLACEHOLDER: &str = "{{retry_number}}";

pub struct Provider {
    pub rules: DeliveryRules,
    /// The longest time from an event's first delivery to a redelivery, if it is known.
    pub retry_horizon: Option<Duration>,
    /// Replaces the scheme's pointer to the event id in the body.
    pub event_id_pointer: Option<String>,
    /// The letter case of header names. The first match applies.
    header_names: Vec<String>,
    /// The keys of both maps are in lower case.
    headers: BTreeMap<String, Template>,
    redelivery_headers: BTreeMap<String, Template>,
    content_type: &'static str,
}

/// How the provider interprets a response.
#[derive(Clone)]
pub struct DeliveryRules {
    pub success: StatusSet,
    pub redelivery: Redelivery,
    pub no_retry_statuses: StatusSet,
    pub no_retry_header: Option<String>,
}

impl From<&Profile> for DeliveryRules {
    fn from(profile: &Profile) -> Self {
        let no_retry_statuses = profile.no_retry_status.map(|status| (status..=status).into());
        Self {
            success: profile.success.clone().into(),
            redelivery: profile.redelivery,
            no_retry_statuses: no_retry_statuses.unwrap_or_default(),
            no_retry_header: profile.no_retry_header.map(String::from),
        }
    }
}

impl Provider {
    pub(super) fn from_profile(profile: &Profile) -> Self {
        let parse_headers = |headers: &[(&str, &str)]| {
            let parse = |text| Template::parse(text).expect("each profile's headers are valid");
            headers.iter().map(|(name, value)| (name.to_lowercase(), parse(value))).collect()
        };
        let other_names = profile.headers.iter().chain(profile.redelivery_headers);
        let header_names = other_names.map(|(name, _)| name).chain(profile.header_names);
        Self {
            rules: profile.into(),
            retry_horizon: profile.retry_horizon,
            event_id_pointer: None,
            header_names: header_names.copied().map(String::from).collect(),
            headers: parse_headers(profile.headers),
            redelivery_headers: parse_headers(profile.redelivery_headers),
            content_type: profile.content_type,
        }
    }

    pub(super) fn read_overrides(&mut self, table: &mut Table<'_>) {
        let rules = &mut self.rules;
        if let Some(success) = table.get_value("success") {
            rules.success = success;
        }
        rules.redelivery = table.get_value("redeliver").unwrap_or(rules.redelivery);
        if let Some(statuses) = table.get_value("no_retry_status") {
            rules.no_retry_statuses = statuses;
        }
        if let Some(name) = table.get_value::<String>("no_retry_header") {
            rules.no_retry_header = Some(name);
        }
        let default_horizon = self.retry_horizon.filter(|_| rules.redelivery != Redelivery::Never);
        self.retry_horizon =
            table.convert_value("retry_horizon", require_positive).or(default_horizon);
        self.event_id_pointer = table.convert_value("event_id", |pointer: String| {
            if pointer.starts_with('/') { Ok(pointer) } else { Err("must be a JSON pointer") }
        });
        self.headers.extend(read_headers(table, "headers"));
        if let Some(content_type) = table.convert_value("content_type", parse_content_type) {
            self.headers.insert("content-type".into(), content_type);
        }
        if table.has_key("redelivery_headers") {
            self.redelivery_headers.clear();
        }
        self.redelivery_headers.extend(read_headers(table, "redelivery_headers"));
        let names = table.convert_value("header_names", validate_header_names);
        self.header_names.splice(..0, names.unwrap_or_default());
    }

    /// Returns the provider's headers, with the content type.
    pub(super) fn build_default_headers(&self, is_form: bool) -> BTreeMap<String, Template> {
        let content_type = if is_form { FORM_CONTENT_TYPE } else { self.content_type };
        let mut headers = BTreeMap::from([("content-type".into(), content_type.into())]);
        headers.extend(self.headers.clone());
        headers
    }

    /// Returns `shot` as the provider sends it. `retry_number` is 0 for a first delivery.
    pub fn finish_shot(&self, shot: &v1::Shot, retry_number: u32, ids: &Ids) -> v1::Shot {
        let mut shot = shot.clone();
        for (name, value) in self.redelivery_headers.iter().filter(|_| retry_number > 0) {
            let value =
                value.render(ids).replace(RETRY_NUMBER_PLACEHOLDER, &retry_number.to_string());
            shot.set_headers.entry(name.clone()).or_insert(value);
        }
        // A shot that has `header_names` tests another letter case.
        if shot.header_names.is_empty() {
            for name in &self.header_names {
                if let Some(value) = shot.set_headers.remove(&name.to_lowercase()) {
                    shot.set_headers.entry(name.clone()).or_insert(value);
                }
            }
            shot.header_names.clone_from(&self.header_names);
        }
        shot
    }
}

fn parse_content_type(text: String) -> Result<Template, String> {
    headers::parse("content_type", &[("content-type".into(), text.clone())].into())
        .map_err(|error| error.problem)?;
    Ok(text.as_str().into())
}

impl FromToml for Redelivery {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        match value.as_str().unwrap_or_default().trim().to_ascii_lowercase().as_str() {
            "never" => Ok(Self::Never),
            "transient" => Ok(Self::TransientFailure),
            "any" => Ok(Self::AnyFailure),
            _ => Err(r#"must be "any", "transient" or "never""#.into()),
        }
    }
}

//! Text with placeholders, such as `{{event_id}}`, and references to environment variables.

use std::time::{Duration, UNIX_EPOCH};

use hookproof_proto::text::quote_text;

use super::ids::Ids;
use crate::config::{
    file::{FromToml, Value},
    variables::{parse_variable_name, read_env_secret},
};

const PLACEHOLDERS: [(&str, Segment); 6] = [
    ("event_id", Segment::EventId),
    ("object_id", Segment::ObjectId),
    ("event_number", Segment::EventNumber),
    ("object_number", Segment::ObjectNumber),
    ("now", Segment::Now),
    ("now_iso", Segment::NowIso),
];

#[derive(Debug, Clone, PartialEq)]
enum Segment {
    Text(String),
    /// The value of an environment variable.
    Variable(String),
    EventId,
    ObjectId,
    EventNumber,
    ObjectNumber,
    Now,
    NowIso,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Template {
    segments: Vec<Segment>,
    /// Added to the object's creation time in `{{now}}`: the number of earlier events.
    offset_seconds: u64,
}

impl Template {
    /// Text in double braces is literal, unless it is a placeholder or one edit away from one.
    pub fn parse(text: &str) -> Result<Self, String> {
        Self::parse_segments(text, |name| read_env_secret(name).map(Segment::Variable))
    }

    /// For the text of another file, which may come from a third party and so must not read the
    /// environment.
    pub fn parse_without_variables(text: &str) -> Result<Self, String> {
        Self::parse_segments(text, |_| {
            Err("has {{env:…}}, which only the drill file itself may use; put the text in body"
                .into())
        })
    }

    fn parse_segments(
        text: &str,
        read_variable: impl Fn(&str) -> Result<Segment, String>,
    ) -> Result<Self, String> {
        let mut pieces = text.split("{{");
        let mut segments = vec![Segment::Text(pieces.next().unwrap_or_default().into())];
        for piece in pieces {
            let (name, rest) = piece.split_once("}}").unwrap_or_default();
            let segment = if let Some(variable_name) = parse_variable_name(name) {
                Some(read_variable(variable_name)?)
            } else if let Some(literal) = name.strip_prefix("literal:") {
                Some(Segment::Text(["{{", literal, "}}"].concat()))
            } else {
                parse_placeholder(name)?
            };
            match segment {
                Some(segment) => segments.extend([segment, Segment::Text(rest.into())]),
                None => segments.push(Segment::Text(["{{", piece].concat())),
            }
        }
        Ok(Self { segments, offset_seconds: 0 })
    }

    pub fn set_time_offset(&mut self, earlier_event_count: usize) {
        self.offset_seconds = earlier_event_count as u64;
    }

    pub fn render(&self, ids: &Ids) -> String {
        let seconds = ids.created_at + self.offset_seconds;
        let mut text = String::new();
        for segment in &self.segments {
            match segment {
                Segment::Text(value) | Segment::Variable(value) => text += value,
                Segment::EventId => text += &ids.event,
                Segment::ObjectId => text += &ids.object,
                Segment::EventNumber => text += ids.get_event_number(),
                Segment::ObjectNumber => text += ids.get_object_number(),
                Segment::Now => text += &seconds.to_string(),
                Segment::NowIso => {
                    let time = UNIX_EPOCH + Duration::from_secs(seconds);
                    text += &humantime::format_rfc3339_seconds(time).to_string();
                }
            }
        }
        text
    }

    /// Renders with constant ids, for validating the syntax of the result.
    pub fn render_sample(&self) -> String {
        self.render(&Ids::from_seed(0))
    }

    /// Renders with other ids than `render_sample`, for finding the parts that depend on an id.
    pub fn render_alternate_sample(&self) -> String {
        self.render(&Ids::from_seed(1))
    }

    pub fn has_event_id(&self) -> bool {
        self.segments
            .iter()
            .any(|segment| matches!(segment, Segment::EventId | Segment::EventNumber))
    }

    pub fn has_object_id(&self) -> bool {
        let is_object_id = |segment| matches!(segment, &Segment::ObjectId | &Segment::ObjectNumber);
        self.segments.iter().any(is_object_id)
    }

    pub fn has_time(&self) -> bool {
        self.segments.iter().any(|segment| matches!(segment, Segment::Now | Segment::NowIso))
    }

    pub fn has_variable(&self) -> bool {
        self.segments.iter().any(|segment| matches!(segment, Segment::Variable(_)))
    }

    /// Whether this is a JSON string that contains only one numeric placeholder.
    pub fn is_quoted_number(&self) -> bool {
        matches!(
            &self.segments[..],
            [
                Segment::Text(before),
                Segment::EventNumber | Segment::ObjectNumber | Segment::Now,
                Segment::Text(after),
            ] if before == "\"" && after == "\""
        )
    }

    /// Replaces `old_origin` if this URL starts with it.
    pub fn replace_origin(&mut self, old_origin: &str, new_origin: &str) {
        let mut prefix = String::new();
        let mut segment_count = 0;
        for segment in &self.segments {
            let (Segment::Text(text) | Segment::Variable(text)) = segment else { break };
            prefix += text;
            segment_count += 1;
        }
        if let Some(rest) = prefix.strip_prefix(old_origin)
            && (rest.is_empty() || rest.starts_with(['/', '?']))
        {
            self.segments.splice(..segment_count, [Segment::Text([new_origin, rest].concat())]);
        }
    }
}

/// Returns `None` if `name` belongs to the payload.
fn parse_placeholder(name: &str) -> Result<Option<Segment>, String> {
    let normalize_name = |name: &str| name.trim().to_ascii_lowercase().replace(['_', '-'], "");
    let normalized = normalize_name(name);
    // Template languages write `event.id`, which is thus no misspelling.
    if !normalized.chars().all(char::is_alphabetic) {
        return Ok(None);
    }
    for (known_name, segment) in PLACEHOLDERS {
        match strsim::osa_distance(&normalized, &normalize_name(known_name)) {
            0 => return Ok(Some(segment)),
            1 if !matches!(segment, Segment::Now | Segment::NowIso) => {
                return Err(format!(
                    "{} is not a placeholder; use {{{{{known_name}}}}}, or send the text itself \
                     with {{{{literal:{name}}}}}",
                    quote_text(name)
                ));
            }
            _ => {}
        }
    }
    Ok(None)
}

/// The text is literal.
impl From<&str> for Template {
    fn from(text: &str) -> Self {
        Self { segments: vec![Segment::Text(text.into())], offset_seconds: 0 }
    }
}

impl FromToml for Template {
    fn from_toml(value: &Value<'_>) -> Result<Self, String> {
        Self::parse(&String::from_toml(value)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render_text(text: &str) -> Result<String, String> {
        let ids = Ids { object: "O".into(), event: "E".into(), created_at: 60 };
        Ok(Template::parse(text)?.render(&ids))
    }

    #[test]
    fn placeholders_are_replaced_in_any_spelling() {
        assert_eq!(render_text("{{event_id}} {{ Object-ID }} {{objectId}}").unwrap(), "E O O");
        assert_eq!(render_text("{{now}} {{now_iso}}").unwrap(), "60 1970-01-01T00:01:00Z");
    }

    #[test]
    fn other_braces_are_part_of_the_payload() {
        let body = r#"{"a":{"b":"Hi {{name}}, {{ order_id }} ${{ github.run_id }} {{"}}"#;
        assert_eq!(render_text(body).unwrap(), body);
        assert_eq!(render_text("{{literal: now }}").unwrap(), "{{ now }}");
    }

    #[test]
    fn a_misspelt_id_is_rejected() {
        assert!(
            render_text("{{objet_id}}").unwrap_err().contains("\"objet_id\" is not a placeholder")
        );
    }
}

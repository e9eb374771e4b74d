//! The ids of one object and its events, in the forms that a database stores.

use crate::drill::file::extract_number;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum IdKind {
    Event,
    Object,
}

/// From the longest to the shortest, since the number is a suffix of the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum IdForm {
    Uuid,
    Hex,
    Number,
}

#[derive(Debug, Clone, Default)]
pub struct ObjectIds {
    /// The text of each id in each form.
    entries: Vec<(IdKind, IdForm, String)>,
    /// The UUIDs and numbers, as the wire protocol's binary format has them.
    binary_forms: Vec<Vec<u8>>,
}

impl ObjectIds {
    /// Omits an id that a case has set, since every object of that case has it.
    pub fn new<'a>(object_id: &'a str, event_ids: impl IntoIterator<Item = &'a str>) -> Self {
        let mut result = Self::default();
        let event_ids = event_ids.into_iter().map(|id| (IdKind::Event, id));
        for (kind, id) in event_ids.chain([(IdKind::Object, object_id)]) {
            let (32, Ok(bits), Ok(number)) =
                (id.len(), u128::from_str_radix(id, 16), extract_number(id).parse::<u32>())
            else {
                continue;
            };
            let uuid = [&id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]].join("-");
            result.entries.push((kind, IdForm::Uuid, uuid));
            result.entries.push((kind, IdForm::Hex, id.into()));
            result.entries.push((kind, IdForm::Number, number.to_string()));
            result.binary_forms.extend([bits.to_be_bytes().into(), number.to_be_bytes().into()]);
        }
        result.entries.sort_by_key(|(_, form, _)| *form);
        result
    }

    pub fn iter_texts(&self, kind: IdKind, form: IdForm) -> impl Iterator<Item = &str> {
        let entries = self.entries.iter().filter(move |entry| (entry.0, entry.1) == (kind, form));
        entries.map(|(_, _, text)| text.as_str())
    }

    /// Each other form ends in the number, so a text has an id only if it has one of these.
    pub fn iter_numbers(&self) -> impl Iterator<Item = &str> {
        let entries = self.entries.iter().filter(|(_, form, _)| *form == IdForm::Number);
        entries.map(|(_, _, text)| text.as_str())
    }

    /// Returns an id that `text` contains, in its longest form.
    pub fn find_id(&self, text: &str) -> Option<(IdKind, IdForm, &str)> {
        let (kind, form, id) = self.entries.iter().find(|(_, _, id)| text.contains(id.as_str()))?;
        Some((*kind, *form, id))
    }

    pub fn occurs_in(&self, bytes: &[u8]) -> bool {
        let binary_forms = self.binary_forms.iter().map(Vec::as_slice);
        (self.iter_numbers().map(str::as_bytes).chain(binary_forms))
            .any(|id| memchr::memmem::find(bytes, id).is_some())
    }

    /// Replaces each id with `<object>` or `<event>`.
    pub fn replace_ids(&self, text: &str) -> String {
        self.entries.iter().fold(text.into(), |text, (kind, _, id)| match kind {
            _ if !text.contains(id.as_str()) => text,
            IdKind::Object => text.replace(id.as_str(), "<object>"),
            IdKind::Event => text.replace(id.as_str(), "<event>"),
        })
    }
}

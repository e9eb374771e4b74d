//! Replaces the secrets of one contract or drill file in text that a report shows.

use std::{
    cmp::Reverse,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use hookproof_proto::masking::MASK;

use super::secret_forms::{MIN_UNDELIMITED_BYTES, list_secret_forms};

/// Clones share their rules, because a command can be parsed before the `[signing]` table.
#[derive(Debug, Clone, Default)]
pub struct SecretMasker(Arc<Mutex<Vec<Rule>>>);

#[derive(Debug)]
struct Rule {
    text: String,
    replacement: String,
    /// Whether `text` is also replaced in Hookproof's own sentences. A word such as `secret` is not.
    applies_to_messages: bool,
}

impl SecretMasker {
    /// Masks `secrets` in every form that a program may print.
    pub fn add_secrets(&self, secrets: &[String]) {
        let forms = secrets.iter().flat_map(|secret| list_secret_forms(secret));
        self.add_rules(forms.map(|form| Rule {
            applies_to_messages: form.text.len() >= MIN_UNDELIMITED_BYTES,
            text: form.text,
            replacement: MASK.into(),
        }));
    }

    /// Replaces every form of the value of the environment variable `name` with its reference.
    pub fn add_variable(&self, name: &str, value: &str) {
        self.add_rules(list_secret_forms(value).into_iter().map(|form| Rule {
            text: form.text,
            replacement: format!("{{{{env:{name}}}}}"),
            applies_to_messages: true,
        }));
    }

    /// Masks the `path` of a URL, except in messages, where it may be part of a JSON pointer.
    pub fn add_url_path(&self, path: &str) {
        let text = path.into();
        self.add_rules([Rule { text, replacement: MASK.into(), applies_to_messages: false }]);
    }

    /// Masks text that another program produced.
    pub fn mask_text(&self, text: &str) -> String {
        self.lock_rules().iter().fold(text.into(), apply_rule)
    }

    /// Masks a message of Hookproof's own, which may quote values.
    pub fn mask_message(&self, message: &str) -> String {
        let rules = self.lock_rules();
        rules.iter().filter(|rule| rule.applies_to_messages).fold(message.into(), apply_rule)
    }

    /// Bytes that contain no secret are returned unchanged, even if they are not UTF-8.
    pub fn mask_bytes(&self, bytes: &[u8]) -> Vec<u8> {
        let text = String::from_utf8_lossy(bytes);
        let masked_text = self.mask_text(&text);
        if masked_text == text { bytes.into() } else { masked_text.into() }
    }

    /// Returns `prefix`, the start of a longer text, without a secret's first bytes at its end.
    pub fn trim_partial_secret<'a>(&self, prefix: &'a [u8]) -> &'a [u8] {
        let count_secret_bytes = |rule: &Rule| {
            (1..rule.text.len()).rfind(|length| prefix.ends_with(&rule.text.as_bytes()[..*length]))
        };
        let length = self.lock_rules().iter().filter_map(count_secret_bytes).max();
        &prefix[..prefix.len() - length.unwrap_or_default()]
    }

    /// Returns the length in bytes of the longest text that is masked.
    pub fn get_max_length(&self) -> usize {
        self.lock_rules().first().map_or(0, |rule| rule.text.len())
    }

    /// Returns `index`, or the start of the secret in `text` that `index` is inside.
    pub fn floor_secret_boundary(&self, text: &str, mut index: usize) -> usize {
        for rule in self.lock_rules().iter() {
            for (start, secret) in text.match_indices(&rule.text) {
                if (start..start + secret.len()).contains(&index) {
                    index = start;
                }
            }
        }
        index
    }

    fn add_rules(&self, new_rules: impl IntoIterator<Item = Rule>) {
        let mut rules = self.lock_rules();
        for rule in new_rules {
            match rules.iter_mut().find(|existing| existing.text == rule.text) {
                Some(existing) => existing.applies_to_messages |= rule.applies_to_messages,
                None => rules.push(rule),
            }
        }
        // One secret may contain another, so the longest is masked first.
        rules.sort_by_key(|rule| Reverse(rule.text.len()));
    }

    fn lock_rules(&self) -> MutexGuard<'_, Vec<Rule>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn apply_rule(text: String, rule: &Rule) -> String {
    if text.contains(&rule.text) { text.replace(&rule.text, &rule.replacement) } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_secret_and_a_path_are_masked_except_in_messages() {
        let masker = SecretMasker::default();
        masker.add_secrets(&["secret".into(), "secret-of-the-file".into()]);
        masker.add_url_path("/payments");
        masker.add_variable("TOKEN", "a\"b/c d");
        let text = r#"secret secret-of-the-file /payments "a\"b/c d""#;
        assert_eq!(masker.mask_text(text), r#"*** *** *** "{{env:TOKEN}}""#);
        assert_eq!(masker.mask_message(text), r#"secret *** /payments "{{env:TOKEN}}""#);
        assert_eq!(masker.mask_bytes(b"\xff"), b"\xff");
        assert_eq!(masker.trim_partial_secret(b"cut at secret-of-th"), b"cut at ");
        assert_eq!(masker.trim_partial_secret(b"cut!"), b"cut!");
    }
}

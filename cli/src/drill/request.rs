//! A request to the receiver, and its variants.

use hookproof_proto::v1;

#[derive(Clone)]
pub struct Request {
    /// Names the request in reports.
    pub label: String,
    pub shot: v1::Shot,
    /// A scheme that supports several signatures sends one for each secret.
    pub secrets: Vec<String>,
    /// How many deliveries of the event precede this one.
    pub retry_number: u32,
    /// Appended to the query of the URL.
    pub query: Option<String>,
}

impl Request {
    /// Returns a copy with `suffix`, such as "again", appended to its label.
    #[must_use]
    pub fn with_label_suffix(&self, suffix: impl AsRef<str>) -> Self {
        Self { label: format!("{} {}", self.label, suffix.as_ref()), ..self.clone() }
    }

    /// Returns a copy that `mutate` has changed. `description` is appended to its label.
    #[must_use]
    pub fn with_mutation(
        &self,
        description: impl AsRef<str>,
        mutate: impl FnOnce(&mut v1::Shot),
    ) -> Self {
        let mut request = self.with_label_suffix(description);
        mutate(&mut request.shot);
        request
    }

    /// Returns a copy that is signed with `secrets`, which `description` names in its label.
    #[must_use]
    pub fn with_secrets(&self, description: impl AsRef<str>, secrets: &[&str]) -> Self {
        let mut request = self.with_label_suffix(format!("signed with {}", description.as_ref()));
        request.secrets = secrets.iter().copied().map(String::from).collect();
        request
    }

    /// Signs the request one second in the past, so that its duplicate has a later timestamp and
    /// another signature, as a provider's redelivery has. A future timestamp could be rejected.
    #[must_use]
    pub fn into_backdated(mut self) -> Self {
        self.shot.timestamp_offset.get_or_insert_default().seconds = -1;
        self
    }

    #[must_use]
    pub fn to_duplicate(&self) -> Self {
        self.to_redelivery("again")
    }

    /// Returns the next delivery of the same event, with `suffix` appended to its label.
    #[must_use]
    pub fn to_redelivery(&self, suffix: &str) -> Self {
        let request = self.with_mutation(suffix, |shot| shot.timestamp_offset = None);
        Self { retry_number: self.retry_number + 1, ..request }
    }
}

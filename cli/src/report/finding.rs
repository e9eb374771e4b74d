//! Why a check failed or warned.

use crate::process::masker::SecretMasker;

#[derive(Debug, Clone, Default)]
pub struct Finding {
    pub expected: String,
    pub observed: String,
    /// The usual fix. `None` if no cause is likelier than others.
    pub advice: Option<&'static str>,
    /// The object on which a drill performed `steps`.
    pub object_id: String,
    pub steps: Vec<String>,
    pub statements: Option<StatementTrace>,
    /// The status and the start of the body of the last response, on one line.
    pub last_response: Option<String>,
}

/// The SQL statements of one or two requests, in order of completion.
#[derive(Debug, Clone, Default)]
pub struct StatementTrace {
    pub request_labels: Vec<String>,
    pub rows: Vec<StatementRow>,
    /// How many statements before `rows` are omitted.
    pub earlier_count: usize,
    /// How many statements after `rows` are omitted.
    pub later_count: usize,
}

#[derive(Debug, Clone)]
pub struct StatementRow {
    /// An index into `StatementTrace::request_labels`.
    pub request_index: usize,
    pub text: String,
    /// Whether the drill injected its fault at this statement.
    pub is_fault: bool,
}

impl Finding {
    pub fn new(expected: impl Into<String>, observed: impl Into<String>) -> Self {
        Self { expected: expected.into(), observed: observed.into(), ..Self::default() }
    }

    pub(super) fn mask_secrets(&mut self, masker: &SecretMasker) {
        let mut texts = vec![&mut self.expected, &mut self.observed];
        texts.extend(self.steps.iter_mut().chain(&mut self.last_response));
        if let Some(trace) = &mut self.statements {
            texts.extend(&mut trace.request_labels);
            texts.extend(trace.rows.iter_mut().map(|row| &mut row.text));
        }
        for text in texts {
            *text = masker.mask_message(text);
        }
    }
}

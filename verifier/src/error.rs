//! The errors of API calls and page requests. `api::status` maps them to gRPC codes and reasons.

use hookproof_proto::{
    ValidationError,
    text::{format_count, quote_text},
};

const MAX_LISTED_SPAN_NAMES: usize = 20;

#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error(transparent)]
    Validation(#[from] ValidationError),

    #[error(
        "the inbox {} already exists; delete it, or leave name empty to generate one",
        quote_text(.name)
    )]
    InboxExists { name: String },
    #[error("there is no inbox {}; create it with CreateInbox", quote_text(.name))]
    InboxNotFound { name: String },
    #[error("the inbox {} was deleted", quote_text(.name))]
    InboxDeleted { name: String },
    #[error(
        "{field}: {} belongs to another inbox, or to an earlier one of this name; leave it empty \
         to read from the start",
        quote_text(.cursor)
    )]
    ForeignCursor { field: &'static str, cursor: String },

    #[error(
        "the records of event {} were evicted; to retain more, raise --max-memory",
        quote_text(.event_id)
    )]
    EventEvicted { event_id: String },
    #[error(
        "the oldest records of this inbox were evicted: request one event, or continue after the \
         cursor {oldest_cursor}; to retain more, raise --max-memory"
    )]
    LogEvicted { oldest_cursor: String },
    #[error(
        "the outcome of event {} is lost: the followed sender removed it while the verifier was \
         disconnected, its store was restored or replaced, or the run ended before this inbox \
         was created; continue after the cursor {resume_cursor}",
        quote_text(.event_id)
    )]
    OutcomeLost { event_id: String, resume_cursor: String },
    #[error(
        "outcomes may be missing: the followed sender removed events that the verifier had not \
         read, or its store was restored or replaced; continue after the cursor {resume_cursor}"
    )]
    SenderGap { resume_cursor: String },
    #[error(
        "inboxes and scripts fill their share of the {memory_limit} bytes of memory; delete \
         inboxes, or raise the limit with --max-memory"
    )]
    SetupMemoryExhausted { memory_limit: usize },

    #[error(
        "cannot ask the followed sender for its deliveries: it requires a token; set \
         --sender-token-file"
    )]
    SenderUnauthenticated,
    #[error("cannot ask the followed sender for its deliveries: {cause}")]
    SenderUnavailable { cause: String },
    #[error("this verifier follows no sender, so it knows no deliveries; start it with --sender")]
    NoFollowedSender,

    #[error(
        "no trace is known for {}; its spans may be in transit, unsampled or evicted, or may be \
         exported elsewhere: `hookproof up` sends here those of its daemons and of its command",
        quote_text(.id)
    )]
    TraceNotFound { id: String },
    #[error(
        "the trace of {} still lacks {}; it has {}: {}",
        quote_text(.id),
        format_span_names(.missing_names),
        format_count(.present_names.len(), "span"),
        format_span_names(.present_names)
    )]
    SpansMissing { id: String, missing_names: Vec<String>, present_names: Vec<String> },

    #[error("the verifier is shutting down")]
    ShuttingDown,
}

fn format_span_names(names: &[String]) -> String {
    let quoted = names.iter().take(MAX_LISTED_SPAN_NAMES).map(|name| quote_text(name));
    quoted.collect::<Vec<_>>().join(", ")
}

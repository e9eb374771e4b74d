//! LISTEN and NOTIFY, which wake a sender's subscribers when another sender commits.

use crate::{
    domain::ids::OwnerId,
    notify::{Notifier, Topic},
    store::changes::Changes,
};

pub const LISTEN: &str = "LISTEN hookproof";
/// A notification holds 8,000 bytes. With more topics than this it lists none, which wakes all.
const MAX_TOPICS: usize = 400;

/// Formats the committing `owner` and then the topics, in hexadecimal and separated by spaces.
pub fn format_notification(changes: &Changes, owner: OwnerId) -> String {
    let topics: Vec<_> = changes.list_topics().take(MAX_TOPICS + 1).collect();
    let mut payload = format!("{:x}", owner.0);
    if topics.len() <= MAX_TOPICS {
        payload.extend(topics.iter().map(|topic| format!(" {:x}", topic.0)));
    }
    payload
}

/// Wakes the subscribers of the topics in `payload`, unless `owner` sent it.
pub fn handle_notification(payload: &str, owner: OwnerId, notifier: &Notifier) {
    let mut numbers =
        payload.split(' ').filter_map(|number| u64::from_str_radix(number, 16).ok()).peekable();
    if numbers.next() == Some(owner.0) {
        return;
    }
    if numbers.peek().is_some() {
        notifier.notify_topics(numbers.map(Topic));
    } else {
        notifier.notify_all();
    }
}

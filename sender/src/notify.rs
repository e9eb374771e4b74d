//! Wakes the readers of the log. Notifications carry no events, so a slow reader uses no memory.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::domain::ids::{DeduplicationKey, DeliveryId, Scope};

/// The events of one delivery, of one event id, or of the whole log. A collision between topics
/// causes only a spurious wakeup.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Topic(pub u64);

impl Topic {
    pub const ANY: Self = Self(0);

    pub fn from_delivery(id: DeliveryId) -> Self {
        Self(id.0)
    }

    pub fn from_delivery_name(name: &str) -> Option<Self> {
        DeliveryId::from_name(name).map(Self::from_delivery)
    }

    pub fn from_event_id(event_id: &str) -> Self {
        Self::from_deduplication_key(DeduplicationKey::new(event_id, Scope::default()))
    }

    /// Returns the topic of the key's event id, which is the same in every scope.
    pub fn from_deduplication_key(key: DeduplicationKey) -> Self {
        Self(key.to_event_range().end().0)
    }
}

#[derive(Clone, Default)]
pub struct Notifier(Arc<Mutex<HashMap<Topic, Vec<Arc<Notify>>>>>);

/// Retains a notification that arrives while its owner is not waiting.
pub struct Subscription {
    notifier: Notifier,
    topics: Vec<Topic>,
    notify: Arc<Notify>,
}

impl Notifier {
    pub fn subscribe_to(&self, topics: Vec<Topic>) -> Subscription {
        let notify = Arc::new(Notify::new());
        let mut subscribers = self.0.lock();
        for topic in &topics {
            subscribers.entry(*topic).or_default().push(notify.clone());
        }
        Subscription { notifier: self.clone(), topics, notify }
    }

    pub fn notify_topics(&self, topics: impl Iterator<Item = Topic>) {
        let subscribers = self.0.lock();
        if subscribers.is_empty() {
            return;
        }
        for subscriber in topics.filter_map(|topic| subscribers.get(&topic)).flatten() {
            subscriber.notify_one();
        }
    }

    pub fn notify_all(&self) {
        for subscriber in self.0.lock().values().flatten() {
            subscriber.notify_one();
        }
    }
}

impl Subscription {
    pub async fn wait_for_notification(&self) {
        self.notify.notified().await;
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut subscribers = self.notifier.0.lock();
        for topic in &self.topics {
            let Some(topic_subscribers) = subscribers.get_mut(topic) else { continue };
            topic_subscribers.retain(|notify| !Arc::ptr_eq(notify, &self.notify));
            if topic_subscribers.is_empty() {
                subscribers.remove(topic);
            }
        }
    }
}

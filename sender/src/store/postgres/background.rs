//! A sender's second connection, which no query of the store can delay. It receives the other
//! senders' notifications, and carries the heartbeat.

use std::{future::poll_fn, time::Duration};

use tokio_postgres::AsyncMessage;

use super::{
    config::PostgresConfig,
    heartbeat::{SharedActivity, run_heartbeat},
    notifications::{LISTEN, handle_notification},
};
use crate::{domain::ids::OwnerId, notify::Notifier, store::error::Result};

const RECONNECT_DELAY: Duration = Duration::from_millis(250);

pub struct BackgroundConnection {
    pub(super) config: PostgresConfig,
    /// Its commits are ignored, because it notifies its own subscribers directly.
    pub(super) owner: OwnerId,
    pub(super) activity: SharedActivity,
}

impl BackgroundConnection {
    /// Never returns.
    pub async fn run_loop(self, notifier: Notifier) {
        loop {
            if let Err(error) = self.run_until_disconnected(&notifier).await {
                tracing::debug!(%error, "the connection for notifications and lease renewal failed");
            }
            tokio::time::sleep(RECONNECT_DELAY).await;
        }
    }

    async fn run_until_disconnected(&self, notifier: &Notifier) -> Result<()> {
        let (client, mut connection) = self.config.open_connection().await?;
        let send = async {
            client.batch_execute(LISTEN).await?;
            // Notifications that were sent while this sender was not listening are lost.
            notifier.notify_all();
            run_heartbeat(&client, &self.activity).await
        };
        let receive = async {
            while let Some(message) = poll_fn(|context| connection.poll_message(context)).await {
                if let AsyncMessage::Notification(notification) = message? {
                    handle_notification(notification.payload(), self.owner, notifier);
                }
            }
            Ok(())
        };
        tokio::select! { result = send => result, result = receive => result }
    }
}

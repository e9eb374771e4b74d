//! A WatchDeliveries subscription.

use hookproof_proto::v1::{WatchDeliveriesResponse, watch_deliveries_response::Event};
use tonic::Streaming;

use crate::timing::with_timeout;

pub struct DeliveryStream(pub Streaming<WatchDeliveriesResponse>);

impl DeliveryStream {
    /// Reads the next event that is not a checkpoint.
    pub async fn read_event(&mut self) -> WatchDeliveriesResponse {
        let next_event = async {
            loop {
                let message = self.0.message().await.expect("the stream does not fail");
                let message = message.expect("the stream is open");
                if !matches!(message.event, Some(Event::Checkpoint(_))) {
                    return message;
                }
            }
        };
        with_timeout("the next event", next_event).await
    }

    /// Reads all events up to and including the next `outcome_count` outcomes.
    pub async fn read_until_outcomes(
        &mut self,
        mut outcome_count: usize,
    ) -> Vec<WatchDeliveriesResponse> {
        let mut events = Vec::new();
        while outcome_count > 0 {
            let message = self.read_event().await;
            if matches!(message.event, Some(Event::Outcome(_))) {
                outcome_count -= 1;
            }
            events.push(message);
        }
        events
    }
}

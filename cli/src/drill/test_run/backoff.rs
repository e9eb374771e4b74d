//! The delays between retries of a request, and between polls of the probe.

use std::time::Duration;

use tokio::time::sleep;

/// An exponential backoff with a maximum delay.
pub struct Backoff {
    next_delay: Duration,
    multiplier: f64,
    max_delay: Duration,
}

impl Backoff {
    pub fn for_redelivery() -> Self {
        Self {
            next_delay: Duration::from_millis(25),
            multiplier: 2.0,
            max_delay: Duration::from_secs(1),
        }
    }

    pub fn for_polling(initial_delay: Duration) -> Self {
        Self { next_delay: initial_delay, multiplier: 1.5, max_delay: Duration::from_millis(250) }
    }

    /// Returns the next delay, raised to `min_delay` even if that is above `max_delay`.
    pub fn take_delay(&mut self, min_delay: Duration) -> Duration {
        let delay = self.next_delay.min(self.max_delay).max(min_delay);
        self.next_delay = self.next_delay.mul_f64(self.multiplier).min(self.max_delay);
        delay
    }

    pub async fn wait_for_next_poll(&mut self) {
        sleep(self.take_delay(Duration::ZERO)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redelivery_delay_doubles_and_honours_retry_after() {
        let mut backoff = Backoff::for_redelivery();
        let delays = [0, 0, 300, 0, 5000, 0, 0]
            .map(|min_millis| backoff.take_delay(Duration::from_millis(min_millis)).as_millis());
        assert_eq!(delays, [25, 50, 300, 200, 5000, 800, 1000]);
    }
}

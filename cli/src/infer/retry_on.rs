//! Infers which failures are retried.

use std::collections::BTreeMap;

/// A class is written, with exclusions, if at least this fraction of its probes was retried.
const MIN_CLASS_FRACTION: f64 = 0.75;

/// Whether each kind of failure was retried. `None`, or an absent status, was not observed.
pub struct RetryDecisions {
    pub statuses: BTreeMap<u16, bool>,
    pub timeout: Option<bool>,
    pub connection: Option<bool>,
}

impl RetryDecisions {
    /// Returns the items of `retry_on` as TOML values.
    pub fn list_rules(&self) -> Vec<String> {
        let is_class_retried = |class: u16| {
            let decisions: Vec<_> = self.statuses.range(class * 100..class * 100 + 100).collect();
            let retried_count = decisions.iter().filter(|(_, is_retried)| **is_retried).count();
            retried_count > 1 && retried_count as f64 >= decisions.len() as f64 * MIN_CLASS_FRACTION
        };
        let is_any = (3..=5).all(is_class_retried)
            && self.timeout == Some(true)
            && self.connection == Some(true);
        let mut rules = Vec::new();
        let mut exclusions = Vec::new();
        for (&status, &is_retried) in &self.statuses {
            match (is_class_retried(status / 100), is_retried) {
                (true, true) => rules.push(format!("\"{}xx\"", status / 100)),
                (true, false) => exclusions.push(format!("\"!{status}\"")),
                (false, true) => rules.push(status.to_string()),
                (false, false) => {}
            }
        }
        rules.dedup();
        for (name, decision) in [("timeout", self.timeout), ("connection", self.connection)] {
            match decision {
                Some(true) => rules.push(format!("\"{name}\"")),
                // An audit tests only the kinds that `retry_on` names.
                Some(false) => exclusions.push(format!("\"!{name}\"")),
                None => {}
            }
        }
        if is_any {
            rules = vec!["\"any\"".into()];
        }
        rules.extend(exclusions);
        rules
    }
}

#[cfg(test)]
mod tests {
    use hookproof_proto::retry_on::{AttemptFailure, RetryOn};

    use super::*;

    #[test]
    fn rules_reproduce_every_observed_decision() {
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let probabilities = [(); 3].map(|()| [0.0, 0.3, 0.9, 1.0][rng.usize(..4)]);
            let statuses = (3..=5).flat_map(|class| class * 100..class * 100 + 10);
            let mut statuses: BTreeMap<u16, _> = statuses
                .map(|status| (status, rng.f64() < probabilities[usize::from(status / 100 - 3)]))
                .collect();
            statuses.insert(503, true);
            let decisions = RetryDecisions {
                statuses,
                timeout: Some(rng.bool()),
                connection: Some(rng.bool()),
            };
            let rules: Vec<_> =
                decisions.list_rules().iter().map(|rule| rule.replace('"', "")).collect();
            let retry_on = RetryOn::new(&rules).unwrap();
            for (status, is_retried) in &decisions.statuses {
                assert_eq!(
                    retry_on.is_retryable(AttemptFailure::Status(*status)),
                    *is_retried,
                    "{rules:?}"
                );
            }
            assert_eq!(Some(retry_on.is_retryable(AttemptFailure::Timeout)), decisions.timeout);
            assert_eq!(
                Some(retry_on.is_retryable(AttemptFailure::Connection)),
                decisions.connection
            );
        }
    }

    #[test]
    fn list_of_common_statuses_is_not_written_as_a_class() {
        let statuses =
            [500, 502, 503, 504, 505, 507, 520, 599].map(|status| (status, status < 505));
        let decisions =
            RetryDecisions { statuses: statuses.into(), timeout: None, connection: None };
        assert_eq!(decisions.list_rules(), ["500", "502", "503", "504"]);
    }
}

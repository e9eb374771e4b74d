//! The steps of a test run, which a finding reports as its reproduction.

#[derive(Default)]
pub struct StepLog {
    /// The first of the objects that share the log.
    pub first_object_id: Option<String>,
    steps: Vec<Step>,
}

/// A request with the response to each of its attempts, or a hook with no responses.
struct Step {
    action: String,
    responses: Vec<String>,
    /// For each response, the index of its request in the check's `ExchangeLog`.
    exchange_indexes: Vec<usize>,
}

impl StepLog {
    /// Returns the index of the new step.
    pub fn add_step(&mut self, action: String) -> usize {
        self.steps.push(Step { action, responses: Vec::new(), exchange_indexes: Vec::new() });
        self.steps.len() - 1
    }

    pub fn add_response(&mut self, step_index: usize, exchange_index: usize, response: String) {
        let step = &mut self.steps[step_index];
        step.responses.push(response);
        step.exchange_indexes.push(exchange_index);
    }

    /// Returns the id under which the `ExchangeLog` groups the requests of these steps.
    pub fn get_sequence_id(&self) -> &str {
        self.first_object_id.as_deref().unwrap_or_default()
    }

    /// Counts from 1. Returns `None` for a request of a discarded step, or of another log.
    pub fn find_step_number(&self, exchange_index: usize) -> Option<usize> {
        let mut steps = self.steps.iter();
        Some(steps.position(|step| step.exchange_indexes.contains(&exchange_index))? + 1)
    }

    /// Removes the `step_count` steps that precede the last step.
    pub fn discard_previous_steps(&mut self, step_count: usize) {
        let last_index = self.steps.len() - 1;
        self.steps.drain(last_index - step_count..last_index);
    }

    pub fn format_steps(&self) -> Vec<String> {
        self.steps.iter().map(format_step).collect()
    }
}

fn format_step(step: &Step) -> String {
    if step.responses.is_empty() {
        return step.action.clone();
    }
    let format_group = |equal_responses: &[String]| match equal_responses.len() {
        1 => equal_responses[0].clone(),
        count => format!("{} ({count} times)", equal_responses[0]),
    };
    let groups: Vec<_> = step.responses.chunk_by(PartialEq::eq).map(format_group).collect();
    format!("{} -> {}", step.action, groups.join(", then "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_responses_are_grouped_and_discarded_steps_are_omitted() {
        let mut log = StepLog::default();
        log.add_step("hooks.restart".into());
        log.add_step("discarded".into());
        let step_index = log.add_step("event 1".into());
        for (exchange_index, response) in ["503", "503", "200"].into_iter().enumerate() {
            log.add_response(step_index, exchange_index, response.into());
        }
        log.discard_previous_steps(1);
        assert_eq!(log.format_steps(), ["hooks.restart", "event 1 -> 503 (2 times), then 200"]);
        assert_eq!([2, 3].map(|index| log.find_step_number(index)), [Some(2), None]);
    }
}

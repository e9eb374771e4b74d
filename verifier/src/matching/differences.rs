//! The ways in which one request differs from a matcher.

const MAX_LISTED_DIFFERENCES: usize = 20;

#[derive(Debug, Default)]
pub struct Differences {
    /// The first `MAX_LISTED_DIFFERENCES`, one line each.
    pub lines: Vec<String>,
    count: usize,
    /// The sum of the weights. The closest request has the smallest distance.
    pub distance: usize,
}

impl Differences {
    /// `weight` is the number of expected values that the difference affects. `describe` runs only
    /// if the difference is listed.
    pub fn add_difference(&mut self, weight: usize, describe: impl FnOnce() -> String) {
        self.count += 1;
        self.distance += weight;
        if self.lines.len() < MAX_LISTED_DIFFERENCES {
            self.lines.push(describe());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Returns the lines, each indented and preceded by a line break.
    pub fn format_list(&self) -> String {
        let mut text: String = self.lines.iter().map(|line| format!("\n  - {line}")).collect();
        if self.count > self.lines.len() {
            text += &format!("\n  … and {} more", self.count - self.lines.len());
        }
        text
    }
}

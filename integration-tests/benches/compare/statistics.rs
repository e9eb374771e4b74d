//! Statistics over timings, and their output.

use std::time::{Duration, Instant};

use hookproof_integration_tests::sink::Timings;

pub const RUN_COUNT: usize = 5;
pub const CALL_COUNT: usize = 11;

pub fn compute_percentile(mut values: Vec<f64>, percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() * percent / 100).min(values.len() - 1)]
}

pub fn compute_median(values: Vec<f64>) -> f64 {
    compute_percentile(values, 50)
}

pub fn to_milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1000.0
}

/// Computes deliveries per second, from the first enqueue to the last arrival.
pub fn compute_rate(timings: &Timings) -> f64 {
    let first = timings.spans.iter().map(|(enqueued, _)| *enqueued).min().expect("a delivery");
    timings.spans.len() as f64 / (timings.spans[timings.spans.len() - 1].1 - first).as_secs_f64()
}

pub fn list_latencies_ms(timings: &Timings) -> Vec<f64> {
    timings.spans.iter().map(|(from, to)| to_milliseconds(*to - *from)).collect()
}

/// Returns the median duration of `run_count` runs of `operation`, in milliseconds.
pub async fn measure_median_ms(run_count: usize, mut operation: impl AsyncFnMut()) -> f64 {
    let mut timings = Vec::new();
    for _ in 0..run_count {
        let started_at = Instant::now();
        operation().await;
        timings.push(to_milliseconds(started_at.elapsed()));
    }
    compute_median(timings)
}

fn format_number(value: f64) -> String {
    format!("{value:.*}", if value >= 100.0 { 0 } else { 2 })
}

pub fn print_measurement(description: &str, value: f64, unit: &str) {
    println!("  {description:<58} {:>9} {unit}", format_number(value));
}

/// Prints how many times better `value` is than `peer_value`, and whether that reaches `goal`.
/// Higher is better for a rate, and lower for any other unit.
pub fn print_comparison(
    description: &str,
    unit: &str,
    value: f64,
    (peer, peer_value): (&str, f64),
    goal: Option<f64>,
) {
    let ratio = if unit == "/s" { value / peer_value } else { peer_value / value };
    let verdict =
        goal.map(|goal| format!(", goal {goal}x {}", if ratio >= goal { "met" } else { "MISSED" }));
    print_measurement(
        description,
        value,
        &format!(
            "{unit:<3} {peer} {} {unit}: {ratio:.2}x{}",
            format_number(peer_value),
            verdict.unwrap_or_default()
        ),
    );
}

/// One row per operation, and one column per input size.
#[derive(Default)]
pub struct ResultTable {
    columns: Vec<String>,
    rows: Vec<(String, Vec<String>)>,
}

impl ResultTable {
    pub fn add_column(&mut self, name: impl ToString) {
        self.columns.push(name.to_string());
    }

    pub fn set_cell(&mut self, description: &str, value: f64) {
        if self.rows.iter().all(|(name, _)| name != description) {
            self.rows.push((description.into(), Vec::new()));
        }
        for (_, cells) in self.rows.iter_mut().filter(|(name, _)| name == description) {
            cells.resize(self.columns.len() - 1, String::new());
            cells.push(format_number(value));
        }
    }

    /// Records the median duration of `CALL_COUNT` calls. Each call receives its index.
    pub async fn measure_call<T>(
        &mut self,
        description: &str,
        mut run: impl AsyncFnMut(usize) -> T,
    ) {
        let mut numbers = 0..;
        let next = async || drop(run(numbers.next().expect("the range is unbounded")).await);
        self.set_cell(description, measure_median_ms(CALL_COUNT, next).await);
    }

    /// Records the microseconds per item, where `run` returns the number of items.
    pub async fn measure_per_item(&mut self, description: &str, run: impl Future<Output = u64>) {
        let started_at = Instant::now();
        let items = run.await as f64;
        self.set_cell(
            &format!("{description} (µs each)"),
            to_milliseconds(started_at.elapsed()) * 1000.0 / items,
        );
    }

    pub fn print_table(&self) {
        let header = ("Milliseconds".to_owned(), self.columns.clone());
        for (name, cells) in [&header].into_iter().chain(&self.rows) {
            println!(
                "  {name:<46}{}",
                String::from_iter(cells.iter().map(|cell| format!("{cell:>16}")))
            );
        }
    }
}

/// Reads the proportional set size, which divides shared pages among their processes.
pub fn read_pss_mib(pid: u32) -> f64 {
    let rollup =
        std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).expect("/proc is mounted");
    let kib = rollup.lines().find_map(|line| {
        line.strip_prefix("Pss:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok()
    });
    kib.expect("a Pss line") / 1024.0
}

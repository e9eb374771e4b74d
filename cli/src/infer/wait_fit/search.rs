//! Enumerates the formulas and schedules of one hypothesis, and keeps the cheapest that fits.

use std::{ops::RangeInclusive, time::Duration};

use hookproof_proto::{
    Policy,
    policy::{DelayStrategy, Jitter, Polynomial},
};

use super::{
    costs::{
        CAP_COST, EXPONENTS, JITTER_COST, MAX_JITTERED_COST, MAX_JITTERED_FORMULA_COST,
        MAX_JITTERED_ITEM_COST, MULTIPLIERS, OFFSET_COST, SCHEDULE_ITEM_COST,
    },
    hypothesis::{Hypothesis, NO_CAP, compute_added_amount},
};
use crate::infer::{
    round_number::{RoundNumber, choose_round_number, to_duration},
    wait_sample::{MAX_TIMER_ERROR, WaitSample},
};

/// A narrower window is indistinguishable from timer noise.
const MIN_JITTER_WIDTH: Duration = Duration::from_millis(60);
/// With more seconds of noise, only the roundest jittered candidates are credible.
const MAX_EXACT_NOISE: f64 = 0.08;

pub struct Search<'a> {
    pub sample: &'a WaitSample,
    pub candidate: Policy,
    /// The cheapest policy so far, and its cost.
    pub best: (Policy, f64),
}

impl Search<'_> {
    fn try_candidate(&mut self, hypothesis: &Hypothesis, delays: DelayStrategy, delay_cost: f64) {
        let cost = hypothesis.cost + delay_cost;
        let max_cost = match hypothesis.jitter {
            Jitter::None => self.best.1,
            _ => self.best.1.min(MAX_JITTERED_COST),
        };
        // A growing amount imitates other jitters under load. Only Sidekiq's formula is known to have it.
        let is_fourth_power = matches!(
            &delays,
            DelayStrategy::Polynomial(Polynomial { exponent: 4.0, base, .. }) if base.subsec_millis().is_multiple_of(50)
        );
        let is_growing = matches!(hypothesis.jitter, Jitter::Added { grows: true, .. });
        if cost >= max_cost || (is_growing && !is_fourth_power) {
            return;
        }
        let policy = &mut self.candidate;
        (policy.delays, policy.jitter) = (delays, hypothesis.jitter);
        let min_width = match hypothesis.jitter {
            Jitter::None => Duration::ZERO,
            // An audit cannot tell a smaller upward jitter from lateness.
            Jitter::Up(_) | Jitter::Added { .. } => {
                to_duration(self.sample.late.max(self.sample.noise * 2.0))
            }
            _ => MIN_JITTER_WIDTH.max(to_duration(self.sample.noise * 2.0)),
        };
        let mut failed_attempts = 1..=self.sample.groups.len() as u32;
        // Noise that lengthened every sample would put the start of a jittered window too late.
        let is_start_uncertain = hypothesis.jitter != Jitter::None
            && delay_cost > MAX_JITTERED_ITEM_COST
            && self.sample.noise > MAX_EXACT_NOISE;
        if !is_start_uncertain
            && failed_attempts
                .any(|failed| policy.compute_window(failed, None).get_width() >= min_width)
            && let Some(misfit) =
                self.sample.compute_misfit(policy, hypothesis.latency, max_cost - cost)
            && cost + misfit < max_cost
        {
            self.best = (policy.clone(), cost + misfit);
        }
    }

    /// Lists each cap with its cost and its `cap_after_jitter`, for a formula whose last delay is
    /// `last_delay`. An audit can observe only a cap that shortens it by more than `late`.
    fn list_caps(
        &self,
        caps: &[(RoundNumber, bool)],
        last_delay: f64,
    ) -> Vec<(Option<Duration>, f64, bool)> {
        let effective_caps =
            caps.iter().filter(|(cap, _)| cap.seconds + self.sample.late * 1.25 < last_delay);
        let effective_caps = effective_caps.map(|(cap, is_after_jitter)| {
            let cost = CAP_COST + cap.cost + f64::from(u8::from(*is_after_jitter));
            (Some(to_duration(cap.seconds)), cost, *is_after_jitter)
        });
        [(None, 0.0, false)].into_iter().chain(effective_caps).collect()
    }

    /// Lists the values that a cap can have, each with its `cap_after_jitter`.
    fn list_cap_values(&self, hypothesis: &Hypothesis) -> Vec<(RoundNumber, bool)> {
        let last_index = self.sample.groups.len() - 1;
        let mut caps: Vec<_> =
            hypothesis.list_delays(last_index).into_iter().map(|cap| (cap, false)).collect();
        // Such a cap makes many of the last waits equal, and leaves the first ones spread out.
        let (first, last) = (&self.sample.groups[0], &self.sample.groups[last_index]);
        let is_clipped = last.get_quantile(0.8) - last.get_quantile(0.65) < hypothesis.latency
            && first.get_quantile(0.75) - first.get_quantile(0.25) > hypothesis.latency;
        if is_clipped && !matches!(hypothesis.jitter, Jitter::None | Jitter::Full | Jitter::Equal) {
            let wait = self.sample.groups[last_index].get_quantile(0.8);
            let numbers =
                hypothesis.list_numbers(&(wait - hypothesis.latency..=wait + MAX_TIMER_ERROR));
            caps.extend(numbers.into_iter().map(|cap| (cap, true)));
        }
        caps
    }

    pub fn try_exponential(&mut self, hypothesis: &Hypothesis) {
        let cap_values = self.list_cap_values(hypothesis);
        let last_index = self.sample.groups.len() as i32 - 1;
        for base in hypothesis.list_delays(0) {
            for (multiplier, multiplier_cost) in MULTIPLIERS {
                // If the cap already shortens the second delay, one multiplier is as good as another.
                let is_possible = hypothesis.delay_ranges.get(1).is_none_or(|range| {
                    let delay = base.seconds * multiplier;
                    delay >= *range.start() && (delay <= *range.end() || multiplier == 2.0)
                });
                let is_credible = hypothesis.jitter == Jitter::None
                    || base.cost + multiplier_cost <= MAX_JITTERED_FORMULA_COST;
                if !is_possible || !is_credible {
                    continue;
                }
                let last_delay = base.seconds * multiplier.powi(last_index);
                for (cap, cap_cost, cap_after_jitter) in self.list_caps(&cap_values, last_delay) {
                    let compute_delay = |index| base.seconds * multiplier.powf(index);
                    if !cap_after_jitter && !hypothesis.admits_delays(cap, compute_delay) {
                        continue;
                    }
                    let delays = DelayStrategy::Backoff {
                        base: to_duration(base.seconds),
                        multiplier,
                        cap: cap.unwrap_or(NO_CAP),
                        cap_after_jitter,
                    };
                    self.try_candidate(hypothesis, delays, base.cost + multiplier_cost + cap_cost);
                }
            }
        }
    }

    pub fn try_polynomial(&mut self, hypothesis: &Hypothesis) {
        let wait_count = self.sample.groups.len();
        let get_median = |index: usize| self.sample.groups[index].get_quantile(0.5);
        // Any two waits lie on some polynomial, and so do waits that grow by less than the latency.
        if wait_count < 3
            || get_median(wait_count - 1) < get_median(0) + hypothesis.latency * 2.0
            || hypothesis.delay_ranges.iter().any(RangeInclusive::is_empty)
        {
            return;
        }
        let cap_values = self.list_cap_values(hypothesis);
        let (first, second) = (&hypothesis.delay_ranges[0], &hypothesis.delay_ranges[1]);
        for ((exponent, exponent_cost), count_from_zero) in
            EXPONENTS.into_iter().flat_map(|exponent| [(exponent, false), (exponent, true)])
        {
            let first_power = if count_from_zero { 0.0 } else { 1.0 };
            let step = (first_power + 1.0_f64).powf(exponent) - first_power;
            let base_range =
                (second.start() - first.end()) / step..=(second.end() - first.start()) / step;
            for base in hypothesis.list_numbers(&base_range) {
                let second_term = base.seconds * (first_power + 1.0).powf(exponent);
                let first_term = base.seconds * first_power;
                let last_term =
                    base.seconds * (wait_count as f64 - 1.0 + first_power).powf(exponent);
                if hypothesis.cost + base.cost + exponent_cost >= self.best.1 {
                    break;
                }
                let min_offset = (first.start() - first_term).max(second.start() - second_term);
                let max_offset = (first.end() - first_term).min(second.end() - second_term);
                for offset in hypothesis.list_numbers(&(min_offset..=max_offset)) {
                    // With jitter and an offset, some polynomial is close to any few waits. Only
                    // the fourth power, which Ruby's job queues use, is customary in that form.
                    if hypothesis.jitter != Jitter::None && offset.seconds > 0.0 && exponent != 4.0
                    {
                        continue;
                    }
                    let offset_cost =
                        if offset.seconds > 0.0 { OFFSET_COST + offset.cost } else { 0.0 };
                    for (cap, cap_cost, cap_after_jitter) in
                        self.list_caps(&cap_values, last_term + offset.seconds)
                    {
                        let compute_delay = |index: f64| {
                            base.seconds * (index + first_power).powf(exponent) + offset.seconds
                        };
                        if cap_after_jitter || !hypothesis.admits_delays(cap, compute_delay) {
                            continue;
                        }
                        let polynomial = Polynomial {
                            base: to_duration(base.seconds),
                            exponent,
                            count_from_zero,
                            offset: to_duration(offset.seconds),
                            cap,
                            cap_after_jitter,
                        };
                        let cost = base.cost + exponent_cost + offset_cost + cap_cost;
                        self.try_candidate(hypothesis, DelayStrategy::Polynomial(polynomial), cost);
                    }
                }
            }
        }
    }

    pub fn try_schedule(&mut self, hypothesis: &Hypothesis) {
        if hypothesis.delay_ranges.iter().any(RangeInclusive::is_empty) {
            return;
        }
        let mut numbers = Vec::new();
        for (index, range) in hypothesis.delay_ranges.iter().enumerate() {
            let group = &self.sample.groups[index];
            let estimate = match hypothesis.jitter {
                Jitter::None => group.get_quantile(0.0),
                jitter => {
                    let midrange = (group.get_quantile(0.03) + group.get_quantile(0.97)) / 2.0;
                    (midrange - compute_added_amount(jitter, index) / 2.0)
                        / jitter.compute_factor(0.5)
                }
            };
            let number = choose_round_number(estimate, *range.start(), *range.end());
            let is_jittered = hypothesis.jitter != Jitter::None;
            if (is_jittered && number.cost > MAX_JITTERED_ITEM_COST)
                || !hypothesis.is_credible(&number)
            {
                return;
            }
            numbers.push(number);
        }
        // The last item of a schedule repeats.
        while numbers.len() > 1 && numbers[numbers.len() - 1] == numbers[numbers.len() - 2] {
            numbers.pop();
        }
        let cost = numbers.iter().map(|number| number.cost + SCHEDULE_ITEM_COST).sum();
        let delays = numbers.iter().map(|number| to_duration(number.seconds)).collect();
        self.try_candidate(hypothesis, DelayStrategy::Schedule(delays), cost);
    }

    pub fn try_decorrelated(&mut self, latency: f64, latency_cost: f64) {
        let groups = &self.sample.groups;
        let min_wait = groups.iter().map(|group| group.get_quantile(0.0)).fold(f64::MAX, f64::min);
        let max_wait = groups.iter().map(|group| group.get_quantile(0.9)).fold(0.0, f64::max);
        let cost = latency_cost + JITTER_COST + 2.0;
        let hypothesis = Hypothesis {
            jitter: Jitter::Decorrelated,
            latency,
            cost,
            is_exact: false,
            delay_ranges: Vec::new(),
        };
        let caps = hypothesis.list_numbers(&(max_wait - latency..=max_wait + MAX_TIMER_ERROR));
        let caps = caps.iter().map(|cap| (to_duration(cap.seconds), CAP_COST + cap.cost));
        for (cap, cap_cost) in caps.chain([(NO_CAP, 0.0)]) {
            for base in
                hypothesis.list_numbers(&(min_wait * 0.7 - latency..=min_wait + MAX_TIMER_ERROR))
            {
                for multiplier in [3.0, 2.0] {
                    let delays = DelayStrategy::Decorrelated {
                        base: to_duration(base.seconds),
                        multiplier,
                        cap,
                    };
                    self.try_candidate(&hypothesis, delays, base.cost + cap_cost);
                }
            }
        }
    }
}

//! The cost of each parameter of a candidate policy, which is low for customary values.

/// Each table has values with their costs.
pub const MULTIPLIERS: [(f64, f64); 19] = [
    (1.0, 0.0),
    (2.0, 0.0),
    (3.0, 0.5),
    (1.5, 0.5),
    (4.0, 1.0),
    (5.0, 1.0),
    (10.0, 1.0),
    (2.5, 1.5),
    (1.1, 2.0),
    (1.2, 2.0),
    (1.25, 2.0),
    (1.3, 2.0),
    (1.4, 2.5),
    (1.6, 2.0),
    (1.7, 2.5),
    (1.75, 2.5),
    (1.8, 2.5),
    (6.0, 2.5),
    (8.0, 2.5),
];
pub const EXPONENTS: [(f64, f64); 4] = [(1.0, 1.5), (2.0, 2.0), (3.0, 2.5), (4.0, 2.5)];
pub const JITTER_RATIOS: [(f64, f64); 11] = [
    (0.1, 0.0),
    (0.2, 0.0),
    (0.5, 0.0),
    (0.25, 0.3),
    (0.3, 0.7),
    (1.0, 0.7),
    (0.05, 1.0),
    (0.15, 1.0),
    (0.4, 1.0),
    (0.125, 1.2),
    (0.75, 2.0),
];
pub const JITTER_COST: f64 = 2.0;
pub const CAP_COST: f64 = 1.0;
pub const OFFSET_COST: f64 = 1.5;
pub const SCHEDULE_ITEM_COST: f64 = 1.5;
/// Jitter hides the exact value of a delay, so only a round one is likely to be the sender's.
pub const MAX_JITTERED_NUMBER_COST: f64 = 1.8;
/// The same limit for the sum of a formula's parameters, without its cap.
pub const MAX_JITTERED_FORMULA_COST: f64 = 2.0;
/// The same limit for an item of a schedule, which only the samples of one wait support.
pub const MAX_JITTERED_ITEM_COST: f64 = 1.0;
/// Windows are safer than a jittered candidate whose total cost exceeds this.
pub const MAX_JITTERED_COST: f64 = 20.0;

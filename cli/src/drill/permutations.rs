//! Generates delivery orders. An order is a list of event indexes.

const MAX_EXHAUSTIVE_EVENT_COUNT: usize = 5;
/// The number of permutations of `MAX_EXHAUSTIVE_EVENT_COUNT` events.
const SAMPLE_SIZE: usize = 120;

/// Returns all permutations if `is_exhaustive`, and otherwise a sample. The first is the identity.
pub fn generate_permutations(event_count: usize) -> Vec<Vec<usize>> {
    if is_exhaustive(event_count) {
        enumerate_permutations(event_count)
    } else {
        sample_permutations(event_count)
    }
}

pub fn is_exhaustive(event_count: usize) -> bool {
    event_count <= MAX_EXHAUSTIVE_EVENT_COUNT
}

/// Inserts each event at every position of every permutation of the events before it.
fn enumerate_permutations(event_count: usize) -> Vec<Vec<usize>> {
    let mut orders = vec![Vec::new()];
    for event_index in 0..event_count {
        let shorter_orders = std::mem::take(&mut orders);
        for position in (0..=event_index).rev() {
            for mut order in shorter_orders.iter().cloned() {
                order.insert(position, event_index);
                orders.push(order);
            }
        }
    }
    orders
}

/// Returns the identity, its reverse, each swap of adjacent events, and then seeded shuffles,
/// which are the same on every run.
fn sample_permutations(event_count: usize) -> Vec<Vec<usize>> {
    let identity: Vec<_> = (0..event_count).collect();
    let mut orders = vec![identity.clone(), (0..event_count).rev().collect()];
    for position in 1..event_count {
        let mut order = identity.clone();
        order.swap(position - 1, position);
        orders.push(order);
    }
    let mut rng = fastrand::Rng::with_seed(1);
    let mut order = identity;
    while orders.len() < SAMPLE_SIZE {
        rng.shuffle(&mut order);
        if !orders.contains(&order) {
            orders.push(order.clone());
        }
    }
    orders
}

/// Returns three orders that repeat one event. For two events they are A A B, A B A and B A B.
pub fn generate_orders_with_duplicates(event_count: usize) -> [Vec<usize>; 3] {
    [
        [0].into_iter().chain(0..event_count).collect(),
        (0..event_count).chain([0]).collect(),
        (0..event_count).rev().chain([event_count - 1]).collect(),
    ]
}

/// Returns `order` with only the first occurrence of each event.
pub fn remove_duplicates(order: &[usize]) -> Vec<usize> {
    let mut distinct_indexes = Vec::new();
    for &event_index in order {
        if !distinct_indexes.contains(&event_index) {
            distinct_indexes.push(event_index);
        }
    }
    distinct_indexes
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn orders_are_distinct_permutations_and_exhaustive_up_to_five_events() {
        for (event_count, expected_count) in
            [(1, 1), (2, 2), (3, 6), (4, 24), (5, 120), (6, 120), (50, 120)]
        {
            let orders = generate_permutations(event_count);
            assert_eq!(orders.iter().collect::<BTreeSet<_>>().len(), expected_count);
            assert_eq!(orders.len(), expected_count);
            assert!(orders[0].is_sorted());
            for mut order in orders {
                order.sort_unstable();
                assert!(order.into_iter().eq(0..event_count));
            }
        }
    }

    #[test]
    fn a_duplicate_comes_before_a_newer_event_after_it_and_around_a_stale_event() {
        assert_eq!(generate_orders_with_duplicates(2), [[0, 0, 1], [0, 1, 0], [1, 0, 1]]);
        assert_eq!(remove_duplicates(&[1, 0, 1]), [1, 0]);
    }
}

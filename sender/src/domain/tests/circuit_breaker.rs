use super::fixtures::{build_policy, to_time};
use crate::domain::{
    circuit_breaker::CircuitBreaker,
    ids::{DeliveryId, EventTypeId},
};

const REJECTED: EventTypeId = EventTypeId(1);
const ACCEPTED: EventTypeId = EventTypeId(2);

/// Probes are 10 s apart.
fn record_failure(
    breaker: &mut CircuitBreaker,
    event_type: EventTypeId,
    is_unreachable: bool,
    seconds: u64,
) {
    breaker.record_failure(
        event_type,
        is_unreachable,
        to_time(seconds),
        &build_policy(Default::default()),
    );
}

fn open_breaker(event_types: [EventTypeId; 5]) -> CircuitBreaker {
    let mut breaker = CircuitBreaker::default();
    for event_type in event_types {
        record_failure(&mut breaker, event_type, false, 0);
    }
    breaker
}

#[test]
fn a_type_that_an_outage_held_is_tested_again_although_every_probe_is_of_another_type() {
    let mut breaker = open_breaker([ACCEPTED, REJECTED, REJECTED, REJECTED, REJECTED]);
    assert!(breaker.is_holding(ACCEPTED));
    breaker.record_probe(REJECTED, to_time(10));
    record_failure(&mut breaker, REJECTED, false, 10);
    assert!(!breaker.is_holding(ACCEPTED) && breaker.is_holding(REJECTED));
}

#[test]
fn probes_alternate_between_the_newest_untried_delivery_and_the_front_of_the_queue() {
    let mut breaker = open_breaker([REJECTED; 5]);
    let preferred_probes = [1, 2, 3, 4].map(|number| {
        breaker.untried_delivery = Some(DeliveryId(number));
        let preferred_probe = breaker.get_preferred_probe();
        breaker.record_probe(REJECTED, to_time(10 * number));
        record_failure(&mut breaker, REJECTED, false, 10 * number);
        preferred_probe
    });
    assert_eq!(preferred_probes, [Some(DeliveryId(1)), None, Some(DeliveryId(3)), None]);
}

#[test]
fn a_failed_probe_of_a_passing_type_keeps_the_interval_between_probes() {
    let mut breaker = open_breaker([REJECTED; 5]);
    breaker.record_bypass(ACCEPTED);
    breaker.record_response(ACCEPTED, to_time(1));
    assert!(breaker.is_open() && !breaker.is_holding(ACCEPTED));
    for (event_type, seconds) in [(REJECTED, 10), (ACCEPTED, 20)] {
        breaker.record_probe(event_type, to_time(seconds));
        record_failure(&mut breaker, event_type, true, seconds);
        assert_eq!(breaker.next_probe_at, Some(to_time(seconds + 10)));
    }
}

//! Runs the scheduler against simulated destinations, on a simulated clock.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    ops::Range,
    time::Duration,
};

use fastrand::Rng;
use hookproof_proto::limits::{KIB, MIB};

use super::{AttemptSummary, DEFAULT_CAPACITY, Route, Scheduler, Slot};
use crate::domain::{ids::QueueId, time::MonotonicTime};

const START: MonotonicTime = MonotonicTime::from_micros(1_000_000_000);
const TRANSACTION_TIME: Duration = Duration::from_millis(2);
const MAX_PER_QUEUE: u32 = 128;
const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy)]
struct Behaviour {
    duration: Duration,
    is_success: bool,
    bytes: usize,
}

const HEALTHY: Behaviour =
    Behaviour { duration: Duration::from_millis(200), is_success: true, bytes: 9 * KIB };
const HANGING: Behaviour = Behaviour { duration: TIMEOUT, is_success: false, ..HEALTHY };
const SLOW: Behaviour = Behaviour { duration: Duration::from_secs(3), ..HEALTHY };
const FAILING: Behaviour = Behaviour { duration: TRANSACTION_TIME, is_success: false, ..HEALTHY };

struct Destination {
    route: Route,
    behaviour: Behaviour,
    backlog: usize,
    in_flight_count: usize,
    start_count: usize,
}

struct Simulation {
    scheduler: Scheduler,
    now: MonotonicTime,
    destinations: Vec<Destination>,
    attempts: BTreeMap<usize, (Slot, Behaviour)>,
    end_times: BinaryHeap<Reverse<(MonotonicTime, usize)>>,
    start_count: usize,
    in_flight_bytes: usize,
    max_in_flight: usize,
}

/// Odd ids belong to endpoints.
fn to_queue(index: usize) -> QueueId {
    QueueId(2 * index as u64)
}

impl Simulation {
    fn new(max_in_flight: usize) -> Self {
        Self {
            scheduler: Scheduler::new(max_in_flight, MAX_PER_QUEUE),
            now: START,
            destinations: Vec::new(),
            attempts: BTreeMap::new(),
            end_times: BinaryHeap::new(),
            start_count: 0,
            in_flight_bytes: 0,
            max_in_flight,
        }
    }

    fn add_destination(&mut self, route: Route, behaviour: Behaviour, backlog: usize) -> usize {
        let destination =
            Destination { route, behaviour, backlog: 0, in_flight_count: 0, start_count: 0 };
        self.destinations.push(destination);
        self.add_backlog(self.destinations.len() - 1, backlog);
        self.destinations.len() - 1
    }

    fn add_backlog(&mut self, index: usize, count: usize) {
        self.destinations[index].backlog += count;
        self.wake_destination(index);
    }

    fn wake_destination(&mut self, index: usize) {
        let Destination { route, behaviour, .. } = self.destinations[index];
        self.scheduler.schedule_wakeup(to_queue(index), self.now);
        if self.scheduler.is_unrouted(to_queue(index)) {
            self.scheduler.set_route(to_queue(index), route, Some(behaviour.bytes));
        }
    }

    /// Makes a transaction only when the engine would, so a missed wakeup leaves a backlog.
    fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            self.complete_attempts();
            if self.scheduler.get_next_due_time().is_some_and(|time| time <= self.now) {
                self.start_attempts();
            }
            let next_end = self.end_times.peek().map(|Reverse((time, _))| *time);
            let next_event = next_end.into_iter().chain(self.scheduler.get_next_due_time()).min();
            self.now = next_event.unwrap_or(end).min(end).max(self.now + TRANSACTION_TIME);
        }
    }

    fn complete_attempts(&mut self) {
        while let Some(&Reverse((ended_at, key))) = self.end_times.peek()
            && ended_at <= self.now
        {
            self.end_times.pop();
            let (slot, Behaviour { duration, is_success, bytes }) =
                self.attempts.remove(&key).unwrap();
            self.destinations[slot.queue.0 as usize / 2].in_flight_count -= 1;
            self.in_flight_bytes -= bytes;
            self.scheduler
                .release_slot(slot, Some(AttemptSummary { is_success, duration, ended_at }));
        }
    }

    fn start_attempts(&mut self) {
        for (queue, quota) in self.scheduler.take_due_queues(self.now, 512) {
            let index = queue.0 as usize / 2;
            let destination = &mut self.destinations[index];
            let Destination { route, behaviour, .. } = *destination;
            for _ in 0..quota.min(destination.backlog) {
                let Some(slot) = self.scheduler.try_acquire_slot(queue, route, behaviour.bytes)
                else {
                    break;
                };
                destination.backlog -= 1;
                destination.in_flight_count += 1;
                destination.start_count += 1;
                self.start_count += 1;
                self.in_flight_bytes += behaviour.bytes;
                self.attempts.insert(self.start_count, (slot, behaviour));
                self.end_times.push(Reverse((self.now + behaviour.duration, self.start_count)));
            }
            assert!(destination.in_flight_count <= MAX_PER_QUEUE as usize);
            if destination.backlog > 0 {
                self.scheduler.record_backlog(queue);
                self.wake_destination(index);
            }
        }
        assert!(self.attempts.len() <= self.max_in_flight);
        assert!(self.in_flight_bytes <= DEFAULT_CAPACITY.bytes);
        assert_eq!(self.scheduler.count_in_flight(), self.attempts.len());
    }

    /// Returns how many attempts the destinations at `indexes` start in the next `seconds`.
    fn count_starts(&mut self, indexes: Range<usize>, seconds: u64) -> usize {
        let sum_starts = |destinations: &[Destination]| -> usize {
            destinations[indexes.clone()].iter().map(|destination| destination.start_count).sum()
        };
        let before = sum_starts(&self.destinations);
        self.run_for(Duration::from_secs(seconds));
        sum_starts(&self.destinations) - before
    }
}

fn build_route(tenant: usize, host: usize) -> Route {
    Route::new(&tenant.to_string(), &format!("http://host{host}.test"))
}

/// Returns how many attempts a new healthy destination with route (0, 0) starts in 5 seconds.
fn count_healthy_starts(simulation: &mut Simulation) -> usize {
    let index = simulation.add_destination(build_route(0, 0), HEALTHY, usize::MAX);
    simulation.count_starts(index..index + 1, 5)
}

#[test]
fn a_new_healthy_destination_keeps_its_rate_beside_any_number_of_unhealthy_ones() {
    let unloaded_count = count_healthy_starts(&mut Simulation::new(6144));
    assert_eq!(unloaded_count, 25 * 128);
    let large = |bytes| Behaviour { bytes, ..HANGING };
    let same_host: fn(usize) -> Route = |_| build_route(0, 0);
    let own_hosts: fn(usize) -> Route = |index| build_route(0, index + 1);
    let own_tenants: fn(usize) -> Route = |index| build_route(index + 1, 0);
    for (row, (behaviour, count, to_route, delay_seconds)) in [
        (HANGING, 25, same_host, 1),
        (HANGING, 8000, same_host, 1),
        (HANGING, 8000, own_hosts, 10),
        (HANGING, 500, own_tenants, 40),
        (Behaviour { duration: TIMEOUT * 40, ..HANGING }, 8000, same_host, 120),
        (SLOW, 1000, own_hosts, 10),
        (FAILING, 50, own_tenants, 0),
        (large(60 * KIB), 2000, own_hosts, 5),
        (large(MIB), 200, own_hosts, 20),
        (large(32 * MIB), 10, same_host, 20),
    ]
    .into_iter()
    .enumerate()
    {
        let mut simulation = Simulation::new(6144);
        for index in 0..count {
            simulation.add_destination(to_route(index), behaviour, 300);
        }
        simulation.run_for(Duration::from_secs(delay_seconds));
        let loaded_count = count_healthy_starts(&mut simulation);
        assert!(loaded_count * 10 >= unloaded_count * 9, "row {row}: {loaded_count}");
    }
}

#[test]
fn a_new_destination_with_large_payloads_starts_beside_new_ones_that_never_read_theirs() {
    let mut simulation = Simulation::new(6144);
    for index in 0..200 {
        let behaviour = Behaviour { bytes: MIB, duration: TIMEOUT * 40, ..HANGING };
        simulation.add_destination(build_route(0, index + 1), behaviour, 10);
    }
    simulation.run_for(Duration::from_mins(1));
    let index =
        simulation.add_destination(build_route(0, 0), Behaviour { bytes: MIB, ..HEALTHY }, 20);
    assert_eq!(simulation.count_starts(index..index + 1, 1), 20);
}

#[test]
fn a_healthy_destination_keeps_its_rate_when_busy_neighbours_on_its_host_start_to_hang() {
    let mut simulation = Simulation::new(6144);
    for _ in 0..100 {
        simulation.add_destination(build_route(0, 0), HEALTHY, 1);
    }
    simulation.run_for(Duration::from_millis(300));
    for index in 0..100 {
        simulation.destinations[index].behaviour = HANGING;
        simulation.add_backlog(index, 300);
    }
    simulation.run_for(Duration::from_secs(1));
    assert!(simulation.attempts.len() > 4000);
    assert!(count_healthy_starts(&mut simulation) >= 25 * 128 * 8 / 10);
}

#[test]
fn a_later_wakeup_from_before_the_route_was_known_does_not_replace_an_earlier_one() {
    let (mut scheduler, queue, route) = (Scheduler::new(6144, 128), to_queue(0), build_route(0, 0));
    scheduler.schedule_wakeup(queue, START + TIMEOUT);
    let slot = scheduler.try_acquire_slot(queue, route, KIB).unwrap();
    scheduler.schedule_wakeup(queue, START);
    scheduler.release_slot(slot, None);
    scheduler.set_route(queue, route, None);
    assert_eq!(scheduler.get_next_due_time(), Some(START));
}

#[test]
fn contended_slots_are_shared_by_tenant_then_by_host() {
    let mut simulation = Simulation::new(256);
    // Tenant 0 has one host. Tenant 1 has a host with 40 destinations, and one with a single one.
    for (route, count) in [(build_route(0, 0), 2), (build_route(1, 1), 40), (build_route(1, 2), 1)]
    {
        for _ in 0..count {
            simulation.add_destination(route, HEALTHY, usize::MAX);
        }
    }
    simulation.run_for(Duration::from_secs(5));
    let counts = [0..2, 2..42, 42..43].map(|indexes| simulation.count_starts(indexes, 4) as f64);
    let total: f64 = counts.iter().sum();
    assert!(total > 20.0 * 256.0 * 0.8, "{counts:?}");
    for (count, expected_share) in counts.into_iter().zip([0.5, 0.25, 0.25]) {
        assert!((count / total - expected_share).abs() < 0.05, "{counts:?}");
    }
}

#[test]
fn failing_destinations_are_throttled_only_while_a_healthy_one_is_active() {
    let mut simulation = Simulation::new(6144);
    simulation.add_destination(build_route(1, 1), FAILING, usize::MAX);
    assert!(simulation.count_starts(0..1, 1) > 20_000);
    simulation.add_destination(build_route(0, 0), HEALTHY, 128 * 25);
    simulation.run_for(Duration::from_secs(2));
    assert!((800..1000).contains(&simulation.count_starts(0..1, 2)));
    simulation.run_for(Duration::from_secs(3));
    assert!(simulation.count_starts(0..1, 1) > 20_000);
}

#[test]
fn a_lone_destination_gets_all_of_its_slots_whatever_its_health() {
    for behaviour in [HEALTHY, SLOW, HANGING] {
        let mut simulation = Simulation::new(6144);
        simulation.add_destination(build_route(0, 0), behaviour, usize::MAX);
        for _ in 0..3 {
            simulation.run_for(TIMEOUT + Duration::from_millis(50));
            assert_eq!(simulation.attempts.len(), 128);
        }
    }
}

#[test]
fn every_backlog_drains_within_the_limits_and_leaves_no_state() {
    for seed in 0..40 {
        let mut rng = Rng::with_seed(seed);
        let mut simulation = Simulation::new([1, 2, 7, 300, 6144][seed as usize % 5]);
        let pick_behaviour = |rng: &mut Rng| Behaviour {
            bytes: [9 * KIB, 9 * KIB, 100 * KIB, 32 * MIB][rng.usize(..4)],
            ..[HEALTHY, HANGING, SLOW, FAILING][rng.usize(..4)]
        };
        for _ in 0..30 {
            let (route, behaviour) =
                (build_route(rng.usize(..3), rng.usize(..3)), pick_behaviour(&mut rng));
            let last_index = simulation.add_destination(route, behaviour, rng.usize(1..20));
            let index = rng.usize(..=last_index);
            simulation.destinations[index].behaviour = pick_behaviour(&mut rng);
            simulation.add_backlog(index, rng.usize(1..20));
            simulation.run_for(Duration::from_millis(rng.u64(..1500)));
        }
        simulation.run_for(TIMEOUT * 1200);
        for (index, destination) in simulation.destinations.iter().enumerate() {
            assert_eq!(destination.backlog, 0, "seed {seed}");
            assert!(
                simulation.scheduler.queues.get_state(to_queue(index)).is_none(),
                "seed {seed}"
            );
        }
        assert_eq!(simulation.scheduler.get_next_due_time(), None);
    }
}

#[test]
fn every_responsive_destination_starts_in_the_transaction_that_wakes_it() {
    for count in [30, 100, 200, 300] {
        let mut simulation = Simulation::new(6144);
        for index in 0..count {
            simulation.add_destination(build_route(index, 0), HEALTHY, 1);
        }
        simulation.run_for(Duration::from_millis(500));
        for index in 0..count {
            simulation.add_backlog(index, 1);
        }
        simulation.start_attempts();
        assert_eq!(simulation.attempts.len(), count);
    }
}

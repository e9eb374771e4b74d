//! Orders ready queues by tenant, then by host, then by queue. At each level the one with the
//! fewest bytes in flight comes first, and among equals the one that was served least recently.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::{route::Route, usage::Usage};
use crate::domain::ids::QueueId;

/// The parent of every tenant.
const ROOT: u32 = 0;

/// The parent, the bytes in flight, the sequence number of the last service, and the id.
type ReadySet<Id> = BTreeSet<(u32, usize, u32, Id)>;

fn find_first_child<Id: Copy + Default + Ord>(ready: &ReadySet<Id>, parent: u32) -> Option<Id> {
    let (found_parent, _, _, id) = ready.range((parent, 0, 0, Id::default())..).next()?;
    (*found_parent == parent).then_some(*id)
}

/// What one queue contributes to a `FairQueue`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Member {
    pub queue: QueueId,
    pub route: Route,
    pub usage: Usage,
    /// Increases each time that any queue is served. Wrapping reorders equals once.
    pub sequence: u32,
    pub is_ready: bool,
}

/// The sums over the queues of one tenant or host.
#[derive(Default)]
struct Group {
    usage: Usage,
    ready_count: u32,
    sequence: u32,
}

/// The tenants or the hosts that have an attempt in flight or a ready queue.
#[derive(Default)]
struct Level {
    groups: HashMap<(u32, u32), Group>,
    ready: ReadySet<u32>,
}

impl Level {
    fn update_group(&mut self, parent: u32, id: u32, update: impl FnOnce(&mut Group)) {
        let group = self.groups.entry((parent, id)).or_default();
        if group.ready_count > 0 {
            self.ready.remove(&(parent, group.usage.bytes, group.sequence, id));
        }
        update(group);
        if group.ready_count > 0 {
            self.ready.insert((parent, group.usage.bytes, group.sequence, id));
        } else if group.usage.slots == 0 {
            self.groups.remove(&(parent, id));
        }
    }

    fn get_usage(&self, parent: u32, id: u32) -> Usage {
        self.groups.get(&(parent, id)).map_or(Usage::ZERO, |group| group.usage)
    }
}

#[derive(Default)]
pub struct FairQueue {
    tenants: Level,
    hosts: Level,
    ready_queues: ReadySet<QueueId>,
    usage: Usage,
}

impl FairQueue {
    pub fn insert_member(&mut self, member: Member) {
        if member.is_ready {
            self.ready_queues.insert(to_ready_key(member));
        }
        self.usage = self.usage + member.usage;
        self.update_groups(member.route, |group| {
            group.usage = group.usage + member.usage;
            group.ready_count += u32::from(member.is_ready);
            group.sequence = group.sequence.max(member.sequence);
        });
    }

    /// `member` must equal the one that was inserted.
    pub fn remove_member(&mut self, member: Member) {
        if member.is_ready {
            self.ready_queues.remove(&to_ready_key(member));
        }
        self.usage = self.usage - member.usage;
        self.update_groups(member.route, |group| {
            group.usage = group.usage - member.usage;
            group.ready_count -= u32::from(member.is_ready);
        });
    }

    pub fn find_next_queue(&self) -> Option<QueueId> {
        let tenant = find_first_child(&self.tenants.ready, ROOT)?;
        find_first_child(&self.ready_queues, find_first_child(&self.hosts.ready, tenant)?)
    }

    pub fn count_ready_queues(&self) -> usize {
        self.ready_queues.len()
    }

    pub fn get_total_usage(&self) -> Usage {
        self.usage
    }

    /// Returns the usage of the route's tenant plus that of its host.
    pub fn sum_route_usage(&self, route: Route) -> Usage {
        self.tenants.get_usage(ROOT, route.tenant) + self.hosts.get_usage(route.tenant, route.host)
    }

    fn update_groups(&mut self, route: Route, update: impl Fn(&mut Group)) {
        self.tenants.update_group(ROOT, route.tenant, &update);
        self.hosts.update_group(route.tenant, route.host, &update);
    }
}

fn to_ready_key(member: Member) -> (u32, usize, u32, QueueId) {
    (member.route.host, member.usage.bytes, member.sequence, member.queue)
}

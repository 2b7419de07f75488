//! The order in which zones get their turn.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{
    count::{Count, Gap},
    loss::{broken_since, may_go_past_the_limit},
    pod_group::PodGroup,
    reservations::{LastTurn, Reservation, Wait},
    room::Room,
    zones::Zone,
};
use crate::{collections::HashSet, timings::PLACE_IN_LINE};

/// Drains that begin within this time of each other have arrived together.
const TOGETHER: SignedDuration = SignedDuration::from_secs(20);

/// For the DaemonSet controller, which picks pods at random, to come to the rest of a zone.
const TIME_TO_PICK: SignedDuration = SignedDuration::from_mins(1);

/// How long a zone that is whole keeps its turn for the nodes that still wait there. Another PDB may hold them for good.
const TIME_TO_FOLLOW: SignedDuration = SignedDuration::from_secs(30);

/// The drains that go before others of a PDB with turns.
pub struct Queue<'a> {
    count: &'a Count<'a>,
    now: Timestamp,
    /// The zone that has the turn or had the last one, and when that began.
    turn: Option<(Zone<'a>, Timestamp)>,
    /// Those that have waited longest for their turn, each in another zone.
    first: Vec<InLine<'a>>,
    /// The one that has waited longest in the zone that had the last turn, whichever PDB refuses it.
    left_over: Option<InLine<'a>>,
}

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
struct InLine<'a> {
    since: Timestamp,
    node: &'a str,
    zone: Zone<'a>,
}

/// A node in another zone that must go first.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub enum Ahead<'a> {
    /// Otherwise a zone would need a second turn for the nodes that had to wait for their neighbours.
    InTheLastTurn(&'a str),
    /// Otherwise drains that keep arriving in one zone would keep its turn for good.
    WaitedLonger(&'a str),
}

/// When the turn of a node in this zone began, as it is stored.
pub fn began(count: &Count, zone: Option<&str>) -> Option<Timestamp> {
    let of_reserved = count
        .gaps
        .iter()
        .filter_map(Gap::reservation)
        .filter_map(|reservation| reservation.turn_began);
    of_reserved.min().or_else(|| {
        Some(
            stored_turn(count)
                .filter(|turn| zone == Some(&turn.zone))?
                .began,
        )
    })
}

fn stored_turn<'a>(count: &Count<'a>) -> Option<&'a LastTurn> {
    count
        .reservations
        .pdbs
        .get(&count.pdb.metadata.key())?
        .last_turn
        .as_ref()
}

/// What to store as this PDB's last turn now.
pub fn last(count: &Count, now: Timestamp) -> Option<LastTurn> {
    let label = count.pdb.metadata.annotations.one_at_a_time.as_deref()?;
    let turn_of = |reservation: &Reservation| {
        Some((
            reservation.turn_began?,
            reservation.node.zones.get(label)?.clone(),
        ))
    };
    if let Some((began, zone)) = count
        .gaps
        .iter()
        .filter_map(Gap::reservation)
        .filter_map(turn_of)
        .min()
    {
        return Some(LastTurn {
            zone,
            began,
            whole_since: None,
        });
    }
    let mut turn = stored_turn(count)?.clone();
    let mut nodes_down = count
        .gaps
        .iter()
        .filter_map(|gap| count.cluster.node(gap.node()?));
    // A pod that breaks later begins no new wait for those who are left over.
    if turn.whole_since.is_none()
        && nodes_down.any(|node| node.metadata.labels.get(label) == Some(&turn.zone))
    {
        return Some(turn);
    }
    (count.cluster.age(*turn.whole_since.get_or_insert(now), now) < TIME_TO_FOLLOW).then_some(turn)
}

impl<'a> Queue<'a> {
    pub fn of(room: &Room<'a>, now: Timestamp) -> Self {
        let count = room.count;
        let mut queue = Self {
            count,
            now,
            turn: None,
            first: Vec::new(),
            left_over: None,
        };
        let is_broken = count
            .gaps
            .iter()
            .any(|gap| may_go_past_the_limit(count, gap, now));
        let Some(turns) = room.turns.as_ref().filter(|_| !is_broken) else {
            return queue;
        };
        let in_line = |(node, wait): (&'a String, &'a Wait)| {
            let has_gone = wait.is_in_service
                && count.cluster.age(wait.asked_at, now).unsigned_abs() >= PLACE_IN_LINE;
            count.cluster.node(node).filter(|_| !has_gone)?;
            Some((
                InLine {
                    since: queue.seen(wait.since),
                    node,
                    zone: turns.zone_of(node),
                },
                wait,
            ))
        };
        let mut waiting = Vec::from_iter(count.reservations.waits.iter().filter_map(in_line));
        waiting.sort_unstable_by_key(|(waiter, _)| *waiter);

        if let Some(turn) =
            stored_turn(count).filter(|_| turns.disrupted.is_empty() && !waiting.is_empty())
        {
            let counted = HashSet::from_iter(count.up.iter().filter_map(|replica| replica.node()));
            let mut waiters = waiting.iter().map(|(waiter, _)| *waiter);
            queue.left_over = waiters.find(|waiter| {
                waiter.zone == Zone::Value(&turn.zone) && counted.contains(waiter.node)
            });
        }

        let key = count.pdb.metadata.key();
        let first_breakage = count
            .gaps
            .iter()
            .filter_map(|gap| broken_since(count, gap, now))
            .min();
        for (waiter, wait) in waiting {
            // A pod that was broken before then keeps the other zone waiting anyway.
            let is_held_by_drains = first_breakage.is_none_or(|broken| broken > waiter.since);
            let is_needed =
                queue.first.len() < 2 && queue.first.iter().all(|first| first.zone != waiter.zone);
            if wait.is_for_turn && wait.pdb == key && is_held_by_drains && is_needed {
                queue.first.push(waiter);
            }
        }
        let zone = room
            .current_zone()
            .or(stored_turn(count).map(|turn| Zone::Value(&turn.zone)));
        queue.turn = zone.and_then(|zone| Some((zone, queue.seen(began(count, zone.value())?))));
        queue
    }

    /// For a node in this zone that has room.
    pub fn ahead_of(&self, node: &str, zone: Zone<'a>) -> Option<Ahead<'a>> {
        if self.first.is_empty() && self.left_over.is_none() {
            return None;
        }
        let own_wait = self.count.reservations.waits.get(node);
        let own = InLine {
            since: own_wait.map_or(self.now, |wait| self.seen(wait.since)),
            node: "",
            zone,
        };
        let is_elsewhere = |other: &&InLine| other.zone != zone;
        if let Some(left_over) = self
            .left_over
            .iter()
            .find(is_elsewhere)
            .filter(|other| !self.is_late(other, &own))
        {
            return Some(Ahead::InTheLastTurn(left_over.node));
        }
        let first = self.first.iter().find(is_elsewhere)?;
        self.is_late(&own, first)
            .then_some(Ahead::WaitedLonger(first.node))
    }

    /// Whether it arrived well after the other one, and well after its own zone's turn began.
    fn is_late(&self, waiter: &InLine, other: &InLine) -> bool {
        let turn_began = self
            .turn
            .filter(|(zone, _)| *zone == waiter.zone)
            .map_or(Timestamp::MIN, |(_, began)| began);
        waiter.since.duration_since(other.since.max(turn_began)) > TOGETHER
    }

    fn seen(&self, stored: Timestamp) -> Timestamp {
        self.count.cluster.first_seen(stored).unwrap_or(self.now)
    }
}

/// Another zone in which a rollout has just replaced some pods like these, and not all. It is finished first.
pub fn half_rolled<'a>(
    room: &Room<'a>,
    node: &'a str,
    old: &PodGroup,
    now: Timestamp,
) -> Option<Zone<'a>> {
    let (turns, count, owner) = (room.turns.as_ref()?, room.count, old.daemonset()?);
    let (own, generation) = (turns.zone_of(node), old.generation());
    let (mut with_old, mut last_new) = (BTreeSet::new(), BTreeMap::new());
    for replica in &count.up {
        if let Some(node) = replica.node().filter(|_| {
            replica
                .group
                .daemonset()
                .is_some_and(|its| its.uid == owner.uid)
        }) {
            let (zone, its) = (turns.zone_of(node), replica.group.generation());
            if its == generation {
                with_old.insert(zone);
            } else if its > generation {
                let last = last_new.entry(zone).or_insert(replica.pod.since);
                *last = replica.pod.since.max(*last);
            }
        }
    }
    if last_new.contains_key(&own) || turns.disrupted.contains(&own) {
        return None;
    }
    let daemonset = count
        .cluster
        .daemonset(&count.pdb.metadata.namespace, owner)?;
    let patience =
        TIME_TO_PICK + SignedDuration::from_secs(daemonset.spec.min_ready_seconds.into());
    with_old.into_iter().find(|zone| {
        last_new
            .get(zone)
            .is_some_and(|last| now.duration_since(*last) < patience)
    })
}

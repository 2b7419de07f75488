//! The order in which zones get their turn.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{
    count::{Count, Gap},
    loss::{broken_since, may_go_past_the_limit},
    pod_group::PodGroup,
    room::Room,
    zones::Zone,
};

/// Drains that begin within this time of each other have arrived together.
const TOGETHER: SignedDuration = SignedDuration::from_secs(20);

/// For the DaemonSet controller, which picks pods at random, to come to the rest of a zone.
const TIME_TO_PICK: SignedDuration = SignedDuration::from_mins(1);

/// As it is stored.
pub fn began(count: &Count) -> Option<Timestamp> {
    count
        .gaps
        .iter()
        .filter_map(Gap::reservation)
        .filter_map(|reservation| reservation.turn_began)
        .min()
}

/// A node in another zone that must go first. Otherwise drains that keep arriving in one zone would keep its turn for good.
pub fn next_in_line<'a>(room: &Room<'a>, node: &'a str, now: Timestamp) -> Option<&'a str> {
    let (turns, count) = (room.turns.as_ref()?, room.count);
    if count
        .gaps
        .iter()
        .any(|gap| may_go_past_the_limit(count, gap, now))
    {
        return None;
    }
    let seen = |stored| count.cluster.first_seen(stored).unwrap_or(now);
    let own_wait = count
        .reservations
        .waits
        .get(&count.cluster.node(node)?.metadata.uid);
    let arrived = own_wait.map_or(now, |wait| seen(wait.since));
    let turn_began = began(count).map_or(Timestamp::MIN, seen);
    let first_breakage = count
        .gaps
        .iter()
        .filter_map(|gap| broken_since(count, gap, now))
        .min();

    let first = count.waits().into_iter().find(|wait| {
        let since = seen(wait.since);
        // A pod that was broken before then keeps the other zone waiting anyway.
        let is_held_by_drains = first_breakage.is_none_or(|broken| broken > since);
        wait.is_for_turn
            && is_held_by_drains
            && turns.zone_of(&wait.name) != turns.zone_of(node)
            && arrived.duration_since(since.max(turn_began)) > TOGETHER
    });
    Some(&first?.name)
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

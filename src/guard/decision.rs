//! Whether a node may go now.
//!
//! A drain skips DaemonSet pods, but evicts the guard pod, and we decide that eviction. Admitting it reserves the
//! node, whose pods count as down from then on.

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use crate::{
    collections::HashSet,
    k8s::objects::{Node, OwnerReference},
    pdb::{
        count::{Cause, Count, Gap, Purpose},
        coverage::{Coverage, Uncounted, Workloads},
        guard_settings,
        reservations::{Place, Reservations},
        room::{Room, Shortage},
    },
    timings::LONG_UNHEALTHY,
};

/// Drains that begin within this time of each other have arrived together.
const TOGETHER: SignedDuration = SignedDuration::from_secs(20);

#[derive(Debug, PartialEq)]
pub enum Decision {
    Go(Place),
    /// With where the node stands now.
    Wait(Refusal, Place),
    /// The scales of these controllers, in this namespace, must be read first.
    Read(String, Vec<OwnerReference>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    /// Its namespace and name.
    pub pdb: String,
    pub cause: String,
    /// Whether the node waits for its zone's turn.
    pub is_for_turn: bool,
}

impl Refusal {
    pub fn message(&self, node: &str) -> String {
        format!(
            "Node {node} must wait for PodDisruptionBudget {}. {}",
            self.pdb, self.cause
        )
    }
}

/// The nodes that need a guard pod: those to which a DaemonSet pod of a guarded PDB is bound.
pub fn nodes_to_guard<'a>(guarded: &[Coverage<'a>]) -> HashSet<&'a str> {
    let groups = guarded
        .iter()
        .flat_map(|coverage| &coverage.groups)
        .filter(|group| group.daemonset().is_some());
    groups
        .flat_map(|group| group.pods().values())
        .filter(|pod| pod.is_bound)
        .filter_map(|pod| pod.node.as_deref())
        .collect()
}

/// Whether it goes without waiting: it is down already, or somebody has said so.
pub fn is_let_through(node: &Node, reservations: &Reservations) -> bool {
    reservations.of(node).is_some()
        || node.metadata.annotations.guard_drains.as_deref() == Some("false")
}

/// A node is reserved for all its PDBs or for none.
pub fn decide(
    guarded: &[Coverage],
    node: &Node,
    reservations: &Reservations,
    workloads: &Workloads,
    now: Timestamp,
) -> Decision {
    let is_let_through = is_let_through(node, reservations);
    let mut place = Place::default();
    let mut first_refusal = None;
    for coverage in guarded.iter().filter(|coverage| coverage.concerns(node)) {
        let count = Count::of(coverage, reservations, Purpose::Decision, now);
        if let Ok(count) = &count {
            note_place(count, node, &mut place, now);
        }
        if is_let_through || first_refusal.is_some() {
            continue;
        }
        let pdb = &coverage.pdb.metadata;
        first_refusal = match count
            .and_then(|count| ask(coverage, count, &node.metadata.name, workloads, now))
        {
            Ok(refusal) => refusal,
            Err(Uncounted::Unread(controllers)) => {
                return Decision::Read(pdb.namespace.clone(), controllers);
            }
            Err(uncounted) => Some(Refusal {
                pdb: pdb.key(),
                cause: format!("The disruption budget cannot be computed: {uncounted}."),
                is_for_turn: false,
            }),
        };
    }
    match first_refusal {
        Some(refusal) => Decision::Wait(refusal, place),
        None => Decision::Go(place),
    }
}

/// Asks one PDB. A node that is lost anyway needs no other workload's scale.
fn ask(
    coverage: &Coverage,
    count: Count,
    node: &str,
    workloads: &Workloads,
    now: Timestamp,
) -> Result<Option<Refusal>, Uncounted> {
    let cost = count.cost_of_node(node);
    let mut own_gaps = count.gaps.iter().filter(|gap| gap.node() == Some(node));
    if cost == 0 && own_gaps.all(|gap| may_go_past_the_limit(&count, gap, now)) {
        return Ok(None);
    }
    let count = count.with_other_replicas(coverage.other_replicas(workloads)?);
    Ok(refusal(&Room::of(&count), node, cost, now))
}

/// Those for which this PDB has no room, all at once.
pub fn nodes_without_room<'a>(count: &Count<'a>, now: Timestamp) -> Vec<&'a str> {
    let mut costs = count.costs();
    let held_gaps = count
        .gaps
        .iter()
        .filter(|gap| !may_go_past_the_limit(count, gap, now));
    for node in held_gaps.filter_map(Gap::node) {
        costs.entry(node).or_insert(0);
    }
    let room = Room::of(count);
    costs.retain(|node, cost| room.shortage(Some(node), *cost).is_some());
    costs.into_keys().collect()
}

fn note_place(count: &Count, node: &Node, place: &mut Place, now: Timestamp) {
    let name = Some(node.metadata.name.as_str());
    let up = count.up.iter().filter(|replica| replica.node() == name);
    let down = count.gaps.iter().filter(|gap| gap.node() == name);
    let owners: Vec<_> = up
        .filter_map(|replica| Some(&replica.group.daemonset()?.uid))
        .chain(down.filter_map(|gap| Some(&gap.daemonset?.metadata.uid)))
        .collect();
    for (daemonset, size) in &count.sizes {
        if owners.contains(&&daemonset.metadata.uid) {
            place.counts.insert(daemonset.metadata.key(), *size);
        }
    }
    for (_, label) in guard_settings::zone_labels(count.pdb) {
        if let Some(zone) = node.metadata.labels.get(label) {
            place.zones.insert(label.into(), zone.into());
        }
    }
    if count.pdb.metadata.annotations.one_at_a_time.is_some() {
        place.turn_began = Some(turn_began(count).unwrap_or(now));
    }
}

fn turn_began(count: &Count) -> Option<Timestamp> {
    let reserved = count.gaps.iter().filter_map(Gap::reserved_node);
    reserved
        .filter_map(|node| count.reservations.nodes.get(node)?.place.turn_began)
        .min()
}

/// `None` unless its pod is unhealthy or missing.
fn broken_since(count: &Count, gap: &Gap, now: Timestamp) -> Option<Timestamp> {
    match gap.cause {
        // It was let go a moment ago.
        Cause::Unhealthy(replica) if replica.pod.is_healthy() => Some(now),
        Cause::Unhealthy(replica) => Some(replica.pod.since),
        Cause::NoPod(node) => Some(count.cluster.last_loss_of_a_pod(node, now)),
        _ => None,
    }
}

/// A pod that restarts must not let its node go, and one that stays broken must not stop that node's repair.
fn may_go_past_the_limit(count: &Count, gap: &Gap, now: Timestamp) -> bool {
    let Some(since) = broken_since(count, gap, now) else {
        return false;
    };
    let node = gap.node().and_then(|node| count.cluster.nodes()?.get(node));
    node.is_some_and(|node| node.is_dead())
        || now.duration_since(since) >= LONG_UNHEALTHY
        || count.pdb.always_allows_unhealthy()
}

fn refusal<'a>(room: &Room<'a>, node: &'a str, cost: i64, now: Timestamp) -> Option<Refusal> {
    let pdb = room.count.pdb.metadata.key();
    let Some(shortage) = room.shortage(Some(node), cost) else {
        let first = if cost > 0 {
            next_in_line(room, node, now)?
        } else {
            return None;
        };
        let cause = format!(
            "The disruption budget gives each zone a turn, and {first} in another zone has waited longer."
        );
        return Some(Refusal {
            pdb,
            cause,
            is_for_turn: true,
        });
    };

    let mut cause = room.in_words(&shortage, cost);
    if cost == 0 {
        cause += " This node may also go once its own pod has been unhealthy for 5 minutes.";
    }
    if matches!(shortage, Shortage::Limit { .. }) && may_be_a_whole_pool(room.count, node) {
        cause += " To drain a whole pool before any of its nodes is deleted, use an integer minAvailable.";
    }
    Some(Refusal {
        pdb,
        cause,
        is_for_turn: matches!(shortage, Shortage::Turn(_)),
    })
}

fn may_be_a_whole_pool(count: &Count, node: &str) -> bool {
    let is_cordoned = |name: &str| {
        count
            .cluster
            .nodes()
            .and_then(|nodes| nodes.get(name))
            .is_some_and(|node| node.spec.unschedulable)
    };
    let mut others = count
        .up
        .iter()
        .filter_map(|replica| replica.node())
        .filter(|other| *other != node);
    count.pdb.needs_scale() && !count.reserved_nodes().is_empty() && others.any(is_cordoned)
}

/// A node in another zone that must go first. Otherwise drains that keep arriving in one zone would keep its turn for good.
fn next_in_line<'a>(room: &Room<'a>, node: &'a str, now: Timestamp) -> Option<&'a str> {
    let (turns, count) = (room.turns.as_ref()?, room.count);
    if count
        .gaps
        .iter()
        .any(|gap| may_go_past_the_limit(count, gap, now))
    {
        return None;
    }
    let waits = &count.reservations.waits;
    let arrived = waits.get(node).map_or(now, |wait| wait.since);
    let turn_began = turn_began(count).unwrap_or(Timestamp::MIN);
    let first_breakage = count
        .gaps
        .iter()
        .filter_map(|gap| broken_since(count, gap, now))
        .min();

    count.waiting_nodes().into_iter().find(|other| {
        let Some(wait) = waits.get(*other) else {
            return false;
        };
        // A pod that was broken before then keeps the other zone waiting anyway.
        let is_held_by_drains = first_breakage.is_none_or(|broken| broken > wait.since);
        wait.is_for_turn
            && is_held_by_drains
            && turns.zone_of(other) != turns.zone_of(node)
            && arrived.duration_since(wait.since.max(turn_began)) > TOGETHER
    })
}

#[cfg(test)]
mod tests;

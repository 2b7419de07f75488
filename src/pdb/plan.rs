//! Splits nodes into waves that the one rule admits whole. Whatever is down now is taken to stay down, apart from the
//! reserved ones among these nodes, which are in the first wave.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;

use super::{
    admit::{Disruption, Reason, goes_without_waiting, refusal},
    count::{Cause, Purpose},
    coverage::{Cluster, Coverage, Workloads, count},
    loss::Loss,
    missing,
    room::{NodeZones, Room},
    zones::Zone,
};
use crate::{
    collections::{HashMap, HashSet},
    k8s::objects::Node,
};

#[derive(Debug, Default)]
pub struct Plan {
    /// The names in each are sorted.
    pub waves: Vec<Vec<String>>,
    /// By name, each with the words of its refusal.
    pub blocked: BTreeMap<String, String>,
}

/// What a node takes from one PDB.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
struct Demand<'a> {
    /// An index into the rooms.
    pdb: usize,
    zones: NodeZones<'a>,
    cost: i64,
}

/// Nodes that take the same from every PDB, and have no wave yet.
struct Alike<'a> {
    demands: Vec<Demand<'a>>,
    nodes: Vec<&'a Node>,
}

impl Plan {
    pub fn of(view: &dyn Cluster, workloads: &Workloads, nodes: &[&Node], now: Timestamp) -> Self {
        let reservations = view.reservations();
        let (reserved, nodes): (Vec<&Node>, Vec<_>) = nodes
            .iter()
            .partition(|node| reservations.of(node).is_some());

        let mut counts = Vec::new();
        let mut reasons = HashMap::<&str, Vec<Reason>>::default();
        for coverage in Coverage::all_guarded(view) {
            match coverage.count(workloads, Purpose::Decision, now) {
                Ok(count) => counts.push(count),
                Err(uncounted) => {
                    for node in coverage.concerned(nodes.iter().copied()) {
                        reasons
                            .entry(&node.metadata.name)
                            .or_default()
                            .push(Reason::uncounted(coverage.pdb, &uncounted));
                    }
                }
            }
        }
        for node in &nodes {
            for pdb in missing::awaited_on(view, reservations, node) {
                reasons
                    .entry(&node.metadata.name)
                    .or_default()
                    .push(Reason::awaited(pdb));
            }
        }
        let (mut left, nodes): (Vec<&Node>, Vec<_>) = nodes
            .iter()
            .partition(|node| reasons.contains_key(node.metadata.name.as_str()));

        let mut rooms = Vec::from_iter(counts.iter().map(Room::of));
        let mut groups = group(&nodes, &rooms, now);
        let mut wave = [fill(&rooms, &mut groups), reserved.clone()].concat();
        bring_back(&reserved, &mut rooms);
        let mut plan = Self::default();
        while !wave.is_empty() {
            plan.add_wave(&wave);
            wave = fill(&rooms, &mut groups);
        }

        for group in &groups {
            let shared = group.reasons(&rooms, now);
            for node in &group.nodes {
                reasons.insert(&node.metadata.name, shared.clone());
                left.push(node);
            }
        }
        left.sort_by_key(|node| &node.metadata.name);
        for node in left {
            if goes_without_waiting(node, reservations) {
                plan.add_wave(&[node]);
            } else {
                let reasons = reasons
                    .remove(node.metadata.name.as_str())
                    .unwrap_or_default();
                plan.blocked.insert(
                    node.metadata.name.clone(),
                    Disruption::Drain(node).refusal(&reasons),
                );
            }
        }
        plan
    }

    fn add_wave(&mut self, nodes: &[&Node]) {
        let mut names = Vec::from_iter(nodes.iter().map(|node| node.metadata.name.clone()));
        names.sort();
        self.waves.push(names);
    }
}

fn group<'a>(nodes: &[&'a Node], rooms: &[Room<'a>], now: Timestamp) -> Vec<Alike<'a>> {
    let mut demands = HashMap::<_, Vec<_>>::default();
    for (pdb, room) in rooms.iter().enumerate() {
        for Loss { node, cost, .. } in Loss::of_each_node(room.count, now) {
            demands.entry(node).or_default().push(Demand {
                pdb,
                zones: room.zones_of(node),
                cost,
            });
        }
    }
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for node in nodes {
        groups
            .entry(
                demands
                    .remove(&Some(node.metadata.name.as_str()))
                    .unwrap_or_default(),
            )
            .or_default()
            .push(*node);
    }
    let alike = |(demands, mut nodes): (_, Vec<&'a Node>)| {
        // They are taken from the end.
        nodes.sort_by_key(|node| std::cmp::Reverse(&node.metadata.name));
        Alike { demands, nodes }
    };
    groups.into_iter().map(alike).collect()
}

/// Takes one wave out of the groups. The next node always comes from the group whose limits need the most waves yet.
fn fill<'a>(rooms: &[Room<'a>], groups: &mut Vec<Alike<'a>>) -> Vec<&'a Node> {
    let mut backlog = Backlog::of(groups, rooms);
    let (mut rooms, mut wave) = (rooms.to_vec(), Vec::new());
    let mut open = Vec::from_iter(groups.iter_mut().rev());
    loop {
        open.retain(|group| {
            !group.nodes.is_empty() && !group.demands.iter().any(|demand| demand.is_short(&rooms))
        });
        let ranked = open.iter_mut().map(|group| (backlog.urgency(group), group));
        let Some((_, group)) = ranked.max_by(|(first, _), (second, _)| first.total_cmp(second))
        else {
            break;
        };
        let Some(node) = group.nodes.pop() else { break };
        for demand in &group.demands {
            backlog.add(demand, -1);
            if let Some(room) = rooms.get_mut(demand.pdb) {
                room.take_down(&node.metadata.name, demand.cost);
            }
        }
        wave.push(node);
    }
    groups.retain(|group| !group.nodes.is_empty());
    wave
}

fn bring_back(reserved: &[&Node], rooms: &mut [Room]) {
    let names = HashSet::from_iter(reserved.iter().map(|node| &node.metadata.name));
    for room in rooms {
        for gap in &room.count.gaps {
            if let Cause::Reserved(node) = gap.cause
                && names.contains(&node.name)
            {
                room.take_down(&node.name, -1);
            }
        }
    }
}

/// For each limit, of a PDB or of a zone in it: the replicas that have yet to go, and how many may go at once.
struct Backlog<'a>(BTreeMap<(usize, Option<Zone<'a>>), (i64, i64)>);

impl<'a> Backlog<'a> {
    fn of(groups: &[Alike<'a>], rooms: &[Room<'a>]) -> Self {
        let mut backlog = Self(BTreeMap::new());
        for group in groups {
            for demand in &group.demands {
                backlog.add(demand, count(group.nodes.len()));
            }
        }
        for ((pdb, zone), (_, at_once)) in &mut backlog.0 {
            *at_once = rooms
                .get(*pdb)
                .map_or(0, |room| room.spare_in(*zone))
                .max(1);
        }
        backlog
    }

    fn add(&mut self, demand: &Demand<'a>, nodes: i64) {
        for limit in demand.limits() {
            self.0.entry(limit).or_default().0 += nodes * demand.cost;
        }
    }

    /// The power lets the tightest limit count most. A node that takes more of a limit is harder to fit in later.
    fn urgency(&self, group: &Alike<'a>) -> f64 {
        let of_demand = |demand: &Demand<'a>| {
            let limits = demand.limits().filter_map(|limit| self.0.get(&limit));
            let waves =
                limits.map(|(replicas, at_once)| (*replicas as f64 / *at_once as f64).powi(4));
            demand.cost as f64 * waves.sum::<f64>()
        };
        group.demands.iter().map(of_demand).sum()
    }
}

impl<'a> Demand<'a> {
    fn is_short(&self, rooms: &[Room<'a>]) -> bool {
        rooms
            .get(self.pdb)
            .is_some_and(|room| room.shortages(self.zones, self.cost).next().is_some())
    }

    fn limits(&self) -> impl Iterator<Item = (usize, Option<Zone<'a>>)> + use<'a> {
        let (pdb, (_, share)) = (self.pdb, self.zones);
        [None]
            .into_iter()
            .chain(share.map(Some))
            .map(move |zone| (pdb, zone))
    }
}

impl<'a> Alike<'a> {
    fn reasons(&self, rooms: &[Room<'a>], now: Timestamp) -> Vec<Reason> {
        let reason = |demand: &Demand| {
            let room = rooms.get(demand.pdb)?;
            refusal(
                room,
                &Loss::of_node(
                    room.count,
                    &self.nodes.first()?.metadata.name,
                    demand.cost,
                    now,
                )?,
                now,
            )
        };
        self.demands
            .iter()
            .filter(|demand| demand.is_short(rooms))
            .filter_map(reason)
            .collect()
    }
}

#[cfg(test)]
mod tests;

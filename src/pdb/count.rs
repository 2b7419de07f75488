//! The one count of a PDB. It counts nodes, and everything that needs to know a PDB's room asks here.
//!
//! A node counts for a DaemonSet if that should run on it, has a bound pod on it, or was wanted before its drain began.
//! It is up if it has a Ready pod that is neither terminating nor evicted, and it is not reserved. A second pod on a
//! node adds nothing. The pods of other workloads count one by one, as they do for the disruption controller.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use k8s_openapi::jiff::Timestamp;

use super::{
    coverage::{Coverage, Uncounted, Workloads, count},
    numbers::Numbers,
    placement,
    pod_group::{Member, PodGroup},
    reservations::Reservations,
    scale,
};
use crate::{
    k8s::objects::{DaemonSet, Node, Nodes, Pdb, Taint},
    names,
    text::{counted, some_of},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// To decide an eviction or a drain.
    Decision,
    /// For the PDB's status. That must leave room for the pods that a reserved node's own drain has yet to evict.
    Status,
}

pub struct Count<'a> {
    pub pdb: &'a Pdb,
    /// The replicas that should be up.
    pub expected: i64,
    /// Those of them that are not a DaemonSet's.
    other_replicas: i64,
    /// The node of each replica that is.
    up: Vec<Option<&'a str>>,
    /// The Ready pods of deleted nodes. They show in the status until they are collected, and make no room.
    pub left_behind: i64,
    pub gaps: Vec<Gap<'a>>,
    /// The healthy pods that share their node with another of their DaemonSet.
    pub second_pods: Vec<Replica<'a>>,
    /// The pods that were evicted, and have not begun to terminate, each with the time of its eviction.
    pub evicted: BTreeMap<&'a str, Timestamp>,
}

/// Replicas that are not up.
pub struct Gap<'a> {
    /// `None` for another workload's pod.
    pub daemonset: Option<&'a DaemonSet>,
    pub cause: Cause<'a>,
}

#[derive(Clone, Copy)]
pub enum Cause<'a> {
    Unhealthy(Replica<'a>),
    /// The name of the node.
    Reserved(&'a str),
    /// This node has no pod that the PDB selects.
    NoPod(&'a str),
    /// The DaemonSet is that many nodes below its floor.
    BelowFloor(i64),
    /// The DaemonSet's status counts that many nodes that we do not see.
    Unseen(i64),
}

#[derive(Clone, Copy)]
pub struct Replica<'a> {
    pub name: &'a str,
    pub pod: &'a Member,
    group: &'a PodGroup,
}

/// How much a pod does for its node. The best one stands for the node.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Standing {
    Unscheduled,
    Terminating,
    Unhealthy,
    Healthy,
}

struct Counter<'a, 'b> {
    count: Count<'a>,
    nodes: Option<&'a Nodes>,
    /// `None` unless the PDB is guarded.
    reservations: Option<&'b Reservations>,
    purpose: Purpose,
}

impl<'a> Coverage<'a> {
    /// With the reservations that the cluster has.
    pub fn count(
        &self,
        workloads: &Workloads,
        purpose: Purpose,
        now: Timestamp,
    ) -> Result<Count<'a>, Uncounted> {
        let count = Count::of(self, self.cluster.reservations(), purpose, now)?;
        Ok(count.with_other_replicas(self.other_replicas(workloads)?))
    }
}

impl<'a> Count<'a> {
    /// It expects only the DaemonSets' replicas, until [`Self::with_other_replicas`] adds the rest.
    pub fn of(
        coverage: &Coverage<'a>,
        reservations: &Reservations,
        purpose: Purpose,
        now: Timestamp,
    ) -> Result<Self, Uncounted> {
        let count = Self {
            pdb: coverage.pdb,
            expected: 0,
            other_replicas: 0,
            up: Vec::new(),
            left_behind: 0,
            gaps: Vec::new(),
            second_pods: Vec::new(),
            evicted: coverage.evicted(now),
        };
        let reservations = coverage.is_guarded().then_some(reservations);
        let mut counter = Counter {
            count,
            nodes: coverage.cluster.nodes(),
            reservations,
            purpose,
        };
        for pods in &coverage.daemonsets {
            let daemonset = pods
                .daemonset
                .ok_or_else(|| Uncounted::UnknownDaemonSet(pods.owner.clone()))?;
            counter.add_daemonset(daemonset, &pods.groups);
        }
        for replica in replicas(&coverage.other_groups()) {
            counter.add_replica(None, replica);
        }
        Ok(counter.count)
    }

    pub fn with_other_replicas(mut self, replicas: i64) -> Self {
        self.expected += replicas;
        self.other_replicas += replicas;
        self
    }

    /// What the DaemonSets add to the status's `expectedPods`.
    pub fn daemonset_nodes(&self) -> i64 {
        self.expected + self.left_behind - self.other_replicas
    }

    pub fn healthy(&self) -> i64 {
        count(self.up.len())
    }

    /// As a PDB's status shows them.
    pub fn numbers(&self) -> Numbers {
        let numbers = Numbers::compute(self.pdb.limit().as_ref(), self.expected, self.healthy());
        Numbers {
            expected_pods: numbers.expected_pods + self.left_behind,
            current_healthy: numbers.current_healthy + self.left_behind,
            desired_healthy: numbers.desired_healthy + self.left_behind,
            ..numbers
        }
    }

    /// How many replicas go down with this node.
    pub fn cost_of_node(&self, node: &str) -> i64 {
        count(self.up.iter().filter(|up| **up == Some(node)).count())
    }

    pub fn is_reserved(&self, node: &str) -> bool {
        self.gaps
            .iter()
            .any(|gap| matches!(gap.cause, Cause::Reserved(reserved) if reserved == node))
    }

    /// In words, what uses the PDB up. `None` if it is within its limit with `cost` more replicas down.
    pub fn shortage(&self, cost: i64) -> Option<String> {
        let Some(limit) = self.pdb.limit() else {
            return Some("It sets no limit, so it allows no disruption.".into());
        };
        let needed = Numbers::compute(Some(&limit), self.expected, self.healthy()).desired_healthy;
        let remaining = self.healthy() - cost;
        if remaining >= needed {
            return None;
        }
        let needed = counted(needed, "healthy pod");
        Some(format!(
            "With {limit} it needs {needed}, and would have {remaining}.{}",
            self.gaps_in_words()
        ))
    }

    fn gaps_in_words(&self) -> String {
        let mut reserved = BTreeSet::new();
        let mut unhealthy = BTreeSet::new();
        let mut empty = BTreeSet::new();
        let mut lacking = String::new();
        for gap in &self.gaps {
            let name = gap
                .daemonset
                .map_or("", |daemonset| &daemonset.metadata.name);
            match gap.cause {
                Cause::Reserved(node) => {
                    reserved.insert(node.to_owned());
                }
                Cause::Unhealthy(Replica { name, pod, .. }) => {
                    unhealthy.insert(format!(
                        "{name} on {}",
                        pod.node.as_deref().unwrap_or("no node")
                    ));
                }
                Cause::NoPod(node) => {
                    empty.insert(node.to_owned());
                }
                Cause::BelowFloor(nodes) => {
                    let floor = gap.daemonset.and_then(scale::floor).unwrap_or_default();
                    let nodes = counted(nodes, "node");
                    lacking += &format!(
                        " DaemonSet {name} is {nodes} below {}={floor}.",
                        names::FLOOR_ANNOTATION
                    );
                }
                Cause::Unseen(nodes) => {
                    lacking += &format!(" DaemonSet {name} lacks {}.", counted(nodes, "pod"))
                }
            }
        }

        let mut words = String::new();
        for (what, names) in [
            ("Being drained", reserved),
            ("Not healthy", unhealthy),
            ("No pod on", empty),
        ] {
            if !names.is_empty() {
                words += &format!(" {what}: {}.", some_of(&Vec::from_iter(names)));
            }
        }
        words + &lacking
    }
}

fn replicas<'a>(groups: &[&'a PodGroup]) -> impl Iterator<Item = Replica<'a>> {
    groups.iter().flat_map(|group| {
        group
            .pods()
            .iter()
            .map(|(name, pod)| Replica { name, pod, group })
    })
}

impl<'a> Counter<'a, '_> {
    fn add_daemonset(&mut self, daemonset: &'a DaemonSet, groups: &[&'a PodGroup]) {
        let expected_before = self.count.expected;
        let mut best_pods = self.best_pod_by_node(groups);
        // The DaemonSet's status drops a node only at its next pod event.
        let mut lingering_in_status = 0;

        for (name, node) in self.nodes.into_iter().flatten() {
            let best = best_pods.remove(name.as_str());
            let has_bound_pod = best.is_some_and(|replica| replica.pod.is_bound);
            if !has_bound_pod && !self.is_wanted(daemonset, node) {
                lingering_in_status += i64::from(best.is_some());
                continue;
            }
            self.count.expected += 1;
            match best {
                Some(replica) => self.add_replica(Some(daemonset), replica),
                None if self.is_reserved(name) => {
                    self.add_gap(Some(daemonset), Cause::Reserved(name))
                }
                None => self.add_gap(Some(daemonset), Cause::NoPod(name)),
            }
        }

        let mut down_with_deleted_nodes = Vec::new();
        for replica in best_pods.into_values() {
            if self.nodes.is_none() {
                self.count.expected += 1;
                self.add_replica(Some(daemonset), replica);
                continue;
            }
            lingering_in_status += 1;
            match self.standing(replica) {
                Standing::Healthy => self.count.left_behind += 1,
                Standing::Unscheduled => {}
                // The guard knows by its reservations whether a deleted node still takes a place.
                _ if self.reservations.is_some() => {}
                _ => down_with_deleted_nodes.push(replica),
            }
        }

        let nodes = self.count.expected - expected_before;
        if self.count.pdb.needs_scale() {
            // Without the nodes, only the status tells how many of these pods are on nodes that are not wanted.
            let misscheduled = if self.nodes.is_none() {
                daemonset.status.number_misscheduled
            } else {
                0
            };
            let in_status = i64::from(scale::desired(daemonset)) + i64::from(misscheduled);
            let unseen = (in_status - lingering_in_status - nodes).max(0);
            let below_floor = i64::from(scale::floor(daemonset).unwrap_or(0)) - nodes - unseen;
            for (lacking, cause) in [
                (unseen, Cause::Unseen(unseen)),
                (below_floor, Cause::BelowFloor(below_floor)),
            ] {
                if lacking > 0 {
                    self.count.expected += lacking;
                    self.add_gap(Some(daemonset), cause);
                }
            }
        }
        for replica in down_with_deleted_nodes {
            self.count.expected += 1;
            self.add_gap(Some(daemonset), Cause::Unhealthy(replica));
        }
    }

    fn best_pod_by_node(&mut self, groups: &[&'a PodGroup]) -> HashMap<&'a str, Replica<'a>> {
        let mut best_pods =
            HashMap::with_capacity(groups.iter().map(|group| group.pods().len()).sum());
        for replica in replicas(groups) {
            let Some(node) = replica.pod.node.as_deref() else {
                continue;
            };
            let Some(rival) = best_pods.insert(node, replica) else {
                continue;
            };
            let mut pair = [replica, rival];
            pair.sort_by_key(|replica| {
                (self.standing(*replica), replica.pod.created, replica.name)
            });
            let [worse, better] = pair;
            best_pods.insert(node, better);
            if self.standing(worse) == Standing::Healthy {
                self.count.second_pods.push(worse);
            }
        }
        best_pods
    }

    fn add_replica(&mut self, daemonset: Option<&'a DaemonSet>, replica: Replica<'a>) {
        let node = replica.pod.node.as_deref();
        let is_healthy = self.standing(replica) == Standing::Healthy;
        match node {
            Some(node)
                if self.is_reserved(node)
                    && !(is_healthy && self.stays_up_for_its_drain(daemonset, replica)) =>
            {
                self.add_gap(daemonset, Cause::Reserved(node));
            }
            _ if is_healthy => self.count.up.push(node),
            _ => self.add_gap(daemonset, Cause::Unhealthy(replica)),
        }
    }

    fn add_gap(&mut self, daemonset: Option<&'a DaemonSet>, cause: Cause<'a>) {
        self.count.gaps.push(Gap { daemonset, cause });
    }

    fn standing(&self, Replica { name, pod, .. }: Replica) -> Standing {
        if pod.is_healthy() && !self.count.evicted.contains_key(name) {
            Standing::Healthy
        } else if !pod.is_bound {
            Standing::Unscheduled
        } else if pod.is_terminating {
            Standing::Terminating
        } else {
            Standing::Unhealthy
        }
    }

    fn is_reserved(&self, node: &str) -> bool {
        self.reservations
            .is_some_and(|reservations| reservations.contains_key(node))
    }

    fn is_wanted(&self, daemonset: &DaemonSet, node: &Node) -> bool {
        if self.is_reserved(&node.metadata.name) {
            placement::is_wanted_in_service(daemonset.pod_spec(), node)
        } else {
            placement::is_wanted(daemonset.pod_spec(), node)
        }
    }

    /// The Eviction API would refuse a reserved node's own drain if the status showed that node's pod as down already.
    fn stays_up_for_its_drain(&self, daemonset: Option<&DaemonSet>, replica: Replica) -> bool {
        if self.purpose != Purpose::Status {
            return false;
        }
        let node = self
            .nodes
            .zip(replica.pod.node.as_deref())
            .and_then(|(nodes, name)| nodes.get(name));
        let (Some(daemonset), Some(node)) = (daemonset, node) else {
            return true;
        };
        let kubectl_evicts_it = node.spec.unschedulable && replica.group.is_linked();
        let karpenter_evicts_it = node.is_being_removed()
            && !placement::tolerates(daemonset.pod_spec(), &Taint::of_karpenter());
        kubectl_evicts_it || karpenter_evicts_it
    }
}

#[cfg(test)]
mod tests;

//! The one count of a PDB. It counts nodes, and everything that needs to know a PDB's room asks here.
//!
//! A node counts for a DaemonSet if that should run on it, has a bound pod on it, or counted it when it was reserved.
//! It is up if it has a Ready pod that is neither terminating nor evicted, and it is not reserved. A second pod on a
//! node adds nothing. The pods of other workloads count one by one, as they do for the disruption controller.
//! A node that is set aside does not count while it is down.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::jiff::Timestamp;

use super::{
    coverage::{Cluster, count},
    numbers::Numbers,
    pod_group::{Member, PodGroup},
    pools::Pools,
    reservations::{Reservation, Reservations, Wait},
};
use crate::{
    collections::HashMap,
    k8s::objects::{DaemonSet, Pdb},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// To decide an eviction or a drain.
    Decision,
    /// For the PDB's status. That must leave room for the pods that a reserved node's own drain has yet to evict.
    Status,
}

pub struct Count<'a> {
    pub cluster: &'a dyn Cluster,
    pub pdb: &'a Pdb,
    pub is_guarded: bool,
    /// Empty unless it is guarded.
    pub reservations: &'a Reservations,
    /// The replicas that should be up.
    pub expected: i64,
    /// Those of them that are not a DaemonSet's.
    pub other_replicas: i64,
    /// Of each DaemonSet, under the guard.
    pub(super) pools: Vec<Pools<'a>>,
    /// The deleted nodes whose successor of the same name has yet to report on their pods. A replica that starts now
    /// knows of them only by these reservations.
    pub predecessors: Vec<&'a Reservation>,
    pub up: Vec<Replica<'a>>,
    /// The Ready pods of deleted nodes. They show in the status until they are collected, and make no room.
    pub left_behind: i64,
    /// For the status: the pods that reserved nodes' drains have yet to evict. They may go whatever else is down, or
    /// those nodes would keep their places for good. The eviction check gives that room to no other pod.
    pub owed_evictions: i64,
    /// Of one DaemonSet, the most nodes that are cordoned and not reserved.
    pub most_cordoned: i64,
    pub gaps: Vec<Gap<'a>>,
    /// The healthy pods that share their node with another of their DaemonSet.
    pub second_pods: Vec<Replica<'a>>,
    /// The pods that were evicted, and have not begun to terminate, each with the time of its eviction.
    pub evicted: BTreeMap<&'a str, Timestamp>,
    /// When time alone will next change it.
    pub changes_at: Option<Timestamp>,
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
    /// Ready, and not yet for the DaemonSet's `minReadySeconds`.
    Warming(Replica<'a>),
    Reserved(&'a Reservation),
    /// This reserved node is deleted, and keeps its place until there is another.
    Replacing(&'a Reservation),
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
    pub group: &'a PodGroup,
}

impl<'a> Count<'a> {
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

    /// Of its DaemonSets' pools.
    pub fn sizes(&self) -> Vec<(String, i64)> {
        self.pools
            .iter()
            .flat_map(|pools| pools.sizes(&self.reservations.sizes))
            .collect()
    }

    /// As a PDB's status shows them.
    pub fn numbers(&self) -> Numbers {
        let numbers = Numbers::compute(self.pdb.limit().as_ref(), self.expected, self.healthy());
        Numbers {
            expected_pods: numbers.expected_pods + self.left_behind,
            current_healthy: numbers.current_healthy + self.left_behind,
            desired_healthy: numbers.desired_healthy + self.left_behind,
            disruptions_allowed: numbers.disruptions_allowed.max(self.owed_evictions),
        }
    }

    /// How many replicas go down with this node.
    pub fn cost_of_node(&self, node: &str) -> i64 {
        count(
            self.up
                .iter()
                .filter(|replica| replica.node() == Some(node))
                .count(),
        )
    }

    /// The same for every node with a replica that is up.
    pub fn costs(&self) -> HashMap<&'a str, i64> {
        let mut costs = HashMap::default();
        for node in self.up.iter().filter_map(Replica::node) {
            *costs.entry(node).or_insert(0) += 1;
        }
        costs
    }

    /// Those that take a place in this PDB, in the order of their names.
    pub fn reserved_nodes(&self) -> Vec<&'a Reservation> {
        let mut nodes = Vec::from_iter(self.gaps.iter().filter_map(Gap::reservation));
        nodes.sort_unstable_by_key(|reservation| (&reservation.name, reservation.since));
        nodes.dedup_by_key(|reservation| (&reservation.name, reservation.since));
        nodes
    }

    /// Of the node that has this name now. Without the nodes, any of that name.
    pub fn reservation_of(&self, node: &str) -> Option<&'a Reservation> {
        match self.cluster.nodes() {
            Some(nodes) => self.reservations.of(nodes.get(node)?),
            None => self
                .reservations
                .nodes
                .values()
                .find(|reservation| reservation.name == node),
        }
    }

    /// The drains that this PDB is refusing, in the order of their nodes' names.
    pub fn waits(&self) -> Vec<(&'a String, &'a Wait)> {
        let key = self.pdb.metadata.key();
        let is_current =
            |node: &str| self.cluster.nodes().is_none() || self.cluster.node(node).is_some();
        self.reservations
            .waits
            .iter()
            .filter(|(node, wait)| wait.pdb == key && is_current(node))
            .collect()
    }
}

impl<'a> Gap<'a> {
    /// `None` for a reserved node that is deleted, since its name may be another's by now.
    pub fn node(&self) -> Option<&'a str> {
        match self.cause {
            Cause::Unhealthy(replica) | Cause::Warming(replica) => replica.node(),
            Cause::Reserved(reservation) => Some(&reservation.name),
            Cause::NoPod(node) => Some(node),
            Cause::Replacing(_) | Cause::BelowFloor(_) | Cause::Unseen(_) => None,
        }
    }

    pub fn replica(&self) -> Option<Replica<'a>> {
        match self.cause {
            Cause::Unhealthy(replica) | Cause::Warming(replica) => Some(replica),
            _ => None,
        }
    }

    pub fn reservation(&self) -> Option<&'a Reservation> {
        match self.cause {
            Cause::Reserved(reservation) | Cause::Replacing(reservation) => Some(reservation),
            _ => None,
        }
    }
}

impl<'a> Replica<'a> {
    pub fn node(&self) -> Option<&'a str> {
        self.pod.node.as_deref()
    }
}

impl fmt::Display for Replica<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} on {}", self.name, self.node().unwrap_or("no node"))
    }
}

//! The drain guard's decisions: which nodes get a guard pod, and whether a node may go now.
//!
//! A drain skips DaemonSet pods, but evicts the guard pod, and we decide that eviction. Admitting it reserves the
//! node, whose pods count as down from then on. The guard counts every node that has a pod or should, whatever the
//! scale does, and leaves deleted nodes out on both sides.

use std::collections::{BTreeSet, HashSet};

use k8s_openapi::jiff::Timestamp;

use super::{
    coverage::{Cluster, Coverage, Uncounted, Workloads},
    pdb_status::Numbers,
    placement,
    reservations::Reservations,
    scale::{self, Census},
    sync_failure,
};
use crate::{
    model::{DaemonSet, Meta, Node, Nodes, OwnerReference, Pod},
    names,
    text::{counted, some_of},
};

/// The longest name of a pod.
const NAME_LENGTH: usize = 253;

/// One name for each node, so that no node gets two guard pods.
pub fn pod_name(node: &str) -> String {
    let name = format!("{}-{node}", names::GUARD);
    let Some(start) = name.get(..NAME_LENGTH - 17).filter(|_| name.len() > NAME_LENGTH) else { return name };
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, node.as_bytes());
    let end: String = digest.as_ref().iter().take(8).map(|byte| format!("{byte:02x}")).collect();
    format!("{}-{end}", start.trim_end_matches('.'))
}

/// The node of a pod in our own namespace, if it is that node's guard pod.
pub fn guarded_node(pod: &Pod) -> Option<&str> {
    pod.spec.node_name.as_deref().filter(|node| pod.name() == pod_name(node))
}

pub fn is_annotated(object: &Meta) -> bool {
    object.annotations.guard_drains.as_deref() == Some("true")
}

impl<'a> Coverage<'a> {
    pub fn is_guarded(&self) -> bool {
        let is_asked_for =
            is_annotated(&self.pdb.metadata) || self.known_daemonsets().any(|it| is_annotated(&it.metadata));
        is_asked_for && !self.daemonsets.is_empty() && self.cluster.rules().guards(&self.pdb.metadata.namespace)
    }

    pub fn known_daemonsets(&self) -> impl Iterator<Item = &'a DaemonSet> {
        self.daemonsets.iter().filter_map(|pods| pods.daemonset)
    }
}

/// The nodes that need a guard pod: those to which a DaemonSet pod of a guarded PDB is bound.
pub fn nodes_to_guard<'a>(guarded: &[Coverage<'a>]) -> HashSet<&'a str> {
    let groups = guarded.iter().flat_map(|coverage| &coverage.groups).filter(|group| group.daemonset().is_some());
    Census::of(&Vec::from_iter(groups.copied())).occupied
}

/// Whether a guarded pod belongs on this node. Its guard pod then stays while that pod is replaced.
pub fn expects_a_pod(guarded: &[Coverage], node: &Node) -> bool {
    guarded.iter().flat_map(Coverage::known_daemonsets).any(|it| placement::is_wanted_in_service(it.pod_spec(), node))
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    /// With how many healthy guarded pods the node takes down.
    Go(i64),
    Wait(String),
    /// The scales of these controllers, in this namespace, must be read first.
    Read(String, Vec<OwnerReference>),
}

/// A node is reserved for all its PDBs or for none.
pub fn decide(
    guarded: &[Coverage],
    node: &str,
    reservations: &Reservations,
    workloads: &Workloads,
    now: Timestamp,
) -> Decision {
    let mut total = 0;
    for coverage in guarded {
        let Some(nodes) = coverage.cluster.nodes() else { return Decision::Wait("The nodes cannot be read.".into()) };
        let tally = Tally::of(coverage, node, nodes, reservations, now);
        if tally.cost == 0 {
            continue;
        }
        total += tally.cost;

        let Meta { namespace, name, .. } = &coverage.pdb.metadata;
        let cause = match expected_pods(coverage, nodes, reservations, workloads) {
            Ok(expected) => match tally.shortage(coverage, expected) {
                Some(shortage) => shortage,
                None => continue,
            },
            Err(Uncounted::Unread(controllers)) => match sync_failure::too_many_owners(&controllers) {
                Some(message) => format!("It cannot be computed: {message}."),
                None => return Decision::Read(namespace.clone(), controllers),
            },
            Err(Uncounted::UnknownDaemonSet(owner)) => {
                format!("It cannot be computed: DaemonSet {} is not known.", owner.name)
            }
            Err(Uncounted::Failure(message)) => format!("It cannot be computed: {message}."),
        };
        return Decision::Wait(format!("Node {node} must wait for PodDisruptionBudget {namespace}/{name}. {cause}"));
    }
    Decision::Go(total)
}

/// Why a node that has room must still wait, if so. `pods` are those on the node.
///
/// A drain that holds the place and then waits for our last replica would deadlock with the drain that keeps the
/// other replica from starting. Karpenter evicts that replica after the guard pod, and brings new nodes for it.
pub fn waits_for_own_replica(node: &Node, pods: &[Pod], own_namespace: &str) -> Option<String> {
    let is_replica = |pod: &&Pod| {
        pod.metadata.namespace == own_namespace
            && pod.metadata.labels.get(names::NAME_LABEL) == Some(names::APP)
            && pod.is_ready()
            && !pod.is_terminating()
    };
    let replica = pods.iter().find(is_replica).filter(|_| node.spec.unschedulable && !node.is_being_removed())?;
    Some(format!(
        "Node {} must wait until {own_namespace}/{} has been evicted from it.",
        node.metadata.name,
        replica.name()
    ))
}

fn expected_pods(
    coverage: &Coverage,
    nodes: &Nodes,
    reservations: &Reservations,
    workloads: &Workloads,
) -> Result<i64, Uncounted> {
    if !coverage.pdb.needs_scale() {
        return coverage.expected_pods(workloads);
    }
    let replicas = |cluster: &dyn Cluster, daemonset: &DaemonSet| {
        // A reserved node stays in the count until it is deleted, also when its pod has been evicted.
        let is_wanted = |node: &Node| {
            let is_reserved = reservations.contains_key(&node.metadata.name);
            let is_wanted = if is_reserved { placement::is_wanted_in_service } else { placement::is_wanted };
            is_wanted(daemonset.pod_spec(), node)
        };
        let existing = Census::of(&cluster.pods_of(daemonset)).existing_nodes(nodes, is_wanted);
        existing.max(scale::floor(daemonset).unwrap_or(0))
    };
    Ok(coverage.sum_over_daemonsets(replicas)? + coverage.other_replicas(workloads)?)
}

/// One PDB's pods on the nodes that exist.
#[derive(Default)]
struct Tally<'a> {
    healthy: i64,
    /// The healthy ones on the node in question.
    cost: i64,
    reserved_nodes: BTreeSet<&'a str>,
    unhealthy_pods: BTreeSet<&'a str>,
    /// Healthy or not.
    all: i64,
}

impl<'a> Tally<'a> {
    fn of(coverage: &Coverage<'a>, leaving: &str, nodes: &Nodes, reservations: &Reservations, now: Timestamp) -> Self {
        let mut tally = Self::default();
        let pods = || coverage.groups.iter().flat_map(|group| group.pods());
        if !pods().any(|(_, pod)| pod.node.as_deref() == Some(leaving)) {
            return tally;
        }

        let evicted = coverage.health(now).evicted;
        for (name, pod) in pods().filter(|(_, pod)| pod.node.as_deref().is_none_or(|node| nodes.contains_key(node))) {
            tally.all += 1;
            match pod.node.as_deref() {
                Some(node) if reservations.contains_key(node) => drop(tally.reserved_nodes.insert(node)),
                node if pod.is_healthy() && !evicted.contains_key(&**name) => {
                    tally.healthy += 1;
                    tally.cost += i64::from(node == Some(leaving));
                }
                _ => drop(tally.unhealthy_pods.insert(name)),
            }
        }
        tally
    }

    /// In words, what uses the PDB up. `None` if it has room.
    fn shortage(&self, coverage: &Coverage, expected: i64) -> Option<String> {
        let Some(limit) = coverage.pdb.limit() else {
            return Some("It sets no limit, so it allows no disruption.".into());
        };
        let numbers = Numbers::compute(Some(&limit), expected, self.healthy);
        if numbers.disruptions_allowed >= self.cost {
            return None;
        }

        let needed = counted(numbers.desired_healthy, "healthy pod");
        let mut words = format!("With {limit} it needs {needed}, and would have {}.", self.healthy - self.cost);
        for (what, names) in [("Being drained", &self.reserved_nodes), ("Not healthy", &self.unhealthy_pods)] {
            if !names.is_empty() {
                words += &format!(" {what}: {}.", some_of(&Vec::from_iter(names)));
            }
        }
        if expected > self.all {
            words += &format!(" Missing: {}.", counted(expected - self.all, "pod"));
            for daemonset in coverage.known_daemonsets() {
                let Some(floor) = scale::floor(daemonset) else { continue };
                words += &format!(" DaemonSet {} has {}={floor}.", daemonset.metadata.name, names::FLOOR_ANNOTATION);
            }
        }
        Some(words)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{domain::reservations::Reservation, state::fixture::Fixture};

    fn decision(cluster: &Fixture, node: &str, reserved: &[&str]) -> Decision {
        let now = Timestamp::now();
        let reservation = Reservation { uid: String::new(), since: now, admitted_at: now };
        let reservations = reserved.iter().map(|node| (node.to_string(), reservation.clone())).collect();
        decide(&cluster.snapshot().guarded(), node, &reservations, &Workloads::new(), now)
    }

    fn waits(decision: Decision, words: &str) -> bool {
        matches!(&decision, Decision::Wait(message) if message.contains(words))
    }

    #[test]
    fn a_reserved_or_unhealthy_node_uses_the_room_and_costs_none() {
        let mut cluster = Fixture::guarded(4, None);
        assert_eq!(decision(&cluster, "node-0", &[]), Decision::Go(1));
        assert_eq!(decision(&cluster, "node-0", &["node-0", "node-1"]), Decision::Go(0));
        let words = "n/a. With maxUnavailable=1 it needs 3 healthy pods, and would have 2. Being drained: node-1.";
        assert!(waits(decision(&cluster, "node-0", &["node-1"]), words));

        cluster.put_pod("a", 2, false, false);
        assert!(waits(decision(&cluster, "node-0", &[]), "Not healthy: a-2."));
        assert_eq!(decision(&cluster, "node-2", &["node-1"]), Decision::Go(0));
    }

    #[test]
    fn a_deleted_node_frees_its_place_unless_there_is_a_floor() {
        for floor in [None, Some(4)] {
            let mut cluster = Fixture::guarded(4, floor);
            cluster.delete_node("node-1");
            for reserved in [&["node-1"][..], &[]] {
                assert_eq!(waits(decision(&cluster, "node-0", reserved), "min-replicas=4"), floor.is_some());
            }
        }
    }

    #[test]
    fn long_node_names_get_distinct_valid_pod_names() {
        let [first, second] = ["a", "b"].map(|last| pod_name(&format!("{}{last}", "x.".repeat(126))));
        assert!(first != second && first.len() <= NAME_LENGTH && !first.contains(".-"));
    }
}

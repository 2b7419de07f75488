//! The drain guard's decisions: which nodes get a guard pod, and whether a node may go now.
//!
//! A drain skips DaemonSet pods, but evicts the guard pod, and we decide that eviction. Admitting it reserves the
//! node, whose pods count as down from then on.

use std::collections::HashSet;

use k8s_openapi::jiff::Timestamp;

use crate::{
    k8s::objects::{Meta, Node, OwnerReference, Pod},
    names,
    pdb::{
        count::{Count, Purpose},
        coverage::{Coverage, Uncounted, Workloads},
        placement,
        reservations::Reservations,
    },
};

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

/// Whether a guarded pod belongs on this node. Its guard pod then stays while that pod is replaced.
pub fn expects_a_pod(guarded: &[Coverage], node: &Node) -> bool {
    guarded
        .iter()
        .flat_map(Coverage::known_daemonsets)
        .any(|daemonset| placement::is_wanted_in_service(daemonset.pod_spec(), node))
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
        if !coverage
            .groups
            .iter()
            .flat_map(|group| group.pods().values())
            .any(|pod| pod.node.as_deref() == Some(node))
        {
            continue;
        }
        let Meta {
            namespace, name, ..
        } = &coverage.pdb.metadata;
        let counted = match Count::of(coverage, reservations, Purpose::Decision, now) {
            Ok(count) if count.cost_of_node(node) == 0 => continue,
            Ok(count) => coverage
                .other_replicas(workloads)
                .map(|replicas| count.with_other_replicas(replicas)),
            Err(uncounted) => Err(uncounted),
        };
        let cause = match counted {
            Ok(count) => {
                let cost = count.cost_of_node(node);
                total += cost;
                let Some(shortage) = count.shortage(cost) else {
                    continue;
                };
                shortage
            }
            Err(Uncounted::Unread(controllers)) => {
                return Decision::Read(namespace.clone(), controllers);
            }
            Err(uncounted) => format!("It cannot be computed: {uncounted}."),
        };
        return Decision::Wait(format!(
            "Node {node} must wait for PodDisruptionBudget {namespace}/{name}. {cause}"
        ));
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
    if !node.spec.unschedulable || node.is_being_removed() {
        return None;
    }
    let replica = pods.iter().find(is_replica)?;
    Some(format!(
        "Node {} must wait until {own_namespace}/{} has been evicted from it.",
        node.metadata.name,
        replica.name()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{cache::fixture::Fixture, pdb::reservations::Reservation};

    fn decision(cluster: &Fixture, node: &str, reserved: &[&str]) -> Decision {
        let now = Timestamp::now();
        let reservation = Reservation {
            uid: String::new(),
            since: now,
            admitted_at: now,
        };
        let reservations = reserved
            .iter()
            .map(|node| (node.to_string(), reservation.clone()))
            .collect();
        decide(
            &cluster.snapshot().guarded(),
            node,
            &reservations,
            &Workloads::new(),
            now,
        )
    }

    fn waits(decision: Decision, words: &str) -> bool {
        matches!(&decision, Decision::Wait(message) if message.contains(words))
    }

    #[test]
    fn a_reserved_or_unhealthy_node_uses_the_room_and_costs_none() {
        let mut cluster = Fixture::guarded(4, None);
        assert_eq!(decision(&cluster, "node-0", &[]), Decision::Go(1));
        assert_eq!(
            decision(&cluster, "node-0", &["node-0", "node-1"]),
            Decision::Go(0)
        );
        let words = "n/a. With maxUnavailable=1 it needs 3 healthy pods, and would have 2. Being drained: node-1.";
        assert!(waits(decision(&cluster, "node-0", &["node-1"]), words));

        cluster.put_pod("a", 2, false, false);
        assert!(waits(
            decision(&cluster, "node-0", &[]),
            "Not healthy: a-2 on node-2."
        ));
        assert_eq!(decision(&cluster, "node-2", &["node-1"]), Decision::Go(0));
    }

    #[test]
    fn a_deleted_node_frees_its_place_unless_there_is_a_floor() {
        for reserved in [&["node-1"][..], &[]] {
            let with = |floor| {
                let mut cluster = Fixture::guarded(4, floor);
                cluster.delete_node("node-1");
                decision(&cluster, "node-0", reserved)
            };
            assert_eq!(with(None), Decision::Go(1));
            assert!(waits(
                with(Some(4)),
                "1 node below daemonset-scale.io/min-replicas=4"
            ));
        }
    }
}

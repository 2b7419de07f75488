//! Whether the one count lets a pod be evicted.

use crate::pdb::{count::Count, coverage::Coverage, room::Room};

/// In words, why this pod must stay, if it must.
pub fn refusal(coverage: &Coverage, count: &Count, name: &str) -> Option<String> {
    let node = coverage.pod(name).and_then(|pod| pod.node.as_deref());
    if node.is_some_and(|node| count.reserved_nodes().contains(&node)) {
        return None;
    }
    let because = |cause: &str| {
        let pdb = coverage.pdb.metadata.key();
        format!("Cannot evict pod as it would violate the pod's disruption budget {pdb}. {cause}")
    };

    // A pod that is not up in the count costs nothing, but the PDB must be within its limit without it.
    let cost = count
        .up
        .iter()
        .chain(&count.second_pods)
        .any(|replica| replica.name == name)
        .into();
    let room = Room::of(count);
    if let Some(shortage) = room.shortage(node, cost) {
        return Some(because(&room.in_words(&shortage, cost)));
    }

    // Otherwise two nodes could each take a place in one PDB, and wait for the other's.
    let node = count.cluster.nodes()?.get(node?)?;
    let is_daemon = !coverage
        .other_groups()
        .iter()
        .any(|group| group.pods().contains_key(name));
    if count.is_guarded && is_daemon && count.cluster.holds_karpenter(node) {
        return Some(because(
            "Its node is being removed, and the guard pod there must go first.",
        ));
    }
    None
}

#[cfg(test)]
mod tests {
    use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
    use serde_json::json;

    use super::*;
    use crate::{
        cache::fixture::Fixture,
        pdb::{count::Purpose, coverage::Workloads},
    };

    fn refused(cluster: &Fixture, pod: &str) -> Option<String> {
        let snapshot = cluster.snapshot();
        let coverage = snapshot
            .coverage(snapshot.pdbs().get("n", "a").unwrap())
            .unwrap();
        refusal(
            &coverage,
            &coverage
                .count(&Workloads::default(), Purpose::Decision, Timestamp::now())
                .unwrap(),
            pod,
        )
    }

    #[test]
    fn an_evicted_pod_uses_the_room_also_for_a_pod_that_the_cache_lacks() {
        let mut cluster = Fixture::guarded(3, None);
        assert_eq!(refused(&cluster, "a-1"), None);
        cluster.set_status(
            "a",
            json!({"disruptedPods": {"a-0": Time(Timestamp::now())}}),
        );
        let words = "disruption budget n/a. With maxUnavailable=1 it needs 2 healthy pods, and would have 1. \
                     Not healthy: a-0 on node-0.";
        assert!(refused(&cluster, "a-1").unwrap().contains(words));
        cluster.cordon("node-3", false);
        assert!(
            refused(&cluster, "a-3")
                .unwrap()
                .contains("No pod on: node-3.")
        );
    }

    #[test]
    fn a_reserved_node_uses_the_room_and_its_own_pod_may_go() {
        let mut cluster = Fixture::guarded(3, None);
        cluster.reserve(&["node-0"]);
        assert!(
            refused(&cluster, "a-1")
                .unwrap()
                .contains("Being drained: node-0.")
        );
        cluster.put_pod("a", 2, false, false);
        assert_eq!(refused(&cluster, "a-0"), None);
    }
}

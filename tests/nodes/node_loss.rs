//! Evictions and drains depend on the server, so it must be hard to lose.

use std::time::{Duration, Instant};

use testbed::{Json, eventually, nodes::RealCluster};

use crate::{guarded_storage, nodes};

#[test]
fn after_drains_the_replicas_are_on_different_nodes_and_in_different_zones() {
    let zones = ["a", "a", "b"].map(|zone| format!("topology.kubernetes.io/zone={zone}"));
    let cluster = RealCluster::start(&zones.each_ref().map(String::as_str), 110);
    cluster.install_as_the_readme_says("");
    let assert_apart = || {
        eventually("ready replicas", 2, || cluster.replica_nodes().len());
        let nodes = cluster.replica_nodes();
        assert!(
            nodes[0] != "worker-2" && nodes[1] == "worker-2",
            "{nodes:?}"
        );
    };
    assert_apart();

    // For a while, the other replica's node is the only one that is not cordoned.
    let stays = cluster.replica_nodes().remove(0);
    cluster
        .kubectl(&format!("cordon -l kubernetes.io/hostname!={stays}"))
        .success();
    cluster.drain("worker-2", 120).success();
    for node in ["worker-2", "worker-1", "worker-0"] {
        cluster.set_cordoned(node, false);
    }
    assert_apart();
    cluster.drain(&stays, 120).success();
    cluster.set_cordoned(&stays, false);
    assert_apart();
}

#[test]
fn with_both_replicas_nodes_off_the_server_comes_back_on_a_third() {
    let cluster = nodes(3);
    cluster.install_as_the_readme_says("");
    let lost = cluster.replica_nodes();
    let cut = Instant::now();
    for node in &lost {
        cluster.node(node).power_off();
    }
    // That is sooner than the default tolerations allow.
    eventually("a replica on the third node", true, || {
        cluster
            .replica_nodes()
            .iter()
            .any(|node| !lost.contains(node))
    });
    eventually("our API", 200, || cluster.admin.fetch(testbed::API).code);
    println!(
        "The server was back after {:?}",
        Duration::from_secs(cut.elapsed().as_secs())
    );
}

#[test]
fn a_replica_on_a_silent_node_leaves_the_service_before_kubernetes_notices() {
    let cluster = nodes(3);
    cluster.install_as_the_readme_says("");
    let [lost, other] = <[String; 2]>::try_from(cluster.replica_nodes()).unwrap();
    cluster.node(&lost).power_off();
    eventually("the nodes of Ready replicas", [other], || {
        cluster.replica_nodes()
    });
    assert_eq!(
        cluster
            .admin
            .get(&format!("/api/v1/nodes/{lost}"))
            .condition("Ready")["status"],
        "True"
    );
    cluster.power_on(&lost);
    eventually("Ready replicas", 2, || cluster.replica_nodes().len());
}

#[test]
fn after_a_power_cut_of_every_node_it_comes_back_with_its_reservation() {
    let cluster = nodes(3);
    cluster.install_as_the_readme_says("");
    guarded_storage(&cluster);
    cluster.drain("worker-0", 120).success();
    cluster.await_rollout();

    let boots = Vec::from_iter(cluster.nodes.iter().map(|node| cluster.boot_id(&node.name)));
    for node in &cluster.nodes {
        node.power_off();
    }
    assert_eq!(cluster.serving_nodes("storage").len(), 0);
    for node in &cluster.nodes {
        cluster.power_on(&node.name);
    }
    for (node, boot) in cluster.nodes.iter().zip(boots) {
        eventually("a new boot", false, || cluster.boot_id(&node.name) == boot);
    }
    eventually("serving pods", 3, || cluster.serving_nodes("storage").len());
    eventually("the refusal", true, || {
        cluster
            .try_to_evict_guard_pod("worker-1", "dryRun=All")
            .message()
            .contains("would have 1. Back but still cordoned: worker-0.")
    });
    assert_eq!(cluster.reserved(), ["worker-0"]);

    cluster.set_cordoned("worker-0", false);
    cluster.await_numbers("storage", [3, 3, 2, 1]);
    eventually("a drain", 0, || cluster.drain("worker-1", 60).code);
}

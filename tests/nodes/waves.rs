//! Waves of maintenance, judged by the pods that answer.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread::{self, sleep},
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use testbed::{
    Json, eventually,
    nodes::{RealCluster, serving},
};

use crate::{guarded_storage, nodes};

/// Drains every node at once, and does this to each that is drained. All but one node must serve throughout.
pub fn wave(cluster: &RealCluster, maintain: impl Fn(&str) + Sync) {
    let all = cluster.nodes.len();
    let is_over = AtomicBool::new(false);
    let timeline = thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let mut timeline = Vec::new();
            while !is_over.load(Ordering::Relaxed) {
                timeline.push((
                    Timestamp::now(),
                    cluster.serving_nodes("storage"),
                    cluster.reserved(),
                ));
                sleep(Duration::from_millis(200));
            }
            timeline.dedup_by_key(|(_, serving, reserved)| (serving.clone(), reserved.clone()));
            timeline
        });
        let upgrades = Vec::from_iter(cluster.nodes.iter().map(|node| {
            scope.spawn(|| {
                // A drain exits when its call meets a replica whose node has just gone off.
                eventually("the drain", 0, || cluster.drain(&node.name, 170).code);
                maintain(&node.name);
            })
        }));
        let outcomes = Vec::from_iter(upgrades.into_iter().map(|upgrade| upgrade.join().is_ok()));
        is_over.store(true, Ordering::Relaxed);
        assert_eq!(outcomes, vec![true; all]);
        watcher.join().unwrap()
    });
    let fewest = timeline.iter().map(|(_, serving, _)| serving.len()).min();
    assert_eq!(fewest, Some(all - 1), "serving and reserved: {timeline:?}");
    eventually("serving pods and reservations", (all, 0), || {
        (
            cluster.serving_nodes("storage").len(),
            cluster.reserved().len(),
        )
    });
}

fn with_storage() -> RealCluster {
    let cluster = nodes(3);
    cluster.install_as_the_readme_says("");
    guarded_storage(&cluster);
    cluster
}

/// Longer than a drain takes to retry, and too short for Kubernetes to notice.
fn stay_off() {
    sleep(Duration::from_secs(8));
}

#[test]
fn a_wave_of_reboots_that_uncordons_before_the_node_is_back() {
    let cluster = with_storage();
    wave(&cluster, |node| {
        cluster.node(node).power_off();
        cluster.set_cordoned(node, false);
        stay_off();
        cluster.power_on(node);
    });
}

#[test]
fn a_wave_of_reboots_that_uncordons_just_before_the_node_goes_down() {
    let cluster = with_storage();
    wave(&cluster, |node| {
        cluster.set_cordoned(node, false);
        eventually("its new guard pod", true, || {
            cluster
                .guard_pod(node)
                .is_some_and(|pod| pod["status"]["phase"] == "Running")
        });
        cluster.node(node).power_off();
        stay_off();
        cluster.power_on(node);
    });
}

#[test]
fn a_rollout_during_a_wave() {
    let cluster = with_storage();
    wave(&cluster, |node| {
        let boot = cluster.boot_id(node);
        cluster.node(node).power_off();
        cluster.start_rollout("storage");
        stay_off();
        cluster.power_on(node);
        eventually("a new boot", false, || cluster.boot_id(node) == boot);
        cluster.set_cordoned(node, false);
    });
    eventually("the rollout", 3, || {
        cluster.get("daemonsets/storage")["status"]["updatedNumberScheduled"].int()
    });
}

#[test]
fn nodes_that_fill_up_at_each_uncordon_fail_no_pod_and_still_hold_a_drain() {
    let cluster = RealCluster::start(&[""; 3], 6);
    cluster.install_as_the_readme_says("");
    guarded_storage(&cluster);
    let states = cluster.admin.record(&cluster.path("pods"));
    // Together they ask for every pod slot, and for all CPU that is left.
    let cpus: i64 = cluster.admin.get("/api/v1/nodes/worker-0")["status"]["allocatable"]["cpu"]
        .text()
        .parse()
        .unwrap();
    let mut filler = serving("filler", json!({"spec": {"replicas": 18}}));
    filler["spec"]["template"]["spec"]["containers"][0]["resources"] =
        json!({"requests": {"cpu": format!("{}m", cpus * 200)}});
    cluster.create("deployments", &filler);

    let await_full = |node: &str| {
        eventually("active pods", 6, || {
            cluster
                .admin
                .list(&format!(
                    "/api/v1/pods?fieldSelector=spec.nodeName={node},status.phase=Running"
                ))
                .len()
        });
    };
    for at in [0, 1, 2, 0] {
        let (node, next) = (format!("worker-{at}"), format!("worker-{}", (at + 1) % 3));
        await_full(&node);
        cluster.drain(&node, 170).success();
        let refusal = cluster
            .kubectl(&format!(
                "drain {next} --ignore-daemonsets --timeout=2s --dry-run=server"
            ))
            .failure();
        assert!(
            refusal.contains(&format!("Being drained: {node}")),
            "{refusal}"
        );
        cluster.set_cordoned(&node, false);
    }
    await_full("worker-0");
    let refused = Vec::from_iter(
        states
            .states()
            .into_iter()
            .filter(|pod| pod["status"]["reason"].text().starts_with("OutOf")),
    );
    assert_eq!(refused, [json!(0); 0]);
}

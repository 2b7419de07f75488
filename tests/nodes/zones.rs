//! Zones, judged by the pods that answer.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread::{self, sleep},
    time::Duration,
};

use serde_json::json;
use testbed::{
    Finally, Json, eventually,
    guard::{ZONE, annotation},
    nodes::{RealCluster, serving},
};

const ZONES: [&str; 4] = ["a", "a", "b", "c"];

#[test]
fn a_rollout_a_wave_of_reboots_and_a_lost_node_take_down_one_zone_at_a_time() {
    let labels = ZONES.map(|zone| format!("{ZONE}={zone}"));
    let cluster = RealCluster::start(&labels.each_ref().map(String::as_str), 110);
    // A replica that is lost with this node would still be Ready to the server's own PDB, which lets the other go.
    cluster.set_cordoned("worker-0", true);
    cluster.install_as_the_readme_says("");
    cluster.set_cordoned("worker-0", false);
    let all_at_once =
        json!({"spec": {"updateStrategy": {"rollingUpdate": {"maxUnavailable": "100%"}}}});
    cluster.create("daemonsets", &serving("storage", all_at_once));
    cluster.guard(
        "storage",
        json!({"maxUnavailable": "100%"}),
        annotation("one-at-a-time", ZONE),
    );
    eventually("serving pods", 4, || cluster.serving_nodes("storage").len());
    cluster.await_guard_pods(4);
    cluster.await_guarded_rollout("storage");

    let zones_down = || {
        let serving = cluster.serving_nodes("storage");
        let down = cluster
            .nodes
            .iter()
            .zip(ZONES)
            .filter(|(node, _)| !serving.contains(&node.name));
        String::from_iter(BTreeSet::from_iter(down.map(|(_, zone)| zone)))
    };
    let is_over = AtomicBool::new(false);
    let timeline = thread::scope(|scope| {
        let stop = Finally(|| is_over.store(true, Relaxed));
        let watcher = scope.spawn(|| {
            let mut timeline = Vec::new();
            while !is_over.load(Relaxed) {
                timeline.push(zones_down());
                sleep(Duration::from_millis(200));
            }
            timeline.dedup();
            timeline
        });

        // A node that dies while another zone is down is nothing that the server has admitted, so this one goes first.
        cluster.node("worker-0").power_off();
        cluster.admin.delete("/api/v1/nodes/worker-0");
        eventually("the reservations", ["worker-0"], || cluster.reserved());
        cluster.start_rollout("storage");
        let cluster = &cluster;
        let reboots = ["worker-1", "worker-2", "worker-3"].map(|node| {
            scope.spawn(move || {
                // A drain exits when its call meets a replica whose node has just gone off.
                eventually("the drain", 0, || cluster.drain(node, 170).code);
                cluster.node(node).power_off();
                cluster.power_on(node);
                cluster.set_cordoned(node, false);
            })
        });
        eventually("the waits of the other zones", true, || {
            ["worker-2", "worker-3"]
                .iter()
                .all(|node| cluster.node_events(node).contains(&"DrainWaiting".into()))
        });
        cluster.power_on("worker-0");
        for reboot in reboots {
            reboot.join().unwrap();
        }
        eventually(
            "the rollout, serving pods and reservations",
            (4, String::new(), 0),
            || {
                (
                    cluster.get("daemonsets/storage")["status"]["updatedNumberScheduled"].int(),
                    zones_down(),
                    cluster.reserved().len(),
                )
            },
        );
        drop(stop);
        watcher.join().unwrap()
    });
    let seen = BTreeSet::from_iter(
        timeline
            .iter()
            .map(String::as_str)
            .filter(|zones| !zones.is_empty()),
    );
    assert_eq!(Vec::from_iter(seen), ["a", "b", "c"], "{timeline:?}");
}

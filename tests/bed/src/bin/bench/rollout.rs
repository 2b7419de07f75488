//! What a rollout that goes a zone at a time costs the DaemonSet controller, at its default 20 requests a second.

use std::{
    collections::BTreeSet,
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::json;
use testbed::{
    Json, Lease, Options, Scene, eventually,
    guard::{ZONE, annotation, in_zone},
};

use crate::{
    figures::{print_table, row},
    install, progress,
};

const NODES: usize = 300;
/// As the manual recommends.
const MAX_UNAVAILABLE: usize = 20;

pub fn measure() {
    progress("rollout: making nodes");
    let options = Options {
        is_observed: false,
        has_default_qps: true,
        ..Options::beside_this_program()
    };
    let scene = Scene::named(Lease::bare(options), "bench", 0);
    install(&scene, "");
    for at in 0..NODES {
        scene.add_node(in_zone(&(at % 3).to_string()));
    }
    let strategy = json!({"minReadySeconds": 2, "updateStrategy": {"rollingUpdate": {"maxUnavailable": MAX_UNAVAILABLE}}});
    scene.daemonset("agent", NODES, json!({"spec": strategy}));
    scene.daemonset("other", 1, json!({"spec": {"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": "worker-0"}}}}}));
    scene.guard(
        "agent",
        json!({"maxUnavailable": "100%"}),
        annotation("one-at-a-time", ZONE),
    );
    scene.await_guard_pods(NODES);
    scene.await_guarded_rollout("agent");

    progress("rollout: a zone at a time");
    let (old, states, start) = (
        scene.uids("agent"),
        scene.admin.record(&scene.path("pods")),
        Instant::now(),
    );
    scene.start_rollout("agent");
    let mut waits = Vec::new();
    while !scene.uids("agent").is_disjoint(&old) {
        assert!(start.elapsed().as_secs() < 900, "the rollout does not end");
        let (before, deleted_at) = (scene.uids("other"), Instant::now());
        scene.delete("pods?labelSelector=app=other");
        while scene.uids("other").is_subset(&before) {
            sleep(Duration::from_millis(20));
        }
        waits.push(deleted_at.elapsed().as_secs_f64());
        sleep(Duration::from_secs(2));
    }
    let took = start.elapsed();

    let mut turns = Vec::new();
    eventually("deleted pods", NODES, || {
        let (mut seen, states) = (BTreeSet::new(), states.states());
        let deleted = states.iter().filter(|pod| {
            old.contains(pod.uid()) && !pod["metadata"]["deletionTimestamp"].is_null()
        });
        let nodes = deleted
            .map(|pod| pod["spec"]["nodeName"].text())
            .filter(|node| seen.insert(*node));
        turns = nodes
            .filter_map(|node| Some(node.strip_prefix("worker-")?.parse::<usize>().ok()? % 3))
            .collect();
        turns.len()
    });
    turns.dedup();
    waits.sort_by(f64::total_cmp);
    let refusals = scene.metric(r#"requests_total{route="rollout""#) - NODES as f64;
    print_table(&[
        row(
            &format!(
                "A rollout on {NODES} nodes in three zones, with maxUnavailable: {MAX_UNAVAILABLE}"
            ),
            [String::new()],
        ),
        row("Turns", [turns.len().to_string()]),
        row("Duration, s", [took.as_secs().to_string()]),
        row("Refusals", [refusals.to_string()]),
        row(
            "Another DaemonSet's new pod waits, median and longest, s",
            [format!(
                "{:.1}, {:.1}",
                waits[waits.len() / 2],
                waits[waits.len() - 1]
            )],
        ),
    ]);
}

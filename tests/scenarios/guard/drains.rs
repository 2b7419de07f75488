//! A guarded PDB holds against drains and node removal.

use serde_json::{Value, json};
use testbed::{
    Json, Scene, eventually,
    guard::{CONFIG_MAPS, PODS, annotated, reserved_in, tolerant},
    holds_for,
    objects::{merged, workload},
};

use crate::{assert_has, check, shared};

pub const FOUR: [&str; 4] = ["worker-0", "worker-1", "worker-2", "worker-3"];

/// Four real drains at once. Returns the nodes that were out together, each time.
pub fn drain_all(scene: &Scene, most: usize) -> Vec<Vec<String>> {
    let uids = || {
        Vec::from_iter(
            scene
                .admin
                .list(&scene.path("pods"))
                .iter()
                .map(|pod| pod.uid().to_owned()),
        )
    };
    let (before, stored) = (uids(), scene.admin.record(CONFIG_MAPS));
    let (waves, printed) = scene.drain_together(&FOUR, || scene.guard_refusals());
    assert_has(
        &printed,
        &format!("must wait for PodDisruptionBudget {}/", scene.namespace),
    );
    assert_has(&printed, "Being drained: worker-");
    assert_eq!(
        stored
            .states()
            .iter()
            .map(|state| reserved_in(state).len())
            .max(),
        Some(most),
        "{waves:?}"
    );
    assert_eq!((waves.concat().len(), before.len(), uids()), (4, 4, before));
    assert!(waves.iter().all(|wave| wave.len() <= most), "{waves:?}");

    eventually("reservations", 0, || scene.reserved().len());
    scene.await_guard_pods(4);
    waves
}

fn explain_node(scene: &Scene, node: &str) -> Value {
    scene.cli(&format!("explain node/{node} -o json")).json()["guard"].take()
}

#[test]
fn four_drains_go_as_each_kind_of_limit_allows_and_nothing_is_written_at_rest() {
    let scene = shared(4);
    scene.daemonset("storage", 4, tolerant());
    scene.guard("storage", json!({"maxUnavailable": 1}), annotated());
    scene.await_guard_pods(4);
    drain_all(&scene, 1);
    eventually("the Events", true, || {
        scene
            .node_events("worker-0")
            .ends_with(&["NodeReserved".into(), "ReservationEnded".into()])
    });

    scene.merge(
        "poddisruptionbudgets/storage",
        json!({"spec": {"maxUnavailable": null, "minAvailable": 2}}),
    );
    scene.await_numbers("storage", [4, 4, 2, 2]);
    drain_all(&scene, 2);

    let writes = || {
        scene
            .audit()
            .iter()
            .filter(|call| call.is_our_write() && !["leases", "events"].contains(&&*call.resource))
            .count()
    };
    eventually("linked pods", 0, || scene.linked("storage"));
    scene.await_caches();
    holds_for(8, "our writes", writes(), writes);
}

#[test]
fn a_place_is_taken_only_by_a_real_eviction_and_freed_when_its_node_is_back_or_gone() {
    let scene = shared(4);
    scene.guarded_agent(4, json!({"maxUnavailable": 1}));

    // Some upgraders cordon the whole pool first.
    scene.kubectl("cordon -l pool=worker").success();
    assert_eq!(scene.evict_guard_pod("worker-0", "dryRun=All").code, 201);
    scene
        .kubectl("drain worker-1 --ignore-daemonsets --dry-run=server")
        .success();
    assert_eq!((scene.reserved().len(), scene.guard_pods().len()), (0, 4));
    assert_eq!(explain_node(&scene, "worker-1")["drainWaits"], false);

    // The eviction is admitted, and then the delete fails its precondition.
    let options = json!({"preconditions": {"uid": "another"}});
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "daemonset-scale-guard-worker-0"}, "deleteOptions": options});
    assert_eq!(
        scene
            .admin
            .call(
                "POST",
                &format!("{PODS}/daemonset-scale-guard-worker-0/eviction"),
                &eviction
            )
            .code,
        409
    );
    assert_eq!(scene.ask_to_drain("worker-0").code, 201, "a retry passes");

    let refusal = scene.drain("worker-1", 2).failure();
    assert_has(
        &refusal,
        "With maxUnavailable=1 it needs 3 healthy pods, and would have 2. Being drained: worker-0.",
    );
    let waiting = explain_node(&scene, "worker-1");
    assert!(
        waiting["drainWaits"] == true && refusal.contains(waiting["reason"].text()),
        "{waiting}"
    );
    assert!(explain_node(&scene, "worker-0")["reservedSince"].is_string());
    assert_has(
        &check(&scene, "").stdout,
        "Node worker-0 has been reserved since 20",
    );
    let leader = scene.leader();
    eventually("the gauges", [1.0, 3.0, 0.0], || {
        ["reserved_nodes", "guard_pods", "unguarded_nodes"].map(|gauge| leader.metric(gauge))
    });
    assert!(leader.metric("oldest_reservation_timestamp_seconds") > 0.0);

    // The first drain is given up. Then the second node is replaced, while its pod still looks Ready.
    scene.reboot_and_uncordon("worker-0");
    scene.await_admission("worker-1");
    assert!(scene.guard_pod("worker-0").is_some());
    assert_eq!(scene.ask_to_drain("worker-2").code, 429);
    scene.admin.delete("/api/v1/nodes/worker-1");
    scene.add_node(json!({}));
    scene.await_admission("worker-2");
    assert_eq!(scene.ask_to_drain("worker-3").code, 429);
    eventually("reservations", ["worker-2"], || scene.reserved());
}

#[test]
fn the_pods_of_other_workloads_count() {
    let scene = shared(4);
    scene.guarded_agent(4, json!({"maxUnavailable": 1}));
    let pods = FOUR.map(|node| scene.pods_on(node).remove(0));
    for pod in pods[..2].iter() {
        scene.set_ready(pod, false);
    }
    scene.await_closed("worker-3", "Not healthy: agent-");

    // Three replicas that cannot be scheduled use up a PDB that would otherwise have room.
    let nowhere =
        json!({"spec": {"replicas": 3, "template": {"spec": {"nodeSelector": {"pool": "none"}}}}});
    scene.create("deployments", &merged(workload("web"), nowhere));
    scene.merge(
        "poddisruptionbudgets/agent",
        json!({"spec": {"maxUnavailable": 5, "selector": {"matchLabels": null}}}),
    );
    scene.await_numbers("agent", [7, 2, 2, 0]);
    scene.await_closed("worker-3", "needs 2 healthy");
    scene.set_ready(&pods[0], true);
    scene.await_admission("worker-3");
}

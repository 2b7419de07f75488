//! `daemonset-scale.io/min-replicas`, and pods that are never scheduled.

use serde_json::json;
use testbed::{Json, Scene, eventually, objects::numbers};

use crate::{assert_has, check, codes, shared};

/// The PDB, the scale and `check`.
#[track_caller]
fn await_agreement(scene: &Scene, wanted: [i64; 4]) {
    eventually(
        "the PDB, the scale and check",
        (Some(wanted), wanted[0], true),
        || {
            scene.resync("agent");
            let foreseen = check(scene, "-o json").json()["budgets"][0].take();
            let scale =
                scene.admin.get(&scene.view("daemonsets/agent/scale"))["spec"]["replicas"].int();
            (
                scene.numbers("agent"),
                scale,
                foreseen["withScale"] == foreseen["now"],
            )
        },
    );
}

#[test]
fn it_holds_until_a_deleted_node_is_replaced() {
    let scene = &shared(4);
    scene.daemonset("agent", 4, json!({}));
    scene.budget("agent", json!({"maxUnavailable": 1}));
    scene.set_floor("agent", "six");
    await_agreement(scene, [4, 4, 3, 1]);
    assert_eq!(
        codes(&check(scene, "-o json").json(), "/agent"),
        ["InvalidMinReplicas"]
    );
    eventually("the Event", 1, || scene.events("InvalidMinReplicas").len());

    // With no pod event, only the nudge makes the PDB follow.
    scene.set_floor("agent", "5");
    scene.await_numbers("agent", [5, 4, 4, 0]);
    scene.set_floor("agent", "4");
    scene.await_numbers("agent", [4, 4, 3, 1]);

    // The pod of a deleted node looks Ready until the pod garbage collector removes it, which this stands in for.
    scene.hold_new_pods();
    scene.admin.delete("/api/v1/nodes/worker-0");
    scene.await_numbers("agent", [5, 4, 4, 0]);
    let states = scene.admin.record(&scene.path("poddisruptionbudgets"));
    scene.delete("pods?fieldSelector=spec.nodeName=worker-0");
    await_agreement(scene, [4, 3, 3, 0]);
    let report = check(scene, "").stdout;
    assert_has(&report, "DaemonSet agent is 1 node below its floor");
    assert_has(&report, "daemonset-scale.io/min-replicas-");

    scene.add_node(json!({}));
    eventually("the replacement", 4, || scene.pods("agent").len());
    await_agreement(scene, [4, 3, 3, 0]);
    assert_eq!(
        states.states().iter().map(|state| numbers(state)[3]).max(),
        Some(0)
    );
    scene.release_pods();
    await_agreement(scene, [4, 4, 3, 1]);
}

#[test]
fn pods_that_were_never_scheduled_stop_counting_when_their_nodes_leave() {
    let scene = shared(3);
    scene.budgeted_agent(3);
    let full = json!({"status": {"capacity": {"pods": "0"}, "allocatable": {"pods": "0"}}});
    let nodes = [(); 3].map(|()| scene.add_node(full.clone()));
    eventually("the pods", 6, || scene.pods("agent").len());
    scene.await_numbers("agent", [6, 3, 5, 0]);

    for node in &nodes[..2] {
        scene.set_taints(
            node,
            json!([{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]),
        );
    }
    await_agreement(&scene, [4, 3, 3, 0]);
    scene.admin.delete(&format!("/api/v1/nodes/{}", nodes[2]));
    scene.await_numbers("agent", [3, 3, 2, 1]);
    await_agreement(&scene, [3, 3, 2, 1]);
    assert_eq!(codes(&check(&scene, "-o json").json(), "/agent"), [""; 0]);
}

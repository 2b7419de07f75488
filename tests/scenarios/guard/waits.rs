//! The person on call sees a wait with kubectl alone.

use serde_json::json;
use testbed::{
    Json, eventually,
    guard::{ZONE, annotation, in_zone},
    holds_for,
};

use crate::{assert_has, check, rows, shared};

#[test]
fn one_reserved_node_and_two_that_wait_show_everywhere() {
    let scene = shared(0);
    for zone in ["a", "a", "b", "b"] {
        scene.add_node(in_zone(zone));
    }
    for name in ["agent", "logs"] {
        scene.daemonset(name, 4, json!({}));
    }
    scene.budget("logs", json!({"maxUnavailable": 2}));
    scene.guard(
        "agent",
        json!({"maxUnavailable": 1}),
        annotation("one-at-a-time", ZONE),
    );
    scene.await_guard_pods(4);
    scene.await_admission("worker-0");
    scene.kubectl("cordon worker-1 worker-2").success();
    scene.await_refusal(
        "worker-1",
        "To drain a whole pool before any of its nodes is deleted, use an integer minAvailable.",
    );
    let ask = || ["worker-1", "worker-2"].map(|node| scene.ask_to_drain(node).code);
    let kubectl = |command: &str| {
        scene
            .kubectl(&format!("{command} -n {}", scene.namespace))
            .success()
    };

    scene.await_numbers("agent", [4, 3, 3, 0]);
    let holder = "gains room when worker-0, reserved since 20";
    for command in [
        "describe pdb agent",
        "describe node worker-1",
        "describe node worker-2",
    ] {
        eventually(command, true, || {
            ask() == [429; 2] && kubectl(command).contains(holder)
        });
    }
    holds_for(
        3,
        "the Events of a node whose drain retries",
        ["DrainWaiting"],
        || {
            ask();
            scene.node_events("worker-1")
        },
    );
    eventually("the gauge", 2.0, || scene.leader().metric("waiting_drains"));

    // The view has nothing of the other DaemonSet's PDB.
    let disruptions = |name: &str| {
        let status = scene.admin.get(&scene.view(&format!("daemonsets/{name}")))["status"].take();
        json!([
            status["room"],
            status["zone"],
            status["reservedNodes"],
            status["waitingNodes"]
        ])
    };
    eventually(
        "the view",
        json!([0, "a", ["worker-0"], ["worker-1", "worker-2"]]),
        || disruptions("agent"),
    );
    assert_eq!(disruptions("logs"), json!([2, null, null, null]));
    let table = rows(&kubectl("get daemonsets.daemonset-scale.io -o wide"));
    let ends = [
        "SELECTOR ROOM RESERVED",
        "app=agent 0 worker-0",
        "app=logs 2 <none>",
    ];
    assert!(
        table.len() == 3 && table.iter().zip(ends).all(|(row, end)| row.ends_with(end)),
        "{table:?}"
    );

    for subject in ["pdb/agent", "ds/agent"] {
        let explained = scene
            .cli(&format!("explain {subject} -n {}", scene.namespace))
            .success();
        for part in [
            "room for 0 pods",
            "Node worker-0 has been reserved since",
            "Node worker-2 has been waiting since",
            "It is the turn of a.",
            "  No, for ",
        ] {
            assert_has(&explained, part);
        }
        assert!(
            rows(&explained).contains(&"a 1 1".into()) && !explained.contains("Yes, for"),
            "{explained}"
        );
    }
    let report = check(&scene, "-o json").json();
    assert_eq!(
        Vec::from_iter(
            report["budgets"]
                .items()
                .iter()
                .map(|budget| &budget["guarded"])
        ),
        [true, false]
    );
    let text = check(&scene, "").stdout;
    assert_has(
        &text,
        &format!("Drains do not wait for {}/logs.", scene.namespace),
    );
    assert_has(&text, "stops the drain of every healthy node");

    scene.kubectl("uncordon worker-1 worker-2").success();
    eventually("the gauge", 0.0, || scene.leader().metric("waiting_drains"));
}

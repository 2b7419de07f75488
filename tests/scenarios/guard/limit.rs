//! Drains, evictions and rollouts share one limit, and a reserved node is down until it is back or replaced.

use std::{collections::BTreeSet, thread};

use serde_json::{Value, json};
use testbed::{
    Json, Scene, eventually,
    guard::{annotated, annotation},
    holds_for,
    objects::{budget, merged},
};

use crate::{assert_has, check, codes, has_mark, own, shared};

fn one_at_most(nodes: usize) -> Scene {
    let scene = shared(nodes);
    scene.guarded_agent(nodes, json!({"maxUnavailable": 1}));
    scene
}

pub fn await_held_rollout(scene: &Scene) {
    eventually("a FailedDelete Event", true, || {
        let events = scene
            .admin
            .list(&scene.path("events?fieldSelector=reason=FailedDelete"));
        events.iter().any(|event| {
            event["message"]
                .text()
                .contains("The rollout must wait for PodDisruptionBudget")
        })
    });
}

fn await_new_pods(scene: &Scene, old: &BTreeSet<String>) {
    eventually("old pods", 0, || {
        scene.resync("agent");
        scene.uids("agent").intersection(old).count()
    });
    scene.await_pods("agent", old.len());
}

#[test]
fn a_reserved_node_holds_evictions_and_a_rollout() {
    let scene = one_at_most(3);
    scene.await_admission("worker-0");
    let others = ["worker-1", "worker-2"].map(|node| scene.only_pod_on(node));
    assert_eq!(scene.evict(&others[0]), 429);

    let old = scene.uids("agent");
    scene.await_guarded_rollout("agent");
    scene.start_rollout("agent");
    await_held_rollout(&scene);
    holds_for(3, "the other nodes' pods", true, || {
        others
            .iter()
            .all(|pod| scene.uids("agent").contains(pod.uid()))
    });

    // With a surge, no node is ever without a pod.
    scene.merge("daemonsets/agent", json!({"spec": {"updateStrategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}}}));
    await_new_pods(&scene, &old);
}

#[test]
fn nodes_that_were_cordoned_first_are_held_and_nothing_that_goes_missing_lets_them_through() {
    let scene = own(4);
    scene.daemonset("agent", 4, json!({}));
    scene.kubectl("cordon -l pool=worker").success();
    let guard = || scene.guard("agent", json!({"maxUnavailable": 1}), annotated());
    guard();
    scene.await_guard_pods(4);
    scene.await_admission("worker-0");
    let assert_held = |words: &str| {
        scene.await_refusal("worker-1", words);
        // By name, since a node that was cordoned without a guard pod gets a spare too.
        let has_one = |at| scene.guard_pod(&format!("worker-{at}")).is_some();
        holds_for(
            2,
            "reservations and guard pods",
            (1, [false, true, true, true]),
            || (scene.reserved().len(), [0, 1, 2, 3].map(has_one)),
        );
    };
    assert_held("Being drained: worker-0.");

    scene.delete("poddisruptionbudgets/agent");
    assert_held("was just deleted");
    scene.begin_outage();
    scene.end_outage();
    scene.await_answer();
    assert_held("was just deleted");
    guard();
    assert_held("Being drained: worker-0.");
    scene
        .kubectl("delete apiservice v1.daemonset-scale.io")
        .success();
    eventually("the refusal", true, || {
        scene
            .try_to_evict_guard_pod("worker-1", "")
            .message()
            .contains("being installed or removed")
    });
    scene.merge(
        "poddisruptionbudgets/agent",
        json!({"spec": {"maxUnavailable": null, "minAvailable": 3}}),
    );
    scene.await_numbers("agent", [4, 4, 3, 1]);
    assert_has(
        scene
            .try_eviction(&scene.only_pod_on("worker-1"), "")
            .message(),
        "being installed or removed",
    );
    scene.install("manifests");
    assert_held("Being drained: worker-0.");

    scene.merge(
        "poddisruptionbudgets/agent",
        annotation("guard-drains", Value::Null),
    );
    scene.await_guard_pods(0);
    scene.merge("poddisruptionbudgets/agent", annotated());
    scene.await_guard_pods(3);
    assert_held("Being drained: worker-0.");

    // The way past the guard. That node counts as down too.
    scene
        .shell(&format!(
            "NODE=worker-1\n{}",
            crate::snippet("docs/runbook.md", "way-past")
        ))
        .success();
    assert_has(&scene.drain("worker-1", 60).success(), "drained");
    scene.await_refusal("worker-2", "Being drained: worker-0, worker-1.");
}

/// Nodes n0 and so on. The case's DaemonSets also run on the two nodes for our own pods.
fn with_case(files: &[&str], nodes: usize) -> Scene {
    let scene = own(0);
    for at in 0..nodes {
        scene.register(&testbed::objects::node(&format!("n{at}"), "worker"));
    }
    for file in files {
        scene
            .kubectl(&format!(
                "apply -n {} -f tests/fixtures/cases/{file}.yaml",
                scene.namespace
            ))
            .success();
    }
    scene.await_guard_pods(nodes + 2);
    scene
}

#[test]
fn the_guard_pod_goes_last_so_that_a_pinned_database_causes_no_deadlock() {
    let scene = with_case(&["guarded", "pinned-database"], 6);
    scene.await_numbers("db", [3, 3, 2, 1]);
    scene.await_numbers("storage", [8, 8, 7, 1]);
    scene.drain("n0", 60).success();
    assert_has(&scene.drain("n1", 3).failure(), "Being drained: n0.");
    scene.await_numbers("db", [3, 2, 2, 0]);
    scene.reboot_and_uncordon("n0");
    scene.await_refusal("n2", "which has a disruption budget of its own");
    // That is longer than it would wait for a pod that the drain leaves out.
    holds_for(12, "the answer for n2", 429, || {
        scene.ask_to_drain("n2").code
    });

    thread::scope(|scope| {
        let second = scope.spawn(|| scene.drain("n2", 170));
        scene.drain("n1", 60).success();
        assert_eq!(
            (scene.reserved(), second.is_finished()),
            (vec!["n1".into()], false)
        );
        scene.reboot_and_uncordon("n1");
        second.join().unwrap().success();
    });
}

#[test]
fn a_pod_that_the_drain_leaves_out_is_waited_for_only_a_while_and_that_wait_shows() {
    let scene = with_case(&["guarded", "skipped-pod"], 2);
    scene.await_numbers("engine-n0", [1, 1, 1, 0]);
    scene.await_numbers("storage", [4, 4, 3, 1]);
    scene.await_refusal("n0", "/engine-n0, which has a disruption budget");
    eventually("the view", json!(["n0"]), || {
        scene.admin.get(&scene.view("daemonsets/storage"))["status"]["waitingNodes"].take()
    });
    eventually("the gauge", 1.0, || scene.leader().metric("waiting_drains"));
    eventually("the node's Event", true, || {
        scene
            .kubectl("describe node n0")
            .success()
            .contains("/engine-n0, which has")
    });
    eventually("the PDB's Event", 1, || scene.events("DrainWaiting").len());

    assert_has(
        &scene
            .drain("n0 --pod-selector=role!=volume-engine", 30)
            .success(),
        "drained",
    );
    scene.get("pods/engine-n0");
}

#[test]
fn a_node_that_costs_more_than_the_limit_is_named_as_such() {
    let scene = with_case(&["two-pods-per-node"], 2);
    scene.await_numbers("storage", [8, 8, 7, 1]);
    scene.await_refusal(
        "n0",
        "This node has 2 of its pods, which the disruption budget never lets go at once.",
    );
    for flags in [
        "-o json",
        "-o json -f tests/fixtures/cases/two-pods-per-node.yaml",
    ] {
        let report = check(&scene, flags).json();
        assert_eq!(codes(&report, "/storage"), ["NodesNeverDrain"]);
        assert_has(report["findings"][0]["message"].text(), "2 of its pods");
    }
}

#[test]
fn a_pdb_that_asks_for_the_guard_is_checked_before_it_has_the_mark() {
    let scene = one_at_most(3);
    scene.await_admission("worker-0");
    scene.await_refusal("worker-1", "Being drained: worker-0.");
    let _policy = scene.refuse_updates(
        &["poddisruptionbudgets", "poddisruptionbudgets/status"],
        "request.userInfo.username.contains('daemonset-scale')",
        "as if there were no leader",
    );
    scene.delete("poddisruptionbudgets/agent");
    scene.create(
        "poddisruptionbudgets",
        &merged(budget("agent", json!({"minAvailable": 2})), annotated()),
    );
    scene.await_numbers("agent", [3, 3, 2, 1]);
    assert_has(
        scene.eviction(&scene.only_pod_on("worker-1"), "").message(),
        "Being drained: worker-0.",
    );
    assert!(!has_mark(&scene, "agent"));
}

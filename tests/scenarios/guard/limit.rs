//! Drains, evictions and rollouts share one limit, and a reserved node is down until it is back or replaced.

use std::{collections::BTreeSet, thread};

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::{SignedDuration, Timestamp},
};
use serde_json::{Value, json};
use testbed::{
    Json, Scene, eventually,
    guard::{NODE_LEASES, annotated, annotation},
    holds_for,
    objects::{budget, merged, pod_path, template},
    tap::Fault,
};

use crate::{assert_has, check, codes, own, with_guard};

fn one_at_most(nodes: usize) -> Scene {
    let scene = with_guard(nodes);
    scene.guarded_agent(nodes, json!({"maxUnavailable": 1}));
    scene
}

/// One replica decides a drain, and the other something else, while neither's write gets through.
fn race_with_a_drain(scene: &Scene, rival: impl FnOnce() + Send) -> bool {
    let replicas = scene.replicas();
    scene.set_cordoned("worker-0", true);
    scene.await_caches();
    scene.route_to(Some(&replicas[0]));
    scene.inject(Fault::DelayPatches("/configmaps/"));
    thread::scope(|scope| {
        let request = json!({"uid": "u", "namespace": "daemonset-scale", "name": "daemonset-scale-guard-worker-0"});
        let client = scene.direct(&replicas[1], None);
        let drain = scope.spawn(move || client.create("/guard", &json!({"request": request})));
        scope.spawn(rival);
        eventually("the writes that wait", [1, 1], || {
            [0, 1].map(|at| replicas[at].tap().held())
        });
        scene.inject(Fault::None);
        drain.join().unwrap()["response"]["allowed"] == true
    })
}

#[test]
fn an_eviction_and_a_drain_on_two_replicas_do_not_both_take_the_last_place() {
    let scene = one_at_most(3);
    scene.hold_new_pods();
    let (pod, mut code) = (scene.only_pod_on("worker-1"), 0);
    let is_drained = race_with_a_drain(&scene, || code = scene.evict(&pod));
    assert_eq!(code, if is_drained { 429 } else { 201 });
}

#[test]
fn a_rollout_and_a_drain_on_two_replicas_do_not_both_take_the_last_place() {
    let scene = with_guard(2);
    let strategy = |kind| json!({"spec": {"updateStrategy": {"type": kind}}});
    scene.daemonset("agent", 2, strategy("OnDelete"));
    scene.guard("agent", json!({"maxUnavailable": 1}), annotated());
    scene.await_guard_pods(2);

    // Only the other node's pod is left to roll.
    scene.start_rollout("agent");
    eventually("the new revision", 2, || {
        scene.get("daemonsets/agent")["status"]["observedGeneration"].int()
    });
    scene
        .admin
        .delete(&pod_path(&scene.only_pod_on("worker-0")));
    eventually("new pods", 1, || {
        scene.get("daemonsets/agent")["status"]["updatedNumberScheduled"].int()
    });
    scene.await_pods("agent", 2);
    scene.hold_new_pods();

    let old = scene.only_pod_on("worker-1");
    if race_with_a_drain(&scene, || {
        drop(scene.merge("daemonsets/agent", strategy("RollingUpdate")))
    }) {
        await_held_rollout(&scene);
        assert!(scene.uids("agent").contains(old.uid()));
    } else {
        eventually("the old pod", false, || {
            scene.uids("agent").contains(old.uid())
        });
        assert_eq!(scene.reserved(), [""; 0]);
    }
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
fn a_reserved_node_holds_evictions_and_a_rollout_and_nothing_else_holds_a_rollout() {
    let scene = one_at_most(3);
    scene.await_admission("worker-0");
    let others = ["worker-1", "worker-2"].map(|node| scene.only_pod_on(node));
    assert_eq!(scene.evict(&others[0]), 429);

    let old = scene.uids("agent");
    scene.start_rollout("agent");
    await_held_rollout(&scene);
    holds_for(3, "the other nodes' pods", true, || {
        others
            .iter()
            .all(|pod| scene.uids("agent").contains(pod.uid()))
    });

    // With a surge, no node is ever without a pod.
    let rolling = |surge: i64| json!({"spec": {"updateStrategy": {"rollingUpdate": {"maxSurge": surge, "maxUnavailable": 1 - surge}}}});
    scene.merge("daemonsets/agent", rolling(1));
    await_new_pods(&scene, &old);

    scene.set_cordoned("worker-0", false);
    scene.merge(
        "poddisruptionbudgets/agent",
        json!({"spec": {"maxUnavailable": 0}}),
    );
    scene.merge("daemonsets/agent", rolling(0));
    let old = scene.uids("agent");
    scene.start_rollout("agent");
    await_new_pods(&scene, &old);
}

#[test]
fn past_the_limit_an_unhealthy_node_goes_only_if_it_is_dead_long_broken_or_always_allowed() {
    let scene = one_at_most(5);
    let pods = Vec::from_iter((0..4).map(|at| scene.only_pod_on(&format!("worker-{at}"))));
    scene.set_ready(&pods[0], false);
    scene.await_admission("worker-0");
    for pod in &pods[1..] {
        scene.set_ready(pod, false);
    }
    for node in ["worker-1", "worker-2", "worker-3"] {
        scene.await_refusal(node, "once its own pod has been unhealthy for 5 minutes");
    }

    scene.kill_node("worker-1");
    scene.await_admission("worker-1");
    let long_ago = Time(Timestamp::now() - SignedDuration::from_mins(6));
    let conditions = json!([{"type": "Ready", "status": "False", "lastTransitionTime": long_ago}]);
    scene.admin.merge(
        &format!("{}/status", pod_path(&pods[2])),
        &json!({"status": {"conditions": conditions}}),
    );
    scene.await_admission("worker-2");
    scene.await_refusal("worker-3", "Not healthy: agent-");
    scene.merge(
        "poddisruptionbudgets/agent",
        json!({"spec": {"unhealthyPodEvictionPolicy": "AlwaysAllow"}}),
    );
    scene.await_admission("worker-3");
    scene.await_refusal("worker-4", "Being drained");
}

#[test]
fn a_reservation_ends_only_when_the_kubelet_is_heard_and_the_pod_is_available() {
    let scene = one_at_most(2);
    scene.renew_lease("worker-0");
    scene.await_admission("worker-0");

    // Its Ready status and its guard pod say that it is back, and its kubelet falls silent a moment later.
    scene.set_cordoned("worker-0", false);
    scene.await_guard_pods(2);
    scene.power_off("worker-0");
    holds_for(20, "reservations", ["worker-0"], || {
        // A kubelet that is still starting does this much.
        scene.renew_lease("worker-0");
        scene.reserved()
    });

    scene.merge("daemonsets/agent", json!({"spec": {"minReadySeconds": 15}}));
    scene.set_ready(&scene.only_pod_on("worker-0"), true);
    scene.power_on("worker-0");
    scene.await_refusal("worker-1", "Within minReadySeconds: agent-");
    scene.await_numbers("agent", [2, 1, 1, 0]);
    scene.await_numbers("agent", [2, 2, 1, 1]);
    scene.await_admission("worker-1");
    scene.admin.delete(&format!("{NODE_LEASES}/worker-0"));
}

#[test]
fn a_reserved_node_stays_down_without_its_pod_and_its_labels_and_until_it_is_replaced() {
    let scene = one_at_most(4);
    scene.await_admission("worker-0");
    scene.set_taints(
        "worker-0",
        json!([{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}]),
    );
    scene.merge_node(
        "worker-0",
        json!({"metadata": {"labels": {"pool": "other"}}}),
    );
    eventually("its pods, and the DaemonSet's count", (0, 3), || {
        (
            scene.pods_on("worker-0").len(),
            scene.resync("agent")["desiredNumberScheduled"].int(),
        )
    });
    scene.await_caches();
    scene.await_refusal("worker-1", "Being drained: worker-0.");
    scene.await_numbers("agent", [4, 3, 3, 0]);

    scene.remove_node("worker-0");
    scene.await_refusal("worker-1", "Deleted and not yet replaced: worker-0.");
    holds_for(18, "the drain", 429, || scene.ask_to_drain("worker-1").code);
    scene.hold_new_pods();
    let new = scene.add_node(json!({}));
    scene.await_refusal("worker-1", &format!(" on {new}."));
    scene.release_pods();
    scene.await_admission("worker-1");

    scene.remove_node("worker-1");
    scene.await_refusal("worker-2", "or 5m after its deletion");
    scene.merge(
        "poddisruptionbudgets/agent",
        annotation("replacement-timeout", "0s"),
    );
    scene.await_admission("worker-2");
    eventually("reservations", ["worker-2"], || scene.reserved());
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
        holds_for(2, "reservations and guard pods", (1, 3), || {
            (scene.reserved().len(), scene.guard_pods().len())
        });
    };
    assert_held("Being drained: worker-0.");

    scene.delete("poddisruptionbudgets/agent");
    assert_held("was just deleted");
    for replica in scene.replicas() {
        replica.signal("KILL");
    }
    assert_held("in case the disruption budget that guarded it comes back");
    guard();
    assert_held("Being drained: worker-0.");
    scene
        .kubectl("delete apiservice v1.daemonset-scale.io")
        .success();
    eventually("the refusal", true, || {
        scene
            .evict_guard_pod("worker-1", "")
            .message()
            .contains("being installed or removed")
    });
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
        scene.admin.create(
            "/api/v1/nodes",
            &testbed::objects::node(&format!("n{at}"), "worker"),
        );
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
    scene.set_cordoned("n0", false);
    scene.await_refusal("n2", "which has a disruption budget of its own");

    thread::scope(|scope| {
        let second = scope.spawn(|| scene.drain("n2", 170));
        scene.drain("n1", 60).success();
        assert_eq!(
            (scene.reserved(), second.is_finished()),
            (vec!["n1".into()], false)
        );
        scene.set_cordoned("n1", false);
        second.join().unwrap().success();
    });
}

#[test]
fn a_pod_that_the_drainer_skips_is_waited_for_only_a_while() {
    let scene = one_at_most(2);
    let placed = json!({"metadata": {"name": "skipped"}, "spec": {"nodeName": "worker-0"}});
    scene.create("pods", &merged(template("skipped"), placed));
    scene.create(
        "poddisruptionbudgets",
        &budget("skipped", json!({"minAvailable": 0})),
    );
    scene.await_numbers("skipped", [1, 1, 0, 1]);
    scene.await_refusal("worker-0", "/skipped, which has a disruption budget");
    assert_has(
        &scene
            .drain("worker-0 --pod-selector=app!=skipped", 90)
            .success(),
        "drained",
    );
    assert_eq!(scene.pods("skipped").len(), 1);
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

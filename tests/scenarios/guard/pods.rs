//! Every node of a guarded PDB holds a drain, and its guard pod costs no other pod its place.

use serde_json::{Value, json};
use testbed::{
    Json, Scene, eventually,
    guard::{PODS, annotated, assert_always_held},
    holds_for,
    objects::{merged, pod_path, template},
};

use crate::{assert_has, check, codes, own, shared};

const TEMPLATE: &str = "/apis/apps/v1/namespaces/daemonset-scale/daemonsets/daemonset-scale-guard";

fn slots(pods: &str) -> Value {
    json!({"status": {"capacity": {"pods": pods}, "allocatable": {"pods": pods}}})
}

#[track_caller]
fn await_phase(scene: &Scene, node: &str, phase: &str) {
    eventually(&format!("the guard pods of {node}"), [phase], || {
        Vec::from_iter(
            scene
                .guard_pods_on(node)
                .iter()
                .map(|pod| pod["status"]["phase"].text().to_owned()),
        )
    });
}

#[test]
fn a_full_node_a_windows_node_and_one_that_loses_its_guard_pod_all_hold_a_drain() {
    let scene = shared(1);
    let full = scene.add_node(slots("1"));
    let preempted = scene.add_node(slots("2"));
    let refused = scene.add_node(json!({}));
    let windows = scene.add_node(json!({"metadata": {"labels": {"kubernetes.io/os": "windows"}}}));
    let tainted = scene.add_node(
        json!({"spec": {"taints": [{"key": "dedicated", "value": "x", "effect": "NoSchedule"}]}}),
    );
    scene.daemonset(
        "agent",
        6,
        merged(
            testbed::guard::tolerant(),
            json!({"spec": {"template": {"spec": {"priorityClassName": "system-node-critical"}}}}),
        ),
    );
    let uids = scene.uids("agent");
    scene.guard("agent", json!({"maxUnavailable": 1}), annotated());
    for node in ["worker-0", &preempted, &refused, &tainted] {
        await_phase(&scene, node, "Running");
    }

    let urgent = json!({"priorityClassName": "system-cluster-critical", "nodeSelector": {"kubernetes.io/hostname": preempted}});
    scene.create(
        "pods",
        &merged(
            template("urgent"),
            json!({"metadata": {"name": "urgent"}, "spec": urgent}),
        ),
    );
    scene.await_pods("urgent", 1);
    let status = format!("{}/status", pod_path(&scene.guard_pod(&refused).unwrap()));
    scene.admin.merge(
        &status,
        &json!({"status": {"phase": "Failed", "reason": "OutOfpods"}}),
    );
    scene.await_admission("worker-0");
    for node in [&full, &preempted, &windows, &refused] {
        await_phase(&scene, node, "Succeeded");
    }
    let report = check(&scene, "-o json").json();
    assert_eq!(codes(&report, "install"), ["FinishedGuardPods"]);
    assert_has(
        report["findings"][0]["message"].text(),
        "Karpenter and cluster-autoscaler ignore it",
    );
    for node in [&full, &preempted, &windows, &refused, &tainted] {
        assert_has(
            &scene.drain(&format!("{node} --force"), 1).failure(),
            "Being drained: worker-0.",
        );
    }
    assert_eq!(scene.uids("agent"), uids);

    scene
        .admin
        .merge(&format!("/api/v1/nodes/{full}/status"), &slots("10"));
    await_phase(&scene, &full, "Running");
    scene.reboot_and_uncordon("worker-0");
    assert_has(&scene.drain(&windows, 60).success(), "drained");
    assert_eq!(
        (scene.reserved(), scene.guard_pods_on(&windows)),
        (vec![windows], vec![])
    );
}

#[test]
fn a_guard_pod_preempts_nothing_and_leaves_a_guarded_pod_its_slot() {
    let scene = shared(0);
    let node = scene.add_node(slots("1"));
    scene.daemonset("agent", 1, json!({}));
    let uids = scene.uids("agent");
    let guard_pods = scene.admin.record(PODS);
    scene.guard("agent", json!({"maxUnavailable": 1}), annotated());
    await_phase(&scene, &node, "Succeeded");

    let main = format!("daemonset-scale-guard-{node}");
    eventually("a try of a running pod", true, || {
        guard_pods.states().iter().any(|pod| pod.name() == main)
    });
    eventually("guard pods", 1, || scene.guard_pods().len());
    assert_eq!(scene.uids("agent"), uids);

    // The slot is free for a while, because the pod's successor is held back.
    let gates = |gates: Value| json!({"spec": {"template": {"spec": {"schedulingGates": gates}}}});
    scene.merge("daemonsets/agent", gates(json!([{"name": "slow"}])));
    eventually("pods on the node", 0, || scene.pods_on(&node).len());
    holds_for(3, "guard pods", 1, || scene.guard_pods().len());
    scene.merge("daemonsets/agent", gates(Value::Null));
    scene.await_pods("agent", 1);
    let is_in_the_way =
        |pod: &Value| pod["spec"]["nodeName"] == node && pod["status"]["phase"] != "Succeeded";
    assert!(!guard_pods.states().iter().any(is_in_the_way));
}

#[test]
fn guard_pods_follow_their_template_and_a_waiting_drain_stays_held() {
    let scene = own(3);
    scene.guarded_agent(3, json!({"maxUnavailable": 1}));
    scene.await_admission("worker-0");
    std::thread::scope(|scope| {
        let drain = scope.spawn(|| scene.drain("worker-1", 170));
        eventually("refusals", true, || scene.guard_refusals() > 0.0);
        let (states, before) = (scene.admin.record(PODS), scene.guard_pods());
        scene.admin.merge(
            TEMPLATE,
            &json!({"spec": {"template": {"metadata": {"labels": {"revision": "next"}}}}}),
        );
        eventually("the guard pods' revisions", ["next"; 2], || {
            Vec::from_iter(
                scene
                    .guard_pods()
                    .iter()
                    .map(|pod| pod["metadata"]["labels"]["revision"].text().to_owned()),
            )
        });
        scene.await_guard_pods(2);
        assert_always_held(before, states.states(), &["worker-1", "worker-2"]);
        assert!(!drain.is_finished());
        scene.reboot_and_uncordon("worker-0");
        drain.join().unwrap().success();
    });
}

#[test]
fn check_names_a_rewritten_image_as_the_cause_of_a_missing_guard_pod() {
    let scene = own(1);
    // To our admission policy, this is the same as a webhook that rewrites the pod.
    scene.kubectl("set image -n daemonset-scale daemonset/daemonset-scale-guard pause=mirror.invalid/daemonset-scale:1").success();
    scene.daemonset("agent", 1, json!({}));
    scene.guard("agent", json!({"maxUnavailable": 1}), annotated());
    eventually("the Events", ["GuardPodFailed"], || {
        scene.node_events("worker-0")
    });
    assert_has(
        &check(&scene, "").stdout,
        "this one has mirror.invalid/daemonset-scale:1. If a webhook rewrites images",
    );
    assert_eq!(scene.leader().metric("unguarded_nodes"), 1.0);
}

//! Every node of a guarded PDB holds a drain, and its guard pod costs no other pod its place.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use serde_json::{Value, json};
use testbed::{
    Finally, Json, Scene, eventually,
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
        "autoscalers ignore it",
    );
    for node in [&full, &preempted, &windows, &refused, &tainted] {
        assert!(
            !scene.guard_pods_on(node)[0]["spec"]["tolerations"]
                .to_string()
                .contains("unschedulable")
        );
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
    thread::scope(|scope| {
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
fn a_guard_pod_on_another_node_holds_up_neither_node() {
    let scene = shared(0);
    let full = scene.add_node(slots("1"));
    let other = scene.add_node(json!({}));
    scene.daemonset("agent", 2, json!({}));
    let guard_pods = scene.admin.record(PODS);
    scene.guard("agent", json!({"maxUnavailable": 1}), annotated());
    let main = format!("daemonset-scale-guard-{full}");
    eventually("a guard pod on the wrong node", true, || {
        let is_stray = |pod: &Value| {
            pod.name() == main
                && pod["spec"]["nodeName"]
                    .as_str()
                    .is_some_and(|node| node != full)
        };
        guard_pods.states().iter().any(is_stray)
    });
    await_phase(&scene, &full, "Succeeded");
    await_phase(&scene, &other, "Running");
    scene.await_caches();

    // That node's drain has listed it, and evicts it by its name.
    assert!([201, 404].contains(&scene.evict_guard_pod(&full, "").code));
    assert_eq!(scene.reserved(), [""; 0]);
    scene.drain(&other, 60).success();
    // As `reserve` asks, which is not to be taken for that drain.
    let metadata = json!({"name": main, "annotations": {"daemonset-scale.io/node": full}});
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata});
    let path = format!("{PODS}/{main}/eviction");
    assert_eq!(scene.admin.call("POST", &path, &eviction).code, 429);
    assert_has(
        &scene.drain(&full, 1).failure(),
        &format!("Being drained: {other}."),
    );
}

#[test]
fn with_no_leader_a_node_is_held_again_and_a_drain_finds_its_guard_pod() {
    let scene = own(3);
    scene.guarded_agent(3, json!({"maxUnavailable": 1}));
    scene.await_admission("worker-0");
    let lease = "/apis/coordination.k8s.io/v1/namespaces/daemonset-scale/leases/daemonset-scale";
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Finally(|| is_over.store(true, Relaxed));
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                scene.admin.merge(
                    lease,
                    &json!({"spec": {"holderIdentity": fastrand::u64(..).to_string()}}),
                );
                thread::sleep(Duration::from_millis(500));
            }
        });
        eventually("leaders", 0.0, || scene.metric("leader "));
        scene
            .admin
            .delete(&format!("{PODS}/daemonset-scale-guard-worker-1"));
        await_phase(&scene, "worker-1", "Succeeded");

        // Only the leader gives a new node its guard pod.
        let new = scene.add_node(json!({}));
        scene.only_pod_on(&new);
        scene.await_caches();
        assert_has(
            &scene.drain(&new, 2).failure(),
            "daemonset-scale-guard-worker-3.spare",
        );

        scene.set_taints(
            "worker-1",
            json!([{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]),
        );
        eventually("a pod that Karpenter waits for", true, || {
            scene
                .guard_pod("worker-1")
                .is_some_and(|pod| pod["status"]["phase"] == "Running")
        });
        assert_eq!(
            (scene.reserved(), scene.metric("leader ")),
            (vec!["worker-0".into()], 0.0)
        );
    });
}

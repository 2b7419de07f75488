//! Stand-ins for the drainers that treat a guard pod differently from kubectl.

use serde_json::{Value, json};
use testbed::{Json, Scene, eventually, guard::annotated, holds_for};

use super::drains::FOUR;
use crate::{assert_has, shared};

const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";

fn has_daemonset_owner(pod: &Value) -> bool {
    pod["metadata"]["ownerReferences"]
        .items()
        .iter()
        .any(|owner| owner["kind"] == "DaemonSet")
}

/// One pass of Karpenter's termination controller over a tainted node: ordinary pods, then daemons, then the node.
fn terminate(scene: &Scene, node: &str) -> bool {
    let tolerates = |toleration: &Value| {
        toleration["key"] == "karpenter.sh/disrupted"
            || toleration["key"].is_null() && toleration["effect"] != "NoExecute"
    };
    let mut pods = scene.admin.list(&format!("/api/v1/pods?fieldSelector=spec.nodeName={node},status.phase!=Failed,status.phase!=Succeeded"));
    pods.retain(|pod| !pod["spec"]["tolerations"].items().iter().any(tolerates));
    assert!(
        pods.iter().all(has_daemonset_owner),
        "the node would not be empty"
    );
    if pods.is_empty() {
        scene.admin.delete(&format!("/api/v1/nodes/{node}"));
    }
    // It has no order inside a tier, so the DaemonSet's pod can come first.
    for pod in pods
        .iter()
        .rev()
        .filter(|pod| pod["metadata"]["annotations"][DO_NOT_DISRUPT].is_null())
    {
        assert!([201, 404, 429].contains(&scene.evict(pod)));
    }
    pods.is_empty()
}

#[test]
fn karpenter_keeps_three_of_four_pods_that_it_evicts() {
    let scene = shared(0);
    let launch =
        || scene.add_node(json!({"metadata": {"labels": {"karpenter.sh/nodepool": "default"}}}));
    let nodes = FOUR.map(|_| launch());
    scene.daemonset("agent", 4, json!({}));
    let mut leaving = nodes[..3].to_vec();
    let taint = |node| {
        scene.set_taints(
            node,
            json!([{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]),
        )
    };
    // One gets its guard pod only after its taint.
    taint(&nodes[0]);
    scene.guard("agent", json!({"maxUnavailable": 1}), annotated());
    scene.await_guard_pods(4);
    taint(&nodes[1]);
    taint(&nodes[2]);
    scene.await_caches();

    scene.hold_new_pods();
    let mut pass = || {
        leaving.retain(|node| !terminate(&scene, node));
        let serves = |node: &&Value| {
            scene
                .pods_on(node.name())
                .iter()
                .any(testbed::objects::is_healthy)
        };
        assert!(
            scene
                .admin
                .list("/api/v1/nodes")
                .iter()
                .filter(serves)
                .count()
                >= 3
        );
        leaving.len()
    };
    for left in [2, 1, 0] {
        eventually("nodes left", left, &mut pass);
        holds_for(2, "nodes left with no replacement", left, &mut pass);
        let pod = scene.only_pod_on(&launch());
        holds_for(
            2,
            "nodes left while the replacement is not Ready",
            left,
            &mut pass,
        );
        scene.set_ready(&pod, true);
    }
    scene.await_guard_pods(4);
}

#[test]
fn autoscalers_leave_a_node_alone_while_it_has_no_room() {
    let scene = shared(3);
    scene.guarded_agent(3, json!({"maxUnavailable": 1}));
    // cluster-autoscaler also needs to find another node for the pod.
    let candidates = |node: &str| {
        let pod = scene.guard_pod(node).unwrap();
        let is_pinned = !pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"].is_null();
        let annotations = &pod["metadata"]["annotations"];
        [
            annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "true" && !is_pinned,
            annotations[DO_NOT_DISRUPT].is_null(),
        ]
    };
    assert_eq!(candidates("worker-1"), [true; 2]);

    let broken = scene.only_pod_on("worker-0");
    scene.set_ready(&broken, false);
    for node in ["worker-1", "worker-2"] {
        eventually("a node without room", [false; 2], || candidates(node));
    }
    assert_eq!(candidates("worker-0"), [true; 2]);
    scene.set_taints(
        "worker-2",
        json!([{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]),
    );
    eventually("a node that is being removed", [true; 2], || {
        candidates("worker-2")
    });
    scene.set_ready(&broken, true);
    eventually("a node with room", [true; 2], || candidates("worker-1"));
}

#[test]
fn a_drainer_that_skips_any_daemonset_owner_waits_and_its_retries_cost_no_request() {
    let scene = shared(2);
    scene.guarded_agent(2, json!({"maxUnavailable": 1}));
    scene.await_admission("worker-0");
    scene.set_cordoned("worker-1", true);
    let mut pods = scene
        .admin
        .list("/api/v1/pods?fieldSelector=spec.nodeName=worker-1");
    pods.retain(|pod| !has_daemonset_owner(pod));
    assert_eq!(pods.len(), 1);
    scene.await_refusal("worker-1", "Being drained");
    eventually("the Events", ["DrainWaiting"], || {
        scene.node_events("worker-1")
    });

    let requests = || {
        let is_for_a_decision = |call: &&testbed::Audited| {
            call.user == testbed::OUR_ACCOUNT
                && call.verb != "watch"
                && ["nodes", "configmaps", "pods/status"].contains(&&*call.resource)
        };
        scene.audit().iter().filter(is_for_a_decision).count()
    };
    let before = requests();
    for _ in 0..200 {
        assert_has(scene.eviction(&pods[0], "").message(), "disruption budget");
    }
    assert!(requests() - before < 20, "{} requests", requests() - before);
}

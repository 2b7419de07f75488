//! Removing nodes as Karpenter does: taint, evict what does not tolerate the taint, and delete the node.

use serde_json::{Value, json};
use testbed::{Json, Scene, eventually, holds_for, objects::pod_path};

use crate::bare;

fn taint(scene: &Scene, nodes: &[String]) {
    for node in nodes {
        scene.set_taints(
            node,
            json!([{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]),
        );
    }
    // On a real cluster, any pod event of the DaemonSet makes its controller sync.
    eventually("misscheduled pods", json!(nodes.len()), || {
        scene.resync("agent")["numberMisscheduled"].take()
    });
}

/// One pass of the termination controller. Returns how many of the nodes remain.
fn terminate(scene: &Scene, nodes: &[String]) -> usize {
    let tolerates = |pod: &Value| {
        pod["spec"]["tolerations"]
            .items()
            .iter()
            .any(|toleration| toleration["key"] == "karpenter.sh/disrupted")
    };
    let exists = |node: &&String| scene.admin.fetch(&format!("/api/v1/nodes/{node}")).code == 200;
    for node in nodes.iter().filter(exists) {
        let (staying, leaving): (Vec<_>, Vec<_>) =
            scene.pods_on(node).into_iter().partition(tolerates);
        assert!(
            leaving
                .iter()
                .all(|pod| [201, 404, 429].contains(&scene.evict(pod)))
        );
        assert_eq!(
            staying
                .iter()
                .filter(|pod| pod["metadata"]["deletionTimestamp"].is_null())
                .count(),
            1
        );
        if leaving.is_empty() {
            scene.remove_node(node);
        }
    }
    nodes.iter().filter(exists).count()
}

/// How many evictions are granted while none of the evicted pods has finished terminating.
fn granted_at_once(scene: &Scene, nodes: &[String]) -> usize {
    let mut pods = scene.pods("agent");
    pods.sort_by_key(|pod| !nodes.iter().any(|node| pod["spec"]["nodeName"] == *node));
    let set_finalizers = |finalizers: Value| {
        pods.iter().for_each(|pod| {
            drop(scene.admin.merge(
                &pod_path(pod),
                &json!({"metadata": {"finalizers": finalizers}}),
            ))
        });
    };
    set_finalizers(json!(["example.com/slow"]));
    let granted = pods.iter().filter(|pod| scene.evict(pod) == 201).count();
    set_finalizers(Value::Null);
    granted
}

#[test]
fn three_of_ten_nodes_are_removed() {
    let scene = bare(10);
    let tolerations = json!([{"key": "karpenter.sh/disrupted", "operator": "Exists"}]);
    scene.daemonset(
        "tolerant",
        10,
        json!({"spec": {"template": {"spec": {"tolerations": tolerations}}}}),
    );
    scene.daemonset("agent", 10, json!({}));
    scene.budget("agent", json!({"maxUnavailable": 1}));
    scene.await_failure("agent");
    let set_limit = |most| {
        scene.merge(
            "poddisruptionbudgets/agent",
            json!({"spec": {"maxUnavailable": most}}),
        )
    };
    let leaving = Vec::from_iter((0..3).map(|at| format!("worker-{at}")));
    let (states, original) = (scene.admin.record(&scene.path("pods")), scene.uids("agent"));
    taint(&scene, &leaving);
    holds_for(3, "nodes left without us", 3, || {
        terminate(&scene, &leaving)
    });

    set_limit(0);
    scene.install("manifests");
    scene.await_numbers("agent", [10, 10, 10, 0]);
    holds_for(3, "nodes left under a blocking budget", 3, || {
        terminate(&scene, &leaving)
    });
    set_limit(1);
    scene.await_numbers("agent", [10, 10, 9, 1]);
    assert_eq!(granted_at_once(&scene, &leaving), 1);
    eventually("nodes left", 0, || terminate(&scene, &leaving));
    scene.await_agent(7);

    let is_leaving = |pod: &Value| {
        leaving
            .iter()
            .any(|node| pod["spec"].to_string().contains(&format!("{node:?}")))
    };
    let mut on_tainted = states.states();
    on_tainted.retain(|pod| pod.name().starts_with("agent-") && is_leaving(pod));
    assert!(!on_tainted.is_empty());
    assert!(
        on_tainted
            .iter()
            .all(|pod| original.contains(pod.uid()) && pod["status"]["phase"] == "Running")
    );
}

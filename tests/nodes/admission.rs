//! Guard pods where admission and kubelets refuse or change them.

use serde_json::{Value, json};
use testbed::{
    Json, eventually,
    guard::annotated,
    holds_for,
    injector::Injector,
    nodes::{RealCluster, serving},
    objects::is_healthy,
};

use crate::{guarded_storage, nodes, waves::wave};

#[test]
fn four_drains_take_one_node_at_a_time_under_a_limit_range_a_quota_a_probe_rule_and_an_injector() {
    let cluster = nodes(4);
    cluster
        .kubectl("create namespace daemonset-scale")
        .success();
    for case in ["limits-min", "require-probes"] {
        cluster
            .kubectl(&format!("apply -f tests/fixtures/cases/{case}.yaml"))
            .success();
    }
    cluster
        .kubectl(
            "create quota team -n daemonset-scale --hard=pods=12,requests.cpu=1,limits.memory=2Gi",
        )
        .success();
    cluster.install_as_the_readme_says("");
    let injector = Injector::start(&cluster);
    injector.apply(json!([{"op": "add", "path": "/spec/dnsConfig", "value": {"options": [{"name": "ndots", "value": "2"}]}}]));
    guarded_storage(&cluster);
    let spec = cluster.guard_pods().remove(0)["spec"].take();
    assert!(spec["dnsConfig"].is_object() && spec["containers"][0]["livenessProbe"].is_object());

    wave(&cluster, |node| {
        cluster.node(node).power_off();
        cluster.power_on(node);
        cluster.set_cordoned(node, false);
    });
    cluster.await_guard_pods(4);
    cluster.cli("check -A").success();

    // With a sidecar, the guard pod finishes before it is bound, and its kubelet starts nothing.
    let sidecar = serving("sidecar", json!({}))["spec"]["template"]["spec"]["containers"][0].take();
    let sidecar = testbed::objects::merged(
        sidecar,
        json!({"livenessProbe": {"httpGet": {"port": 8080}}, "resources": spec["containers"][0]["resources"]}),
    );
    injector.apply(json!([{"op": "add", "path": "/spec/containers/-", "value": sidecar}]));
    cluster
        .kubectl("delete pod -n daemonset-scale daemonset-scale-guard-worker-0")
        .success();
    let containers = || {
        Vec::from_iter(
            cluster
                .guard_pods_on("worker-0")
                .iter()
                .map(|pod| pod["spec"]["containers"].items().len()),
        )
    };
    eventually("its containers", [2], containers);
    holds_for(5, "a started container", false, || {
        cluster.guard_pods_on("worker-0")[0]["status"]
            .to_string()
            .contains("containerID\":\"containerd")
    });
}

#[test]
fn karpenter_finds_a_pod_to_wait_for_on_a_node_that_stays_full() {
    let cluster = RealCluster::start(&["karpenter.sh/nodepool=default"; 2], 3);
    cluster.install_as_the_readme_says("");
    for name in ["storage", "logs"] {
        cluster.create("daemonsets", &serving(name, testbed::guard::tolerant()));
        cluster.await_pods(name, 2);
    }
    cluster.guard("storage", json!({"maxUnavailable": 1}), annotated());
    let phases = |node| {
        Vec::from_iter(
            cluster
                .guard_pods_on(node)
                .iter()
                .map(|pod| pod["status"]["phase"].text().to_owned()),
        )
    };
    for node in ["worker-0", "worker-1"] {
        eventually("its guard pods", ["Succeeded"], || phases(node));
    }

    cluster.set_taints(
        "worker-0",
        json!([{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]),
    );
    eventually("its kubelet's refusal", true, || {
        cluster
            .log("worker-0")
            .contains("this guard pod stays Pending")
    });
    eventually("its guard pods", ["Pending"], || phases("worker-0"));
    let pod = cluster.guard_pod("worker-0").unwrap();
    holds_for(12, "the pod", [pod.uid()], || {
        Vec::from_iter(
            cluster
                .guard_pods_on("worker-0")
                .iter()
                .map(|pod| pod.uid().to_owned()),
        )
    });
    cluster.merge(
        "poddisruptionbudgets/storage",
        json!({"spec": {"maxUnavailable": 0}}),
    );
    cluster.await_closed("worker-0", "must wait for PodDisruptionBudget");

    // Karpenter gives up, and the slot that the pod never had is not held for it.
    cluster.set_taints("worker-0", Value::Null);
    eventually("its guard pods", ["Succeeded"], || phases("worker-0"));
    assert!(cluster.pods_on("worker-0").iter().all(is_healthy));
}

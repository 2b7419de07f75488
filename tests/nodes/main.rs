//! Behaviour that depends on real kubelets. Run it with `scripts/test-nodes`.

mod admission;
mod bench;
mod image;
mod node_loss;
mod waves;
mod zones;

use serde_json::json;
use testbed::{
    eventually,
    guard::annotated,
    nodes::{RealCluster, serving},
    objects::{budget, merged},
    tools::{DEFAULT_KUBERNETES, Tool},
};

#[test]
#[ignore = "the script runs it before it leaves the machine's network"]
fn fetch_programs() {
    let version = std::env::var("TESTBED_KUBERNETES").unwrap_or(DEFAULT_KUBERNETES.into());
    let kubernetes = [
        "kube-apiserver",
        "kube-controller-manager",
        "kube-scheduler",
        "kubectl",
        "kubelet",
    ];
    let kubernetes = kubernetes.map(|name| Tool::kubernetes(name, &version).unwrap());
    for tool in kubernetes
        .into_iter()
        .chain([Tool::etcd(), Tool::helm(), Tool::jq()])
    {
        assert!(tool.path().exists());
    }
}

fn nodes(count: usize) -> RealCluster {
    RealCluster::start(&vec![""; count], 110)
}

/// The DaemonSet "storage" on every node, under a guarded PDB with `maxUnavailable: 1`.
fn guarded_storage(cluster: &RealCluster) {
    let nodes = cluster.nodes.len();
    cluster.create("daemonsets", &serving("storage", json!({})));
    cluster.create(
        "poddisruptionbudgets",
        &merged(budget("storage", json!({"maxUnavailable": 1})), annotated()),
    );
    eventually("serving pods", nodes, || {
        cluster.serving_nodes("storage").len()
    });
    cluster.await_guard_pods(nodes);
    let nodes = nodes as i64;
    cluster.await_numbers("storage", [nodes, nodes, nodes - 1, 1]);
}

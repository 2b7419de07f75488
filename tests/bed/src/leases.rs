//! The Leases of simulated nodes.

use std::{sync::Weak, time::Duration};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use serde_json::{Value, json};

use crate::{Json, client::Client, guard::NODE_LEASES, kubelet::Kubelets};

/// Twice a kubelet's rate, so that a busy machine does not make a node look silent.
const RENEWAL: Duration = Duration::from_secs(5);

pub async fn renew(api: &Client, node: &Value) {
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": node.name(), "uid": node.uid()});
    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": node.name(), "ownerReferences": [owner]},
        "spec": {"leaseDurationSeconds": 40, "renewTime": MicroTime(Timestamp::now())},
    });
    let path = format!(
        "{NODE_LEASES}/{}?fieldManager=kubelet&force=true",
        node.name()
    );
    api.exchange("PATCH", &path, "application/apply-patch+yaml", &lease)
        .await;
}

/// Only the Leases of our replicas' nodes are read for their time, so only those are renewed.
pub async fn keep(kubelets: Weak<Kubelets>) {
    while let Some(api) = kubelets
        .upgrade()
        .map(|kubelets| kubelets.plane.admin.clone())
    {
        // From the watch cache. Otherwise kube-apiserver decodes every node, which a benchmark would notice.
        let nodes = api
            .exchange(
                "GET",
                "/api/v1/nodes?labelSelector=pool=system&resourceVersion=0",
                "",
                &Value::Null,
            )
            .await;
        for node in nodes.body["items"].items() {
            if kubelets
                .upgrade()
                .is_some_and(|kubelets| !kubelets.silent.lock().unwrap().contains(node.name()))
            {
                renew(&api, node).await;
            }
        }
        tokio::time::sleep(RENEWAL).await;
    }
}

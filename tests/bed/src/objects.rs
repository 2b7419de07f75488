//! The objects that scenarios are made of.

pub use judge::json::{is_healthy, is_linked};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde_json::{Value, json};

use crate::Json;

pub fn pod_path(pod: &Value) -> String {
    format!(
        "/api/v1/namespaces/{}/pods/{}",
        pod["metadata"]["namespace"].text(),
        pod.name()
    )
}

pub fn is_failed(budget: &Value) -> bool {
    budget.condition("DisruptionAllowed")["reason"] == "SyncFailed"
}

/// Expected, healthy, desired and allowed.
pub fn numbers(budget: &Value) -> [i64; 4] {
    [
        "expectedPods",
        "currentHealthy",
        "desiredHealthy",
        "disruptionsAllowed",
    ]
    .map(|field| budget["status"][field].int())
}

/// The status that the disruption controller sends when it fails on a DaemonSet.
pub fn failed_sync(mut budget: Value) -> Value {
    let message = "daemonsets.apps does not implement the scale subresource";
    let failure = json!({"status": "False", "reason": "SyncFailed", "message": message});
    budget["status"]["conditions"] = json!([merged(
        budget.condition("DisruptionAllowed").clone(),
        failure
    )]);
    budget["status"]["disruptionsAllowed"] = json!(0);
    budget
}

/// What kube-apiserver sends to a webhook about an update of a core or policy object.
pub fn review(kind: &str, old: &Value, new: &Value) -> Value {
    let group = if kind == "PodDisruptionBudget" {
        "policy"
    } else {
        ""
    };
    let request = json!({
        "uid": "u", "name": new.name(), "namespace": new["metadata"]["namespace"], "userInfo": {},
        "kind": {"group": group, "version": "v1", "kind": kind},
        "resource": {"group": group, "version": "v1", "resource": format!("{}s", kind.to_lowercase())},
        "operation": if old.is_null() { "CREATE" } else { "UPDATE" }, "oldObject": old, "object": new,
    });
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
}

/// A JSON merge patch, applied here.
pub fn merged(mut object: Value, patch: Value) -> Value {
    let Value::Object(fields) = patch else {
        return patch;
    };
    if !object.is_object() {
        object = json!({});
    }
    for (key, value) in fields {
        let old = object
            .as_object_mut()
            .and_then(|object| object.remove(&key));
        if !value.is_null() {
            object[key] = merged(old.unwrap_or_default(), value);
        }
    }
    object
}

/// Only nodes of the `system` pool have the memory that our own pods ask for.
pub fn node(name: &str, pool: &str) -> Value {
    let capacity = json!({"cpu": "64", "memory": if pool == "system" { "64Gi" } else { "1Mi" }, "pods": "30000"});
    json!({
        "metadata": {"name": name, "labels": {"pool": pool, "kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}},
        "status": merged(json!({"capacity": capacity, "allocatable": capacity}), boot()),
    })
}

/// What a kubelet reports as it starts.
pub fn boot() -> Value {
    let ready =
        json!({"type": "Ready", "status": "True", "lastHeartbeatTime": Time(Timestamp::now())});
    json!({"nodeInfo": {"bootID": format!("{:032x}", fastrand::u128(..))}, "conditions": [ready]})
}

pub fn template(app: &str) -> Value {
    json!({
        "metadata": {"labels": {"app": app}},
        "spec": {"nodeSelector": {"pool": "worker"}, "containers": [{"name": "main", "image": "agent.invalid/agent"}]},
    })
}

/// A DaemonSet as it is, or a Deployment or StatefulSet once it has replicas. Its pods have the label `app=NAME`.
pub fn workload(name: &str) -> Value {
    json!({"metadata": {"name": name}, "spec": {"selector": {"matchLabels": {"app": name}}, "template": template(name)}})
}

/// Selects `app=NAME`, unless `spec` has a selector of its own.
pub fn budget(name: &str, mut spec: Value) -> Value {
    if spec.get("selector").is_none() {
        spec["selector"] = json!({"matchLabels": {"app": name}});
    }
    json!({"metadata": {"name": name}, "spec": spec})
}

/// A custom resource in the group `example.com` that keeps any field.
pub fn definition(kind: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let scale = json!({"scale": {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}});
    let version = json!({
        "name": "v1", "served": true, "storage": true, "subresources": scale,
        "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
    });
    json!({
        "metadata": {"name": format!("{plural}.example.com")},
        "spec": {"group": "example.com", "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]},
    })
}

//! The JSON patches by which the webhook changes the controller's write.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::ObjectMeta, jiff::Timestamp};
use serde_json::{Value, json};

use crate::{
    k8s::{
        objects::{DISRUPTION_ALLOWED, PdbStatus},
        patches::{self, Operation},
    },
    names,
};

/// A PDB gets its mark in the very write that first opens it, so that no eviction passes unchecked.
pub fn marking(sent: &ObjectMeta) -> Vec<Operation> {
    let now = Timestamp::now().to_string();
    match &sent.annotations {
        Some(annotations) if annotations.contains_key(names::NUDGE_ANNOTATION) => Vec::new(),
        Some(_) => vec![patches::add(
            &["metadata", "annotations", names::NUDGE_ANNOTATION],
            now,
        )],
        None => vec![patches::add(
            &["metadata", "annotations"],
            json!({names::NUDGE_ANNOTATION: now}),
        )],
    }
}

/// Field by field, so that a field of a later Kubernetes stays.
pub fn completion(sent: &ObjectMeta, status: &PdbStatus) -> Vec<Operation> {
    let Value::Object(mut fields) = json!(status) else {
        return Vec::new();
    };
    // To kube-apiserver 1.30 an empty map differs from none. It would store each write, which causes another sync.
    if status.disrupted_pods.is_empty() {
        fields.insert("disruptedPods".into(), Value::Null);
    }
    let mut operations = Vec::from_iter(
        fields
            .iter()
            .map(|(field, value)| patches::add(&["status", field], value)),
    );
    // Managed fields are worked out before admission, and would keep a line for each pod that was ever evicted.
    for (at, entry) in sent.managed_fields.iter().flatten().enumerate() {
        let listed = entry
            .fields_v1
            .as_ref()
            .and_then(|fields| fields.0.pointer("/f:status/f:disruptedPods")?.as_object());
        for key in listed.into_iter().flat_map(|listed| listed.keys()) {
            if key
                .strip_prefix("f:")
                .is_some_and(|pod| !status.disrupted_pods.contains_key(pod))
            {
                let at = at.to_string();
                let path = [
                    "metadata",
                    "managedFields",
                    &at,
                    "fieldsV1",
                    "f:status",
                    "f:disruptedPods",
                    key,
                ];
                operations.push(patches::remove(&path));
            }
        }
    }
    operations
}

/// The controller reports whichever failure it meets first, and each change of message would cause another sync.
pub fn rewording(sent: &PdbStatus, message: &str) -> Vec<Operation> {
    match sent
        .conditions
        .iter()
        .position(|condition| condition.type_ == DISRUPTION_ALLOWED)
    {
        Some(at) => vec![patches::add(
            &["status", "conditions", &at.to_string(), "message"],
            message,
        )],
        None => Vec::new(),
    }
}

//! What we tell clients that we serve, in the aggregated and the legacy form.

use serde_json::{Value, json};

use super::accept::DISCOVERY;
use crate::names::{API_VERSION, GROUP, KIND, RESOURCE, SHORT_NAME, VERSION};

/// No `watch`, so that tools which cache every resource do not hold two objects with one uid.
const VERBS: [&str; 2] = ["get", "list"];
const SINGULAR: &str = "daemonset";

pub fn aggregated() -> Value {
    let scale = json!({
        "subresource": "scale",
        "responseKind": {"group": "autoscaling", "version": "v1", "kind": "Scale"},
        "verbs": ["get"],
    });
    let parent = json!({
        "resource": RESOURCE,
        "singularResource": SINGULAR,
        "shortNames": [SHORT_NAME],
        "responseKind": {"group": GROUP, "version": VERSION, "kind": KIND},
        "scope": "Namespaced",
        "verbs": VERBS,
        "subresources": [scale],
    });
    let version = json!({"version": VERSION, "freshness": "Current", "resources": [parent]});
    let group = json!({"metadata": {"name": GROUP}, "versions": [version]});
    json!({"apiVersion": DISCOVERY, "kind": "APIGroupDiscoveryList", "metadata": {}, "items": [group]})
}

pub fn groups() -> Value {
    json!({"apiVersion": "v1", "kind": "APIGroupList", "groups": [group()]})
}

pub fn group() -> Value {
    let version = json!({"groupVersion": API_VERSION, "version": VERSION});
    json!({"apiVersion": "v1", "kind": "APIGroup", "name": GROUP, "versions": [version], "preferredVersion": version})
}

pub fn resources() -> Value {
    let parent = json!({
        "name": RESOURCE, "singularName": SINGULAR, "shortNames": [SHORT_NAME],
        "namespaced": true, "kind": KIND, "verbs": VERBS,
    });
    let scale = json!({
        "name": format!("{RESOURCE}/scale"), "singularName": "",
        "namespaced": true, "group": "autoscaling", "version": "v1", "kind": "Scale", "verbs": ["get"],
    });
    json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": API_VERSION, "resources": [parent, scale]})
}

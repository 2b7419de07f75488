//! What we tell clients that we serve, in the aggregated and the legacy form.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{
    APIGroup, APIGroupList, APIResource, APIResourceList, GroupVersionForDiscovery,
};
use serde_json::{Value, json};

use super::accept::DISCOVERY;
use crate::names::{API_VERSION, GROUP, KIND, RESOURCE, SHORT_NAME, VERSION};

/// No `watch`, so that tools which cache every resource do not hold two objects with one uid.
const VERBS: [&str; 2] = ["get", "list"];
const SINGULAR: &str = "daemonset";

/// kube's types for this form leave out `kind` and `apiVersion`, and write absent fields as null.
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

pub fn groups() -> APIGroupList {
    APIGroupList {
        groups: vec![group()],
    }
}

pub fn group() -> APIGroup {
    let version = GroupVersionForDiscovery {
        group_version: API_VERSION.into(),
        version: VERSION.into(),
    };
    APIGroup {
        name: GROUP.into(),
        versions: vec![version.clone()],
        preferred_version: Some(version),
        ..Default::default()
    }
}

pub fn resources() -> APIResourceList {
    let parent = APIResource {
        name: RESOURCE.into(),
        singular_name: SINGULAR.into(),
        short_names: Some(vec![SHORT_NAME.into()]),
        namespaced: true,
        kind: KIND.into(),
        verbs: VERBS.map(String::from).into(),
        ..Default::default()
    };
    let scale = APIResource {
        name: format!("{RESOURCE}/scale"),
        namespaced: true,
        group: Some("autoscaling".into()),
        version: Some("v1".into()),
        kind: "Scale".into(),
        verbs: vec!["get".into()],
        ..Default::default()
    };
    APIResourceList {
        group_version: API_VERSION.into(),
        resources: vec![parent, scale],
    }
}

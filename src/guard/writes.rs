//! The drain guard's writes: its pods, and its reservations.

use http::StatusCode;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Pod, PodSpec},
};
use kube::core::params::Patch;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::{
    cache::guard_pods,
    k8s::{
        client::{ApiError, Client, Rewrite},
        objects::{ConfigMap, Kind, Meta, ObjectRef, OwnerReference, Partial, Resource},
    },
    names,
    pdb::reservations::{self, Reservations},
};

impl Kind for DaemonSet {
    const RESOURCE: Resource = Resource::DAEMONSETS;
}

/// Makes a node's guard pod from the template of our DaemonSet, which itself matches no node.
///
/// Drains evict a pod that a ConfigMap controls. With a DaemonSet as its second owner, Karpenter takes it for a
/// daemon, and provisions nothing for it. Deleting both owners collects every guard pod.
pub async fn create_pod(
    client: &Client,
    config_map: &ObjectRef,
    node: &str,
) -> Result<(), ApiError> {
    let namespace = Some(config_map.namespace.as_str());
    let absent = || {
        ApiError::without_answer(&format!(
            "the DaemonSet {} with its template is missing",
            names::GUARD
        ))
    };
    let daemonset = client
        .get::<DaemonSet>(namespace, names::GUARD)
        .await?
        .ok_or_else(absent)?;
    let template = daemonset.spec.template;

    let owner = |resource: Resource, uid: String, is_controller| OwnerReference {
        api_version: resource.api_version.into(),
        kind: resource.kind.into(),
        name: names::GUARD.into(),
        uid,
        controller: Some(is_controller),
        block_owner_deletion: None,
    };
    let mut metadata = template.metadata.unwrap_or_default();
    metadata.name = Some(guard_pods::pod_name(node));
    metadata.owner_references = Some(vec![
        owner(Resource::CONFIG_MAPS, config_map.uid.clone(), true),
        owner(
            Resource::DAEMONSETS,
            daemonset.metadata.uid.unwrap_or_default(),
            false,
        ),
    ]);
    let spec = PodSpec {
        node_name: Some(node.into()),
        node_selector: None,
        ..template.spec.unwrap_or_default()
    };

    match client
        .create::<IgnoredAny>(
            Resource::PODS,
            namespace,
            &Pod {
                metadata,
                spec: Some(spec),
                status: None,
            },
        )
        .await
    {
        Err(error) if !error.is(StatusCode::CONFLICT) => Err(error),
        _ => Ok(()),
    }
}

pub async fn delete_pod(client: &Client, namespace: &str, node: &str) -> Result<(), ApiError> {
    client
        .delete(Resource::PODS, Some(namespace), &guard_pods::pod_name(node))
        .await
}

/// Replaces the reservations that were read from this version of the ConfigMap.
pub async fn store(
    client: &Client,
    read: &Meta,
    nodes: &Reservations,
) -> Result<Rewrite, ApiError> {
    let patch = json!({
        "metadata": {"resourceVersion": read.resource_version},
        "data": {reservations::KEY: reservations::write(nodes)},
    });
    match client
        .patch::<Partial<ConfigMap>>(Some(&read.namespace), names::GUARD, &Patch::Merge(patch))
        .await
    {
        Ok(_) => Ok(Rewrite::Done),
        Err(error) if error.is(StatusCode::CONFLICT) => Ok(Rewrite::Outdated),
        Err(error) => Err(error),
    }
}

//! Makes and changes guard pods. Any replica can go on with a pod that another has begun.

use http::StatusCode;
use k8s_openapi::{DeepMerge, api::scheduling::v1::PriorityClass};
use kube::core::params::Patch;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::new_pod::{Form, NewPod, Template};
use crate::{
    k8s::{
        client::{ApiError, Client, Rewrite, with_retries},
        objects::{ConfigMap, Kind, Node, ObjectRef, Partial, Pod, Resource},
    },
    names,
    pdb::reservations::Reservations,
};

impl Kind for PriorityClass {
    const RESOURCE: Resource = Resource::PRIORITY_CLASSES;
}

/// Makes the least pod that admission takes, and places it. `Outdated` if it exists, or is no longer needed.
pub async fn create_pod(client: &Client, new: &NewPod) -> Result<Rewrite, ApiError> {
    let namespace = Some(new.namespace.as_str());
    let name = new.name();
    let (node, template, priority_class, existing) = tokio::try_join!(
        client.get::<Node>(None, &new.node),
        client.get::<Template>(namespace, names::GUARD),
        client.get::<Partial<PriorityClass>>(None, names::GUARD),
        client.get::<Partial<Pod>>(namespace, &name),
    )?;
    // A quota is charged also for a pod whose name is taken, for up to five minutes.
    let Some(node) = node.filter(|_| existing.is_none()) else {
        return Ok(Rewrite::Outdated);
    };
    // An eviction can arrive before our watches show the cordon and the reservation that came first.
    if !node.is_in_service() {
        let stored = client.get::<ConfigMap>(namespace, names::GUARD).await?;
        if stored.is_none_or(|stored| {
            Reservations::read(&stored).is_ok_and(|read| read.of(&node).is_some())
        }) {
            return Ok(Rewrite::Outdated);
        }
    }
    let Some((template, priority_class)) = template.zip(priority_class) else {
        let cause = format!(
            "the DaemonSet or the PriorityClass {} is missing",
            names::GUARD
        );
        return Err(ApiError::without_answer(&cause));
    };

    let like_the_server = new.like_the_server(&template, &priority_class.metadata, &node);
    let created = match create(client, new, &new.least(like_the_server.clone())).await {
        Err(error) if error.is_from_admission() => create(client, new, &like_the_server).await,
        created => created,
    };
    let pod = match created {
        Err(error) if error.is(StatusCode::CONFLICT) => return Ok(Rewrite::Outdated),
        created => created?,
    };
    if new.form == Form::Running && !node.is_being_removed() {
        leave_room_in_quotas(client, new, &pod, like_the_server).await?;
    }
    place(client, &pod, &new.node).await.map(|()| Rewrite::Done)
}

/// Takes the pod back unless one more would fit. That room is for a replica of the server, and for each finished
/// guard pod in the moment before it finishes.
async fn leave_room_in_quotas(
    client: &Client,
    new: &NewPod,
    pod: &Pod,
    mut another: Value,
) -> Result<(), ApiError> {
    another.merge_from(json!({"metadata": {"name": format!("{}-room", names::GUARD)}}));
    match create(&client.dry_run(), new, &another).await {
        Err(error) if error.exceeds_a_quota() => {
            client
                .delete_exactly(Resource::PODS, &(&pod.metadata).into())
                .await?;
            Err(error)
        }
        _ => Ok(()),
    }
}

/// The same as [`create_pod`], also if a pod has the name that does not hold the node as the new one would.
pub async fn ensure_pod(client: &Client, new: &NewPod) -> Result<(), ApiError> {
    if create_pod(client, new).await? == Rewrite::Done {
        return Ok(());
    }
    let Some(pod) = client.get::<Pod>(Some(&new.namespace), &new.name()).await? else {
        return Ok(());
    };
    let is_there = pod.spec.node_name.as_ref() == Some(&new.node);
    let serves = match new.form {
        Form::Finished => is_there || pod.spec.node_name.is_none() && is_to_finish(&pod),
        Form::Running => is_there && !pod.is_finished(),
    };
    if serves {
        return place(client, &pod, &new.node).await;
    }
    client
        .delete_exactly(Resource::PODS, &(&pod.metadata).into())
        .await?;
    create_pod(client, new).await.map(drop)
}

/// For a pod whose placing has broken off.
pub async fn resume(client: &Client, pod: &ObjectRef, node: &str) -> Result<(), ApiError> {
    match client.get::<Pod>(Some(&pod.namespace), &pod.name).await? {
        Some(pod) => place(client, &pod, node).await,
        None => Ok(()),
    }
}

fn is_to_finish(pod: &Pod) -> bool {
    pod.is_finished() || pod.spec.has_gate(names::FINISH_GATE)
}

async fn place(client: &Client, found: &Pod, node: &str) -> Result<(), ApiError> {
    if found.spec.node_name.is_some() {
        return Ok(());
    }
    let pod = ObjectRef::from(&found.metadata);
    let status = if is_to_finish(found) {
        json!({"phase": "Succeeded"})
    } else {
        json!({"nominatedNodeName": node})
    };
    patch_status(client, &pod, status).await?;
    patch(
        client,
        &pod,
        json!({"metadata": {"uid": pod.uid}, "spec": {"schedulingGates": null}}),
    )
    .await?;
    if is_to_finish(found) {
        bind(client, &pod, node).await
    } else {
        Ok(())
    }
}

/// Tells cluster-autoscaler and Karpenter to leave the pod's node alone, or takes that back.
pub async fn set_hints(client: &Client, pod: &ObjectRef, is_closed: bool) -> Result<(), ApiError> {
    let annotations = json!({
        "cluster-autoscaler.kubernetes.io/safe-to-evict": (!is_closed).to_string(),
        "karpenter.sh/do-not-disrupt": is_closed.then_some("true"),
    });
    patch(
        client,
        pod,
        json!({"metadata": {"uid": pod.uid, "annotations": annotations}}),
    )
    .await
}

async fn create(client: &Client, new: &NewPod, pod: &Value) -> Result<Pod, ApiError> {
    client
        .create(Resource::PODS, Some(&new.namespace), pod)
        .await
}

async fn patch(client: &Client, pod: &ObjectRef, changes: Value) -> Result<(), ApiError> {
    let patch = Patch::Merge(changes);
    with_retries(|| {
        unless_outdated(client.patch::<Partial<Pod>>(Some(&pod.namespace), &pod.name, &patch))
    })
    .await
}

async fn patch_status(client: &Client, pod: &ObjectRef, status: Value) -> Result<(), ApiError> {
    let patch = Patch::Merge(json!({"metadata": {"uid": pod.uid}, "status": status}));
    with_retries(|| {
        unless_outdated(client.patch_status::<Partial<Pod>>(&pod.namespace, &pod.name, &patch))
    })
    .await
}

async fn bind(client: &Client, pod: &ObjectRef, node: &str) -> Result<(), ApiError> {
    let binding = json!({
        "apiVersion": "v1", "kind": "Binding",
        "metadata": {"name": pod.name, "uid": pod.uid}, "target": {"kind": "Node", "name": node},
    });
    with_retries(|| {
        unless_outdated(client.create_subresource::<IgnoredAny>(
            Resource::PODS,
            &pod.namespace,
            &pod.name,
            "binding",
            &binding,
        ))
    })
    .await
}

/// The other replica may have placed the pod meanwhile, and it may have served and gone.
async fn unless_outdated<T>(
    write: impl Future<Output = Result<T, ApiError>>,
) -> Result<(), ApiError> {
    match write.await {
        Err(error) if !error.is(StatusCode::CONFLICT) && !error.is(StatusCode::NOT_FOUND) => {
            Err(error)
        }
        _ => Ok(()),
    }
}

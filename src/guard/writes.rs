//! Makes and changes guard pods.

use http::StatusCode;
use k8s_openapi::{DeepMerge, jiff::Timestamp};
use kube::core::params::Patch;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value, json};

use crate::{
    cache::guard_pods::Slot,
    k8s::{
        client::{ApiError, Client, Rewrite, with_retries},
        objects::{ConfigMap, Kind, Meta, Node, ObjectRef, Partial, Pod, Resource},
    },
    names,
    pdb::reservations::Reservations,
};

/// No scheduler has this name.
const NO_SCHEDULER: &str = "daemonset-scale-no-scheduler";

/// Our DaemonSet. Its pod template is passed on as it is.
#[derive(Deserialize)]
struct Template {
    metadata: Meta,
    spec: TemplateSpec,
}

#[derive(Deserialize)]
struct TemplateSpec {
    template: Map<String, Value>,
}

impl Kind for Template {
    const RESOURCE: Resource = Resource::DAEMONSETS;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Running,
    Finished,
}

/// Makes a node's guard pod from the template of our DaemonSet, which itself matches no node.
pub async fn create_pod(
    client: &Client,
    config_map: &ObjectRef,
    node: &str,
    slot: Slot,
    form: Form,
    settled_at: Option<Timestamp>,
) -> Result<Rewrite, ApiError> {
    let namespace = Some(config_map.namespace.as_str());
    let (node, template) = tokio::try_join!(
        client.get::<Node>(None, node),
        client.get::<Template>(namespace, names::GUARD)
    )?;
    let Some(node) = node else {
        return Ok(Rewrite::Outdated);
    };
    // An eviction can arrive before our watches show the cordon and the reservation that came first.
    if !node.is_in_service()
        && let Some(stored) = client.get::<ConfigMap>(namespace, names::GUARD).await?
        && Reservations::read(&stored).is_ok_and(|reservations| reservations.of(&node).is_some())
    {
        return Ok(Rewrite::Outdated);
    }
    let template = template.ok_or_else(|| {
        ApiError::without_answer(&format!(
            "the DaemonSet {} with its template is missing",
            names::GUARD
        ))
    })?;

    let mut pod = from_template(template, config_map, &node, slot, form);
    pod.merge_from(json!({"metadata": {"annotations": {names::SETTLED_ANNOTATION: settled_at}}}));
    let name = &node.metadata.name;
    match form {
        Form::Finished => {
            pod.merge_from(json!({"spec": {"schedulerName": NO_SCHEDULER}}));
            let Some(pod) = create(client, config_map, &pod).await? else {
                return Ok(Rewrite::Outdated);
            };
            patch_status(client, &pod, json!({"phase": "Succeeded"})).await?;
            bind(client, &pod, name).await?;
        }
        // Karpenter would not evict a pod that tolerates its taint, so the scheduler cannot be asked.
        Form::Running if node.is_tainted_by_karpenter() => {
            pod.merge_from(json!({"spec": {"nodeName": name}}));
            create(client, config_map, &pod).await?;
        }
        Form::Running => {
            aim_at(&node, &mut pod);
            let Some(pod) = create(client, config_map, &pod).await? else {
                return Ok(Rewrite::Outdated);
            };
            ungate(client, &pod, name).await?;
        }
    }
    Ok(Rewrite::Done)
}

pub async fn ungate(client: &Client, pod: &ObjectRef, node: &str) -> Result<(), ApiError> {
    patch_status(client, pod, json!({"nominatedNodeName": node})).await?;
    patch(
        client,
        pod,
        json!({"metadata": {"uid": pod.uid}, "spec": {"schedulingGates": null}}),
    )
    .await
}

/// Drains evict a pod that a ConfigMap controls. With a DaemonSet as its second owner, Karpenter takes it for a daemon,
/// and provisions nothing for it. Some other drainers would skip it then.
fn from_template(
    template: Template,
    config_map: &ObjectRef,
    node: &Node,
    slot: Slot,
    form: Form,
) -> Value {
    let owner = |resource: Resource, uid: &str, is_controller: bool| {
        json!({
            "apiVersion": resource.api_version, "kind": resource.kind,
            "name": names::GUARD, "uid": uid, "controller": is_controller,
        })
    };
    let mut owners = vec![owner(Resource::CONFIG_MAPS, &config_map.uid, true)];
    if form == Form::Running && node.is_karpenters() {
        owners.push(owner(Resource::DAEMONSETS, &template.metadata.uid, false));
    }

    let mut pod = Value::Object(template.spec.template);
    pod.merge_from(json!({
        "metadata": {
            "name": slot.pod_name(&node.metadata.name),
            "labels": {names::GENERATION_LABEL: template.metadata.generation.to_string()},
            "annotations": {names::NODE_ANNOTATION: node.metadata.name},
            "ownerReferences": owners,
        },
        "spec": {"nodeSelector": null},
    }));
    pod
}

/// The scheduler tries a pod's nominated node first, and the gate leaves time to nominate it. A required affinity would
/// be simpler, but cluster-autoscaler never removes a node whose pod could run nowhere else.
fn aim_at(node: &Node, pod: &mut Value) {
    let stated = pod.pointer("/spec/tolerations").and_then(Value::as_array);
    let mut tolerations = stated.cloned().unwrap_or_default();
    for taint in node
        .hard_taints()
        .filter(|taint| taint.effect == "NoSchedule")
    {
        tolerations.push(json!({"key": taint.key, "operator": "Exists", "effect": taint.effect}));
    }
    let by_name = json!({"key": "metadata.name", "operator": "In", "values": [node.metadata.name]});
    let preferred = json!([{"weight": 100, "preference": {"matchFields": [by_name]}}]);
    pod.merge_from(json!({"spec": {
        "schedulingGates": [{"name": names::NODE_ANNOTATION}],
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}},
        "tolerations": tolerations,
    }}));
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

/// `None` if it exists already.
async fn create(
    client: &Client,
    config_map: &ObjectRef,
    pod: &Value,
) -> Result<Option<ObjectRef>, ApiError> {
    match client
        .create::<Partial<Pod>>(Resource::PODS, Some(&config_map.namespace), pod)
        .await
    {
        Ok(created) => Ok(Some((&created.metadata).into())),
        Err(error) if error.is(StatusCode::CONFLICT) => Ok(None),
        Err(error) => Err(error),
    }
}

async fn patch(client: &Client, pod: &ObjectRef, changes: Value) -> Result<(), ApiError> {
    let patch = Patch::Merge(changes);
    with_retries(|| client.patch::<Partial<Pod>>(Some(&pod.namespace), &pod.name, &patch))
        .await
        .map(drop)
}

async fn patch_status(client: &Client, pod: &ObjectRef, status: Value) -> Result<(), ApiError> {
    let patch = Patch::Merge(json!({"metadata": {"uid": pod.uid}, "status": status}));
    with_retries(|| client.patch_status::<Partial<Pod>>(&pod.namespace, &pod.name, &patch))
        .await
        .map(drop)
}

async fn bind(client: &Client, pod: &ObjectRef, node: &str) -> Result<(), ApiError> {
    let binding = json!({
        "apiVersion": "v1", "kind": "Binding",
        "metadata": {"name": pod.name, "uid": pod.uid}, "target": {"kind": "Node", "name": node},
    });
    with_retries(|| {
        client.create_subresource::<IgnoredAny>(
            Resource::PODS,
            &pod.namespace,
            &pod.name,
            "binding",
            &binding,
        )
    })
    .await
    .map(drop)
}

//! Makes and changes guard pods.

use http::StatusCode;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{
        Affinity, NodeAffinity, NodeSelectorRequirement, NodeSelectorTerm, Pod, PodSchedulingGate,
        PodSpec, PreferredSchedulingTerm, Toleration,
    },
};
use kube::core::params::Patch;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::{
    cache::guard_pods::Slot,
    k8s::{
        client::{ApiError, Client, Rewrite, with_retries},
        objects::{self, ConfigMap, Kind, Node, ObjectRef, OwnerReference, Partial, Resource},
    },
    names,
    pdb::reservations::Reservations,
};

/// No scheduler has this name.
const NO_SCHEDULER: &str = "daemonset-scale-no-scheduler";

impl Kind for DaemonSet {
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
) -> Result<Rewrite, ApiError> {
    let namespace = Some(config_map.namespace.as_str());
    let (node, template) = tokio::try_join!(
        client.get::<Node>(None, node),
        client.get::<DaemonSet>(namespace, names::GUARD)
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
    let spec = pod.spec.get_or_insert_default();
    let name = &node.metadata.name;
    match form {
        Form::Finished => {
            spec.scheduler_name = Some(NO_SCHEDULER.into());
            let Some(pod) = create(client, config_map, &pod).await? else {
                return Ok(Rewrite::Outdated);
            };
            patch_status(client, &pod, json!({"phase": "Succeeded"})).await?;
            bind(client, &pod, name).await?;
        }
        // Karpenter would not evict a pod that tolerates its taint, so the scheduler cannot be asked.
        Form::Running if node.is_tainted_by_karpenter() => {
            spec.node_name = Some(name.clone());
            create(client, config_map, &pod).await?;
        }
        Form::Running => {
            aim_at(&node, spec);
            let Some(pod) = create(client, config_map, &pod).await? else {
                return Ok(Rewrite::Outdated);
            };
            patch_status(client, &pod, json!({"nominatedNodeName": name})).await?;
            patch(
                client,
                &pod,
                json!({"metadata": {"uid": pod.uid}, "spec": {"schedulingGates": null}}),
            )
            .await?;
        }
    }
    Ok(Rewrite::Done)
}

/// Drains evict a pod that a ConfigMap controls. With a DaemonSet as its second owner, Karpenter takes it for a daemon,
/// and provisions nothing for it. Some other drainers would skip it then.
fn from_template(
    daemonset: DaemonSet,
    config_map: &ObjectRef,
    node: &Node,
    slot: Slot,
    form: Form,
) -> Pod {
    let owner = |resource: Resource, uid: String, is_controller| OwnerReference {
        api_version: resource.api_version.into(),
        kind: resource.kind.into(),
        name: names::GUARD.into(),
        uid,
        controller: Some(is_controller),
        block_owner_deletion: None,
    };
    let mut owners = vec![owner(Resource::CONFIG_MAPS, config_map.uid.clone(), true)];
    if form == Form::Running && node.is_karpenters() {
        owners.push(owner(
            Resource::DAEMONSETS,
            daemonset.metadata.uid.unwrap_or_default(),
            false,
        ));
    }

    let template = daemonset.spec.template;
    let generation = daemonset.metadata.generation.unwrap_or_default();
    let mut metadata = template.metadata.unwrap_or_default();
    metadata.name = Some(slot.pod_name(&node.metadata.name));
    metadata.owner_references = Some(owners);
    metadata
        .labels
        .get_or_insert_default()
        .insert(names::GENERATION_LABEL.into(), generation.to_string());
    metadata
        .annotations
        .get_or_insert_default()
        .insert(names::NODE_ANNOTATION.into(), node.metadata.name.clone());
    let spec = PodSpec {
        node_selector: None,
        ..template.spec.unwrap_or_default()
    };
    Pod {
        metadata,
        spec: Some(spec),
        status: None,
    }
}

/// The scheduler tries a pod's nominated node first, and the gate leaves time to nominate it. A required affinity would
/// be simpler, but cluster-autoscaler never removes a node whose pod could run nowhere else.
fn aim_at(node: &Node, spec: &mut PodSpec) {
    spec.scheduling_gates = Some(vec![PodSchedulingGate {
        name: names::NODE_ANNOTATION.into(),
    }]);

    let by_name = NodeSelectorRequirement {
        key: "metadata.name".into(),
        operator: "In".into(),
        values: Some(vec![node.metadata.name.clone()]),
    };
    let preference = NodeSelectorTerm {
        match_fields: Some(vec![by_name]),
        match_expressions: None,
    };
    let node_affinity = NodeAffinity {
        preferred_during_scheduling_ignored_during_execution: Some(vec![PreferredSchedulingTerm {
            weight: 100,
            preference,
        }]),
        required_during_scheduling_ignored_during_execution: None,
    };
    spec.affinity = Some(Affinity {
        node_affinity: Some(node_affinity),
        ..Affinity::default()
    });

    let taints = node
        .hard_taints()
        .filter(|taint| taint.effect == "NoSchedule");
    spec.tolerations
        .get_or_insert_default()
        .extend(taints.map(|taint| Toleration {
            key: Some(taint.key.clone()),
            operator: Some("Exists".into()),
            effect: Some(taint.effect.clone()),
            ..Toleration::default()
        }));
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
    pod: &Pod,
) -> Result<Option<ObjectRef>, ApiError> {
    match client
        .create::<Partial<objects::Pod>>(Resource::PODS, Some(&config_map.namespace), pod)
        .await
    {
        Ok(created) => Ok(Some((&created.metadata).into())),
        Err(error) if error.is(StatusCode::CONFLICT) => Ok(None),
        Err(error) => Err(error),
    }
}

async fn patch(client: &Client, pod: &ObjectRef, changes: Value) -> Result<(), ApiError> {
    let patch = Patch::Merge(changes);
    with_retries(|| client.patch::<Partial<objects::Pod>>(Some(&pod.namespace), &pod.name, &patch))
        .await
        .map(drop)
}

async fn patch_status(client: &Client, pod: &ObjectRef, status: Value) -> Result<(), ApiError> {
    let patch = Patch::Merge(json!({"metadata": {"uid": pod.uid}, "status": status}));
    with_retries(|| client.patch_status::<Partial<objects::Pod>>(&pod.namespace, &pod.name, &patch))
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

//! What a new guard pod looks like.

use k8s_openapi::{DeepMerge, jiff::Timestamp};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::nodes;
use crate::{
    cache::{Snapshot, guard_pods::Slot},
    k8s::objects::{Kind, Meta, Node, Resource},
    names,
    pdb::coverage::Cluster,
};

/// Our DaemonSet, which itself matches no node. Its pod template is like the server's.
#[derive(Deserialize)]
pub struct Template {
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

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Form {
    Running,
    /// It has finished before it is bound, and so needs no room.
    Finished,
}

#[derive(Debug)]
pub struct NewPod {
    pub namespace: String,
    pub node: String,
    pub slot: Slot,
    pub form: Form,
    settled_at: Option<Timestamp>,
    config_map: String,
}

impl NewPod {
    pub fn on(node: &Node, slot: Slot, form: Form, snapshot: Snapshot) -> Self {
        Self {
            namespace: snapshot.install().namespace.clone(),
            node: node.metadata.name.clone(),
            slot,
            form,
            settled_at: nodes::settled_at(snapshot, node),
            config_map: snapshot
                .guard_config_map()
                .map(|stored| stored.metadata.uid.clone())
                .unwrap_or_default(),
        }
    }

    pub fn name(&self) -> String {
        self.slot.pod_name(&self.node)
    }

    /// Whatever admits the server's pods admits this one.
    ///
    /// Drains evict a pod that a PriorityClass controls. With a DaemonSet as its second owner, Karpenter takes it for a
    /// daemon, and provisions nothing for it. Some other drainers would skip it then.
    pub fn like_the_server(
        &self,
        template: &Template,
        priority_class: &Meta,
        node: &Node,
    ) -> Value {
        let owner = |resource: Resource, owner: &Meta, is_controller: bool| {
            json!({
                "apiVersion": resource.api_version, "kind": resource.kind,
                "name": names::GUARD, "uid": owner.uid, "controller": is_controller,
            })
        };
        let mut owners = vec![owner(Resource::PRIORITY_CLASSES, priority_class, true)];
        if self.form == Form::Running && node.is_karpenters() {
            owners.push(owner(Resource::DAEMONSETS, &template.metadata, false));
        }

        let mut pod = Value::Object(template.spec.template.clone());
        pod.merge_from(json!({
            "metadata": {
                "name": self.name(),
                "labels": {names::GENERATION_LABEL: template.metadata.generation.to_string()},
                "annotations": {
                    names::NODE_ANNOTATION: self.node,
                    names::NODE_UID_ANNOTATION: node.metadata.uid,
                    names::SETTLED_ANNOTATION: self.settled_at,
                    names::CONFIG_MAP_ANNOTATION: self.config_map,
                },
                "ownerReferences": owners,
            },
            "spec": {"nodeSelector": null},
        }));
        // Drainers skip a pod that tolerates their cordon or taint, so the scheduler places none on such a node.
        let is_scheduled = self.form == Form::Running && node.is_in_service();
        for taint in node
            .hard_taints()
            .filter(|taint| is_scheduled || taint.effect == "NoExecute")
        {
            if taint.key != "node.kubernetes.io/unschedulable" {
                tolerate(
                    &mut pod,
                    json!({"key": taint.key, "operator": "Exists", "effect": taint.effect}),
                );
            }
        }
        pod.merge_from(match self.form {
            Form::Finished => json!({"spec": {"schedulingGates": [{"name": names::FINISH_GATE}]}}),
            Form::Running if is_scheduled => aimed_at(node),
            Form::Running => {
                let labels =
                    json!({names::HOLDS_REMOVAL_LABEL: node.is_being_removed().then_some("true")});
                json!({"metadata": {"labels": labels}, "spec": {"nodeName": self.node}})
            }
        });
        pod
    }

    /// The same pod, needing only a slot, so that it fits on a node whose CPU and memory are all requested.
    pub fn least(&self, mut pod: Value) -> Value {
        let nothing = json!({"cpu": "0", "memory": "0"});
        let limits = match self.form {
            Form::Running => json!({"memory": "32Mi"}),
            Form::Finished => nothing.clone(),
        };
        if let Some(container) = pod.pointer_mut("/spec/containers/0") {
            container.merge_from(json!({"resources": null, "livenessProbe": null, "readinessProbe": null, "startupProbe": null}));
            container.merge_from(
                json!({"args": ["pause"], "resources": {"requests": nothing, "limits": limits}}),
            );
        }
        pod.merge_from(json!({"spec": {"serviceAccountName": null, "serviceAccount": null}}));
        tolerate(
            &mut pod,
            json!({"operator": "Exists", "effect": "NoExecute"}),
        );
        pod
    }
}

fn tolerate(pod: &mut Value, toleration: Value) {
    let stated = pod.pointer("/spec/tolerations").and_then(Value::as_array);
    let mut tolerations = stated.cloned().unwrap_or_default();
    tolerations.push(toleration);
    pod.merge_from(json!({"spec": {"tolerations": tolerations}}));
}

/// The scheduler tries a pod's nominated node first, and the gate leaves time to nominate it. A required affinity would
/// be simpler, but cluster-autoscaler never removes a node whose pod could run nowhere else.
fn aimed_at(node: &Node) -> Value {
    let by_name = json!({"key": "metadata.name", "operator": "In", "values": [node.metadata.name]});
    let preferred = json!([{"weight": 100, "preference": {"matchFields": [by_name]}}]);
    json!({"spec": {
        "schedulingGates": [{"name": names::NODE_ANNOTATION}],
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}},
    }})
}

#[test]
fn no_guard_pod_tolerates_a_cordon_or_a_taint_for_removal() {
    use serde_json::from_value;

    let taint = |key| json!({"key": key, "effect": "NoSchedule"});
    let template = from_value(json!({"metadata": {}, "spec": {"template": {}}})).unwrap();
    let cluster = crate::cache::fixture::Fixture::guarded(1, None);
    for (spec, tolerated, is_bound) in [
        (
            json!({"taints": [taint("own"), taint("node.kubernetes.io/unschedulable")]}),
            json!("own"),
            false,
        ),
        (
            json!({"taints": [taint("own"), taint("karpenter.sh/disrupted")]}),
            Value::Null,
            true,
        ),
        (json!({"unschedulable": true}), Value::Null, true),
    ] {
        let node = from_value(json!({"spec": spec})).unwrap();
        let new = NewPod::on(&node, Slot::Main, Form::Running, cluster.snapshot());
        let spec = new.like_the_server(&template, &Meta::default(), &node)["spec"].take();
        assert_eq!(
            (&spec["tolerations"][0]["key"], &spec["tolerations"][1]),
            (&tolerated, &Value::Null)
        );
        assert_eq!(spec["nodeName"].is_string(), is_bound);
    }
}

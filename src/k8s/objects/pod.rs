//! The parts of a pod that PDBs, evictions, drains and the DaemonSet controller look at.

use k8s_openapi::{
    api::core::v1::{PodSchedulingGate, Toleration},
    jiff::Timestamp,
};
use serde::{Deserialize, de::IgnoredAny};

use super::{
    container_status::ContainerStatus,
    labels::Labels,
    meta::{Condition, Meta, object},
    resource::Resource,
    selector::{Requirement, Selector},
};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Meta,
    pub spec: PodSpec,
    status: PodStatus,
}
object!(Pod, PODS);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: Option<String>,
    pub node_selector: Labels,
    pub tolerations: Vec<Toleration>,
    pub host_network: bool,
    scheduling_gates: Vec<PodSchedulingGate>,
    affinity: Affinity,
    volumes: Vec<Volume>,
    containers: Vec<Container>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Container {
    image: String,
    ports: Vec<Port>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Port {
    container_port: i32,
    host_port: i32,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Affinity {
    node_affinity: NodeAffinity,
    pod_anti_affinity: AntiAffinity,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct AntiAffinity {
    #[serde(default, rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Vec<AntiAffinityTerm>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AntiAffinityTerm {
    label_selector: Option<Selector>,
    /// These narrow it to some pods, which may leave out the old revision.
    match_label_keys: Vec<IgnoredAny>,
    namespaces: Vec<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<NodeSelector>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelector {
    node_selector_terms: Option<Vec<NodeSelectorTerm>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSelectorTerm {
    pub match_expressions: Vec<Requirement>,
    pub match_fields: Vec<Requirement>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Volume {
    empty_dir: Option<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    start_time: Option<String>,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
    phase: String,
    reason: String,
    message: String,
    conditions: Vec<Condition>,
}

impl PodSpec {
    /// The terms of its required node affinity, of which one must hold.
    pub fn required_terms(&self) -> Option<&[NodeSelectorTerm]> {
        let required = self.affinity.node_affinity.required.as_ref()?;
        Some(required.node_selector_terms.as_deref().unwrap_or_default())
    }

    /// The node that the pod is bound to, or that the DaemonSet controller has pinned it to.
    pub fn node(&self) -> Option<&str> {
        let pinned = || {
            let mut fields = self
                .required_terms()?
                .iter()
                .flat_map(|term| &term.match_fields);
            fields
                .find(|field| field.key == "metadata.name" && field.operator == "In")?
                .values
                .first()
        };
        self.node_name.as_ref().or_else(pinned).map(String::as_str)
    }

    pub fn images(&self) -> impl Iterator<Item = &str> {
        self.containers
            .iter()
            .map(|container| container.image.as_str())
    }

    /// On the host's network, every port is a host port.
    pub fn host_port(&self) -> Option<i32> {
        let ports = self
            .containers
            .iter()
            .flat_map(|container| &container.ports);
        ports
            .map(|port| {
                if self.host_network {
                    port.container_port
                } else {
                    port.host_port
                }
            })
            .find(|port| *port > 0)
    }

    /// Whether it cannot be scheduled beside a pod of its own namespace with these labels.
    pub fn repels(&self, labels: &Labels) -> bool {
        let mut terms = self.affinity.pod_anti_affinity.required.iter();
        terms.any(|term| {
            term.match_label_keys.is_empty()
                && term.namespaces.is_empty()
                && term
                    .label_selector
                    .as_ref()
                    .is_some_and(|selector| selector.matches(labels))
        })
    }

    pub fn is_gated(&self) -> bool {
        !self.scheduling_gates.is_empty()
    }

    pub fn has_gate(&self, name: &str) -> bool {
        self.scheduling_gates.iter().any(|gate| gate.name == name)
    }

    pub fn has_empty_dir(&self) -> bool {
        self.volumes.iter().any(|volume| volume.empty_dir.is_some())
    }
}

impl Pod {
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn is_pending(&self) -> bool {
        self.status.phase == "Pending"
    }

    pub fn is_finished(&self) -> bool {
        self.status.phase == "Succeeded" || self.status.phase == "Failed"
    }

    /// The kubelet's words, if the pod has ended.
    pub fn failure(&self) -> Option<String> {
        let PodStatus {
            phase,
            reason,
            message,
            ..
        } = &self.status;
        self.is_finished().then(|| {
            if reason.is_empty() {
                phase.clone()
            } else {
                format!("{reason}: {message}")
            }
        })
    }

    pub fn start_time(&self) -> Option<Timestamp> {
        self.status.start_time.as_ref()?.parse().ok()
    }

    /// The reason that the kubelet reports. It names no pod, so that pods with one cause have the same words.
    pub fn why_not_ready(&self) -> Option<String> {
        let by_condition = || {
            let ready = Condition::find(&self.status.conditions, "Ready")
                .filter(|ready| !ready.reason.is_empty())?;
            Some(
                format!("{}: {}", ready.reason, ready.message)
                    .trim_end_matches([':', ' '])
                    .to_owned(),
            )
        };
        let by_pod = if self.status.reason.is_empty() {
            None
        } else {
            self.failure()
        };
        by_pod
            .or_else(|| {
                self.containers()
                    .find_map(|container| container.trouble(self.name()))
            })
            .or_else(by_condition)
            .or_else(|| self.failure())
    }

    /// A container whose earlier logs show why it ended.
    pub fn crashing_container(&self) -> Option<&str> {
        self.containers()
            .find(|container| container.is_crashing())
            .map(|container| container.name.as_str())
    }

    fn containers(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.status
            .init_container_statuses
            .iter()
            .chain(&self.status.container_statuses)
    }

    /// The kubelet makes it from a file, and no drain evicts it.
    pub fn is_static(&self) -> bool {
        let mut owners = self.metadata.owner_references.iter();
        owners.any(|owner| owner.controller == Some(true) && Resource::NODES.is_kind_of(owner))
    }

    pub fn is_unschedulable(&self) -> bool {
        Condition::find(&self.status.conditions, "PodScheduled")
            .is_some_and(|condition| condition.reason == "Unschedulable")
    }

    pub fn created(&self) -> Timestamp {
        let created = self.metadata.creation_timestamp.as_ref();
        created.map_or(Timestamp::MIN, |time| time.0)
    }

    /// When it last turned Ready or unready.
    pub fn readiness_changed(&self) -> Option<Timestamp> {
        let ready = Condition::find(&self.status.conditions, "Ready")?;
        ready.last_transition_time.as_ref()?.parse().ok()
    }

    pub fn is_ready(&self) -> bool {
        self.readiness().is_some()
    }

    /// The scheduler's words, while it cannot place the pod.
    pub fn scheduling_failure(&self) -> Option<&str> {
        let scheduled = Condition::find(&self.status.conditions, "PodScheduled")?;
        (!scheduled.is_true()).then_some(&scheduled.message)
    }

    fn readiness(&self) -> Option<&Condition> {
        Condition::find(&self.status.conditions, "Ready").filter(|condition| condition.is_true())
    }
}

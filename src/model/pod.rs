//! The parts of a pod that PDBs, evictions, drains and the DaemonSet controller look at.

use k8s_openapi::{api::core::v1::Toleration, jiff::Timestamp};
use serde::{Deserialize, de::IgnoredAny};

use super::{Condition, Labels, Meta, Requirement, object};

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
    affinity: Affinity,
    volumes: Vec<Volume>,
    containers: Vec<Container>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Container {
    image: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Affinity {
    node_affinity: NodeAffinity,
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
#[serde(default)]
struct PodStatus {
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
            let mut fields = self.required_terms()?.iter().flat_map(|term| &term.match_fields);
            fields.find(|field| field.key == "metadata.name" && field.operator == "In")?.values.first()
        };
        self.node_name.as_ref().or_else(pinned).map(String::as_str)
    }

    pub fn images(&self) -> impl Iterator<Item = &str> {
        self.containers.iter().map(|container| container.image.as_str())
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
        let PodStatus { phase, reason, message, .. } = &self.status;
        self.is_finished().then(|| if reason.is_empty() { phase.clone() } else { format!("{reason}: {message}") })
    }

    pub fn is_preempted(&self) -> bool {
        Condition::find(&self.status.conditions, "DisruptionTarget")
            .is_some_and(|it| it.reason == "PreemptionByScheduler")
    }

    pub fn is_ready(&self) -> bool {
        self.readiness().is_some()
    }

    pub fn ready_since(&self) -> Option<Timestamp> {
        self.readiness()?.last_transition_time.as_ref()?.parse().ok()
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

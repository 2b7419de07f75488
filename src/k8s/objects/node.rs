use std::{collections::BTreeMap, fmt, sync::Arc};

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Deserializer};

use super::meta::{Meta, object};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Node {
    pub metadata: Meta,
    pub spec: NodeSpec,
    status: NodeStatus,
}
object!(Node, NODES);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeStatus {
    node_info: NodeInfo,
    #[serde(rename = "conditions", deserialize_with = "last_heartbeat")]
    last_heartbeat: Option<Timestamp>,
}

/// A time that is odd is left out, so that it cannot break a watch.
fn last_heartbeat<'de, D: Deserializer<'de>>(conditions: D) -> Result<Option<Timestamp>, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Condition {
        r#type: Option<String>,
        last_heartbeat_time: Option<String>,
    }
    let mut conditions = Option::<Vec<Condition>>::deserialize(conditions)?
        .into_iter()
        .flatten();
    let ready = conditions.find(|condition| condition.r#type.as_deref() == Some("Ready"));
    Ok(ready.and_then(|ready| ready.last_heartbeat_time?.parse().ok()))
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct NodeInfo {
    #[serde(rename = "bootID")]
    boot_id: Box<str>,
}

/// By name.
pub type Nodes = BTreeMap<String, Arc<Node>>;

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct NodeSpec {
    /// Set by a cordon.
    pub unschedulable: bool,
    taints: Vec<Taint>,
}

#[derive(Clone, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd)]
#[serde(default)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

impl Node {
    /// `PreferNoSchedule` keeps no DaemonSet pod away.
    pub fn hard_taints(&self) -> impl Iterator<Item = &Taint> {
        self.spec
            .taints
            .iter()
            .filter(|taint| taint.effect == "NoSchedule" || taint.effect == "NoExecute")
    }

    /// Neither cordoned nor on its way out.
    pub fn is_in_service(&self) -> bool {
        !self.spec.unschedulable && !self.is_being_removed()
    }

    pub fn is_being_removed(&self) -> bool {
        self.metadata.deletion_timestamp.is_some() || self.hard_taints().any(Taint::marks_removal)
    }

    /// Karpenter launched it.
    pub fn is_karpenters(&self) -> bool {
        self.metadata.labels.get("karpenter.sh/nodepool").is_some()
    }

    /// Whether an autoscaler may be about to remove it. cluster-autoscaler marks only the nodes that it does not need.
    pub fn is_an_autoscalers(&self) -> bool {
        let mut taints = self.spec.taints.iter();
        self.is_karpenters()
            || self.is_being_removed()
            || taints.any(|taint| taint.key == "DeletionCandidateOfClusterAutoscaler")
    }

    pub fn is_tainted_by_karpenter(&self) -> bool {
        self.hard_taints().any(Taint::is_karpenters)
    }

    /// Until then it is left out of every count while it is down.
    pub fn set_aside_until(&self) -> Option<Timestamp> {
        self.metadata
            .annotations
            .ignore_until
            .as_ref()?
            .parse()
            .ok()
    }

    pub fn is_set_aside(&self, now: Timestamp) -> bool {
        self.set_aside_until().is_some_and(|until| now < until)
    }

    pub fn is_windows(&self) -> bool {
        self.metadata.labels.get("kubernetes.io/os") == Some("windows")
    }

    /// By its kubelet's clock. A kubelet reports at least every five minutes.
    pub fn last_heartbeat(&self) -> Option<Timestamp> {
        self.status.last_heartbeat
    }

    /// It changes with each reboot.
    pub fn boot_id(&self) -> &str {
        &self.status.node_info.boot_id
    }

    /// The node lifecycle controller taints a node that is NotReady or unreachable.
    pub fn is_dead(&self) -> bool {
        self.hard_taints().any(Taint::marks_dead_node)
    }
}

impl Taint {
    pub fn marks_removal(&self) -> bool {
        match self.key.as_str() {
            "ToBeDeletedByClusterAutoscaler" | "node.kubernetes.io/out-of-service" => true,
            // Gardener's.
            "node.machine.sapcloud.io/preserved" => true,
            "eks.amazonaws.com/nodegroup" => self.value == "unschedulable",
            _ => self.is_karpenters(),
        }
    }

    /// Before and since its version 1.
    fn is_karpenters(&self) -> bool {
        ["karpenter.sh/disruption", "karpenter.sh/disrupted"].contains(&self.key.as_str())
    }

    /// The one that Karpenter puts on a node before it evicts from it.
    pub fn of_karpenter() -> Self {
        Self {
            key: "karpenter.sh/disrupted".into(),
            value: String::new(),
            effect: "NoSchedule".into(),
        }
    }

    pub fn marks_dead_node(&self) -> bool {
        [
            "node.kubernetes.io/not-ready",
            "node.kubernetes.io/unreachable",
        ]
        .contains(&self.key.as_str())
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "{}{}{}:{}",
            self.key,
            if self.value.is_empty() { "" } else { "=" },
            self.value,
            self.effect
        )
    }
}

use std::{collections::BTreeMap, fmt, sync::Arc};

use serde::Deserialize;

use super::meta::{Meta, object};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Node {
    pub metadata: Meta,
    pub spec: NodeSpec,
}
object!(Node, NODES);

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

    /// The node lifecycle controller taints a node that is NotReady or unreachable.
    pub fn is_dead(&self) -> bool {
        self.hard_taints().any(Taint::marks_dead_node)
    }
}

impl Taint {
    /// Karpenter's before and since its version 1, cluster-autoscaler's, and Kubernetes' own for a node that is shut down.
    pub fn marks_removal(&self) -> bool {
        const KEYS: [&str; 4] = [
            "karpenter.sh/disruption",
            "karpenter.sh/disrupted",
            "ToBeDeletedByClusterAutoscaler",
            "node.kubernetes.io/out-of-service",
        ];
        KEYS.contains(&self.key.as_str())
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

use std::{collections::BTreeMap, fmt};

use k8s_openapi::{
    apimachinery::pkg::{
        apis::meta::v1::{Condition, Time},
        util::intstr::IntOrString,
    },
    jiff::Timestamp,
};
use serde::{Deserialize, Serialize};

use super::{
    labels::Labels,
    meta::{Meta, object},
    selector::Selector,
};

pub const DISRUPTION_ALLOWED: &str = "DisruptionAllowed";

/// A `policy/v1` PodDisruptionBudget.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pdb {
    pub metadata: Meta,
    pub spec: PdbSpec,
    pub status: PdbStatus,
}
object!(Pdb, PDBS);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PdbSpec {
    pub selector: Option<Selector>,
    min_available: Option<IntOrString>,
    max_unavailable: Option<IntOrString>,
    unhealthy_pod_eviction_policy: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PdbStatus {
    pub observed_generation: i64,
    pub expected_pods: i64,
    pub current_healthy: i64,
    pub desired_healthy: i64,
    pub disruptions_allowed: i64,
    pub disrupted_pods: BTreeMap<String, Time>,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Limit {
    MaxUnavailable(IntOrString),
    MinAvailable(IntOrString),
}

impl Pdb {
    pub fn limit(&self) -> Option<Limit> {
        let most = self.spec.max_unavailable.clone().map(Limit::MaxUnavailable);
        most.or_else(|| self.spec.min_available.clone().map(Limit::MinAvailable))
    }

    /// Whether the disruption controller asks the pods' controllers for their scale.
    pub fn needs_scale(&self) -> bool {
        self.spec.max_unavailable.is_some()
            || matches!(self.spec.min_available, Some(IntOrString::String(_)))
    }

    /// An empty selector selects the whole namespace, and a missing one nothing.
    pub fn selects(&self, labels: &Labels) -> bool {
        self.spec
            .selector
            .as_ref()
            .is_some_and(|selector| selector.matches(labels))
    }

    pub fn always_allows_unhealthy(&self) -> bool {
        self.spec.unhealthy_pod_eviction_policy.as_deref() == Some("AlwaysAllow")
    }

    /// Whether the status was computed from the present spec.
    pub fn is_observed(&self) -> bool {
        self.status.observed_generation >= self.metadata.generation
    }
}

impl PdbStatus {
    /// The disruption controller's error, while the PDB is `SyncFailed`.
    pub fn sync_failure(&self) -> Option<&str> {
        let condition = self.condition()?;
        (condition.reason == "SyncFailed").then_some(&condition.message)
    }

    /// When it last turned from allowing a disruption to allowing none, or back.
    pub fn last_transition(&self) -> Option<Timestamp> {
        Some(self.condition()?.last_transition_time.0)
    }

    pub fn message(&self) -> &str {
        self.condition().map_or("", |condition| &condition.message)
    }

    fn condition(&self) -> Option<&Condition> {
        self.conditions
            .iter()
            .find(|condition| condition.type_ == DISRUPTION_ALLOWED)
    }
}

/// "maxUnavailable=10%".
impl fmt::Display for Limit {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (field, amount) = match self {
            Self::MaxUnavailable(amount) => ("maxUnavailable", amount),
            Self::MinAvailable(amount) => ("minAvailable", amount),
        };
        match amount {
            IntOrString::Int(count) => write!(out, "{field}={count}"),
            IntOrString::String(percent) => write!(out, "{field}={percent}"),
        }
    }
}

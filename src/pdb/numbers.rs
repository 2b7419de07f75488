//! The disruption controller's arithmetic.

use k8s_openapi::{apimachinery::pkg::util::intstr::IntOrString, jiff::SignedDuration};
use serde::Serialize;

use crate::k8s::objects::{Limit, PdbStatus};

/// How long a pod that was evicted but not deleted counts as disrupted.
pub const DELETION_TIMEOUT: SignedDuration = SignedDuration::from_mins(2);

/// Named as in a PDB's status.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Numbers {
    pub expected_pods: i64,
    pub current_healthy: i64,
    pub desired_healthy: i64,
    pub disruptions_allowed: i64,
}

impl Numbers {
    pub fn of(status: &PdbStatus) -> Self {
        Self {
            expected_pods: status.expected_pods,
            current_healthy: status.current_healthy,
            desired_healthy: status.desired_healthy,
            disruptions_allowed: status.disruptions_allowed,
        }
    }

    pub fn with_at_most_healthy(self, pods: i64) -> Self {
        let current_healthy = self.current_healthy.min(pods);
        let disruptions_allowed =
            (self.disruptions_allowed - (self.current_healthy - current_healthy)).max(0);
        Self {
            current_healthy,
            disruptions_allowed,
            ..self
        }
    }

    pub fn compute(limit: Option<&Limit>, expected_pods: i64, current_healthy: i64) -> Self {
        let expected_pods = if limit.is_some() { expected_pods } else { 0 };
        let desired_healthy = match limit {
            Some(Limit::MaxUnavailable(most)) => {
                (expected_pods - scaled(most, expected_pods)).max(0)
            }
            Some(Limit::MinAvailable(least)) => scaled(least, expected_pods),
            None => 0,
        };
        let disruptions_allowed = if expected_pods > 0 {
            (current_healthy - desired_healthy).max(0)
        } else {
            0
        };
        Self {
            expected_pods,
            current_healthy,
            desired_healthy,
            disruptions_allowed,
        }
    }
}

/// A percentage rounds up, for both kinds of limit.
pub fn scaled(amount: &IntOrString, total: i64) -> i64 {
    match amount {
        IntOrString::Int(count) => (*count).into(),
        IntOrString::String(percent) => {
            let percent: i64 = percent.trim_end_matches('%').parse().unwrap_or(0);
            percent.saturating_mul(total).saturating_add(99) / 100
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::k8s::objects::Pdb;

    #[test]
    fn the_sums_are_upstreams() {
        for (spec, expected, healthy, desired, allowed) in [
            (json!({"maxUnavailable": 1}), 5, 5, 4, 1),
            (json!({"maxUnavailable": 9}), 5, 5, 0, 5),
            (json!({"maxUnavailable": "21%"}), 5, 5, 3, 2),
            (json!({"maxUnavailable": "20%"}), 5, 3, 4, 0),
            (json!({"minAvailable": "41%"}), 5, 5, 3, 2),
            (json!({"maxUnavailable": 1, "minAvailable": 0}), 5, 7, 4, 3),
            (json!({"maxUnavailable": 1}), 0, 2, 0, 0),
            (json!({}), 5, 5, 0, 0),
        ] {
            let pdb: Pdb = from_value(json!({"spec": spec})).unwrap();
            let numbers = Numbers::compute(pdb.limit().as_ref(), expected, healthy);
            assert_eq!(
                (numbers.desired_healthy, numbers.disruptions_allowed),
                (desired, allowed),
                "{spec}"
            );
        }
    }
}

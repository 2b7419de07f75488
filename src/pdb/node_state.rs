//! The life of a reservation: one enum, and the one function that steps it.
//!
//! A node's Ready status outlives a power cut, a kubelet that is still starting renews its Lease, and some tools
//! uncordon just before they reboot. So a node is back only when its kubelet has reported on a guard pod that was made
//! after the node had settled.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::timings::STALENESS_BOUND;

/// A reboot that begins within this time of the uncordon is noticed.
const SETTLE: SignedDuration = SignedDuration::from_secs(15);
/// If no guard pod can run there, the reservation ends this long after the uncordon. By then Kubernetes has tainted a
/// node that is off.
const WITHOUT_PROOF: SignedDuration = SignedDuration::from_mins(2);

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum NodeState {
    /// Its drain was admitted.
    #[default]
    Leaving,
    /// It is in service again, and may be about to reboot.
    Returning {
        since: Timestamp,
        has_rebooted: bool,
    },
    /// It waits for its kubelet to report on a guard pod that names this time.
    Settled { since: Timestamp },
    /// It is deleted.
    AwaitingReplacement { since: Timestamp },
}

/// What has become of a reserved node.
#[derive(Clone, Copy, Debug)]
pub enum Observed {
    /// With whether a PDB still counts it as down.
    Deleted {
        keeps_its_place: bool,
    },
    /// Cordoned, tainted for removal, or dead.
    OutOfService,
    InService(InService),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct InService {
    /// Since its last transition.
    pub has_rebooted: bool,
    /// Whether none of its guarded pods is Ready from before its drain was admitted.
    pub has_reported_its_pods: bool,
    /// A node without a Lease is virtual, and does not reboot.
    pub has_lease: bool,
    pub needs_guard_pod: bool,
    /// Whether a guard pod there waits for its kubelet, or runs.
    pub has_live_guard_pod: bool,
    pub has_running_guard_pod: bool,
    /// Of a guard pod on which its kubelet has reported, the time that it names.
    pub proof: Option<Timestamp>,
}

impl NodeState {
    pub fn is_leaving(&self) -> bool {
        *self == Self::Leaving
    }

    pub fn since(self) -> Option<Timestamp> {
        match self {
            Self::Leaving => None,
            Self::Returning { since, .. }
            | Self::Settled { since }
            | Self::AwaitingReplacement { since } => Some(since),
        }
    }

    /// `age` is for how long it has been in this state. `None` ends the reservation.
    pub fn next(self, observed: Observed, age: SignedDuration, now: Timestamp) -> Option<Self> {
        let node = match (self, observed) {
            (Self::AwaitingReplacement { .. }, Observed::Deleted { keeps_its_place }) => {
                // Another replica may still have the node and its Ready pods.
                return (keeps_its_place || age.unsigned_abs() < STALENESS_BOUND).then_some(self);
            }
            (_, Observed::Deleted { .. }) => return Some(Self::AwaitingReplacement { since: now }),
            (_, Observed::OutOfService) => return Some(Self::Leaving),
            (_, Observed::InService(node)) => node,
        };
        match self {
            Self::Returning { .. } if !node.has_lease => {
                let has_none_coming =
                    !node.has_live_guard_pod && (!node.needs_guard_pod || age >= SETTLE);
                (!node.has_running_guard_pod && !has_none_coming && age < WITHOUT_PROOF)
                    .then_some(self)
            }
            Self::Returning { has_rebooted, .. } if !node.has_rebooted => {
                let is_settled = age >= SETTLE || has_rebooted && node.has_reported_its_pods;
                Some(if is_settled {
                    Self::Settled { since: now }
                } else {
                    self
                })
            }
            Self::Settled { since } if !node.has_rebooted => {
                let is_back = node.proof == Some(since)
                    || !node.has_live_guard_pod && age >= WITHOUT_PROOF - SETTLE;
                (!is_back).then_some(self)
            }
            _ if node.has_rebooted && node.has_reported_its_pods && node.has_lease => {
                Some(Self::Settled { since: now })
            }
            _ => Some(Self::Returning {
                since: now,
                has_rebooted: node.has_rebooted,
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// The second in which the reservation ends.
    fn end(mut observe: impl FnMut(i64, NodeState) -> Observed) -> Option<i64> {
        let mut state = NodeState::Leaving;
        (0..400).find(|second| {
            let age = at(*second).duration_since(state.since().unwrap_or(at(0)));
            state
                .next(observe(*second, state), age, at(*second))
                .map(|next| state = next)
                .is_none()
        })
    }

    /// Its kubelet reports on each new guard pod, until it falls silent in this second.
    fn uncordoned(node: InService, silent_from: i64) -> Option<i64> {
        end(|second, state| {
            let is_reported = second < silent_from && !state.is_leaving();
            Observed::InService(InService {
                has_rebooted: node.has_rebooted && second == 0,
                has_running_guard_pod: is_reported && node.has_live_guard_pod,
                proof: state.since().filter(|_| is_reported),
                needs_guard_pod: true,
                ..node
            })
        })
    }

    #[test]
    fn only_a_report_on_a_guard_pod_that_came_after_the_node_had_settled_proves_it() {
        let ends = |node| [0, 14, 999].map(|silent_from| uncordoned(node, silent_from));
        let real = InService {
            has_lease: true,
            has_live_guard_pod: true,
            ..InService::default()
        };
        assert_eq!(ends(real), [None, None, Some(16)]);
        let rebooted = InService {
            has_rebooted: true,
            ..real
        };
        assert_eq!(ends(rebooted), [None, None, Some(16)]);
        assert_eq!(
            ends(InService {
                has_reported_its_pods: true,
                ..rebooted
            }),
            [None, Some(1), Some(1)]
        );
        assert_eq!(
            ends(InService {
                has_live_guard_pod: false,
                ..real
            }),
            [Some(120), Some(120), Some(16)]
        );
    }

    #[test]
    fn a_virtual_node_is_back_when_its_guard_pod_runs_or_after_two_minutes() {
        let node = InService {
            has_live_guard_pod: true,
            ..InService::default()
        };
        assert_eq!(
            [0, 999].map(|silent_from| uncordoned(node, silent_from)),
            [Some(120), Some(1)]
        );
    }

    #[test]
    fn a_cordon_or_a_reboot_voids_an_earlier_proof() {
        let (settled, age) = (NodeState::Settled { since: at(0) }, SignedDuration::ZERO);
        let proven = InService {
            has_lease: true,
            proof: Some(at(0)),
            ..InService::default()
        };
        assert_eq!(settled.next(Observed::InService(proven), age, at(1)), None);
        assert_eq!(
            settled.next(Observed::OutOfService, age, at(1)),
            Some(NodeState::Leaving)
        );
        let rebooted = Observed::InService(InService {
            has_rebooted: true,
            ..proven
        });
        assert_eq!(
            settled.next(rebooted, age, at(1)),
            Some(NodeState::Returning {
                since: at(1),
                has_rebooted: true
            })
        );
    }

    #[test]
    fn a_deleted_node_stays_while_it_keeps_its_place_and_until_every_replica_knows() {
        let ends = [0, 300].map(|until| {
            end(|second, _| Observed::Deleted {
                keeps_its_place: second < until,
            })
        });
        assert_eq!(ends, [Some(15), Some(300)]);
    }
}

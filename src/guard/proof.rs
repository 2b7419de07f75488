//! When a reserved node that is in service again is provably back: its kubelet has reported on a new guard pod.
//!
//! Its Ready status outlives a power cut, a kubelet that is still starting renews its Lease, and some tools uncordon
//! just before they reboot. So a guard pod counts only if it was made after the node has settled.

use std::time::Duration;

use tokio::time::Instant;

use crate::cache::guard_pods::{GuardPod, Phase};

/// A reboot that begins within this time of the uncordon is noticed.
const SETTLE: Duration = Duration::from_secs(15);
/// For a node that gets no guard pod. By then Kubernetes has tainted one that is off.
const WITHOUT_PROOF: Duration = Duration::from_secs(120);

/// One stretch of time in which a node is in service, on one boot.
pub struct Return {
    since: Instant,
    /// `None` until it is read. A node without a Lease is virtual, and does not reboot.
    pub has_lease: Option<bool>,
    is_settled: bool,
    /// The uids of the guard pods that are too old to prove anything.
    old_pods: Vec<Box<str>>,
}

pub struct Evidence<'a> {
    pub guard_pods: Vec<&'a GuardPod>,
    pub needs_guard_pod: bool,
    /// Whether it has rebooted, and has reported on its guarded pods since.
    pub has_reported_a_reboot: bool,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Back,
    NotYet,
    /// The guard pod with this uid must make way for a new one.
    Renew(Box<str>),
}

impl Return {
    pub fn new(evidence: &Evidence, now: Instant) -> Self {
        Self {
            since: now,
            has_lease: None,
            is_settled: false,
            old_pods: evidence.uids(),
        }
    }

    /// Takes note of the moment at which the node has settled.
    pub fn advance(&mut self, evidence: &Evidence, now: Instant) {
        if self.is_settled {
            return;
        }
        if evidence.has_reported_a_reboot {
            self.is_settled = true;
        } else if now >= self.since + SETTLE {
            self.is_settled = true;
            self.old_pods = evidence.uids();
        }
    }

    pub fn verdict(&self, evidence: &Evidence, now: Instant) -> Verdict {
        let pods = || evidence.guard_pods.iter();
        let awaits_kubelet = pods().any(|pod| pod.is_live());
        let is_back = match self.has_lease {
            None => false,
            Some(false) if awaits_kubelet => pods().any(|pod| pod.phase == Phase::Running),
            Some(false) => !evidence.needs_guard_pod || self.is_settled,
            Some(true) if !self.is_settled => false,
            Some(true) => {
                if let Some(old) = pods().find(|pod| self.old_pods.contains(&pod.uid)) {
                    return Verdict::Renew(old.uid.clone());
                }
                pods().any(|pod| pod.holds_its_node() && pod.is_reported)
                    || !awaits_kubelet && now >= self.since + WITHOUT_PROOF
            }
        };
        if is_back {
            Verdict::Back
        } else {
            Verdict::NotYet
        }
    }
}

impl Evidence<'_> {
    fn uids(&self) -> Vec<Box<str>> {
        self.guard_pods.iter().map(|pod| pod.uid.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::jiff::Timestamp;

    use super::*;

    /// The second in which a node is back, whose kubelet falls silent in this one. A guard pod takes a second.
    fn back_after(
        silent_from: u64,
        has_lease: bool,
        has_rebooted: bool,
        phase: Phase,
    ) -> Option<u64> {
        let start = Instant::now();
        let evidence = |pod| Evidence {
            guard_pods: Vec::from_iter(pod),
            needs_guard_pod: true,
            has_reported_a_reboot: has_rebooted,
        };
        let mut back = Return::new(&evidence(None), start);
        back.has_lease = Some(has_lease);
        let mut made_in = 1;
        for second in 1..200 {
            let is_reported = made_in < silent_from;
            let pod = GuardPod {
                uid: made_in.to_string().into(),
                phase: if is_reported || phase == Phase::Finished {
                    phase
                } else {
                    Phase::Starting
                },
                is_reported,
                created: Timestamp::MIN,
                generation: None,
                has_daemonset_owner: false,
                has_hints: false,
            };
            let evidence = Evidence {
                guard_pods: vec![&pod],
                needs_guard_pod: true,
                has_reported_a_reboot: has_rebooted,
            };
            let now = start + Duration::from_secs(second);
            back.advance(&evidence, now);
            match back.verdict(&evidence, now) {
                Verdict::Back => return Some(second),
                Verdict::Renew(_) => made_in = second + 1,
                Verdict::NotYet => {}
            }
        }
        None
    }

    #[test]
    fn only_a_report_on_a_guard_pod_that_came_after_the_node_had_settled_proves_it() {
        let silent_from = [0, 14, 999];
        assert_eq!(
            silent_from.map(|second| back_after(second, true, false, Phase::Running)),
            [None, None, Some(16)]
        );
        assert_eq!(
            silent_from.map(|second| back_after(second, true, true, Phase::Running)),
            [None, Some(1), Some(1)]
        );
        assert_eq!(
            silent_from.map(|second| back_after(second, true, false, Phase::Finished)),
            [Some(120), Some(120), Some(16)]
        );
        assert_eq!(
            silent_from.map(|second| back_after(second, false, false, Phase::Running)),
            [None, Some(1), Some(1)]
        );
    }
}

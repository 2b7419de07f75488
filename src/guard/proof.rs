//! When a reserved node that is in service again is provably back.
//!
//! Its Ready status proves nothing, since that outlives a power cut, and some tools uncordon just before they reboot.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use crate::cache::guard_pods::Phase;

/// A reboot that begins within this time of the uncordon is noticed.
const SETTLE: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_secs(1);
/// A kubelet that has just started renews its Lease, reports its new boot, and reports its pods, within this time.
const TIME_TO_REPORT: Duration = Duration::from_secs(3);

/// One stretch of time in which a node is in service, on one boot.
pub struct Return {
    since: Instant,
    heartbeat: Heartbeat,
}

/// What the node's Lease has shown.
#[derive(Clone, Copy, PartialEq)]
enum Heartbeat {
    Unread,
    /// As on a virtual node.
    NoLease,
    /// It has a Lease, and is not yet settled.
    Early,
    /// The renewal that it had when it was settled, and when to look again.
    Awaited(Timestamp, Instant),
    Heard(Instant),
}

pub struct Evidence {
    /// `None` if nothing holds the node.
    pub guard_pod: Option<Phase>,
    pub needs_guard_pod: bool,
    /// Whether it has rebooted, has reported its guarded pods since, and has started a new guard pod.
    pub has_reported_a_reboot: bool,
}

impl Return {
    pub fn new(now: Instant) -> Self {
        Self {
            since: now,
            heartbeat: Heartbeat::Unread,
        }
    }

    pub fn is_lease_worth_reading(&self, now: Instant) -> bool {
        match self.heartbeat {
            Heartbeat::Unread => true,
            Heartbeat::Early => self.is_settled(now),
            Heartbeat::Awaited(_, next) => now >= next,
            Heartbeat::NoLease | Heartbeat::Heard(_) => false,
        }
    }

    /// `renewed` is only compared with itself, so the node's clock does not matter.
    pub fn note_lease(&mut self, renewed: Option<Timestamp>, now: Instant) {
        self.heartbeat = match (self.heartbeat, renewed) {
            (_, None) => Heartbeat::NoLease,
            (Heartbeat::Awaited(earlier, _), Some(renewed)) if renewed != earlier => {
                Heartbeat::Heard(now)
            }
            (_, Some(renewed)) if self.is_settled(now) => Heartbeat::Awaited(renewed, now + POLL),
            _ => Heartbeat::Early,
        };
    }

    /// The new guard pod gets time to come first, so that the next drain meets either that or the reservation.
    pub fn is_proven(&self, evidence: &Evidence, now: Instant) -> bool {
        if evidence.has_reported_a_reboot && now >= self.since + TIME_TO_REPORT {
            return true;
        }
        match (self.heartbeat, evidence.guard_pod) {
            (Heartbeat::Heard(at), _) => now >= at + TIME_TO_REPORT,
            (Heartbeat::NoLease, Some(Phase::Running)) => true,
            (Heartbeat::NoLease, Some(Phase::Starting)) => false,
            (Heartbeat::NoLease, _) => !evidence.needs_guard_pod || self.is_settled(now),
            _ => false,
        }
    }

    fn is_settled(&self, now: Instant) -> bool {
        now >= self.since + SETTLE
    }
}

#[test]
fn only_a_kubelet_that_is_heard_after_the_node_has_settled_proves_it() {
    // Takes the second in which the kubelet falls silent. It renews every ten.
    let proven_after = |silent_from: Option<u64>, guard_pod| {
        let start = Instant::now();
        let mut back = Return::new(start);
        (0..120).find(|second| {
            let now = start + Duration::from_secs(*second);
            if back.is_lease_worth_reading(now) {
                let renewed =
                    silent_from.map(|silent| (silent.min(*second) / 10).try_into().unwrap());
                back.note_lease(
                    renewed.map(|round| Timestamp::from_second(round).unwrap()),
                    now,
                );
            }
            back.is_proven(
                &Evidence {
                    guard_pod,
                    needs_guard_pod: true,
                    has_reported_a_reboot: false,
                },
                now,
            )
        })
    };
    let running = Some(Phase::Running);
    assert_eq!(
        [0, 14, 999].map(|silent_from| proven_after(Some(silent_from), running)),
        [None, None, Some(23)]
    );
    let without_a_lease =
        [running, Some(Phase::Starting), Some(Phase::Finished)].map(|pod| proven_after(None, pod));
    assert_eq!(without_a_lease, [Some(0), None, Some(15)]);
}

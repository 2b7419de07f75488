//! What to do with one status write of the disruption controller, given the caches.

use std::cmp::Ordering;

use k8s_openapi::jiff::Timestamp;

use super::completion::complete;
use crate::{
    cache::{Snapshot, Unknown},
    k8s::objects::{OwnerReference, PdbStatus, compare_versions},
    pdb::{
        count::{Count, Purpose},
        coverage::{Cluster, Coverage, Uncounted, Workloads},
        numbers::Numbers,
        sync_failure,
    },
};

/// Why a write does not get the count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Declined {
    /// The PDB selects no DaemonSet pod, is opted out, or is out of scope.
    NotCovered,
    StaleCache,
    /// Our watches have not shown what the controller has seen.
    Behind,
    /// The PDB has changed since, so the write will conflict.
    Superseded,
    /// It has no scale subresource, or is deleted.
    OwnerWithoutScale,
    UnreadableScale,
    TooManyOwners,
}

#[derive(Debug)]
pub enum Step {
    /// The controller has got it right.
    Agree,
    Complete {
        status: PdbStatus,
        reason: &'static str,
    },
    /// The sync fails with us too, and with this message.
    Fail(String, Declined),
    ReadScales(Vec<OwnerReference>),
    /// The cache lacks it, so it is either deleted or brand new.
    FindDaemonSet(OwnerReference),
    /// The pods that came before the PDB.
    List,
    /// For the caches to change.
    Wait,
    Decline(Declined),
}

/// The controller's write.
pub struct Write<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub version: &'a str,
    pub sent: &'a PdbStatus,
}

impl Step {
    pub fn is_final(&self) -> bool {
        matches!(
            self,
            Self::Agree | Self::Complete { .. } | Self::Fail(..) | Self::Decline(_)
        )
    }
}

impl Declined {
    pub const ALL: [Self; 7] = [
        Self::NotCovered,
        Self::StaleCache,
        Self::Behind,
        Self::Superseded,
        Self::OwnerWithoutScale,
        Self::UnreadableScale,
        Self::TooManyOwners,
    ];

    pub fn label(self) -> [(&'static str, &'static str); 1] {
        let reason = match self {
            Self::NotCovered => "not_covered",
            Self::StaleCache => "stale_cache",
            Self::Behind => "behind",
            Self::Superseded => "superseded",
            Self::OwnerWithoutScale => "owner_without_scale",
            Self::UnreadableScale => "unreadable_scale",
            Self::TooManyOwners => "too_many_owners",
        };
        [("reason", reason)]
    }
}

pub const UNLINKED_PODS: &str = "unlinked_pods";
pub const SCALE_UNREACHABLE: &str = "scale_unreachable";
pub const COUNT_DIFFERS: &str = "count_differs";

pub fn next_step(snapshot: Snapshot, write: &Write, workloads: &Workloads, now: Timestamp) -> Step {
    if !snapshot.is_registered() || !snapshot.install().scope.contains(write.namespace) {
        return Step::Decline(Declined::NotCovered);
    }

    // Only a write that is known to be ours may wait. The nudge mends whatever that misses.
    let cached = snapshot
        .pdb(write.namespace, write.name)
        .map(|pdb| (pdb, snapshot.coverage(pdb)));
    let is_covered = matches!(&cached, Some((_, Ok(coverage))) if coverage.is_served());
    let is_unlisted = matches!(&cached, Some((pdb, Err(Unknown::Unlisted))) if pdb.metadata.annotations.nudged_at.is_some());
    if !is_covered
        && !is_unlisted
        && !write
            .sent
            .sync_failure()
            .is_some_and(sync_failure::names_us)
    {
        return Step::Decline(Declined::NotCovered);
    }

    // The status is made from the cached PDB, so that must be the one that is written.
    let Some((pdb, coverage)) = cached else {
        return Step::Wait;
    };
    match compare_versions(&pdb.metadata.resource_version, write.version) {
        Some(Ordering::Equal) => {}
        Some(Ordering::Greater) => return Step::Decline(Declined::Superseded),
        Some(Ordering::Less) | None => return Step::Wait,
    }

    let coverage = match coverage {
        Ok(coverage) if is_covered => coverage,
        // The controller has seen a DaemonSet's pod that our watch, or a list, has yet to show.
        Ok(coverage) if !coverage.has_daemonset_pods() => return Step::Wait,
        Err(Unknown::Unlisted) => return Step::List,
        Ok(_) | Err(Unknown::Untracked) => return Step::Decline(Declined::NotCovered),
    };

    let step = match write.sent.sync_failure() {
        Some(_) => complete_failure(&coverage, workloads, now),
        None => correct_success(&coverage, write.sent, now),
    };
    step.unwrap_or_else(|uncounted| match uncounted {
        Uncounted::Unlisted => Step::List,
        Uncounted::UnknownDaemonSet(owner) => Step::FindDaemonSet(owner),
        Uncounted::Unread(controllers) => Step::ReadScales(controllers),
        Uncounted::TooManyOwners(message) => Step::Fail(message, Declined::TooManyOwners),
        Uncounted::Failure(message) => Step::Fail(message, Declined::OwnerWithoutScale),
    })
}

fn complete_failure(
    coverage: &Coverage,
    workloads: &Workloads,
    now: Timestamp,
) -> Result<Step, Uncounted> {
    let count = coverage.count(workloads, Purpose::Status, now)?;
    let reason = if coverage.has_unlinked_pods() {
        UNLINKED_PODS
    } else {
        SCALE_UNREACHABLE
    };
    Ok(Step::Complete {
        status: complete(coverage, &count, count.numbers(), now).status,
        reason,
    })
}

/// The controller has read the other workloads' scales already, and may have seen a pod fail before we have.
fn correct_success(
    coverage: &Coverage,
    sent: &PdbStatus,
    now: Timestamp,
) -> Result<Step, Uncounted> {
    let other_replicas = (sent.expected_pods - coverage.sum_of_scales()).max(0);
    let count = Count::of(
        coverage,
        coverage.cluster.reservations(),
        Purpose::Status,
        now,
    )?;
    let count = count.with_other_replicas(other_replicas);
    let mut numbers = count.numbers().with_at_most_healthy(sent.current_healthy);
    numbers.disruptions_allowed = numbers.disruptions_allowed.max(count.owed_evictions);

    let status = PdbStatus {
        disrupted_pods: sent.disrupted_pods.clone(),
        ..complete(coverage, &count, numbers, now).status
    };
    if numbers == Numbers::of(sent) && status.message().is_empty() {
        return Ok(Step::Agree);
    }
    Ok(Step::Complete {
        status,
        reason: COUNT_DIFFERS,
    })
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

    use serde_json::json;

    use super::*;
    use crate::{
        cache::fixture::Fixture,
        pdb::{coverage::Workload, install::Install, sync_failure::NoScale},
    };
    use crate::{fallback::completion::failure, k8s::objects::Pdb};

    fn failed(message: &str) -> PdbStatus {
        failure(&Pdb::default(), message, Timestamp::now())
    }

    fn step(cluster: &Fixture, version: &str) -> Step {
        let sent = &failed("daemonsets.apps does not implement the scale subresource");
        next_step(
            cluster.snapshot(),
            &Write {
                namespace: "n",
                name: "a",
                version,
                sent,
            },
            &Workloads::default(),
            Timestamp::now(),
        )
    }

    fn allowed(cluster: &Fixture) -> Option<i64> {
        if let Step::Complete { status, .. } = step(cluster, "5") {
            Some(status.disruptions_allowed)
        } else {
            None
        }
    }

    #[tokio::test]
    async fn a_success_is_corrected_only_where_the_scale_leaves_a_node_out() {
        let mut cluster = Fixture::new(Install::default());
        cluster.add("a", 3, 3);
        let corrected = |cluster: &Fixture, expected_pods, current_healthy| {
            let desired_healthy = expected_pods - 1;
            let disruptions_allowed = current_healthy - desired_healthy;
            let sent = PdbStatus {
                expected_pods,
                current_healthy,
                desired_healthy,
                disruptions_allowed,
                ..PdbStatus::default()
            };
            let write = Write {
                namespace: "n",
                name: "a",
                version: "5",
                sent: &sent,
            };
            match next_step(
                cluster.snapshot(),
                &write,
                &Workloads::default(),
                Timestamp::now(),
            ) {
                Step::Complete { status, .. } => {
                    Some((status.expected_pods, status.disruptions_allowed))
                }
                Step::Agree => None,
                other => panic!("{other:?}"),
            }
        };
        assert_eq!(
            [corrected(&cluster, 3, 3), corrected(&cluster, 3, 2)],
            [None, None]
        );
        cluster.put_node(
            "node-0",
            json!({"taints": [{"key": "busy", "effect": "NoSchedule"}]}),
        );
        cluster.put_daemonset("a", json!({}), 2);
        assert_eq!(
            [corrected(&cluster, 2, 3), corrected(&cluster, 2, 2)],
            [Some((3, 1)), Some((3, 0))]
        );
    }

    #[tokio::test]
    async fn it_reads_other_owners_and_asks_about_a_daemonset_that_it_lacks() {
        let mut cluster = Fixture::new(Install::default());
        cluster.add("a", 3, 0);
        cluster.put_other_pod("a", "StatefulSet", "web");
        let Step::ReadScales(controllers) = step(&cluster, "5") else {
            panic!("no read")
        };

        let write = Write {
            namespace: "n",
            name: "a",
            version: "5",
            sent: &failed(""),
        };
        let with = |replicas| {
            let workloads = [(
                "web".into(),
                Workload {
                    reference: controllers[0].clone(),
                    replicas,
                },
            )];
            let workloads = Workloads::from_iter(workloads);
            next_step(cluster.snapshot(), &write, &workloads, Timestamp::now())
        };
        assert!(matches!(with(Ok(2)), Step::Complete { status, .. } if status.expected_pods == 5));
        assert!(
            matches!(with(Err(NoScale::Gone)), Step::Fail(message, _) if message.contains("no controllers"))
        );

        cluster.put_other_pod("a", "DaemonSet", "new");
        assert!(matches!(step(&cluster, "5"), Step::FindDaemonSet(owner) if owner.name == "new"));
    }

    #[tokio::test]
    async fn only_a_write_that_is_known_to_be_ours_waits() {
        let mut cluster = Fixture::new(Install::default());
        cluster.add("a", 3, 0);
        cluster.add("foreign", 0, 0);
        let waits = |name, failure| {
            let write = Write {
                namespace: "n",
                name,
                version: "6",
                sent: &failed(failure),
            };
            matches!(
                next_step(
                    cluster.snapshot(),
                    &write,
                    &Workloads::default(),
                    Timestamp::now()
                ),
                Step::Wait
            )
        };
        let unnamed = "Internal error occurred: the spec replicas field does not exist";
        assert_eq!(
            ["a", "foreign", "unknown"].map(|name| waits(name, unnamed)),
            [true, false, false]
        );
        assert!(waits(
            "unknown",
            "daemonsets.apps does not implement the scale subresource"
        ));
    }

    #[tokio::test]
    async fn it_needs_the_very_version_and_counts_an_eviction_whatever_its_time() {
        let mut cluster = Fixture::new(Install::default());
        cluster.add("a", 3, 0);
        assert!(matches!(step(&cluster, "10"), Step::Wait));
        assert!(matches!(
            step(&cluster, "4"),
            Step::Decline(Declined::Superseded)
        ));
        cluster.set_status(
            "a",
            json!({"disruptedPods": {"a-0": Time(Timestamp::UNIX_EPOCH)}}),
        );
        assert_eq!(allowed(&cluster), Some(0));
    }
}

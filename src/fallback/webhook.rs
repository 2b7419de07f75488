//! Puts the one count into the status that the disruption controller writes. That completes a write that failed on a
//! DaemonSet's scale, and corrects one for which the scale left nodes out.
//!
//! The controller stays the only writer. Its write says which version of the PDB it is about, and everything else
//! comes from our own caches.

use std::cmp::Ordering;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::ObjectMeta, jiff::Timestamp};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};
use tracing::debug;

use super::completion::{complete, failure};
use crate::{
    cache::{Caches, Snapshot, Unknown, scales},
    k8s::{
        objects::{DISRUPTION_ALLOWED, DaemonSet, Meta, OwnerReference, Partial, Pdb, PdbStatus, compare_versions},
        patches::{self, Operation},
    },
    metrics::METRICS,
    names,
    pdb::{
        count::{Count, Purpose},
        coverage::{Cluster, Coverage, Uncounted, Workloads},
        numbers::Numbers,
        sync_failure::{self, PROBE, PROBE_ANSWER, PROBE_STALE},
    },
    runtime::admission::{Admission, Response},
};

/// Why a write does not get the count.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Declined {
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
enum Step {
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
struct Write<'a> {
    namespace: &'a str,
    name: &'a str,
    version: &'a str,
    sent: &'a PdbStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusReview {
    #[serde(default)]
    dry_run: bool,
    old_object: Pdb,
    object: Sent,
}

#[derive(Deserialize)]
struct Sent {
    metadata: ObjectMeta,
    status: PdbStatus,
}

impl Declined {
    const ALL: [Self; 7] = [
        Self::NotCovered,
        Self::StaleCache,
        Self::Behind,
        Self::Superseded,
        Self::OwnerWithoutScale,
        Self::UnreadableScale,
        Self::TooManyOwners,
    ];

    fn label(self) -> [(&'static str, &'static str); 1] {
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

const UNLINKED_PODS: &str = "unlinked_pods";
const SCALE_UNREACHABLE: &str = "scale_unreachable";
const COUNT_DIFFERS: &str = "count_differs";

/// A series that first appears at 1 shows no increase to Prometheus.
pub fn register_metrics() {
    for reason in [UNLINKED_PODS, SCALE_UNREACHABLE, COUNT_DIFFERS] {
        METRICS.fallback_completed.get_or_create(&[("reason", reason)]).inc_by(0);
    }
    for reason in Declined::ALL {
        METRICS.fallback_declined.get_or_create(&reason.label()).inc_by(0);
    }
}

impl Admission {
    pub async fn complete(&self, review: StatusReview) -> Response {
        let StatusReview { dry_run, old_object: stored, object: Sent { metadata, status: sent } } = &review;
        if *dry_run && sent.sync_failure() == Some(PROBE) {
            return rewording(sent, if self.state.read(Caches::is_fresh) { PROBE_ANSWER } else { PROBE_STALE });
        }

        let Meta { namespace, name, .. } = &stored.metadata;
        let version = metadata.resource_version.as_deref().unwrap_or_default();
        let arrived = Instant::now();
        let patience = self.patience.left(namespace, arrived);
        let step = self.settle(&Write { namespace, name, version, sent }, arrived + patience).await;
        let is_completed = matches!(step, Step::Agree | Step::Complete { .. });
        self.patience.spend(namespace, arrived.elapsed().min(patience), is_completed, arrived);

        let declined = match &step {
            Step::Agree => return Response::Patch(marking(metadata)),
            Step::Complete { status, reason } => {
                METRICS.fallback_completed.get_or_create(&[("reason", reason)]).inc();
                return Response::Patch([completion(metadata, status), marking(metadata)].concat());
            }
            Step::Fail(_, declined) | Step::Decline(declined) => *declined,
            Step::ReadScales(_) => Declined::UnreadableScale,
            Step::FindDaemonSet(_) | Step::List | Step::Wait => Declined::Behind,
        };
        debug!(namespace, name, reason = ?declined, "a PDB's status does not get the count");
        METRICS.fallback_declined.get_or_create(&declined.label()).inc();

        let has_failed = sent.sync_failure().is_some();
        match step {
            Step::Fail(message, _) if has_failed => rewording(sent, &message),
            _ if has_failed || [Declined::NotCovered, Declined::Superseded].contains(&declined) => Response::Admit,
            // The eviction check would refuse too, so the status must not promise room.
            _ => {
                let message = "daemonset-scale.io cannot count this PDB's nodes now";
                Response::Patch(completion(metadata, &failure(stored, message, Timestamp::now())))
            }
        }
    }

    /// Returns the step at which it ended, or ran out of time.
    async fn settle(&self, write: &Write<'_>, deadline: Instant) -> Step {
        let mut wakeups = self.state.subscribe();
        let mut workloads = Workloads::new();
        loop {
            let step = self.state.decide(|snapshot| next_step(snapshot, write, &workloads, Timestamp::now()));
            let step = step.unwrap_or(Step::Decline(Declined::StaleCache));
            if Instant::now() >= deadline {
                return step;
            }
            let progress = async {
                match &step {
                    Step::Wait => wakeups.changed().await,
                    Step::List => {
                        self.state.hurry_list(write.namespace);
                        wakeups.changed().await;
                    }
                    Step::ReadScales(controllers) => {
                        workloads.extend(self.read_scales(write.namespace, controllers, deadline).await?);
                    }
                    Step::FindDaemonSet(owner) => self.await_daemonset(write.namespace, owner, deadline).await?,
                    Step::Agree | Step::Complete { .. } | Step::Fail(..) | Step::Decline(_) => return Ok(false),
                }
                Ok(true)
            };
            match timeout_at(deadline, progress).await {
                Ok(Ok(true)) => {}
                Ok(Err(declined)) => return Step::Decline(declined),
                Ok(Ok(false)) | Err(_) => return step,
            }
        }
    }

    /// Waits for the cache to show it. A deleted one is declined at once, since each of its pods causes a call.
    async fn await_daemonset(
        &self,
        namespace: &str,
        owner: &OwnerReference,
        deadline: Instant,
    ) -> Result<(), Declined> {
        if self.fallback_pace.admits(1, deadline).await
            && let Ok(live) = self.client.get::<Partial<DaemonSet>>(Some(namespace), &owner.name).await
            && live.is_none_or(|live| live.metadata.uid != owner.uid)
        {
            return Err(Declined::OwnerWithoutScale);
        }
        self.state.until(|caches| caches.snapshot().is_some_and(|it| it.daemonset(namespace, owner).is_some())).await;
        Ok(())
    }

    async fn read_scales(
        &self,
        namespace: &str,
        controllers: &[OwnerReference],
        deadline: Instant,
    ) -> Result<Workloads, Declined> {
        if !self.fallback_pace.admits(scales::requests(controllers), deadline).await {
            return Err(Declined::UnreadableScale);
        }
        scales::read(&self.client, namespace, controllers.to_vec()).await.map_err(|error| {
            debug!(namespace, %error, "cannot read the scale of another owner");
            Declined::UnreadableScale
        })
    }
}

fn next_step(snapshot: Snapshot, write: &Write, workloads: &Workloads, now: Timestamp) -> Step {
    if !snapshot.rules().scope.contains(write.namespace) {
        return Step::Decline(Declined::NotCovered);
    }

    // Only a write that is known to be ours may wait. The nudge mends whatever that misses.
    let cached = snapshot.pdb(write.namespace, write.name).map(|pdb| (pdb, snapshot.coverage(pdb)));
    let is_covered = matches!(&cached, Some((_, Ok(coverage))) if coverage.is_served());
    let is_unlisted =
        matches!(&cached, Some((pdb, Err(Unknown::Unlisted))) if pdb.metadata.annotations.nudged_at.is_some());
    if !is_covered && !is_unlisted && !write.sent.sync_failure().is_some_and(sync_failure::names_us) {
        return Step::Decline(Declined::NotCovered);
    }

    // Having seen every version up to this one, we know of every eviction that it has ever listed.
    let Some((pdb, coverage)) = cached else { return Step::Wait };
    match compare_versions(&pdb.metadata.resource_version, write.version) {
        Some(Ordering::Equal) => {}
        Some(Ordering::Greater) => return Step::Decline(Declined::Superseded),
        Some(Ordering::Less) | None => return Step::Wait,
    }

    let coverage = match coverage {
        Ok(coverage) if is_covered => coverage,
        // The controller has seen a DaemonSet's pod that our watch, or a list, has yet to show.
        Ok(coverage) if coverage.daemonsets.is_empty() => return Step::Wait,
        Err(Unknown::Unlisted) => return Step::List,
        Ok(_) | Err(Unknown::Untracked) => return Step::Decline(Declined::NotCovered),
    };

    let step = match write.sent.sync_failure() {
        Some(_) => complete_failure(&coverage, workloads, now),
        None => correct_success(&coverage, write.sent, now),
    };
    step.unwrap_or_else(|uncounted| match uncounted {
        Uncounted::UnknownDaemonSet(owner) => Step::FindDaemonSet(owner),
        Uncounted::Unread(controllers) => Step::ReadScales(controllers),
        Uncounted::TooManyOwners(message) => Step::Fail(message, Declined::TooManyOwners),
        Uncounted::Failure(message) => Step::Fail(message, Declined::OwnerWithoutScale),
    })
}

fn complete_failure(coverage: &Coverage, workloads: &Workloads, now: Timestamp) -> Result<Step, Uncounted> {
    let count = coverage.count(workloads, Purpose::Status, now)?;
    let reason = if coverage.has_unlinked_pods() { UNLINKED_PODS } else { SCALE_UNREACHABLE };
    Ok(Step::Complete { status: complete(coverage, &count, count.numbers(), now).status, reason })
}

/// The controller has read the other workloads' scales already, and may have seen a pod fail before we have.
fn correct_success(coverage: &Coverage, sent: &PdbStatus, now: Timestamp) -> Result<Step, Uncounted> {
    let other_replicas = (sent.expected_pods - coverage.sum_of_scales()).max(0);
    let count = Count::of(coverage, coverage.cluster.reservations(), Purpose::Status, now)?;
    let count = count.with_other_replicas(other_replicas);
    let numbers = count.numbers().with_at_most_healthy(sent.current_healthy);

    let status =
        PdbStatus { disrupted_pods: sent.disrupted_pods.clone(), ..complete(coverage, &count, numbers, now).status };
    if numbers == Numbers::of(sent) && status.message().is_empty() {
        return Ok(Step::Agree);
    }
    Ok(Step::Complete { status, reason: COUNT_DIFFERS })
}

/// A PDB gets its mark in the very write that first opens it, so that no eviction passes unchecked.
fn marking(sent: &ObjectMeta) -> Vec<Operation> {
    let now = Timestamp::now().to_string();
    match &sent.annotations {
        Some(annotations) if annotations.contains_key(names::NUDGE_ANNOTATION) => Vec::new(),
        Some(_) => vec![patches::add(&["metadata", "annotations", names::NUDGE_ANNOTATION], now)],
        None => vec![patches::add(&["metadata", "annotations"], json!({names::NUDGE_ANNOTATION: now}))],
    }
}

/// Field by field, so that a field of a later Kubernetes stays.
fn completion(sent: &ObjectMeta, status: &PdbStatus) -> Vec<Operation> {
    let Value::Object(mut fields) = json!(status) else { return Vec::new() };
    // To kube-apiserver 1.30 an empty map differs from none. It would store each write, which causes another sync.
    if status.disrupted_pods.is_empty() {
        fields.insert("disruptedPods".into(), Value::Null);
    }
    let mut operations = Vec::from_iter(fields.iter().map(|(field, value)| patches::add(&["status", field], value)));
    // Managed fields are worked out before admission, and would keep a line for each pod that was ever evicted.
    for (at, entry) in sent.managed_fields.iter().flatten().enumerate() {
        let listed =
            entry.fields_v1.as_ref().and_then(|fields| fields.0.pointer("/f:status/f:disruptedPods")?.as_object());
        for key in listed.into_iter().flat_map(|listed| listed.keys()) {
            if key.strip_prefix("f:").is_some_and(|pod| !status.disrupted_pods.contains_key(pod)) {
                let at = at.to_string();
                let path = ["metadata", "managedFields", &at, "fieldsV1", "f:status", "f:disruptedPods", key];
                operations.push(patches::remove(&path));
            }
        }
    }
    operations
}

/// The controller reports whichever failure it meets first, and each change of message would cause another sync.
fn rewording(sent: &PdbStatus, message: &str) -> Response {
    match sent.conditions.iter().position(|condition| condition.type_ == DISRUPTION_ALLOWED) {
        Some(at) => Response::Patch(vec![patches::add(&["status", "conditions", &at.to_string(), "message"], message)]),
        None => Response::Admit,
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

    use super::*;
    use crate::{
        cache::fixture::Fixture,
        pdb::{coverage::Workload, rules::Rules, sync_failure::NoScale},
    };

    fn failed(message: &str) -> PdbStatus {
        failure(&Pdb::default(), message, Timestamp::now())
    }

    fn step(cluster: &Fixture, version: &str) -> Step {
        let sent = &failed("daemonsets.apps does not implement the scale subresource");
        next_step(
            cluster.snapshot(),
            &Write { namespace: "n", name: "a", version, sent },
            &Workloads::new(),
            Timestamp::now(),
        )
    }

    fn allowed(cluster: &Fixture) -> Option<i64> {
        if let Step::Complete { status, .. } = step(cluster, "5") { Some(status.disruptions_allowed) } else { None }
    }

    #[tokio::test]
    async fn a_success_is_corrected_only_where_the_scale_leaves_a_node_out() {
        let mut cluster = Fixture::new(Rules::default());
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
            let write = Write { namespace: "n", name: "a", version: "5", sent: &sent };
            match next_step(cluster.snapshot(), &write, &Workloads::new(), Timestamp::now()) {
                Step::Complete { status, .. } => Some((status.expected_pods, status.disruptions_allowed)),
                Step::Agree => None,
                other => panic!("{other:?}"),
            }
        };
        assert_eq!([corrected(&cluster, 3, 3), corrected(&cluster, 3, 2)], [None, None]);
        cluster.put_node("node-0", json!({"taints": [{"key": "busy", "effect": "NoSchedule"}]}));
        cluster.put_daemonset("a", json!({}), 2);
        assert_eq!([corrected(&cluster, 2, 3), corrected(&cluster, 2, 2)], [Some((3, 1)), Some((3, 0))]);
    }

    #[tokio::test]
    async fn it_reads_other_owners_and_asks_about_a_daemonset_that_it_lacks() {
        let mut cluster = Fixture::new(Rules::default());
        cluster.add("a", 3, 0);
        cluster.put_other_pod("a", "StatefulSet", "web");
        let Step::ReadScales(controllers) = step(&cluster, "5") else { panic!("no read") };

        let write = Write { namespace: "n", name: "a", version: "5", sent: &failed("") };
        let with = |replicas| {
            let workloads = [("web".into(), Workload { reference: controllers[0].clone(), replicas })].into();
            next_step(cluster.snapshot(), &write, &workloads, Timestamp::now())
        };
        assert!(matches!(with(Ok(2)), Step::Complete { status, .. } if status.expected_pods == 5));
        assert!(matches!(with(Err(NoScale::Gone)), Step::Fail(message, _) if message.contains("no controllers")));

        cluster.put_other_pod("a", "DaemonSet", "new");
        assert!(matches!(step(&cluster, "5"), Step::FindDaemonSet(owner) if owner.name == "new"));
    }

    #[tokio::test]
    async fn only_a_write_that_is_known_to_be_ours_waits() {
        let mut cluster = Fixture::new(Rules::default());
        cluster.add("a", 3, 0);
        cluster.add("foreign", 0, 0);
        let waits = |name, failure| {
            let write = Write { namespace: "n", name, version: "6", sent: &failed(failure) };
            matches!(next_step(cluster.snapshot(), &write, &Workloads::new(), Timestamp::now()), Step::Wait)
        };
        let unnamed = "Internal error occurred: the spec replicas field does not exist";
        assert_eq!(["a", "foreign", "unknown"].map(|name| waits(name, unnamed)), [true, false, false]);
        assert!(waits("unknown", "daemonsets.apps does not implement the scale subresource"));
    }

    #[tokio::test]
    async fn it_needs_the_very_version_and_counts_an_eviction_that_is_no_longer_listed() {
        let mut cluster = Fixture::new(Rules::default());
        cluster.add("a", 3, 0);
        assert!(matches!(step(&cluster, "10"), Step::Wait));
        assert!(matches!(step(&cluster, "4"), Step::Decline(Declined::Superseded)));
        cluster.set_status("a", json!({"disruptedPods": {"a-0": Time(Timestamp::now())}}));
        cluster.set_status("a", json!({}));
        assert_eq!(allowed(&cluster), Some(0));
    }
}

//! Completes the status that the disruption controller writes when it fails on a DaemonSet's scale.
//!
//! The controller stays the only writer. Its write says which version of the PDB it is about, and everything else
//! comes from our own caches.

use std::{collections::HashMap, time::Duration};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::ObjectMeta, jiff::Timestamp};
use kube::core::NotUsed;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};
use tracing::debug;

use super::{Admission, Response, Review};
use crate::{
    client::scales::{self, Workload},
    domain::sync_failure::blames_another_owner,
    metrics::METRICS,
    model::{DISRUPTION_ALLOWED, DaemonSet, OwnerReference, Partial, PdbStatus},
    state::{Selection, Snapshot},
};

/// The call holds the controller's only worker, so we wait no longer than this for our watches to catch up with it.
const PATIENCE: Duration = Duration::from_secs(1);

/// Why a write stays a failure.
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
}

#[derive(Debug)]
enum Step {
    Complete {
        status: PdbStatus,
        reason: &'static str,
    },
    /// The sync fails with us too, and with this message.
    Fail(String),
    ReadScales(Vec<OwnerReference>),
    /// The cache lacks it, so it is either deleted or brand new.
    FindDaemonSet(OwnerReference),
    /// For the caches to change, until this moment.
    Wait(Instant),
    Decline(Declined),
}

/// The controller's write.
struct Write<'a> {
    namespace: &'a str,
    name: &'a str,
    version: &'a str,
    failure: &'a str,
    arrived: Instant,
}

impl Declined {
    const ALL: [Self; 6] = [
        Self::NotCovered,
        Self::StaleCache,
        Self::Behind,
        Self::Superseded,
        Self::OwnerWithoutScale,
        Self::UnreadableScale,
    ];

    fn label(self) -> [(&'static str, &'static str); 1] {
        let reason = match self {
            Self::NotCovered => "not_covered",
            Self::StaleCache => "stale_cache",
            Self::Behind => "behind",
            Self::Superseded => "superseded",
            Self::OwnerWithoutScale => "owner_without_scale",
            Self::UnreadableScale => "unreadable_scale",
        };
        [("reason", reason)]
    }
}

const UNLINKED_PODS: &str = "unlinked_pods";
const SCALE_UNREACHABLE: &str = "scale_unreachable";

/// A series that first appears at 1 shows no increase to Prometheus.
pub(super) fn register_metrics() {
    for reason in [UNLINKED_PODS, SCALE_UNREACHABLE] {
        METRICS.fallback_completed.get_or_create(&[("reason", reason)]).inc_by(0);
    }
    for reason in Declined::ALL {
        METRICS.fallback_declined.get_or_create(&reason.label()).inc_by(0);
    }
}

impl Admission {
    pub(super) async fn complete(&self, review: Review<NotUsed, PdbStatus>) -> Response {
        let (Some(namespace), Some(new)) = (&review.namespace, &review.object) else { return Response::Admit };
        // The Eviction API writes the status too, and never with this reason.
        let Some(sent) = new.status.as_ref().filter(|status| status.disruptions_allowed == 0) else {
            return Response::Admit;
        };
        let (Some(failure), Some(version)) = (sent.sync_failure(), &new.metadata.resource_version) else {
            return Response::Admit;
        };
        let write = Write { namespace, name: &review.name, version, failure, arrived: Instant::now() };
        let (response, declined) = match self.settle(&write).await {
            Step::Complete { status, reason } => {
                METRICS.fallback_completed.get_or_create(&[("reason", reason)]).inc();
                return Response::Patch(completion(&new.metadata, &status));
            }
            Step::Fail(message) => (rewording(sent, &message), Declined::OwnerWithoutScale),
            Step::ReadScales(_) => (Response::Admit, Declined::UnreadableScale),
            Step::FindDaemonSet(_) | Step::Wait(_) => (Response::Admit, Declined::Behind),
            Step::Decline(declined) => (Response::Admit, declined),
        };
        debug!(namespace, name = write.name, reason = ?declined, "a PDB's status stays a failure");
        METRICS.fallback_declined.get_or_create(&declined.label()).inc();
        response
    }

    /// Returns the step at which it ended, or ran out of time.
    async fn settle(&self, write: &Write<'_>) -> Step {
        let mut wakeups = self.state.subscribe();
        let mut workloads = HashMap::new();
        let deadline = write.arrived + PATIENCE;
        loop {
            let step = self.state.decide(|snapshot| next_step(snapshot, write, &workloads, Timestamp::now()));
            let step = step.unwrap_or(Step::Decline(Declined::StaleCache));
            let has_news = match &step {
                Step::Wait(until) => timeout_at(*until, wakeups.changed()).await.is_ok(),
                Step::ReadScales(controllers) => {
                    let read = timeout_at(deadline, self.read_scales(write.namespace, controllers.clone()));
                    read.await.ok().flatten().map(|found| workloads.extend(found)).is_some()
                }
                Step::FindDaemonSet(owner) => {
                    match timeout_at(deadline, self.await_daemonset(write.namespace, owner)).await {
                        Ok(None) => return Step::Decline(Declined::OwnerWithoutScale),
                        found => found.is_ok(),
                    }
                }
                _ => false,
            };
            if !has_news {
                return step;
            }
        }
    }

    /// Waits for the cache to show it. `None` at once if it is deleted, since each of its pods then causes a call.
    async fn await_daemonset(&self, namespace: &str, owner: &OwnerReference) -> Option<()> {
        if self.fallback_pace.admits(1).await
            && let Ok(live) = self.client.get::<Partial<DaemonSet>>(Some(namespace), &owner.name).await
        {
            live.filter(|live| live.metadata.uid == owner.uid)?;
        }
        self.state.until(|caches| caches.snapshot().is_some_and(|it| it.daemonset(namespace, owner).is_some())).await;
        Some(())
    }

    async fn read_scales(
        &self,
        namespace: &str,
        controllers: Vec<OwnerReference>,
    ) -> Option<HashMap<String, Workload>> {
        if !self.fallback_pace.admits(controllers.len()).await {
            return None;
        }
        let read = scales::read(&self.client, namespace, controllers).await;
        read.inspect_err(|error| debug!(namespace, %error, "cannot read the scale of another owner")).ok()
    }
}

fn next_step(snapshot: Snapshot, write: &Write, workloads: &HashMap<String, Workload>, now: Timestamp) -> Step {
    if !snapshot.rules().has_fallback() || !snapshot.rules().scope.contains(write.namespace) {
        return Step::Decline(Declined::NotCovered);
    }
    // Having seen every version up to this one, we know of every eviction that it has ever listed.
    let Some(pdb) = snapshot.pdbs().get(write.namespace, write.name) else {
        return Step::Wait(write.arrived + PATIENCE);
    };
    if pdb.metadata.resource_version != write.version {
        let number = |version: &str| version.parse::<u64>().ok();
        let is_superseded = number(&pdb.metadata.resource_version) > number(write.version);
        return if is_superseded { Step::Decline(Declined::Superseded) } else { Step::Wait(write.arrived + PATIENCE) };
    }
    let wait_unless_theirs = |since: Instant| {
        if blames_another_owner(write.failure) {
            Step::Decline(Declined::NotCovered)
        } else {
            Step::Wait(write.arrived.min(since) + PATIENCE)
        }
    };
    let coverage = match snapshot.pods().selection(write.namespace, write.name) {
        Selection::Untracked => return Step::Decline(Declined::NotCovered),
        Selection::Listing { since } => return wait_unless_theirs(since),
        Selection::Known(groups) => snapshot.coverage(pdb, groups),
    };
    if coverage.daemonsets.is_empty() {
        return wait_unless_theirs(write.arrived);
    }
    if !coverage.has_fallback() {
        return Step::Decline(Declined::NotCovered);
    }
    let mut expected_pods = match coverage.replicas() {
        Ok(replicas) => replicas,
        Err(unknown) => return Step::FindDaemonSet(unknown.clone()),
    };
    let others = coverage.other_controllers();
    let unread = others.iter().filter(|(controller, _)| !workloads.contains_key(&controller.uid));
    let unread: Vec<_> = unread.map(|(controller, _)| (*controller).clone()).collect();
    if !unread.is_empty() {
        return Step::ReadScales(unread);
    }
    let mut scales = HashMap::new();
    for (controller, pod) in others {
        let Some(workload) = workloads.get(&controller.uid) else { continue };
        match &workload.replicas {
            Ok(replicas) => scales.insert(&workload.reference.uid, i64::from(*replicas)),
            Err(cause) => return Step::Fail(cause.message(controller, pod)),
        };
    }
    expected_pods += scales.values().sum::<i64>();
    let reason = if coverage.has_unlinked_pods() { UNLINKED_PODS } else { SCALE_UNREACHABLE };
    Step::Complete { status: coverage.status(expected_pods, now).status, reason }
}

/// Field by field, so that a field of a later Kubernetes stays.
fn completion(sent: &ObjectMeta, status: &PdbStatus) -> Vec<Value> {
    let Value::Object(mut fields) = json!(status) else { return Vec::new() };
    // To kube-apiserver 1.30 an empty map differs from none. It would store each write, which causes another sync.
    if status.disrupted_pods.is_empty() {
        fields.insert("disruptedPods".into(), Value::Null);
    }
    let set = |(field, value)| json!({"op": "add", "path": format!("/status/{field}"), "value": value});
    let mut operations: Vec<Value> = fields.into_iter().map(set).collect();
    // Managed fields are worked out before admission, and would keep a line for each pod that was ever evicted.
    for (at, entry) in sent.managed_fields.iter().flatten().enumerate() {
        const LISTED: &str = "/f:status/f:disruptedPods";
        let Some(listed) = entry.fields_v1.as_ref().and_then(|fields| fields.0.pointer(LISTED)?.as_object()) else {
            continue;
        };
        for pod in listed.keys().filter_map(|key| key.strip_prefix("f:")) {
            if !status.disrupted_pods.contains_key(pod) {
                let pod = pod.replace('~', "~0").replace('/', "~1");
                let path = format!("/metadata/managedFields/{at}/fieldsV1{LISTED}/f:{pod}");
                operations.push(json!({"op": "remove", "path": path}));
            }
        }
    }
    operations
}

/// The controller reports whichever failure it meets first, and each change of message would cause another sync.
fn rewording(sent: &PdbStatus, message: &str) -> Response {
    match sent.conditions.iter().position(|condition| condition.type_ == DISRUPTION_ALLOWED) {
        Some(at) => Response::Patch(vec![
            json!({"op": "add", "path": format!("/status/conditions/{at}/message"), "value": message}),
        ]),
        None => Response::Admit,
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

    use super::*;
    use crate::{
        domain::rules::{Fallback, Mode, Rules},
        state::fixture::Fixture,
    };

    fn step(cluster: &Fixture, version: &str) -> Step {
        let failure = "daemonsets.apps does not implement the scale subresource";
        next_step(
            cluster.snapshot(),
            &Write { namespace: "n", name: "a", version, failure, arrived: Instant::now() },
            &HashMap::new(),
            Timestamp::now(),
        )
    }

    fn allowed(cluster: &Fixture) -> Option<i64> {
        if let Step::Complete { status, .. } = step(cluster, "5") { Some(status.disruptions_allowed) } else { None }
    }

    #[tokio::test]
    async fn it_completes_only_what_the_flags_cover() {
        for (link, fallback, expected) in [
            (Mode::All, Fallback::Off, None),
            (Mode::All, Fallback::Linked, Some(1)),
            (Mode::OptIn, Fallback::Linked, None),
            (Mode::Off, Fallback::Linked, None),
            (Mode::Off, Fallback::All, Some(1)),
        ] {
            let mut cluster = Fixture::new(Rules { link, fallback, ..Rules::default() });
            cluster.add("a", 3, 0);
            assert_eq!(allowed(&cluster), expected, "{link} {fallback}");
        }
    }

    #[tokio::test]
    async fn it_needs_the_very_version_and_counts_an_eviction_that_is_no_longer_listed() {
        let mut cluster = Fixture::new(Rules { fallback: Fallback::Linked, ..Rules::default() });
        cluster.add("a", 3, 0);
        assert!(matches!(step(&cluster, "10"), Step::Wait(_)));
        assert!(matches!(step(&cluster, "4"), Step::Decline(Declined::Superseded)));
        cluster.set_status("a", json!({"disruptedPods": {"a-0": Time(Timestamp::now())}}));
        cluster.set_status("a", json!({}));
        assert_eq!(allowed(&cluster), Some(0));
    }
}

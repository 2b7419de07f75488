//! The guard pod goes last. A node that held a place while one of its pods waited for another PDB could deadlock with
//! the node that has used up that PDB.
//!
//! But a drain can leave a pod out, and nothing says so. So a pod is waited for at length only where that deadlock
//! could come about.

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use crate::{
    collections::HashMap,
    k8s::objects::{Node, Pdb, Pod, Taint},
    names,
    pdb::{
        coverage::Cluster,
        eviction_api::{self, Answer},
        owner_references, placement,
    },
};

/// A pod that is still there after this time is one that the drainer skips, or evicts only after the guard pod.
const PATIENCE: SignedDuration = SignedDuration::from_secs(10);
/// For a pod that was down to come up again, so that its PDB lets the next one go.
const TIME_TO_RECOVER: SignedDuration = SignedDuration::from_mins(5);
/// Longer than the pause between a drainer's attempts.
const MEMORY: SignedDuration = SignedDuration::from_mins(15);

/// A pod under a PDB that a drain has yet to evict.
pub struct Remaining<'a> {
    pub pod: &'a Pod,
    answer: Answer,
    is_pdb_used_up: bool,
    /// Its PDB's last transition. While that stays the same, so has the answer.
    transition: Option<Timestamp>,
}

pub fn wait_in_words(node: &str, pod: &str) -> String {
    format!(
        "Node {node} must wait until {pod}, which has a disruption budget of its own, has been evicted from it"
    )
}

impl Remaining<'_> {
    pub fn message(&self, node: &str) -> String {
        format!(
            "{}: {}.",
            wait_in_words(node, &self.pod.metadata.key()),
            self.answer.reason
        )
    }

    /// Whether its node waits for it longer than a moment.
    pub fn is_awaited_at_length(&self, view: &dyn Cluster, node: &Node) -> bool {
        self.patience(view, node) > PATIENCE
    }

    fn patience(&self, view: &dyn Cluster, node: &Node) -> SignedDuration {
        // Nothing evicts the pods of a node that asks for its turn while it is in service.
        let least = if node.is_in_service() {
            SignedDuration::ZERO
        } else {
            PATIENCE
        };
        if !self.is_pdb_used_up {
            return least;
        }
        let stored = view.reservations();
        let all = view.nodes().into_iter().flat_map(|nodes| nodes.values());
        let others = all.filter(|other| other.metadata.uid != node.metadata.uid);
        let stuck = pods_under_used_up_pdbs(view);
        let stuck_on = |node: &Node| stuck.get(node.metadata.name.as_str()).copied();
        let patience_with = |other: &Node| {
            let is_drained = stored
                .wait_of(other)
                .is_some_and(|wait| !wait.is_in_service);
            if is_drained && stuck_on(other) < stuck_on(node) {
                SignedDuration::MAX
            } else if node.is_in_service() {
                least
            } else if stored.of(other).is_some() {
                SignedDuration::MAX
            } else if !other.is_in_service() && view.has_guard_pod(&other.metadata.name) {
                TIME_TO_RECOVER
            } else {
                least
            }
        };
        others
            .map(|other| patience_with(other))
            .max()
            .unwrap_or(least)
    }
}

/// Whether it allows nothing now, and would if all its pods were up.
fn is_used_up(pdb: &Pdb) -> bool {
    pdb.status.disruptions_allowed == 0 && pdb.status.desired_healthy < pdb.status.expected_pods
}

/// By node.
fn pods_under_used_up_pdbs(view: &dyn Cluster) -> HashMap<&str, usize> {
    let pdbs = view.pdbs(None).filter(|pdb| is_used_up(pdb));
    let groups = pdbs.filter_map(|pdb| view.pods_selected_by(pdb)).flatten();
    let pods = groups
        .filter(|group| group.daemonset().is_none())
        .flat_map(|group| group.pods().values());
    let mut counts = HashMap::default();
    for node in pods
        .filter(|pod| pod.is_bound && !pod.is_terminating)
        .filter_map(|pod| pod.node.as_deref())
    {
        *counts.entry(node).or_default() += 1;
    }
    counts
}

/// `pods` are those on the node.
pub fn remaining<'a, 'b>(
    node: &Node,
    pods: &'a [Pod],
    pdbs_of: impl Fn(&Pod) -> Vec<&'b Pdb>,
) -> Vec<Remaining<'a>> {
    let is_evicted_by_drains = |pod: &&Pod| {
        let karpenter_skips_it = node.is_tainted_by_karpenter()
            && placement::tolerates(&pod.spec, &Taint::of_karpenter());
        owner_references::daemonset(&pod.metadata.owner_references).is_none()
            && !pod.is_static()
            && !pod.name().starts_with(names::GUARD)
            && !karpenter_skips_it
    };
    let mut remaining = Vec::new();
    for pod in pods.iter().filter(is_evicted_by_drains) {
        let pdbs = pdbs_of(pod);
        if !pdbs.is_empty() && !pod.is_terminating() && !pod.is_finished() && !node.is_dead() {
            let answer = eviction_api::answer(pod, &pdbs, None);
            remaining.push(Remaining {
                pod,
                is_pdb_used_up: !answer.allowed && matches!(pdbs[..], [pdb] if is_used_up(pdb)),
                answer,
                transition: pdbs.first().and_then(|pdb| pdb.status.last_transition()),
            });
        }
    }
    remaining
}

/// The pods that drains have been made to wait for, by uid.
#[derive(Default)]
pub struct Awaited(HashMap<String, Seen>);

struct Seen {
    first: Timestamp,
    last: Timestamp,
    transition: Option<Timestamp>,
}

impl Awaited {
    /// Notes what is seen now, and returns a pod that the node must still wait for. A node that came back at
    /// `last_release` may have let a used-up PDB begin to recover.
    pub fn first<'a>(
        &mut self,
        remaining: Vec<Remaining<'a>>,
        view: &dyn Cluster,
        node: &Node,
        last_release: Option<Timestamp>,
        now: Timestamp,
    ) -> Option<Remaining<'a>> {
        self.0
            .retain(|_, seen| now.duration_since(seen.last) < MEMORY);
        let mut waited = Vec::new();
        for pod in remaining {
            let uid = &pod.pod.metadata.uid;
            let earlier = self
                .0
                .get(uid)
                .filter(|seen| seen.transition == pod.transition);
            let first = earlier.map_or(now, |seen| seen.first);
            self.0.insert(
                uid.clone(),
                Seen {
                    first,
                    last: now,
                    transition: pod.transition,
                },
            );
            let since = last_release
                .filter(|_| pod.is_pdb_used_up)
                .map_or(first, |release| release.max(first));
            waited.push((now.duration_since(since), pod));
        }
        let mut pods = waited.into_iter();
        Some(
            pods.find(|(waited, pod)| *waited < pod.patience(view, node))?
                .1,
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        cache::fixture::Fixture,
        pdb::reservations::{Reservations, Wait},
    };

    /// The second in which "node-0" stops waiting for its pod, whose PDB allows nothing and wants that many of two.
    fn end_of_wait(desired: i64, prepare: impl Fn(&mut Fixture)) -> Option<i64> {
        let mut cluster = Fixture::guarded(2, None);
        cluster.add("db", 0, 0);
        cluster.set_status("db", json!({"expectedPods": 2, "desiredHealthy": desired}));
        let bare = json!({"metadata": {"ownerReferences": []}, "spec": {"nodeName": "node-0"}});
        cluster.put_custom_pod("db", "db-0", bare.clone());
        cluster.put_guard_pod("node-1", "Running");
        cluster.cordon("node-0", true);
        prepare(&mut cluster);
        let (snapshot, pods) = (cluster.snapshot(), [Fixture::pod("db", "db-0", bare)]);
        let (node, mut awaited) = (snapshot.node("node-0").unwrap(), Awaited::default());
        (0..1000).step_by(5).find(|second| {
            let remaining = remaining(node, &pods, |pod| snapshot.pdbs_of(pod).collect());
            awaited
                .first(
                    remaining,
                    &snapshot,
                    node,
                    None,
                    Timestamp::from_second(*second).unwrap(),
                )
                .is_none()
        })
    }

    #[tokio::test]
    async fn a_pod_is_waited_for_at_length_only_while_another_node_may_hold_its_pdb() {
        let cordon = |cluster: &mut Fixture| cluster.cordon("node-1", true);
        let reserve = |cluster: &mut Fixture| cluster.reserve(&["node-1"]);
        let wait = |cluster: &mut Fixture| {
            let wait = json!({"since": Timestamp::UNIX_EPOCH, "askedAt": Timestamp::UNIX_EPOCH, "pdb": "n/a", "isForTurn": false});
            let waits = [(
                "node-1".into(),
                serde_json::from_value::<Wait>(wait).unwrap(),
            )]
            .into();
            cluster.store(&Reservations {
                waits,
                ..Reservations::default()
            });
        };
        let ends = |desired| {
            [
                end_of_wait(desired, |_| ()),
                end_of_wait(desired, cordon),
                end_of_wait(desired, reserve),
                end_of_wait(desired, wait),
            ]
        };
        assert_eq!(ends(1), [Some(10), Some(300), None, None]);
        assert_eq!(ends(2), [Some(10); 4]);

        let others: [&dyn Fn(&mut Fixture); 3] = [&cordon, &reserve, &wait];
        let in_service = others.map(|prepare| {
            end_of_wait(1, |cluster| {
                cluster.cordon("node-0", false);
                prepare(cluster);
            })
        });
        assert_eq!(in_service, [Some(0), Some(0), None]);
    }
}

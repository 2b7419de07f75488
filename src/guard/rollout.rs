//! Makes a DaemonSet's rollout wait while a reserved node has used up the room, by refusing its deletion of a pod.
//!
//! Without a reservation a PDB never holds a rollout. Each deletion still takes its place, so that no drain takes it too.

use std::time::Duration;

use serde::Deserialize;
use tokio::time::{Instant, timeout_at};

use crate::{
    cache::{ReservationStore, Snapshot, State},
    k8s::{client::Rewrite, objects::Pod},
    pdb::{
        count::{Cause, Count, Replica},
        coverage::{Cluster, Coverage},
        owner_references, placement,
        reservations::Reservations,
        room::Room,
    },
    runtime::admission::{Response, Webhook},
    timings::ROLLOUT_DEADLINE,
};

/// It gives up on the reservations this long before its deadline, to answer from the cache.
const TIME_TO_ANSWER: Duration = Duration::from_millis(250);

pub struct RolloutWebhook {
    state: State,
    store: ReservationStore,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Deletion {
    #[serde(default)]
    dry_run: bool,
    old_object: Pod,
}

#[derive(Debug, PartialEq)]
enum Decision {
    /// It is no guarded pod, or no longer belongs on its node.
    Pass,
    TakePlace {
        is_beside_a_drain: bool,
    },
    Wait(String),
}

impl Webhook for RolloutWebhook {
    type Request = Deletion;

    const TIME_LIMIT: Duration = ROLLOUT_DEADLINE;

    async fn review(&self, deletion: Deletion, deadline: Instant) -> Response {
        let pod = &deletion.old_object;
        let is_beside_a_drain = match self
            .state
            .decide(|snapshot| decide(snapshot, pod, snapshot.reservations()))
        {
            Some(Decision::Wait(message)) => return Response::TryLater(message),
            Some(Decision::TakePlace { is_beside_a_drain }) if !deletion.dry_run => {
                is_beside_a_drain
            }
            _ => return Response::Admit,
        };
        let deadline = deadline - TIME_TO_ANSWER;
        let outcome = timeout_at(deadline, self.take_place(pod, deadline)).await;
        match outcome.unwrap_or_else(|_| Err("it ran out of time".into())) {
            Ok(response) => response,
            Err(cause) if is_beside_a_drain => Response::TryLater(format!(
                "A node is being drained, and daemonset-scale cannot count this pod's disruption \
                 budget, because {cause}."
            )),
            Err(_) => Response::Admit,
        }
    }
}

impl RolloutWebhook {
    pub fn new(state: &State, store: &ReservationStore) -> Self {
        Self {
            state: state.clone(),
            store: store.clone(),
        }
    }

    async fn take_place(&self, pod: &Pod, deadline: Instant) -> Result<Response, String> {
        loop {
            let mut draft = self.store.open(deadline).await?;
            let decision = self
                .state
                .decide(|snapshot| decide(snapshot, pod, &draft.reservations));
            match decision.ok_or("its cache is stale")? {
                Decision::Pass => return Ok(Response::Admit),
                Decision::Wait(message) => return Ok(Response::TryLater(message)),
                Decision::TakePlace { .. } => {}
            }
            draft
                .reservations
                .let_go(&pod.metadata.namespace, pod.name(), self.state.now())?;
            if draft.commit().await? == Rewrite::Done {
                return Ok(Response::Admit);
            }
        }
    }
}

fn decide(snapshot: Snapshot, pod: &Pod, reservations: &Reservations) -> Decision {
    let owner = owner_references::daemonset(&pod.metadata.owner_references);
    let daemonset = owner.and_then(|owner| snapshot.daemonset(&pod.metadata.namespace, owner));
    let node = pod.spec.node().and_then(|node| snapshot.node(node));
    let (Some(daemonset), Some(node)) = (daemonset, node) else {
        return Decision::Pass;
    };
    if daemonset.metadata.deletion_timestamp.is_some()
        || !placement::may_stay(daemonset.pod_spec(), node)
    {
        return Decision::Pass;
    }

    let mut decision = Decision::Pass;
    let mut is_beside_a_drain = false;
    let coverages = snapshot
        .pdbs_of(pod)
        .filter_map(|pdb| snapshot.coverage(pdb).ok());
    for coverage in coverages.filter(Coverage::is_guarded) {
        let Some(count) = coverage.estimate(reservations, snapshot.now()) else {
            continue;
        };
        let reserved = count.reserved_nodes();
        if !reserved.is_empty() && !reserved.contains(&node.metadata.name.as_str()) {
            is_beside_a_drain = true;
            if let Some(cause) = shortage(&count, pod) {
                let pdb = coverage.pdb.metadata.key();
                return Decision::Wait(format!(
                    "The rollout must wait for PodDisruptionBudget {pdb}. {cause}"
                ));
            }
        }
        decision = Decision::TakePlace { is_beside_a_drain };
    }
    decision
}

/// In words. `None` also if the deletion changes nothing for the pod's node.
fn shortage(count: &Count, pod: &Pod) -> Option<String> {
    let node = pod.spec.node();
    let owner = owner_references::daemonset(&pod.metadata.owner_references).map(|owner| &owner.uid);
    let is_another_of_its_node = |replica: &Replica| {
        replica.node() == node
            && replica.name != pod.name()
            && replica.group.daemonset().map(|owner| &owner.uid) == owner
    };
    let is_warming = count
        .gaps
        .iter()
        .any(|gap| matches!(gap.cause, Cause::Warming(replica) if replica.name == pod.name()));
    if is_warming
        || count
            .up
            .iter()
            .chain(&count.second_pods)
            .any(is_another_of_its_node)
    {
        return None;
    }
    let cost = count
        .up
        .iter()
        .any(|replica| replica.name == pod.name())
        .into();
    let room = Room::of(count);
    room.shortage(node, cost)
        .map(|shortage| room.in_words(&shortage, cost))
}

#[test]
fn only_a_reservation_holds_a_rollout_and_never_of_a_pod_that_is_spare_or_unwanted() {
    use serde_json::json;

    use crate::cache::fixture::Fixture;

    let mut cluster = Fixture::guarded(4, None);
    let waits = |cluster: &Fixture, at: usize| {
        let pod = Fixture::pod(
            "a",
            &format!("a-{at}"),
            json!({"spec": {"nodeName": format!("node-{at}")}}),
        );
        let snapshot = cluster.snapshot();
        matches!(
            decide(snapshot, &pod, snapshot.reservations()),
            Decision::Wait(_)
        )
    };
    cluster.put_pod("a", 0, false, false);
    assert!(!waits(&cluster, 1));
    cluster.put_pod("a", 0, false, true);
    cluster.reserve(&["node-0"]);
    assert_eq!(
        [0, 1, 2, 3].map(|at| waits(&cluster, at)),
        [false, true, true, true]
    );

    let surge = json!({"spec": {"nodeName": "node-1"}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    cluster.put_custom_pod("a", "a-new", surge);
    cluster.put_node(
        "node-2",
        json!({"taints": [{"key": "k", "effect": "NoExecute"}]}),
    );
    cluster.put_node(
        "node-3",
        json!({"taints": [{"key": "k", "effect": "NoSchedule"}]}),
    );
    assert_eq!(
        [1, 2, 3].map(|at| waits(&cluster, at)),
        [false, false, true]
    );
}

//! Closes the gaps that cannot wait for a leader, so every replica runs it: a node that has just lost its guard pod or
//! is on its way out without one, a node that is deleted with no drain, and a ConfigMap that has lost the reservations.

use std::time::Duration;

use k8s_openapi::jiff::SignedDuration;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::{
    new_pod::{Form, NewPod},
    nodes, writes,
};
use crate::{
    cache::{ReservationStore, Revisions, Snapshot, State, barrier::Barrier, guard_pods::Slot},
    k8s::{
        client::{ApiError, Client},
        objects::{Node, Partial},
    },
    pdb::{coverage::Cluster, lost, reservations::Reservations, stored::Claim},
    runtime::{
        driver::{Planner, Round},
        events::Event,
        scheduler::{Outcome, Policy, Scheduler, Turn},
    },
    timings::GUARD_DEADLINE,
};

const POLICY: Policy = Policy {
    first_wait: Duration::from_millis(500),
    growth: 2.0,
    longest_wait: Duration::from_secs(30),
    in_flight: 10,
    in_flight_per_namespace: 10,
};
/// Every replica sees a loss at the same moment, and mostly only one of them should make the pod.
const SPREAD: Duration = Duration::from_millis(200);
/// By then there is a leader again.
const JUST_NOW: SignedDuration = SignedDuration::from_secs(30);

pub struct Mender {
    barrier: Barrier,
    store: ReservationStore,
    /// By the node's name, or `None` for the ConfigMap.
    scheduler: Scheduler<Option<String>>,
}

pub enum Job {
    Hold(Box<Hold>),
    Recover(Barrier, ReservationStore),
    /// With each lost node's name and uid.
    Record(ReservationStore, Vec<(String, String)>),
}

/// The pods that one node gets.
pub struct Hold {
    node: String,
    /// It needs neither the scheduler nor room.
    spare: Option<NewPod>,
    /// For autoscalers, which ignore the spare.
    main: Option<NewPod>,
    is_being_removed: bool,
}

impl Mender {
    pub fn new(barrier: &Barrier, store: &ReservationStore) -> Self {
        Self {
            barrier: barrier.clone(),
            store: store.clone(),
            scheduler: Scheduler::new(POLICY),
        }
    }
}

impl Planner for Mender {
    type Job = Job;
    type Done = ();

    const TICK: Duration = Duration::from_millis(100);

    fn revision(revisions: Revisions) -> u64 {
        revisions.guard
    }

    fn plan(&mut self, snapshot: Snapshot, now: Instant) -> Round<Job> {
        let mut round = Round::default();
        let mut jobs = Vec::new();
        let is_lost = snapshot.guard_config_map().is_none() || snapshot.has_lost_reservations();
        if is_lost && snapshot.has_reservations() && snapshot.is_registered() {
            jobs.push(Job::Recover(self.barrier.clone(), self.store.clone()));
        } else if !snapshot.lost_nodes().is_empty() {
            let guarded = snapshot.guarded();
            let lost = nodes::lost(&guarded, snapshot.reservations()).into_iter();
            let lost = Vec::from_iter(lost.map(|node| (node.name.clone(), node.uid.clone())));
            jobs.extend((!lost.is_empty()).then(|| Job::Record(self.store.clone(), lost)));
        }
        let is_urgent = |node: &&Node| !node.is_in_service() || has_just_lost_one(snapshot, node);
        let all = snapshot
            .nodes()
            .into_iter()
            .flat_map(|nodes| nodes.values().map(AsRef::as_ref));
        jobs.extend(
            holds(snapshot, all.filter(is_urgent))
                .into_iter()
                .map(|hold| Job::Hold(hold.into())),
        );

        for job in jobs {
            match self.scheduler.try_to_start(job.key(), "", now) {
                Turn::Now => round.jobs.push(job),
                later => round.wait_for(later),
            }
        }
        self.scheduler.forget_the_past(now);
        round
    }

    async fn send(client: &Client, job: &Job) -> Result<(), ApiError> {
        match job {
            Job::Hold(hold) => {
                sleep(SPREAD.mul_f32(fastrand::f32())).await;
                hold.send(client).await
            }
            Job::Record(store, lost) => record(client, store, lost).await,
            Job::Recover(barrier, store) => {
                let recover = async {
                    barrier.pass().await.map_err(|unproven| unproven.cause)?;
                    store.recover().await
                };
                recover
                    .await
                    .map_err(|cause| ApiError::without_answer(&cause))
            }
        }
    }

    fn record(&mut self, job: Job, result: Result<(), ApiError>, now: Instant) -> Option<Event> {
        let (outcome, pause) = match result {
            Ok(()) => (Outcome::Void, None),
            Err(error) => {
                warn!(node = job.key(), %error, "cannot mend the drain guard now");
                (Outcome::Failure, error.retry_after)
            }
        };
        self.scheduler.finish(&job.key(), outcome, pause, now);
        None
    }
}

/// Returns when a drain that lists the node's pods will find a guard pod there, if the node needs one.
pub async fn hold_before_cordon(client: &Client, state: &State, barrier: &Barrier, node: &str) {
    let is_guarded = |snapshot: Snapshot| {
        snapshot.node(node).is_some_and(|node| {
            snapshot
                .guarded()
                .iter()
                .any(|coverage| coverage.concerns(node))
        })
    };
    if state.decide(|snapshot| snapshot.has_guard_pod(node) || is_guarded(snapshot)) != Some(true) {
        return;
    }
    // Its guard pod may have gone a moment ago. Without the proof, the cache is still the best guess.
    let _ = barrier.pass().await;
    let hold = state.decide(|snapshot| holds(snapshot, snapshot.node(node).into_iter()).pop());
    if let Some(hold) = hold.flatten()
        && let Err(error) = hold.send(client).await
    {
        warn!(node, %error, "a node is cordoned without a guard pod");
    }
}

async fn record(
    client: &Client,
    store: &ReservationStore,
    lost: &[(String, String)],
) -> Result<(), ApiError> {
    // A node that only the cache lacks would go without waiting if it had a reservation.
    let mut uids = Vec::new();
    for (name, uid) in lost {
        let node = client.get::<Partial<Node>>(None, name).await?;
        uids.extend(
            node.is_none_or(|node| node.metadata.uid != *uid)
                .then(|| uid.clone()),
        );
    }
    let add = |snapshot: Snapshot, stored: &Reservations| {
        (
            Some((
                lost::record(&snapshot.guarded(), &uids, stored, snapshot.now()),
                Claim::WayPast,
            )),
            (),
        )
    };
    let stored = store.transact(Instant::now() + GUARD_DEADLINE, add).await;
    stored.map_err(|cause| ApiError::without_answer(&cause))
}

fn has_just_lost_one(snapshot: Snapshot, node: &Node) -> bool {
    snapshot
        .last_loss_of_a_guard_pod(node)
        .is_some_and(|at| snapshot.now().duration_since(at) < JUST_NOW)
}

/// For those of the nodes that need it.
fn holds<'a>(snapshot: Snapshot<'a>, candidates: impl Iterator<Item = &'a Node>) -> Vec<Hold> {
    let lacks_one = |node: &&Node| {
        let name = &node.metadata.name;
        let is_held = snapshot.has_live_guard_pod(name)
            || snapshot.has_guard_pod(name) && !node.is_being_removed();
        !is_held && nodes::may_get_a_guard_pod(snapshot, node)
    };
    let mut lacking = Vec::from_iter(candidates.filter(lacks_one));
    // An uninstall collects the guard pods with their owner.
    if lacking.is_empty() || !snapshot.is_registered() {
        return Vec::new();
    }
    let guarded = snapshot.guarded();
    let to_guard = nodes::to_guard(&guarded);
    lacking.retain(|node| {
        let had_one =
            snapshot.has_guard_pod(&node.metadata.name) || has_just_lost_one(snapshot, node);
        to_guard.contains(node.metadata.name.as_str())
            || had_one && nodes::keeps_its_guard_pods(snapshot, &guarded, node)
    });
    let hold = |node: &Node| Hold {
        node: node.metadata.name.clone(),
        spare: (!snapshot.has_guard_pod(&node.metadata.name))
            .then(|| NewPod::on(node, Slot::Spare, Form::Finished, snapshot)),
        main: (node.is_being_removed() || node.is_an_autoscalers() && !node.is_windows())
            .then(|| NewPod::on(node, Slot::Main, Form::Running, snapshot)),
        is_being_removed: node.is_being_removed(),
    };
    lacking.into_iter().map(hold).collect()
}

impl Job {
    fn key(&self) -> Option<String> {
        match self {
            Self::Hold(hold) => Some(hold.node.clone()),
            Self::Recover(..) | Self::Record(..) => None,
        }
    }
}

impl Hold {
    async fn send(&self, client: &Client) -> Result<(), ApiError> {
        if let Some(spare) = &self.spare {
            writes::ensure_pod(client, spare).await?;
        }
        match &self.main {
            Some(main) if self.is_being_removed => writes::ensure_pod(client, main).await,
            // One that exists is with the scheduler.
            Some(main) => writes::create_pod(client, main).await.map(drop),
            None => Ok(()),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_gets_a_spare_unless_it_is_held_or_reserved_and_one_that_is_being_removed_gets_a_live_pod()
 {
    let mut cluster = crate::cache::fixture::Fixture::guarded(5, None);
    let tainted =
        serde_json::json!({"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]});
    for node in ["node-1", "node-2"] {
        cluster.put_finished_spare(node);
    }
    for node in ["node-2", "node-3", "node-4"] {
        cluster.put_node(node, tainted.clone());
    }
    cluster.put_guard_pod("node-3", "Pending");
    cluster.reserve(&["node-4"]);
    let snapshot = cluster.snapshot();
    let holds = holds(
        snapshot,
        snapshot.nodes().unwrap().values().map(AsRef::as_ref),
    );
    assert_eq!(
        Vec::from_iter(holds.iter().map(|hold| (
            hold.node.as_str(),
            hold.spare.is_some(),
            hold.main.is_some()
        ))),
        [("node-0", true, false), ("node-2", false, true)]
    );
}

//! Keeps a guard pod on each node with a guarded pod. [`super::step`] says how.

use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

use super::{
    step::{Situation, Step},
    writes::{self, Form},
};
use crate::{
    cache::{
        Revisions, Snapshot,
        guard_pods::{GuardPod, Phase, Slot},
    },
    collections::{HashMap, HashSet},
    k8s::{
        client::{ApiError, Client, Rewrite},
        objects::{Node, ObjectRef, Resource},
    },
    metrics::{METRICS, gauge_value},
    names,
    pdb::{
        coverage::{Cluster, Coverage},
        missing,
        node_state::NodeState,
    },
    runtime::{
        driver::{Planner, Round},
        events::Event,
        scheduler::{Outcome, Policy, Scheduler, Turn},
    },
};

/// Steps begun in one round, which makes 50 a second.
const BATCH: usize = 10;
const POLICY: Policy = Policy {
    first_wait: Duration::from_secs(1),
    growth: 2.0,
    longest_wait: Duration::from_secs(300),
    in_flight: BATCH,
    in_flight_per_namespace: BATCH,
};
/// What refuses one guard pod mostly refuses them all.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(1);
/// The first and the longest wait before a node without room is tried again.
const RETRY_WITHOUT_ROOM: (Duration, Duration) =
    (Duration::from_secs(30), Duration::from_secs(600));
/// A node that has lost its guard pod within this time gets its spare first.
const EXPOSURE: SignedDuration = SignedDuration::from_secs(30);
const RECHECK: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Job {
    node: ObjectRef,
    step: Step,
    action: Action,
}

#[derive(Debug)]
enum Action {
    Create {
        config_map: ObjectRef,
        slot: Slot,
        form: Form,
        settled_at: Option<Timestamp>,
    },
    Ungate(ObjectRef),
    Delete(ObjectRef),
}

/// In the order in which they are served.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Urgency {
    /// A drain may be coming, or waiting.
    Now,
    Soon,
    /// The node is held meanwhile.
    Later,
}

pub struct GuardKeeper {
    namespace: String,
    scheduler: Scheduler<(String, Step)>,
    /// The nodes whose guard pod was refused. That has been reported. Both are by uid.
    failing: HashSet<String>,
    without_room: HashMap<String, Retry>,
}

struct Retry {
    at: Instant,
    after: Duration,
}

impl Planner for GuardKeeper {
    type Job = Job;
    type Done = Rewrite;

    const TICK: Duration = Duration::from_millis(200);

    fn revision(revisions: Revisions) -> u64 {
        revisions.links + revisions.guard
    }

    fn plan(&mut self, snapshot: Snapshot, now: Instant) -> Round<Job> {
        let mut round = Round::default();
        // An uninstall collects the guard pods with their owner.
        if !snapshot.is_registered() {
            return round;
        }
        let guarded = snapshot.guarded();
        let to_guard = nodes_to_guard(&guarded);
        report(snapshot, &to_guard);

        let mut jobs = Vec::new();
        let mut kept = to_guard.clone();
        for (name, slot, pod) in snapshot.guard_pods().all() {
            match snapshot.node(name) {
                Some(node) if proves_nothing(snapshot, node, pod) => {
                    jobs.push(self.removal(snapshot, name, slot, pod))
                }
                Some(node)
                    if to_guard.contains(name)
                        || keeps_its_guard_pods(snapshot, &guarded, node) =>
                {
                    kept.insert(name);
                }
                _ => jobs.push(self.removal(snapshot, name, slot, pod)),
            }
        }
        // A node gets no new pod in the round in which it loses one.
        for (_, job) in &jobs {
            kept.remove(job.node.name.as_str());
        }
        let uids = HashSet::from_iter(
            kept.iter()
                .filter_map(|name| Some(&snapshot.node(name)?.metadata.uid)),
        );
        self.failing.retain(|uid| uids.contains(uid));
        self.without_room.retain(|uid, _| uids.contains(uid));

        let mut may_replace = true;
        for name in kept {
            let Some(node) = snapshot.node(name) else {
                continue;
            };
            let situation = self.situation(snapshot, node, to_guard.contains(name), now);
            let begins_replacement = situation.is_outdated && situation.spare.is_none();
            match situation.next_step() {
                Step::Rest => self.rest(&node.metadata.uid, &situation, &mut round, now),
                Step::Wait => round.run_again_at(now + RECHECK),
                // One in each round.
                _ if begins_replacement && !may_replace => round.run_again_at(now),
                step => {
                    let job = self.job(snapshot, node, step, &situation);
                    may_replace &= !(begins_replacement && job.is_some());
                    jobs.extend(job);
                }
            }
        }

        jobs.sort_by_key(|(urgency, _)| *urgency);
        for (_, job) in jobs {
            self.offer(job, &mut round, now);
        }
        self.scheduler.forget_the_past(now);
        round
    }

    async fn send(client: &Client, job: &Job) -> Result<Rewrite, ApiError> {
        match &job.action {
            Action::Create {
                config_map,
                slot,
                form,
                settled_at,
            } => {
                writes::create_pod(
                    client,
                    config_map,
                    &job.node.name,
                    *slot,
                    *form,
                    *settled_at,
                )
                .await
            }
            Action::Ungate(pod) => writes::ungate(client, pod, &job.node.name)
                .await
                .map(|()| Rewrite::Done),
            Action::Delete(pod) => client
                .delete_exactly(Resource::PODS, pod)
                .await
                .map(|()| Rewrite::Done),
        }
    }

    fn record(
        &mut self,
        job: Job,
        result: Result<Rewrite, ApiError>,
        now: Instant,
    ) -> Option<Event> {
        let key = (job.node.name.clone(), job.step);
        let Err(error) = result else {
            self.scheduler.finish(&key, Outcome::Void, None, now);
            return None;
        };

        let pause = error
            .retry_after
            .or(error.is_refusal().then_some(PAUSE_AFTER_REFUSAL));
        self.scheduler.finish(&key, Outcome::Failure, pause, now);
        let is_news = matches!(job.action, Action::Create { .. })
            && self.failing.insert(job.node.uid.clone());
        let message = format!(
            "This node gets no new guard pod, so it may be removed without waiting: {error}"
        );
        is_news.then(|| Event::warning(Resource::NODES, job.node, "GuardPodFailed", message))
    }
}

/// The nodes that need a guard pod: those to which a DaemonSet pod of a guarded PDB is bound.
pub fn nodes_to_guard<'a>(guarded: &[Coverage<'a>]) -> HashSet<&'a str> {
    let groups = guarded
        .iter()
        .flat_map(|coverage| &coverage.groups)
        .filter(|group| group.daemonset().is_some());
    groups
        .flat_map(|group| group.pods().values())
        .filter(|pod| pod.is_bound)
        .filter_map(|pod| pod.node.as_deref())
        .collect()
}

/// They stay while a guarded pod, its DaemonSet or its PDB is replaced.
fn keeps_its_guard_pods(snapshot: Snapshot, guarded: &[Coverage], node: &Node) -> bool {
    guarded
        .iter()
        .any(|coverage| coverage.expects_a_pod_on(node))
        || !snapshot.has_reservations()
        || missing::awaited_on(&snapshot, snapshot.reservations(), node)
            .next()
            .is_some()
}

fn settled_at(snapshot: Snapshot, node: &Node) -> Option<Timestamp> {
    match snapshot.reservations().of(node)?.state {
        NodeState::Settled { since } => Some(since),
        _ => None,
    }
}

/// A pod from before its reserved node had settled makes way for one that can prove the node back.
fn proves_nothing(snapshot: Snapshot, node: &Node, pod: &GuardPod) -> bool {
    settled_at(snapshot, node).is_some_and(|since| pod.settled_at != Some(since))
}

fn report(snapshot: Snapshot, to_guard: &HashSet<&str>) {
    let pods = snapshot.guard_pods();
    let is_open = |node: &&Node| {
        !pods.hold(&node.metadata.name) && snapshot.reservations().of(node).is_none()
    };
    let open = to_guard
        .iter()
        .filter_map(|name| snapshot.node(name))
        .filter(is_open);
    METRICS.unguarded_nodes.set(gauge_value(open.count()));
    let holding = pods.all().filter(|(_, _, pod)| pod.holds_its_node());
    METRICS.guard_pods.set(gauge_value(holding.count()));
}

impl GuardKeeper {
    pub fn new(namespace: &str) -> Self {
        Self {
            namespace: namespace.into(),
            scheduler: Scheduler::new(POLICY),
            failing: HashSet::default(),
            without_room: HashMap::default(),
        }
    }

    fn removal(
        &self,
        snapshot: Snapshot,
        name: &str,
        slot: Slot,
        pod: &GuardPod,
    ) -> (Urgency, Job) {
        let urgency = match snapshot.node(name) {
            Some(node) if !node.is_in_service() => Urgency::Now,
            _ => Urgency::Later,
        };
        let node = ObjectRef {
            namespace: String::new(),
            name: name.into(),
            uid: String::new(),
        };
        (
            urgency,
            Job {
                node,
                step: Step::Delete(slot),
                action: Action::Delete(self.pod_ref(name, slot, pod)),
            },
        )
    }

    fn situation<'a>(
        &self,
        snapshot: Snapshot<'a>,
        node: &Node,
        has_guarded_pod: bool,
        now: Instant,
    ) -> Situation<'a> {
        let name = &node.metadata.name;
        let pods = snapshot.guard_pods();
        let main = pods.get(name, Slot::Main);
        let template = snapshot.daemonsets().get(&self.namespace, names::GUARD);
        let is_outdated = main.zip(template).is_some_and(|(pod, template)| {
            pod.generation != Some(template.metadata.generation)
                || pod.has_daemonset_owner != node.is_karpenters()
        });
        // On a full node, it would take the slot that the guarded pod's successor needs.
        let spare = pods.get(name, Slot::Spare);
        let may_block_a_pod = spare.is_some() && !has_guarded_pod;
        Situation {
            main,
            spare,
            can_run_a_pod: !node.is_windows()
                && !may_block_a_pod
                && self
                    .without_room
                    .get(&node.metadata.uid)
                    .is_none_or(|retry| retry.at <= now),
            is_exposed: snapshot
                .last_loss_of_a_guard_pod(node)
                .is_some_and(|at| snapshot.now().duration_since(at) < EXPOSURE)
                && snapshot.reservations().of(node).is_none(),
            is_outdated,
            now: snapshot.now(),
        }
    }

    fn rest(&mut self, node: &str, situation: &Situation, round: &mut Round<Job>, now: Instant) {
        self.failing.remove(node);
        match situation.main {
            Some(main) if main.phase == Phase::Running => {
                self.without_room.remove(node);
            }
            _ => round.wait_for(Turn::at(
                self.without_room.get(node).map(|retry| retry.at),
                now,
            )),
        }
    }

    fn job(
        &self,
        snapshot: Snapshot,
        node: &Node,
        step: Step,
        situation: &Situation,
    ) -> Option<(Urgency, Job)> {
        let name = &node.metadata.name;
        let creation =
            |slot, form| {
                // Its drain waits for the guard pod to be gone.
                if snapshot.reservations().of(node).is_some_and(|reservation| {
                    reservation.state.is_leaving() || !node.is_in_service()
                }) {
                    return None;
                }
                let config_map = (&snapshot.guard_config_map()?.metadata).into();
                Some(Action::Create {
                    config_map,
                    slot,
                    form,
                    settled_at: settled_at(snapshot, node),
                })
            };
        let existing =
            |slot| Some(self.pod_ref(name, slot, snapshot.guard_pods().get(name, slot)?));
        let action = match step {
            Step::Start(slot) => creation(slot, Form::Running)?,
            Step::AddFinished => creation(Slot::Spare, Form::Finished)?,
            Step::Delete(slot) | Step::GiveUp(slot) => Action::Delete(existing(slot)?),
            Step::Ungate(slot) => Action::Ungate(existing(slot)?),
            Step::Wait | Step::Rest => return None,
        };
        let urgency = if snapshot.guard_pods().hold(name) {
            Urgency::Later
        } else if situation.is_exposed || !node.is_in_service() {
            Urgency::Now
        } else {
            Urgency::Soon
        };
        Some((
            urgency,
            Job {
                node: (&node.metadata).into(),
                step,
                action,
            },
        ))
    }

    fn pod_ref(&self, node: &str, slot: Slot, pod: &GuardPod) -> ObjectRef {
        ObjectRef {
            namespace: self.namespace.clone(),
            name: slot.pod_name(node),
            uid: pod.uid.to_string(),
        }
    }

    /// Starts the job if its turn has come.
    fn offer(&mut self, job: Job, round: &mut Round<Job>, now: Instant) {
        let key = (job.node.name.clone(), job.step);
        match self
            .scheduler
            .turn_of(&key, now)
            .max(self.scheduler.turn_in(&self.namespace, now))
        {
            Turn::Now => {
                self.scheduler.start(key, &self.namespace);
                // Not when the call returns: the watch can show the deletion before then.
                if matches!(job.step, Step::GiveUp(_)) {
                    self.note_no_room(job.node.uid.clone(), now);
                }
                round.jobs.push(job);
            }
            later => round.wait_for(later),
        }
    }

    fn note_no_room(&mut self, node: String, now: Instant) {
        let (first, longest) = RETRY_WITHOUT_ROOM;
        let after = match self.without_room.get(&node) {
            Some(retry) if now < retry.at => return,
            Some(retry) => longest.min(2 * retry.after),
            None => first,
        };
        self.without_room.insert(
            node,
            Retry {
                at: now + after,
                after,
            },
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::fixture::Fixture;

    fn steps(cluster: &Fixture) -> Vec<Step> {
        let round = GuardKeeper::new("own").plan(cluster.snapshot(), Instant::now());
        round.jobs.iter().map(|job| job.step).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_cordoned_node_gets_a_guard_pod_unless_it_is_reserved() {
        let mut cluster = Fixture::guarded(1, None);
        cluster.reserve(&[]);
        cluster.cordon("node-0", true);
        assert_eq!(steps(&cluster), [Step::Start(Slot::Main)]);
        cluster.reserve(&["node-0"]);
        assert_eq!(steps(&cluster), []);
        cluster.cordon("node-0", false);
        cluster.set_state(
            "node-0",
            NodeState::Settled {
                since: Timestamp::MIN,
            },
        );
        assert_eq!(steps(&cluster), [Step::Start(Slot::Main)]);
        cluster.put_guard_pod("node-0", "Running");
        assert_eq!(steps(&cluster), [Step::Delete(Slot::Main)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_node_waits_for_its_next_pod_also_when_the_watch_outruns_the_deletion() {
        let mut cluster = Fixture::guarded(1, None);
        cluster.reserve(&[]);
        cluster.put_guard_pod("node-0", "Failed");
        cluster.put_finished_spare("node-0");
        let mut keeper = GuardKeeper::new("own");
        let mut steps_after = |cluster: &Fixture, seconds| {
            let round = keeper.plan(
                cluster.snapshot(),
                Instant::now() + Duration::from_secs(seconds),
            );
            Vec::from_iter(round.jobs.iter().map(|job| job.step))
        };
        assert_eq!(steps_after(&cluster, 0), [Step::GiveUp(Slot::Main)]);
        cluster.delete_guard_pod("node-0");
        assert_eq!(steps_after(&cluster, 0), []);
        assert_eq!(steps_after(&cluster, 30), [Step::Start(Slot::Main)]);
    }

    #[tokio::test(start_paused = true)]
    async fn pods_are_made_in_batches_and_replaced_one_in_each_round() {
        let mut cluster = Fixture::guarded(50, None);
        cluster.reserve(&[]);
        assert_eq!(steps(&cluster).len(), BATCH);
        for at in 0..50 {
            cluster.put_guard_pod(&format!("node-{at}"), "Running");
        }
        assert_eq!(steps(&cluster), []);
        cluster.put_guard_template();
        assert_eq!(steps(&cluster), [Step::Start(Slot::Spare)]);
    }
}

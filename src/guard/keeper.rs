//! Keeps a guard pod on each node with a guarded pod. [`super::step`] says how.

use std::{cell::LazyCell, time::Duration};

use tokio::time::Instant;

use super::{
    new_pod::{Form, NewPod},
    nodes,
    step::{Situation, Step},
    writes,
};
use crate::{
    cache::{
        Revisions, Snapshot,
        guard_pods::{GuardPod, Phase, Slot},
    },
    collections::{HashMap, HashSet},
    k8s::{
        client::{ApiError, Client, Rewrite},
        objects::{Node, Nodes, ObjectRef, Resource},
    },
    names,
    pdb::coverage::Cluster,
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
    longest_wait: Duration::from_secs(30),
    in_flight: BATCH,
    in_flight_per_namespace: BATCH,
};
/// What refuses one guard pod mostly refuses them all.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(1);
/// The first and the longest wait before a node without room is tried again.
const RETRY_WITHOUT_ROOM: (Duration, Duration) =
    (Duration::from_secs(30), Duration::from_secs(600));
/// While pods are being made, a refusal by a quota only means that another was first.
const CONTENTION: Duration = Duration::from_secs(10);
const RECHECK: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Job {
    node: ObjectRef,
    step: Step,
    action: Action,
}

#[derive(Debug)]
enum Action {
    Create(NewPod),
    Resume(ObjectRef),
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
    /// The nodes whose guard pod was refused in this form. That has been reported. Both are by uid.
    failing: HashSet<(String, Form)>,
    without_room: HashMap<String, Retry>,
    last_creation: Option<Instant>,
}

struct Retry {
    at: Instant,
    after: Duration,
}

impl Planner for GuardKeeper {
    type Job = Job;
    type Done = Rewrite;

    const TICK: Duration = Duration::from_millis(200);
    const VISITS_EVERY_NODE: bool = true;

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
        let to_guard = nodes::to_guard(&guarded);

        let mut jobs = Vec::new();
        let lost = nodes::lost(&guarded, snapshot.reservations());
        // Its guard pod is what tells a replica that starts now of that loss.
        let is_lost = |name: &str| {
            lost.iter().any(|node| node.name == name)
                && snapshot.guard_pods().on(name).next().is_some()
        };
        let mut kept = Vec::new();
        for node in snapshot
            .nodes()
            .into_iter()
            .flat_map(Nodes::values)
            .filter(|node| !is_lost(&node.metadata.name))
        {
            let name = node.metadata.name.as_str();
            let has_guarded_pod = to_guard.contains(name);
            let has_guard_pods = || snapshot.guard_pods().on(name).next().is_some();
            if has_guarded_pod
                || has_guard_pods() && nodes::keeps_its_guard_pods(snapshot, &guarded, node)
            {
                kept.push((node, has_guarded_pod));
            }
        }
        let names = HashSet::from_iter(kept.iter().map(|(node, _)| node.metadata.name.as_str()));
        let unwanted = snapshot
            .guard_pods()
            .all()
            .filter(|(name, ..)| !names.contains(name) && !is_lost(name));
        jobs.extend(unwanted.map(|(name, slot, pod)| self.removal(snapshot, name, slot, pod)));
        let uids =
            LazyCell::new(|| HashSet::from_iter(kept.iter().map(|(node, _)| &node.metadata.uid)));
        self.failing.retain(|(uid, _)| uids.contains(uid));
        self.without_room.retain(|uid, _| uids.contains(uid));

        // From anywhere, so that a node whose replacement keeps failing does not always come first.
        let (last, first) = kept.split_at(fastrand::usize(..=kept.len()));
        let mut may_replace = true;
        for (node, has_guarded_pod) in first.iter().chain(last) {
            let situation = self.situation(snapshot, node, *has_guarded_pod, now);
            let begins_replacement = situation.is_outdated && situation.spare.is_none();
            match situation.next_step() {
                Step::Rest => self.rest(&node.metadata.uid, &situation, &mut round, now),
                Step::Wait => round.run_again_at(now + RECHECK),
                // One in each round.
                _ if begins_replacement && !may_replace => round.run_again_at(now),
                step => {
                    let job = self.job(snapshot, node, step);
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
            Action::Create(new) => writes::create_pod(client, new).await,
            Action::Resume(pod) => writes::resume(client, pod, &job.node.name)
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
            if matches!(job.action, Action::Create(_)) {
                self.last_creation = Some(now);
            }
            self.scheduler.finish(&key, Outcome::Void, None, now);
            return None;
        };

        // A finished pod takes over, unless an outdated one that runs can stay.
        let gets_a_finished_pod = match job.step {
            Step::Start(Slot::Main) => error.is_from_admission(),
            Step::Start(Slot::Spare) => error.exceeds_a_quota(),
            _ => false,
        };
        if gets_a_finished_pod {
            self.note_no_room(job.node.uid.clone(), now);
            self.scheduler.finish(&key, Outcome::Void, None, now);
        } else {
            let is_contended = error.exceeds_a_quota()
                && self.last_creation.is_some_and(|at| now < at + CONTENTION);
            let pause = error
                .retry_after
                .or(error.is_refusal().then_some(PAUSE_AFTER_REFUSAL));
            let outcome = if is_contended {
                Outcome::Void
            } else {
                Outcome::Failure
            };
            self.scheduler.finish(&key, outcome, pause, now);
        }

        let Action::Create(NewPod { form, .. }) = job.action else {
            return None;
        };
        let message = match form {
            Form::Running => format!(
                "This node gets no new guard pod that runs, and autoscalers ignore any other: {error}"
            ),
            Form::Finished => {
                format!("This node gets no new guard pod, so it may go without waiting: {error}")
            }
        };
        let is_news = self.failing.insert((job.node.uid.clone(), form));
        is_news.then(|| Event::warning(Resource::NODES, job.node, "GuardPodFailed", message))
    }
}

impl GuardKeeper {
    pub fn new(namespace: &str) -> Self {
        Self {
            namespace: namespace.into(),
            scheduler: Scheduler::new(POLICY),
            failing: HashSet::default(),
            without_room: HashMap::default(),
            last_creation: None,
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
                || pod
                    .node_uid
                    .as_deref()
                    .is_some_and(|uid| uid != node.metadata.uid)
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
            is_being_removed: node.is_being_removed(),
            proves_nothing: main
                .or(spare)
                .zip(nodes::settled_at(snapshot, node))
                .is_some_and(|(pod, since)| pod.settled_at != Some(since)),
            is_outdated,
            now: snapshot.now(),
        }
    }

    fn rest(&mut self, node: &str, situation: &Situation, round: &mut Round<Job>, now: Instant) {
        if self.failing.is_empty() && self.without_room.is_empty() {
            return;
        }
        self.failing.remove(&(node.into(), Form::Finished));
        match situation.main {
            Some(main) if main.phase == Phase::Running => {
                self.failing.remove(&(node.into(), Form::Running));
                self.without_room.remove(node);
            }
            _ => round.wait_for(Turn::at(
                self.without_room.get(node).map(|retry| retry.at),
                now,
            )),
        }
    }

    fn job(&self, snapshot: Snapshot, node: &Node, step: Step) -> Option<(Urgency, Job)> {
        let name = &node.metadata.name;
        let creation = |slot, form| {
            nodes::may_get_a_guard_pod(snapshot, node)
                .then(|| Action::Create(NewPod::on(node, slot, form, snapshot)))
        };
        let existing =
            |slot| Some(self.pod_ref(name, slot, snapshot.guard_pods().get(name, slot)?));
        let action = match step {
            Step::Start(slot) => creation(slot, Form::Running)?,
            Step::AddFinished => creation(Slot::Spare, Form::Finished)?,
            Step::Delete(slot) | Step::GiveUp(slot) => Action::Delete(existing(slot)?),
            Step::Resume(slot) => Action::Resume(existing(slot)?),
            Step::Wait | Step::Rest => return None,
        };
        let urgency = if snapshot.guard_pods().hold(name) {
            Urgency::Later
        } else if !node.is_in_service() {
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
        match self.scheduler.try_to_start(key, &self.namespace, now) {
            Turn::Now => {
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
    use k8s_openapi::jiff::Timestamp;

    use super::*;
    use crate::{cache::fixture::Fixture, pdb::node_state::NodeState};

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
        assert_eq!(steps(&cluster), [Step::AddFinished]);
        cluster.put_finished_spare("node-0");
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
    async fn a_full_node_that_has_settled_gets_a_new_spare_to_prove_it_back() {
        let mut cluster = Fixture::guarded(1, None);
        cluster.reserve(&["node-0"]);
        cluster.set_state(
            "node-0",
            NodeState::Settled {
                since: Timestamp::MIN,
            },
        );
        cluster.put_finished_spare("node-0");
        let (mut keeper, now) = (GuardKeeper::new("own"), Instant::now());
        let node = cluster.snapshot().node("node-0").unwrap();
        keeper.note_no_room(node.metadata.uid.clone(), now);
        let round = keeper.plan(cluster.snapshot(), now);
        assert_eq!(round.jobs[0].step, Step::Delete(Slot::Spare));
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

//! Decides which pods to patch next, with a back-off for each pod and for each DaemonSet.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use http::StatusCode;
use tokio::time::Instant;

use super::{announcer::Announcer, events::Event};
use crate::{
    client::{
        ApiError,
        writes::{OwnerPatch, Rewrite},
    },
    domain::owner_references,
    model::{ObjectRef, Resource},
    state::{Group, Member, Snapshot},
    tasks::earliest,
};

/// Patches started in one round. One namespace has no more in flight, so its slow admission holds up no other.
const BATCH: usize = 10;
const MOST_IN_FLIGHT: usize = 100;
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);
/// The attempt at which trouble is reported. One repeat can be an ordinary race.
const REPORT_AT: u32 = 3;
/// The announcer looks at every PDB, so it does not run in each round.
const ANNOUNCE_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct LinkPlanner {
    /// By pod uid.
    attempts: HashMap<String, Attempts>,
    /// By DaemonSet uid and direction.
    refusals: HashMap<(String, Direction), Refusals>,
    /// By namespace.
    in_flight: HashMap<String, usize>,
    announcer: Announcer,
    announced: Option<Instant>,
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Direction {
    Link,
    Unlink,
}

/// Recent patches of one pod. Successes count too: that is how a link that keeps being undone slows down.
struct Attempts {
    direction: Direction,
    count: u32,
    successes: u32,
    /// `None` while a patch is under way.
    next: Option<Instant>,
}

/// A cluster that refuses one pod of a DaemonSet mostly refuses them all, so one pod at a time tries for the rest.
struct Refusals {
    in_a_row: u32,
    probes: u32,
    next_probe: Instant,
    is_reported: bool,
}

#[derive(Debug)]
pub struct Job {
    pub patch: OwnerPatch,
    /// The node that must be seen to be uncordoned first, by a live read.
    pub check_node: Option<String>,
    direction: Direction,
    daemonset: Option<ObjectRef>,
}

#[derive(Default)]
pub struct Round {
    pub jobs: Vec<Job>,
    pub events: Vec<Event>,
    pub alarm: Option<Instant>,
    pub linked_pods: usize,
    pub pending_pods: usize,
}

#[derive(Default)]
pub struct Recorded {
    pub is_failure: bool,
    pub event: Option<Event>,
}

/// A pod whose references are not what they should be.
struct Pending<'a> {
    namespace: &'a str,
    group: &'a Group,
    name: &'a str,
    pod: &'a Member,
    direction: Direction,
}

impl LinkPlanner {
    pub fn plan(&mut self, snapshot: Snapshot, now: Instant) -> Round {
        self.attempts.retain(|_, it| it.next.is_none_or(|next| now < next + memory(it.count)));
        self.refusals.retain(|_, it| now < it.next_probe + memory(it.probes));
        if self.attempts.is_empty() {
            self.attempts.shrink_to_fit();
        }
        let mut round = Round::default();
        let mut unsettled = HashSet::new();
        let mut due = HashMap::<&str, Vec<Pending>>::new();
        for (namespace, group) in snapshot.pods().groups() {
            round.linked_pods += if group.is_linked() { group.pods.len() } else { 0 };
            let pending = self.pending(snapshot, namespace, group);
            let Some(first) = pending.first() else { continue };
            round.pending_pods += pending.len();
            unsettled.extend(group.daemonset().map(|owner| owner.uid.as_str()));
            let refusals = group.daemonset().and_then(|owner| self.refusals.get(&(owner.uid.clone(), first.direction)));
            let next_probe = refusals.filter(|it| it.in_a_row >= REPORT_AT).map(|it| it.next_probe);
            for pending in pending {
                match self.due_at(snapshot, &pending, now).map(|at| at.max(next_probe.unwrap_or(at))) {
                    Some(at) if at <= now => due.entry(namespace).or_default().push(pending),
                    later => round.alarm = earliest(round.alarm, later),
                }
            }
        }
        if !due.is_empty() {
            round.alarm = Some(now);
        }
        round.jobs = self.start(snapshot, due.into_values().collect(), now);
        match self.announced.map(|last| last + ANNOUNCE_EVERY).filter(|next| *next > now) {
            Some(next) => round.alarm = earliest(round.alarm, Some(next)),
            None => {
                round.events = self.announcer.news(snapshot, &unsettled);
                self.announced = Some(now);
            }
        }
        round
    }

    fn pending<'a>(&mut self, snapshot: Snapshot<'a>, namespace: &'a str, group: &'a Group) -> Vec<Pending<'a>> {
        let Some(wants_link) = snapshot.wants_link(namespace, group) else { return Vec::new() };
        let is_whole = owner_references::has_both(&group.shape.owners);
        let is_settled = if wants_link { is_whole && !snapshot.has_cordons() } else { !group.is_linked() };
        if is_settled {
            return Vec::new();
        }
        if let Some(owner) = group.daemonset().filter(|_| !wants_link) {
            self.announcer.note_unlinking(&owner.uid);
        }
        let mut pending = Vec::new();
        for (name, pod) in &group.pods {
            let should_link = wants_link && !snapshot.is_kept_unlinked(pod.node.as_deref());
            let direction = if should_link { Direction::Link } else { Direction::Unlink };
            let needs_patch = if should_link { !is_whole } else { group.is_linked() };
            if needs_patch {
                pending.push(Pending { namespace, group, name, pod, direction });
            } else if !should_link && self.attempts.get(&*pod.uid).is_some_and(|it| it.next.is_some()) {
                // The cordon undid our link, which is no sign of a fight.
                self.attempts.remove(&*pod.uid);
            }
        }
        pending
    }

    /// `None` while a patch is under way.
    fn due_at(&self, snapshot: Snapshot, pending: &Pending, now: Instant) -> Option<Instant> {
        let held = snapshot.held_until(&pending.pod.uid).filter(|_| pending.direction == Direction::Link);
        let next = match self.attempts.get(&*pending.pod.uid) {
            Some(attempts) if attempts.direction == pending.direction => attempts.next?,
            Some(attempts) => attempts.next.and(Some(now))?,
            None => now,
        };
        Some(next.max(held.unwrap_or(next)))
    }

    /// The namespaces take turns.
    fn start(&mut self, snapshot: Snapshot, mut queues: Vec<Vec<Pending>>, now: Instant) -> Vec<Job> {
        let room = BATCH.min(MOST_IN_FLIGHT.saturating_sub(self.in_flight.values().sum()));
        for queue in &mut queues {
            // The pods that were tried least are popped first.
            queue.sort_by_cached_key(|it| std::cmp::Reverse(self.attempts.get(&*it.pod.uid).map_or(0, |it| it.count)));
        }
        let mut jobs = Vec::new();
        while jobs.len() < room && !queues.is_empty() {
            queues.retain_mut(|queue| {
                let Some(pending) = queue.pop() else { return false };
                let is_full = self.in_flight.get(pending.namespace).is_some_and(|count| *count >= BATCH);
                if !is_full && jobs.len() < room {
                    jobs.extend(self.job(snapshot, &pending, now));
                }
                !is_full
            });
        }
        jobs
    }

    /// `None` if another pod of its DaemonSet is the probe.
    fn job(&mut self, snapshot: Snapshot, pending: &Pending, now: Instant) -> Option<Job> {
        let Pending { namespace, group, name, pod, direction } = *pending;
        let object =
            |name: &str, uid: &str| ObjectRef { namespace: namespace.into(), name: name.into(), uid: uid.into() };
        let daemonset = group.daemonset().map(|owner| object(&owner.name, &owner.uid));
        let refusals = daemonset.as_ref().and_then(|it| self.refusals.get_mut(&(it.uid.clone(), direction)));
        if let Some(refusals) = refusals.filter(|it| it.in_a_row >= REPORT_AT) {
            if refusals.next_probe > now {
                return None;
            }
            refusals.probes += 1;
            refusals.next_probe = now + backoff(refusals.probes + 1);
        }
        let first = || Attempts { direction, count: 0, successes: 0, next: None };
        let attempts = self.attempts.entry(pod.uid.to_string()).or_insert_with(first);
        if attempts.direction != direction {
            *attempts = first();
        }
        attempts.next = None;
        *self.in_flight.entry(namespace.into()).or_default() += 1;

        let old = group.shape.owners.clone();
        let new = match direction {
            Direction::Link => owner_references::linked(&old),
            Direction::Unlink => owner_references::unlinked(&old),
        };
        // A cordon's webhook stops a link that is in flight by writing to the pod.
        let may_race_a_cordon = direction == Direction::Link && snapshot.rules().unlinks_cordoned();
        let version = may_race_a_cordon.then(|| pod.version.to_string());
        let check_node = pod.node.as_deref().filter(|_| may_race_a_cordon).map(Into::into);
        Some(Job {
            patch: OwnerPatch { pod: object(name, &pod.uid), old, new, version },
            check_node,
            direction,
            daemonset,
        })
    }

    pub fn record(&mut self, job: Job, outcome: &Result<Rewrite, ApiError>, now: Instant) -> Recorded {
        let Job { patch: OwnerPatch { pod, .. }, direction, daemonset, .. } = job;
        if let Some(count) = self.in_flight.get_mut(&pod.namespace) {
            *count -= 1;
        }
        self.in_flight.retain(|_, count| *count > 0);
        let Some(attempts) = self.attempts.get_mut(&pod.uid) else { return Recorded::default() };
        let refusal = match outcome {
            Ok(Rewrite::Done) => None,
            Err(error) if !error.is(StatusCode::TOO_MANY_REQUESTS) => Some(error),
            // Being told to slow down, or acting on old news, says nothing about this pod.
            _ => {
                attempts.next = Some(now + backoff(attempts.count));
                return Recorded::default();
            }
        };
        attempts.count += 1;
        attempts.next = Some(now + backoff(attempts.count));
        let verb = if direction == Direction::Link { "link" } else { "unlink" };
        let warning = |resource, about, reason, message| Event { resource, about, is_warning: true, reason, message };
        let Some(refusal) = refusal else {
            if let Some(refusals) = daemonset.and_then(|it| self.refusals.get_mut(&(it.uid, direction))) {
                *refusals = Refusals { in_a_row: 0, probes: 0, next_probe: now, ..*refusals };
            }
            attempts.successes += 1;
            let advice = "Look for a webhook or controller that rewrites its owner references";
            let message = format!("Something keeps undoing our patch to {verb} this pod; backing off. {advice}");
            let event = (attempts.successes == REPORT_AT).then(|| warning(Resource::PODS, pod, "LinkUndone", message));
            return Recorded { is_failure: attempts.successes > 1, event };
        };
        let mut event = None;
        if let Some(daemonset) = daemonset {
            let first = Refusals { in_a_row: 0, probes: 0, next_probe: now, is_reported: false };
            let refusals = self.refusals.entry((daemonset.uid.clone(), direction)).or_insert(first);
            refusals.in_a_row += 1;
            refusals.next_probe = now + backoff(refusals.probes + 1);
            if !refusals.is_reported && refusals.in_a_row.max(attempts.count) >= REPORT_AT {
                refusals.is_reported = true;
                let message =
                    format!("Cannot {verb} its pods, such as {}; trying one now and then: {refusal}", pod.name);
                event = Some(warning(Resource::DAEMONSETS, daemonset, "LinkFailed", message));
            }
        }
        Recorded { is_failure: true, event }
    }
}

fn backoff(attempts: u32) -> Duration {
    FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(attempts.saturating_sub(1))).min(LONGEST_BACKOFF)
}

/// How long after its back-off something that needed no further patch is forgotten.
fn memory(attempts: u32) -> Duration {
    backoff(attempts) + Duration::from_secs(60)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        client::fake,
        domain::rules::Rules,
        state::{HOLD_AFTER_UNLINK, fixture::Fixture},
    };

    fn names(round: &Round) -> Vec<(&str, Direction)> {
        round.jobs.iter().map(|job| (job.patch.pod.name.as_str(), job.direction)).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_refused_daemonset_is_reported_once_and_probed_by_one_pod() {
        let mut cluster = Fixture::new(Rules::default());
        cluster.add("a", 500, 0);
        let mut planner = LinkPlanner::default();
        let mut patches = 0;
        let mut events = Vec::new();
        let start = Instant::now();
        for now in (0..600).map(|second| start + Duration::from_secs(second)) {
            for job in planner.plan(cluster.snapshot(), now).jobs {
                patches += 1;
                events.extend(planner.record(job, &Err(fake::refusal("no limits")), now).event);
            }
        }
        assert_eq!((patches, events.len(), events[0].about.name.as_str()), (BATCH + 9, 1, "a"));
        assert!(events[0].message.ends_with("no limits"));

        let later = start + Duration::from_secs(900);
        let probe = planner.plan(cluster.snapshot(), later).jobs.remove(0);
        planner.record(probe, &Ok(Rewrite::Done), later);
        assert_eq!(planner.plan(cluster.snapshot(), later).jobs.len(), BATCH);
    }

    #[tokio::test(start_paused = true)]
    async fn patches_that_hang_take_one_batch_and_no_more() {
        let mut cluster = Fixture::new(Rules::default());
        cluster.add("a", 50, 20);
        let mut planner = LinkPlanner::default();
        let round = planner.plan(cluster.snapshot(), Instant::now());
        assert_eq!((round.jobs.len(), round.linked_pods, round.pending_pods), (BATCH, 20, 30));
        assert!(planner.plan(cluster.snapshot(), Instant::now()).jobs.is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_cordon_unlinks_and_a_pod_unlinked_for_one_is_left_alone_until_it_shows() {
        let mut cluster = Fixture::new(Rules { unlink_cordoned: true, ..Rules::default() });
        cluster.add("a", 3, 3);
        cluster.start_watching();
        let plan = |cluster: &Fixture, wait| LinkPlanner::default().plan(cluster.snapshot(), Instant::now() + wait);
        cluster.cordon("node-0", true);
        assert_eq!(names(&plan(&cluster, Duration::ZERO)), [("a-0", Direction::Unlink)]);

        cluster.put_pod("a", 0, false, true);
        cluster.put_pod("a", 1, false, true);
        assert_eq!(names(&plan(&cluster, Duration::ZERO)), []);
        assert_eq!(names(&plan(&cluster, HOLD_AFTER_UNLINK)), [("a-1", Direction::Link)]);
        cluster.cordon("node-1", true);
        assert_eq!(names(&plan(&cluster, HOLD_AFTER_UNLINK)), []);
        cluster.cordon("node-1", false);
        assert_eq!(names(&plan(&cluster, Duration::ZERO)), [("a-1", Direction::Link)]);
    }
}

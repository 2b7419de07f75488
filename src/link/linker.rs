//! Brings pods in line with the link rule, with a back-off for each pod and for each DaemonSet whose pods are refused.

use std::{cmp::Reverse, collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::{announcer::Announcer, cordon, writes::OwnerPatch};
use crate::{
    cache::{Revisions, Snapshot},
    collections::{HashMap, HashSet},
    k8s::{
        client::{ApiError, Client, Rewrite},
        objects::{ObjectRef, Resource},
    },
    metrics::{METRICS, gauge_value},
    pdb::{
        coverage::Cluster,
        mark::Mark,
        owner_references,
        pod_group::{Member, PodGroup},
    },
    runtime::{
        driver::{Planner, Round},
        events::Event,
        scheduler::{Attempts, Outcome, Policy, Scheduler, Turn},
    },
};

/// Patches started in one round, which makes 100 a second.
const BATCH: usize = 10;
const POLICY: Policy = Policy {
    first_wait: Duration::from_secs(1),
    growth: 2.0,
    longest_wait: Duration::from_secs(300),
    in_flight: 100,
    in_flight_per_namespace: BATCH,
};
/// The attempt at which trouble is reported. One repeat can be an ordinary race.
const REPORT_AT: u32 = 3;
/// With this many different pods refused in a row, the DaemonSet's other pods are likely to be refused too.
const PROBE_AFTER: usize = 3;
/// The announcer looks at every PDB, so it does not run in each round.
const ANNOUNCE_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
enum Direction {
    Link,
    Unlink,
}

/// The uid of a pod or a DaemonSet, and what is done to it.
type Key = (String, Direction);

pub struct Linker {
    pods: Scheduler<Key>,
    /// Of the DaemonSets for which one pod at a time tries.
    probes: Scheduler<Key>,
    refusals: HashMap<Key, Refusals>,
    announcer: Announcer,
    announced: Option<Instant>,
}

#[derive(Default)]
struct Refusals {
    /// The uids of the first few pods that were refused since the last success.
    pods: HashSet<String>,
    is_reported: bool,
}

#[derive(Debug)]
pub struct Job {
    patch: OwnerPatch,
    /// For a link that could race a cordon.
    link: Option<cordon::Link>,
    direction: Direction,
    daemonset: Option<ObjectRef>,
    is_probe: bool,
}

/// A pod whose references are not what they should be.
#[derive(Clone, Copy)]
struct Pending<'a> {
    namespace: &'a str,
    group: &'a PodGroup,
    name: &'a str,
    pod: &'a Member,
    direction: Direction,
}

impl Pending<'_> {
    fn key(&self) -> Key {
        (self.pod.uid.to_string(), self.direction)
    }

    fn opposite_key(&self) -> Key {
        let opposite = match self.direction {
            Direction::Link => Direction::Unlink,
            Direction::Unlink => Direction::Link,
        };
        (self.pod.uid.to_string(), opposite)
    }
}

impl Planner for Linker {
    type Job = Job;
    type Done = Rewrite;

    const TICK: Duration = Duration::from_millis(100);

    fn revision(revisions: Revisions) -> u64 {
        revisions.links
    }

    fn plan(&mut self, snapshot: Snapshot, now: Instant) -> Round<Job> {
        let linked = snapshot
            .pods()
            .groups()
            .filter(|(_, group)| group.is_linked());
        METRICS.linked_pods.set(gauge_value(
            linked.map(|(_, group)| group.pods().len()).sum(),
        ));
        let mut pending = Vec::new();
        for (namespace, group) in snapshot.pods().groups() {
            self.find_pending(snapshot, namespace, group, &mut pending);
        }
        METRICS.pending_pods.set(gauge_value(pending.len()));

        let unsettled: HashSet<&str> = pending
            .iter()
            .filter_map(|pending| Some(&*pending.group.daemonset()?.uid))
            .collect();
        self.refusals
            .retain(|(uid, _), _| unsettled.contains(uid.as_str()));
        let mut round = self.start(snapshot, pending, now);
        if round.jobs.len() == BATCH {
            round.run_again_at(now);
        }
        match Turn::at(self.announced.map(|last| last + ANNOUNCE_EVERY), now) {
            Turn::Now => {
                round.events = self.announcer.news(snapshot, &unsettled);
                self.announced = Some(now);
            }
            later => round.wait_for(later),
        }
        self.pods.forget_the_past(now);
        self.probes.forget_the_past(now);
        round
    }

    async fn send(client: &Client, job: &Job) -> Result<Rewrite, ApiError> {
        match &job.link {
            Some(link) => link.send(client, &job.patch).await,
            None => job.patch.send(client).await,
        }
    }

    fn record(
        &mut self,
        job: Job,
        result: Result<Rewrite, ApiError>,
        now: Instant,
    ) -> Option<Event> {
        let Job {
            patch: OwnerPatch { pod, .. },
            direction,
            daemonset,
            is_probe,
            ..
        } = job;
        let outcome = Outcome::of(&result);
        let retry_after = result.as_ref().err().and_then(|error| error.retry_after);
        let attempts = self
            .pods
            .finish(&(pod.uid.clone(), direction), outcome, retry_after, now);
        let daemonset = daemonset?;
        let key = (daemonset.uid.clone(), direction);
        if is_probe {
            self.probes.finish(&key, outcome, None, now);
        }

        let verb = if direction == Direction::Link {
            "link"
        } else {
            "unlink"
        };
        match (outcome, result) {
            (Outcome::Success, _) => {
                self.probes.forget(&key);
                self.refusals
                    .entry(key)
                    .and_modify(|refusals| refusals.pods.clear());
                METRICS
                    .link_failures
                    .inc_by((attempts.successes > 1).into());
                let advice = "Look for a webhook or controller that rewrites its owner references";
                let message = format!(
                    "Something keeps undoing the patch to {verb} this pod; backing off. {advice}"
                );
                (attempts.successes == REPORT_AT)
                    .then(|| Event::warning(Resource::PODS, pod, "LinkUndone", message))
            }
            (Outcome::Failure, Err(refusal)) => {
                METRICS.link_failures.inc();
                let refusals = self.refusals.entry(key).or_default();
                if refusals.pods.len() < PROBE_AFTER {
                    refusals.pods.insert(pod.uid);
                }
                if refusals.is_reported
                    || refusals.pods.len() < PROBE_AFTER && attempts.failures < REPORT_AT
                {
                    return None;
                }
                refusals.is_reported = true;
                let message = format!(
                    "Cannot {verb} its pods, such as {}; trying one now and then: {refusal}",
                    pod.name
                );
                Some(Event::warning(
                    Resource::DAEMONSETS,
                    daemonset,
                    "LinkFailed",
                    message,
                ))
            }
            _ => None,
        }
    }
}

impl Linker {
    pub fn new() -> Self {
        Self {
            pods: Scheduler::new(POLICY),
            probes: Scheduler::new(Policy {
                first_wait: 2 * POLICY.first_wait,
                ..POLICY
            }),
            refusals: HashMap::default(),
            announcer: Announcer::default(),
            announced: None,
        }
    }

    fn find_pending<'a>(
        &mut self,
        snapshot: Snapshot,
        namespace: &'a str,
        group: &'a PodGroup,
        pending: &mut Vec<Pending<'a>>,
    ) {
        let Some(wants_link) = snapshot.wants_link(namespace, group) else {
            return;
        };
        let is_whole = owner_references::has_both(&group.shape.owners);
        let has_cordons = snapshot.cordons().any();
        let is_settled = if wants_link {
            is_whole && !has_cordons
        } else {
            !group.is_linked()
        };
        if is_settled {
            return;
        }
        if !wants_link && let Some(owner) = group.daemonset() {
            self.announcer.note_unlinking(&owner.uid);
        }

        // A link lets the controller open a PDB by itself, so the mark must be there first.
        let pdbs = group
            .pdbs
            .iter()
            .filter_map(|name| snapshot.pdb(namespace, name));
        let are_marked = pdbs
            .filter(|pdb| pdb.needs_scale())
            .all(|pdb| Mark::on(&pdb.metadata).is_some());
        for (name, pod) in group.pods() {
            let should_link = wants_link && !snapshot.is_kept_unlinked(pod.node.as_deref());
            let direction = if should_link {
                Direction::Link
            } else {
                Direction::Unlink
            };
            let needs_patch = if should_link {
                !is_whole && are_marked
            } else {
                group.is_linked()
            };
            if needs_patch {
                pending.push(Pending {
                    namespace,
                    group,
                    name,
                    pod,
                    direction,
                });
            } else if !should_link {
                // The cordon undid our link, which is no sign of a fight.
                self.pods.forget(&(pod.uid.to_string(), Direction::Link));
            }
        }
    }

    /// The namespaces take turns, and in each the pods that were tried least go first.
    fn start(&mut self, snapshot: Snapshot, pending: Vec<Pending>, now: Instant) -> Round<Job> {
        let mut round = Round::default();
        let mut queues = HashMap::<&str, Vec<Pending>>::default();
        for pending in pending {
            self.pods.forget(&pending.opposite_key());
            match self.turn_of(snapshot, &pending, now) {
                Turn::Now => queues.entry(pending.namespace).or_default().push(pending),
                later => round.wait_for(later),
            }
        }
        for queue in queues.values_mut() {
            queue.sort_by_cached_key(|pending| {
                Reverse(
                    self.pods
                        .attempts(&pending.key())
                        .map_or(0, Attempts::count),
                )
            });
        }

        let mut queues = VecDeque::from_iter(queues);
        while round.jobs.len() < BATCH {
            let Some((namespace, mut queue)) = queues.pop_front() else {
                break;
            };
            let Some(pending) = queue.pop() else { continue };
            let turn = self.pods.turn_in(namespace, now);
            if turn != Turn::Now {
                round.wait_for(turn);
                continue;
            }
            let probe = self.probe_for(snapshot, &pending);
            match probe
                .as_ref()
                .map_or(Turn::Now, |key| self.probes.turn_of(key, now))
            {
                Turn::Now => round.jobs.push(self.start_job(pending, probe)),
                later => round.wait_for(later),
            }
            queues.push_back((namespace, queue));
        }
        round
    }

    fn turn_of(&self, snapshot: Snapshot, pending: &Pending, now: Instant) -> Turn {
        if self.pods.is_in_flight(&pending.opposite_key()) {
            return Turn::AfterAnother;
        }
        let held_until = match pending.direction {
            Direction::Link => snapshot.cordons().held_until(&pending.pod.uid),
            Direction::Unlink => None,
        };
        Turn::at(held_until, now).max(self.pods.turn_of(&pending.key(), now))
    }

    /// The key of its DaemonSet, if this pod may only go as that DaemonSet's probe.
    /// A pod that was never tried need not, as long as some sibling has got through.
    fn probe_for(&self, snapshot: Snapshot, pending: &Pending) -> Option<Key> {
        let key = (pending.group.daemonset()?.uid.clone(), pending.direction);
        self.refusals
            .get(&key)
            .filter(|refusals| refusals.pods.len() >= PROBE_AFTER)?;
        let siblings = snapshot.pods().owned_by(pending.namespace, &key.0);
        let has_got_through = siblings
            .iter()
            .any(|group| group.is_linked() == (pending.direction == Direction::Link));
        (!has_got_through
            || self
                .pods
                .attempts(&pending.key())
                .is_some_and(|attempts| attempts.failures > 0))
        .then_some(key)
    }

    fn start_job(&mut self, pending: Pending, probe: Option<Key>) -> Job {
        let Pending {
            namespace,
            group,
            name,
            pod,
            direction,
        } = pending;
        if let Some(key) = &probe {
            self.probes.start(key.clone(), namespace);
        }
        self.pods.start(pending.key(), namespace);

        let object = |name: &str, uid: &str| ObjectRef {
            namespace: namespace.into(),
            name: name.into(),
            uid: uid.into(),
        };
        let old = group.shape.owners.clone();
        let new = match direction {
            Direction::Link => owner_references::linked(&old),
            Direction::Unlink => owner_references::unlinked(&old),
        };
        let link = cordon::Link {
            node: pod.node.as_deref().map(Into::into),
            pod_version: pod.version.to_string(),
        };
        Job {
            patch: OwnerPatch {
                pod: object(name, &pod.uid),
                old,
                new,
                version: None,
            },
            link: (direction == Direction::Link).then_some(link),
            direction,
            daemonset: group
                .daemonset()
                .map(|owner| object(&owner.name, &owner.uid)),
            is_probe: probe.is_some(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{cache::fixture::Fixture, pdb::install::Install, timings::HOLD_AFTER_UNLINK};

    fn names(round: &Round<Job>) -> Vec<(&str, Direction)> {
        round
            .jobs
            .iter()
            .map(|job| (job.patch.pod.name.as_str(), job.direction))
            .collect()
    }

    /// Refuses every patch for that many seconds, and returns how many those were, and the Events.
    fn refuse_for(seconds: u64, linker: &mut Linker, cluster: &Fixture) -> (usize, Vec<Event>) {
        let mut patches = 0;
        let mut events = Vec::new();
        for now in (0..seconds).map(|second| Instant::now() + Duration::from_secs(second)) {
            for job in linker.plan(cluster.snapshot(), now).jobs {
                patches += 1;
                events.extend(linker.record(job, Err(ApiError::without_answer("no limits")), now));
            }
        }
        (patches, events)
    }

    #[tokio::test(start_paused = true)]
    async fn a_refused_daemonset_is_reported_once_and_probed_by_one_pod() {
        let mut cluster = Fixture::new(Install::default());
        cluster.add("a", 500, 0);
        let mut linker = Linker::new();
        let (patches, events) = refuse_for(600, &mut linker, &cluster);
        assert_eq!(
            (patches, events.len(), events[0].about.name.as_str()),
            (BATCH + 9, 1, "a")
        );
        assert!(events[0].message.ends_with("no limits"));

        let later = Instant::now() + Duration::from_secs(900);
        let probe = linker.plan(cluster.snapshot(), later).jobs.remove(0);
        linker.record(probe, Ok(Rewrite::Done), later);
        assert_eq!(linker.plan(cluster.snapshot(), later).jobs.len(), BATCH);
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_pod_goes_at_once_beside_refused_siblings() {
        for (pods, linked) in [(1, 0), (2, 1), (9, 4)] {
            let mut cluster = Fixture::new(Install::default());
            cluster.add("a", pods, linked);
            let mut linker = Linker::new();
            refuse_for(100, &mut linker, &cluster);
            cluster.put_pod("a", 50, false, true);
            let round = linker.plan(
                cluster.snapshot(),
                Instant::now() + Duration::from_secs(100),
            );
            assert_eq!(names(&round), [("a-50", Direction::Link)], "{pods} pods");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn no_pod_is_linked_before_its_pdb_is_marked() {
        let mut cluster = Fixture::new(Install::default());
        cluster.add("a", 2, 1);
        assert_eq!(
            names(&Linker::new().plan(cluster.snapshot(), Instant::now())),
            [("a-1", Direction::Link)]
        );
        cluster.unmark("a");
        assert_eq!(
            names(&Linker::new().plan(cluster.snapshot(), Instant::now())),
            []
        );
    }

    #[tokio::test(start_paused = true)]
    async fn patches_that_hang_take_one_batch_and_no_more() {
        let mut cluster = Fixture::new(Install::default());
        cluster.add("a", 50, 20);
        let mut linker = Linker::new();
        assert_eq!(
            [(); 2].map(|()| linker.plan(cluster.snapshot(), Instant::now()).jobs.len()),
            [BATCH, 0]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_cordon_unlinks_and_a_pod_unlinked_for_one_is_left_alone_until_it_shows() {
        let mut cluster = Fixture::new(Install::default());
        cluster.add("a", 3, 3);
        cluster.start_watching();
        let plan =
            |cluster: &Fixture, wait| Linker::new().plan(cluster.snapshot(), Instant::now() + wait);
        cluster.cordon("node-0", true);
        assert_eq!(
            names(&plan(&cluster, Duration::ZERO)),
            [("a-0", Direction::Unlink)]
        );

        cluster.put_pod("a", 0, false, true);
        cluster.put_pod("a", 1, false, true);
        assert_eq!(names(&plan(&cluster, Duration::ZERO)), []);
        assert_eq!(
            names(&plan(&cluster, HOLD_AFTER_UNLINK)),
            [("a-1", Direction::Link)]
        );

        cluster.cordon("node-1", true);
        assert_eq!(names(&plan(&cluster, HOLD_AFTER_UNLINK)), []);
        cluster.cordon("node-1", false);
        assert_eq!(
            names(&plan(&cluster, Duration::ZERO)),
            [("a-1", Direction::Link)]
        );
    }
}

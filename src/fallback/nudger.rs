//! Wakes the disruption controller, which watches no DaemonSet and never retries a failed PDB.
//!
//! Any write to a PDB makes it compute that PDB again. Ours, the nudge, is a timestamp in an annotation.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;
use tracing::warn;

use super::{
    assessment::{Assessment, Inputs, Need, assess},
    writes,
};
use crate::{
    cache::{ChangedPdbs, PdbKey, Revisions, Snapshot},
    collections::{HashMap, HashSet},
    k8s::{
        client::{ApiError, Client},
        objects::{ObjectRef, Resource},
    },
    metrics::{METRICS, gauge_value},
    pdb::{coverage::Cluster, mark::Mark},
    runtime::{
        driver::{Planner, Round},
        events::Event,
        scheduler::{Outcome, Policy, Scheduler, Turn},
    },
    timings::{STALENESS_BOUND, TIME_TO_SYNC},
};

/// The wait grows slowly, so that the delay after a fault stays small beside the fault.
const POLICY: Policy = Policy {
    first_wait: TIME_TO_SYNC,
    growth: 1.25,
    longest_wait: Duration::from_secs(30),
    in_flight: 64,
    in_flight_per_namespace: 4,
};
/// After a nudge that has worked.
const SHORTEST_GAP: Duration = Duration::from_millis(250);
/// Nudges that keep failing make the controller work too. A namespace gets a quarter of its default pace for them.
const REPEAT_GAP: Duration = Duration::from_millis(200);
/// An Event lasts an hour, and `check` reads it. So it is repeated after this many refusals, which is half an hour.
const REPORT_EVERY: u32 = 60;
/// In one round, so that requests are served in between.
const MOST_ASSESSED: usize = 32;
/// Of the gauges, for which it visits every PDB.
const BETWEEN_REPORTS: Duration = Duration::from_millis(250);

pub struct Nudger {
    scheduler: Scheduler<PdbKey>,
    /// Only of PDBs that we serve, or owe a write.
    histories: HashMap<PdbKey, History>,
    changed: ChangedPdbs,
    /// When each namespace may next repeat a nudge.
    next_repeat: HashMap<String, Instant>,
    reported: Option<Instant>,
}

struct History {
    pdb: ObjectRef,
    assessment: Assessment,
    /// When the count or the APIService last changed.
    changed: Instant,
    /// Since when the need and its inputs have been what they are.
    needed_since: Instant,
    /// When the last nudge that arrived was sent, unless the count has changed since.
    delivered: Option<Instant>,
    recheck: Option<Instant>,
    is_refused: bool,
}

#[derive(Debug)]
pub struct Write {
    pdb: ObjectRef,
    action: Action,
    sent: Instant,
}

#[derive(Debug, PartialEq)]
enum Action {
    Nudge(Mark),
    /// For a controller that has answered a nudge with no write.
    DemandStatus(Mark),
    Unmark,
}

impl Planner for Nudger {
    type Job = Write;
    type Done = ();

    const TICK: Duration = Duration::from_millis(25);

    fn revision(revisions: Revisions) -> u64 {
        revisions.pdbs
    }

    fn take_changes(&mut self, take: impl FnOnce() -> ChangedPdbs) {
        let ChangedPdbs { all, keys } = take();
        self.changed.all |= all;
        self.changed.keys.extend(keys);
    }

    fn plan(&mut self, snapshot: Snapshot, now: Instant) -> Round<Write> {
        let mut round = self.plan_at(snapshot, now, snapshot.now());
        match Turn::at(self.reported.map(|last| last + BETWEEN_REPORTS), now) {
            Turn::Now => {
                self.report();
                self.reported = Some(now);
            }
            later => round.wait_for(later),
        }
        round
    }

    async fn send(client: &Client, write: &Write) -> Result<(), ApiError> {
        match &write.action {
            Action::Nudge(mark) => writes::annotate(client, &write.pdb, Some(mark)).await,
            Action::DemandStatus(mark) => writes::demand_status(client, &write.pdb, mark).await,
            Action::Unmark => writes::annotate(client, &write.pdb, None).await,
        }
    }

    fn record(
        &mut self,
        write: Write,
        result: Result<(), ApiError>,
        now: Instant,
    ) -> Option<Event> {
        let key = key_of(&write.pdb);
        let is_nudge = write.action != Action::Unmark;
        if let Err(error) = result {
            warn!(namespace = key.namespace, name = key.name, %error, "cannot write to a PDB");
            let attempts = self
                .scheduler
                .finish(&key, Outcome::Failure, error.retry_after, now);
            if !is_nudge || !error.is_from_admission() {
                return None;
            }
            METRICS.nudges_refused.inc();
            let history = self.histories.get_mut(&key)?;
            let is_news = !history.is_refused || attempts.failures.is_multiple_of(REPORT_EVERY);
            history.is_refused = true;
            let message = format!(
                "Its count is out of date, and every write that would mend it is refused: {error}"
            );
            return is_news
                .then(|| Event::warning(Resource::PDBS, write.pdb, "NudgeRefused", message));
        }

        METRICS.nudges.inc_by(is_nudge.into());
        self.scheduler.finish(&key, Outcome::Success, None, now);
        let history = self.histories.get_mut(&key)?;
        history.is_refused = false;
        history.delivered = Some(write.sent).filter(|sent| *sent >= history.changed);
        if history.assessment.need == Need::Nothing {
            self.scheduler.restart(&key, SHORTEST_GAP);
        }
        None
    }
}

impl Nudger {
    pub fn new() -> Self {
        let changed = ChangedPdbs {
            all: true,
            keys: HashSet::default(),
        };
        Self {
            scheduler: Scheduler::new(POLICY),
            histories: HashMap::default(),
            changed,
            next_repeat: HashMap::default(),
            reported: None,
        }
    }

    fn plan_at(&mut self, snapshot: Snapshot, now: Instant, wall: Timestamp) -> Round<Write> {
        if std::mem::take(&mut self.changed.all) {
            self.changed.keys.extend(self.histories.keys().cloned());
            self.changed.keys.extend(
                snapshot
                    .pdbs()
                    .all()
                    .map(|pdb| key_of(&(&pdb.metadata).into())),
            );
        }
        for (key, history) in &self.histories {
            if history.recheck.is_some_and(|at| at <= now) {
                self.changed.keys.insert(key.clone());
            }
        }
        for key in Vec::from_iter(self.changed.keys.iter().take(MOST_ASSESSED).cloned()) {
            self.changed.keys.remove(&key);
            self.reassess(snapshot, key, now, wall);
        }

        let mut round = self.start(now);
        round.has_backlog = !self.changed.keys.is_empty();
        self.scheduler.forget_the_past(now);
        round
    }

    /// Those that have waited longest go first.
    fn start(&mut self, now: Instant) -> Round<Write> {
        let mut round = Round::default();
        self.next_repeat.retain(|_, at| *at > now);

        let mut due = Vec::new();
        for (key, history) in &self.histories {
            round.wait_for(Turn::at(history.recheck, now));
            let Some(owed_from) = history.owed_from() else {
                continue;
            };
            match Turn::at(Some(owed_from), now).max(self.scheduler.turn_of(key, now)) {
                // It has changed again, and is assessed first.
                Turn::Now if self.changed.keys.contains(key) => {}
                Turn::Now => due.push((self.scheduler.attempts(key), history)),
                later => round.wait_for(later),
            }
        }
        due.sort_by_key(|(attempts, _)| attempts.map(|attempts| attempts.next));

        for (
            attempts,
            History {
                pdb, assessment, ..
            },
        ) in due
        {
            let is_repeat = attempts.is_some_and(|attempts| attempts.count() >= 2);
            let mut turn = self.scheduler.turn_in(&pdb.namespace, now);
            if is_repeat {
                turn = turn.max(Turn::at(self.next_repeat.get(&pdb.namespace).copied(), now));
            }
            if turn != Turn::Now {
                round.wait_for(turn);
                continue;
            }

            if is_repeat {
                self.next_repeat
                    .insert(pdb.namespace.clone(), now + REPEAT_GAP);
            }
            let was_nudged = attempts.is_some_and(|attempts| attempts.successes > 0);
            let action = match assessment.need {
                Need::Unmark => Action::Unmark,
                Need::Nudge(_) if was_nudged && assessment.may_stay_silent => {
                    Action::DemandStatus(assessment.mark.clone())
                }
                _ => Action::Nudge(assessment.mark.clone()),
            };
            self.scheduler.start(key_of(pdb), &pdb.namespace);
            round.jobs.push(Write {
                pdb: pdb.clone(),
                action,
                sent: now,
            });
        }
        round
    }

    fn report(&self) {
        let count = |holds: fn(&Assessment) -> bool| {
            gauge_value(
                self.histories
                    .values()
                    .filter(|history| holds(&history.assessment))
                    .count(),
            )
        };
        METRICS
            .budgets_out_of_sync
            .set(count(|assessment| assessment.is_out_of_sync));
        let closed = self
            .histories
            .iter()
            .filter(|(_, history)| history.assessment.is_closed);
        METRICS.set_closed_budgets(
            closed
                .map(|(key, _)| (key.namespace.as_str(), key.name.as_str()))
                .collect(),
        );
    }

    fn reassess(&mut self, snapshot: Snapshot, key: PdbKey, now: Instant, wall: Timestamp) {
        let earlier = self.histories.remove(&key);
        let Some(pdb) = snapshot.pdb(&key.namespace, &key.name) else {
            return;
        };
        let Some(assessment) = assess(snapshot, pdb, wall) else {
            return;
        };
        let wait = assessment
            .recheck
            .map(|at| Duration::try_from(at.duration_since(wall)).unwrap_or_default());
        let recheck = wait.and_then(|wait| now.checked_add(wait));
        let mut history = History {
            pdb: (&pdb.metadata).into(),
            assessment,
            changed: now,
            needed_since: now,
            delivered: None,
            recheck,
            is_refused: false,
        };

        let earlier = earlier.filter(|earlier| earlier.pdb == history.pdb);
        let new = &history.assessment;
        if new.need == Need::Nothing {
            self.scheduler.restart(&key, SHORTEST_GAP);
        } else if earlier
            .as_ref()
            .is_none_or(|earlier| earlier.assessment.inputs != new.inputs)
        {
            self.scheduler.restart(&key, TIME_TO_SYNC);
        }
        if let Some(History {
            assessment: old,
            changed,
            needed_since,
            delivered,
            is_refused,
            ..
        }) = earlier
        {
            history.is_refused = is_refused && new.need != Need::Nothing;
            if (old.need, old.inputs) == (new.need, new.inputs) {
                history.needed_since = needed_since;
            }
            if old.inputs
                == (Inputs {
                    healthy: old.inputs.healthy,
                    ..new.inputs
                })
            {
                (history.changed, history.delivered) = (changed, delivered);
            }
        }
        self.histories.insert(key, history);
    }
}

fn key_of(pdb: &ObjectRef) -> PdbKey {
    PdbKey {
        namespace: pdb.namespace.clone(),
        name: pdb.name.clone(),
    }
}

impl History {
    /// From when it needs a write, if it does.
    fn owed_from(&self) -> Option<Instant> {
        // By then, a replica that had not seen the change has stopped trusting its cache.
        let all_replicas_know = self.changed + STALENESS_BOUND;
        match (self.assessment.need, self.delivered) {
            (Need::Nothing, _) => None,
            (Need::Nudge(patience), _) => Some(self.needed_since + patience),
            (Need::NudgeAfterChange, Some(last)) => {
                (last < all_replicas_know).then_some(all_replicas_know)
            }
            (Need::NudgeAfterChange, None) | (Need::Unmark, _) => Some(self.needed_since),
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        cache::fixture::Fixture,
        fallback::assessment::PATIENCE,
        pdb::install::{Install, Mode},
    };

    const START: Timestamp = Timestamp::constant(1_800_000_000, 0);

    /// The offsets at which a PDB whose status never changes is written to, over ten minutes.
    fn writes(cluster: &Fixture) -> Vec<Duration> {
        let start = Instant::now();
        let mut nudger = Nudger::new();
        let mut writes = Vec::new();
        let mut next = Some(start);
        while let Some(now) = next.filter(|now| *now - start < Duration::from_secs(600)) {
            let round = nudger.plan_at(cluster.snapshot(), now, START + (now - start));
            next = if round.jobs.is_empty() && !round.has_backlog {
                round.alarm
            } else {
                Some(now)
            };
            for write in round.jobs {
                nudger.record(write, Ok(()), now);
                writes.push(now - start);
            }
        }
        writes
    }

    fn hands_off(status: Value) -> Fixture {
        let mut cluster = Fixture::new(Install {
            link: Mode::Off,
            ..Install::default()
        });
        cluster.set_clock(START);
        cluster.add("a", 3, 0);
        cluster.set_status("a", status);
        cluster
    }

    fn status(expected: i64, healthy: i64, allowed: i64) -> Value {
        json!({"expectedPods": expected, "currentHealthy": healthy, "desiredHealthy": expected - 1, "disruptionsAllowed": allowed})
    }

    #[tokio::test(start_paused = true)]
    async fn a_wrong_count_is_nudged_at_once_and_then_ever_more_slowly() {
        let writes = writes(&hands_off(status(4, 3, 0)));
        let gaps: Vec<_> = writes.windows(2).map(|pair| pair[1] - pair[0]).collect();
        assert_eq!(writes[0], Duration::ZERO);
        assert!(gaps.is_sorted());
        assert_eq!(
            (gaps[0], gaps[gaps.len() - 1]),
            (TIME_TO_SYNC, POLICY.longest_wait)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn the_next_nudge_comes_sooner_once_the_status_has_been_right() {
        let start = Instant::now();
        for (statuses, gap) in [
            (vec![status(5, 3, 0)], TIME_TO_SYNC),
            (vec![status(3, 3, 1), status(5, 3, 0)], SHORTEST_GAP),
        ] {
            let mut cluster = hands_off(status(4, 3, 0));
            let mut nudger = Nudger::new();
            let mut round = nudger.plan_at(cluster.snapshot(), start, Timestamp::now());
            nudger.record(round.jobs.remove(0), Ok(()), start);
            for status in statuses {
                cluster.set_status("a", status);
                nudger.changed.all = true;
                round = nudger.plan_at(cluster.snapshot(), start, Timestamp::now());
            }
            assert_eq!((round.jobs.len(), round.alarm), (0, Some(start + gap)));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_right_status_is_left_alone_and_a_missed_pod_event_is_not() {
        let mut cluster = hands_off(status(3, 3, 1));
        assert!(writes(&cluster).is_empty());
        cluster.put_pod("a", 0, false, false);
        assert_eq!(writes(&cluster)[0], PATIENCE);
    }

    #[tokio::test(start_paused = true)]
    async fn an_entry_of_disrupted_pods_is_nudged_as_it_expires() {
        let mut status = status(3, 2, 0);
        status["disruptedPods"] = json!({"a-0": Time(START)});
        assert_eq!(
            writes(&hands_off(status))[0],
            Duration::from_secs(120) + PATIENCE
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_controller_that_finds_nothing_to_write_is_made_to() {
        let mut cluster = Fixture::new(Install::default());
        cluster.add("a", 3, 3);
        cluster.set_status("a", status(3, 3, 1));
        cluster.cordon("node-3", false);
        let mut nudger = Nudger::new();
        let actions = [Duration::ZERO, TIME_TO_SYNC].map(|wait| {
            let write = nudger
                .plan(cluster.snapshot(), Instant::now() + wait)
                .jobs
                .remove(0);
            let demands = matches!(write.action, Action::DemandStatus(_));
            nudger.record(write, Ok(()), Instant::now());
            demands
        });
        assert_eq!(actions, [false, true]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_shared_pdb_is_nudged_after_a_change_and_once_more() {
        let mut cluster = hands_off(status(4, 4, 1));
        cluster.put_other_pod("a", "StatefulSet", "web");
        assert_eq!(writes(&cluster), [Duration::ZERO, STALENESS_BOUND]);
    }

    #[tokio::test(start_paused = true)]
    async fn many_pdbs_that_stay_wrong_share_one_pace() {
        let mut cluster = hands_off(status(3, 3, 1));
        for at in 0..200 {
            cluster.add(&format!("wrong-{at}"), 1, 0);
        }
        let in_a_minute = writes(&cluster)
            .iter()
            .filter(|at| (10..70).contains(&at.as_secs()))
            .count();
        assert_eq!(in_a_minute, 300);
    }

    #[tokio::test(start_paused = true)]
    async fn writes_that_hang_take_only_their_namespaces_share() {
        let mut cluster = hands_off(status(3, 3, 1));
        for at in 0..20 {
            cluster.add(&format!("wrong-{at}"), 1, 0);
        }
        let mut nudger = Nudger::new();
        let writes = [(); 2].map(|()| nudger.plan(cluster.snapshot(), Instant::now()).jobs.len());
        assert_eq!(writes, [POLICY.in_flight_per_namespace, 0]);
    }
}

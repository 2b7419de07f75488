//! Decides when to nudge the PDBs that need it.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use super::assessment::{Assessment, Inputs, Need, assess};
use crate::{
    client::watcher::STALENESS_BOUND,
    model::ObjectRef,
    state::{ChangedPdbs, PdbKey, Snapshot},
    tasks::earliest,
};

/// After a nudge that has worked.
const SHORTEST_GAP: Duration = Duration::from_millis(250);
/// A nudge makes the controller's write in flight conflict, so the next one leaves it this long to finish.
const TIME_TO_SYNC: Duration = Duration::from_secs(1);
const LONGEST_GAP: Duration = Duration::from_secs(30);
/// In one round, so that requests are served in between.
const MOST_ASSESSED: usize = 32;
/// So that a namespace whose admission hangs holds up no other.
const IN_FLIGHT_PER_NAMESPACE: usize = 4;
const IN_FLIGHT: usize = 64;

struct History {
    pdb: ObjectRef,
    assessment: Assessment,
    /// When the count or the APIService last changed.
    changed: Instant,
    owed_since: Option<Instant>,
    tried: Option<Instant>,
    /// Whether the status has been right since that try.
    has_worked: bool,
    delivered: Option<Instant>,
    recheck: Option<Instant>,
}

#[derive(Default)]
pub struct NudgePlanner {
    /// Only of PDBs that we serve, or owe a write.
    histories: HashMap<PdbKey, History>,
    to_assess: HashSet<PdbKey>,
    /// The histories with a write or a recheck ahead.
    active: HashSet<PdbKey>,
    in_flight: HashSet<PdbKey>,
}

#[derive(Debug, PartialEq)]
pub struct Write {
    pub pdb: ObjectRef,
    /// Otherwise it removes the annotation.
    pub is_nudge: bool,
}

#[derive(Default)]
pub struct Round {
    pub writes: Vec<Write>,
    pub alarm: Option<Instant>,
    pub has_backlog: bool,
    pub out_of_sync: usize,
    pub too_wide: usize,
}

impl NudgePlanner {
    pub fn plan(&mut self, snapshot: Snapshot, changed: ChangedPdbs, now: Instant, wall: Timestamp) -> Round {
        self.to_assess.extend(changed.keys);
        if changed.all {
            self.to_assess.extend(self.histories.keys().cloned());
            self.to_assess.extend(snapshot.pdbs().all().map(|pdb| key_of(&(&pdb.metadata).into())));
        }
        let is_due = |key: &&PdbKey| self.histories.get(*key).is_some_and(|it| it.recheck.is_some_and(|at| at <= now));
        self.to_assess.extend(Vec::from_iter(self.active.iter().filter(is_due).cloned()));
        for key in Vec::from_iter(self.to_assess.iter().take(MOST_ASSESSED).cloned()) {
            self.to_assess.remove(&key);
            self.reassess(snapshot, key, now, wall);
        }
        let mut round = Round { has_backlog: !self.to_assess.is_empty(), ..Round::default() };
        self.active.retain(|key| {
            let Some(history) = self.histories.get_mut(key) else { return false };
            let due = history.due(now);
            round.alarm = earliest(round.alarm, history.recheck);
            if due.is_some_and(|due| due > now) {
                round.alarm = earliest(round.alarm, due);
            } else if due.is_some() && has_room(&self.in_flight, key) && !self.to_assess.contains(key) {
                self.in_flight.insert(key.clone());
                history.tried = Some(now);
                history.has_worked = false;
                let is_nudge = history.assessment.need != Need::RemoveAnnotation;
                round.writes.push(Write { pdb: history.pdb.clone(), is_nudge });
            }
            due.is_some() || history.recheck.is_some()
        });
        round.out_of_sync = self.histories.values().filter(|it| it.assessment.is_out_of_sync).count();
        round.too_wide = self.histories.values().filter(|it| it.assessment.is_too_wide).count();
        round
    }

    /// `Err` has how long to stay away from this PDB.
    pub fn record(&mut self, pdb: &ObjectRef, outcome: Result<(), Duration>, now: Instant) {
        let key = key_of(pdb);
        self.in_flight.remove(&key);
        if let Some(history) = self.histories.get_mut(&key) {
            match outcome {
                Ok(()) => history.delivered = history.tried,
                Err(wait) => history.tried = Some(now + wait),
            }
        }
    }

    fn reassess(&mut self, snapshot: Snapshot, key: PdbKey, now: Instant, wall: Timestamp) {
        let earlier = self.histories.remove(&key);
        let Some(pdb) = snapshot.pdbs().get(&key.namespace, &key.name) else { return };
        let Some(assessment) = assess(snapshot, pdb, wall) else { return };
        let wait = assessment.recheck.map(|at| Duration::try_from(at.duration_since(wall)).unwrap_or_default());
        let mut history = match earlier.filter(|history| history.pdb.uid == pdb.metadata.uid) {
            Some(history) => history.update(assessment, now),
            None => History::new((&pdb.metadata).into(), assessment, now),
        };
        history.recheck = wait.and_then(|wait| now.checked_add(wait));
        self.active.insert(key.clone());
        self.histories.insert(key, history);
    }
}

fn key_of(pdb: &ObjectRef) -> PdbKey {
    PdbKey { namespace: pdb.namespace.clone(), name: pdb.name.clone() }
}

fn has_room(in_flight: &HashSet<PdbKey>, key: &PdbKey) -> bool {
    let neighbours = in_flight.iter().filter(|other| other.namespace == key.namespace).count();
    in_flight.len() < IN_FLIGHT && neighbours < IN_FLIGHT_PER_NAMESPACE && !in_flight.contains(key)
}

impl History {
    fn new(pdb: ObjectRef, assessment: Assessment, now: Instant) -> Self {
        Self {
            pdb,
            assessment,
            changed: now,
            owed_since: None,
            tried: None,
            has_worked: false,
            delivered: None,
            recheck: None,
        }
    }

    fn update(mut self, assessment: Assessment, now: Instant) -> Self {
        let old = self.assessment.inputs;
        if old != assessment.inputs {
            self.owed_since = None;
        }
        if (Inputs { healthy: old.healthy, ..assessment.inputs }) != old {
            self.changed = now;
            self.delivered = None;
        }
        self.has_worked |= assessment.need == Need::Nothing;
        Self { assessment, ..self }
    }

    fn due(&mut self, now: Instant) -> Option<Instant> {
        // By then, a replica that had not seen the change has stopped trusting its cache.
        let all_replicas_know = self.changed + STALENESS_BOUND;
        let owed_from = match (self.assessment.need, self.delivered) {
            (Need::Nothing, _) => None,
            (Need::NudgeAfterChange, Some(last)) => (last < all_replicas_know).then_some(all_replicas_know),
            _ => Some(now),
        };
        if owed_from.is_none_or(|from| from > now) {
            self.owed_since = None;
            return owed_from;
        }
        let owed_since = *self.owed_since.get_or_insert(now);
        let patience = if let Need::Nudge(patience) = self.assessment.need { patience } else { Duration::ZERO };
        let rested = match self.tried {
            None => now,
            Some(tried) if self.has_worked => tried + SHORTEST_GAP,
            // It grows by a quarter of the wait so far, so the delay after a fault stays small beside the fault.
            Some(tried) => tried + (TIME_TO_SYNC + tried.saturating_duration_since(owed_since) / 4).min(LONGEST_GAP),
        };
        Some(rested.max(owed_since + patience))
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        controller::assessment::FALLBACK_PATIENCE,
        domain::rules::{Fallback, Mode, Rules},
        state::fixture::Fixture,
    };

    const START: Timestamp = Timestamp::constant(1_800_000_000, 0);

    /// The offsets at which a PDB whose status never changes is written to, over ten minutes.
    fn writes(cluster: &Fixture) -> Vec<Duration> {
        let start = Instant::now();
        let mut planner = NudgePlanner::default();
        let mut changed = ChangedPdbs { all: true, ..Default::default() };
        let mut writes = Vec::new();
        let mut next = Some(start);
        while let Some(now) = next.filter(|now| *now - start < Duration::from_secs(600)) {
            let round = planner.plan(cluster.snapshot(), std::mem::take(&mut changed), now, START + (now - start));
            next = if round.writes.is_empty() { round.alarm } else { Some(now) };
            for write in round.writes {
                planner.record(&write.pdb, Ok(()), now);
                writes.push(now - start);
            }
        }
        writes
    }

    fn hands_off(status: Value) -> Fixture {
        let mut cluster = Fixture::new(Rules { link: Mode::Off, fallback: Fallback::All, ..Rules::default() });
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
        assert_eq!((gaps[0], gaps[gaps.len() - 1]), (TIME_TO_SYNC, LONGEST_GAP));
    }

    #[tokio::test(start_paused = true)]
    async fn the_next_nudge_comes_sooner_once_the_status_has_been_right() {
        let start = Instant::now();
        for (statuses, gap) in
            [(vec![status(5, 3, 0)], TIME_TO_SYNC), (vec![status(3, 3, 1), status(5, 3, 0)], SHORTEST_GAP)]
        {
            let mut cluster = hands_off(status(4, 3, 0));
            let mut planner = NudgePlanner::default();
            let all = || ChangedPdbs { all: true, ..Default::default() };
            let mut round = planner.plan(cluster.snapshot(), all(), start, START);
            planner.record(&round.writes[0].pdb, Ok(()), start);
            for status in statuses {
                cluster.set_status("a", status);
                round = planner.plan(cluster.snapshot(), all(), start, START);
            }
            assert_eq!((round.writes.len(), round.alarm), (0, Some(start + gap)));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_right_status_is_left_alone_and_a_missed_pod_event_is_not() {
        let mut cluster = hands_off(status(3, 3, 1));
        assert!(writes(&cluster).is_empty());
        cluster.put_pod("a", 0, false, false);
        assert_eq!(writes(&cluster)[0], FALLBACK_PATIENCE);
    }

    #[tokio::test(start_paused = true)]
    async fn an_entry_of_disrupted_pods_is_nudged_as_it_expires() {
        let mut status = status(3, 2, 0);
        status["disruptedPods"] = json!({"a-0": Time(START)});
        assert_eq!(writes(&hands_off(status))[0], Duration::from_secs(120) + FALLBACK_PATIENCE);
    }

    #[tokio::test(start_paused = true)]
    async fn a_shared_pdb_is_nudged_after_a_change_and_once_more() {
        let start = Instant::now();
        let pdb = ObjectRef::from(&crate::model::Meta::default());
        let mut history = History::new(pdb, Assessment::of(Need::NudgeAfterChange), start);
        for moment in [start, start + STALENESS_BOUND] {
            assert_eq!(history.due(start), Some(moment));
            history.delivered = Some(moment);
        }
        assert_eq!(history.due(start + STALENESS_BOUND), None);
    }

    #[tokio::test(start_paused = true)]
    async fn writes_that_hang_take_only_their_namespaces_share() {
        let mut cluster = hands_off(status(3, 3, 1));
        (0..20).for_each(|at| cluster.add(&format!("wrong-{at}"), 1, 0));
        let mut planner = NudgePlanner::default();
        let mut plan =
            || planner.plan(cluster.snapshot(), ChangedPdbs { all: true, ..Default::default() }, Instant::now(), START);
        let first = plan();
        assert_eq!((first.writes.len(), first.out_of_sync, plan().writes.len()), (IN_FLIGHT_PER_NAMESPACE, 20, 0));
    }
}

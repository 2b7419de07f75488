//! Decides whether one PDB's mark or status is out of date in a way that a nudge would mend.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use super::completion::complete;
use crate::{
    cache::{Snapshot, Unknown},
    k8s::objects::Pdb,
    pdb::{
        count::{Count, Purpose},
        coverage::{Cluster, Coverage},
        mark::Mark,
        numbers::Numbers,
        room::Room,
        sync_failure::blames_another_owner,
    },
    timings::STALENESS_BOUND,
};

/// A pod event wakes the controller by itself, and it gets this long to write before we think that it missed one.
/// That is rare, while a nudge that comes too early makes it start its sync again.
pub const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Need {
    #[default]
    Nothing,
    /// Its mark or its status is wrong, and a nudge would mend that. It may mend itself within this time.
    Nudge(Duration),
    /// It also counts other controllers, whose scales we do not watch. Its status may be wrong after a change.
    NudgeAfterChange,
    /// It is neither served nor guarded, and our mark is still on it.
    Unmark,
}

/// What a PDB's status depends on from our side. When it changes, the back-off starts over.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Inputs {
    pub nodes: Option<i64>,
    pub is_api_available: bool,
    /// Only while the status disagrees with it.
    pub healthy: Option<i64>,
}

#[derive(Default)]
pub struct Assessment {
    pub need: Need,
    pub mark: Mark,
    pub inputs: Inputs,
    pub recheck: Option<Timestamp>,
    /// The controller's own sums give the stored status, so it may find nothing to write.
    pub may_stay_silent: bool,
    pub is_out_of_sync: bool,
    /// Its status or the guard allows nothing, although its limit would with every pod healthy.
    pub is_closed: bool,
}

/// `None` for a PDB that is none of our business.
pub fn assess(snapshot: Snapshot, pdb: &Pdb, now: Timestamp) -> Option<Assessment> {
    let stored_mark = Mark::on(&pdb.metadata);
    let unmarking = || {
        stored_mark.as_ref().map(|_| Assessment {
            need: Need::Unmark,
            ..Assessment::default()
        })
    };
    let coverage = match snapshot.coverage(pdb) {
        Ok(coverage) => coverage,
        Err(Unknown::Untracked) => return unmarking(),
        // Pods that an earlier PDB has had linked let the controller open this one before its pods are listed.
        Err(Unknown::Unlisted) if stored_mark.is_none() && selects_linked_pods(snapshot, pdb) => {
            return Some(Assessment {
                need: Need::Nudge(Duration::ZERO),
                ..Assessment::default()
            });
        }
        Err(Unknown::Unlisted) => return None,
    };
    // Its mark keeps its evictions checked, and only `unlink` takes that away for good.
    if !snapshot.is_registered() && coverage.is_guarded() {
        return None;
    }
    let Some(mark) = Mark::due(&coverage) else {
        return unmarking();
    };

    let mut assessment = Assessment {
        mark,
        is_closed: is_closed(&coverage),
        ..Assessment::default()
    };
    if coverage.is_served() {
        assessment.inputs.is_api_available = snapshot.is_api_available();
        assessment.compare(&coverage, now);
        assessment.is_out_of_sync =
            pdb.status.sync_failure().is_some() || assessment.need == Need::Nudge(Duration::ZERO);
    }
    if coverage.is_guarded()
        && let Some(count) = coverage.estimate(snapshot.reservations(), now)
    {
        assessment.is_closed |=
            would_allow_some(pdb, count.expected) && Room::of(&count).size() == 0;
        assessment.recheck = assessment.recheck.into_iter().chain(count.changes_at).min();
    }
    // Without a link, the fallback marks a new PDB as it completes its first status.
    let awaits_fallback = coverage.is_served() && !coverage.has_linked_pods() && !pdb.is_observed();
    if stored_mark.as_ref() != Some(&assessment.mark) && !awaits_fallback {
        assessment.need = Need::Nudge(Duration::ZERO);
    }
    Some(assessment)
}

fn selects_linked_pods(snapshot: Snapshot, pdb: &Pdb) -> bool {
    let mut groups = snapshot.pods().groups_in(&pdb.metadata.namespace);
    snapshot.install().serves(pdb)
        && groups.any(|group| group.is_linked() && pdb.selects(&group.shape.labels))
}

impl Assessment {
    fn compare(&mut self, coverage: &Coverage, now: Timestamp) {
        let Ok(count) = Count::of(
            coverage,
            coverage.cluster.reservations(),
            Purpose::Status,
            now,
        ) else {
            // By then a DaemonSet that the cache lacks is known, or known to be deleted.
            self.recheck = now.checked_add(STALENESS_BOUND).ok();
            return;
        };
        let nodes = count.daemonset_nodes();
        self.inputs.nodes = Some(nodes);

        let status = &coverage.pdb.status;
        let is_shared = !coverage.other_controllers().is_empty();
        if let Some(failure) = status.sync_failure() {
            if !(is_shared && blames_another_owner(failure)) {
                self.need = Need::Nudge(Duration::ZERO);
            }
            return;
        }

        let other_replicas = if is_shared {
            (status.expected_pods - nodes).max(0)
        } else {
            0
        };
        let count = count.with_other_replicas(other_replicas);
        let due = complete(coverage, &count, count.numbers(), now);
        self.recheck = due.recheck;
        self.may_stay_silent = coverage.has_linked_pods() && coverage.pdb.is_observed();

        let lacks_message = status.message().is_empty() && !due.status.message().is_empty();
        if due.status.expected_pods != status.expected_pods && coverage.pdb.is_observed() {
            self.need = Need::Nudge(Duration::ZERO);
        } else if Numbers::of(&due.status) != Numbers::of(status)
            || due.status.disrupted_pods != status.disrupted_pods
            || lacks_message
        {
            // A status can miss the pod event that caused it, and nothing else expires the fallback's entries.
            self.inputs.healthy = Some(due.status.current_healthy);
            self.need = Need::Nudge(PATIENCE);
        } else if is_shared {
            self.need = Need::NudgeAfterChange;
        }
    }
}

fn is_closed(coverage: &Coverage) -> bool {
    let status = &coverage.pdb.status;
    let expected = status.expected_pods.max(coverage.sum_of_scales());
    status.disruptions_allowed == 0 && would_allow_some(coverage.pdb, expected)
}

fn would_allow_some(pdb: &Pdb, healthy: i64) -> bool {
    Numbers::compute(pdb.limit().as_ref(), healthy, healthy).disruptions_allowed > 0
}

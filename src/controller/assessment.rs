//! Decides whether one PDB's status is out of date in a way that a nudge would mend.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use crate::{
    domain::{
        completion::complete, coverage::Coverage, pdb_status::Numbers, scale, sync_failure::blames_another_owner,
    },
    model::{DaemonSet, Pdb},
    state::{Snapshot, Unknown},
    tasks::earliest,
};

/// A pod event wakes the controller by itself, and it gets this long to write before we think that it missed one.
/// That is rare, while a nudge that comes too early makes it start its sync again.
pub const UNLINKED_PATIENCE: Duration = Duration::from_millis(500);
/// With every pod linked it hardly ever does.
const LINKED_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    Nothing,
    /// Its status is wrong, and computing it again would mend that. It may mend itself within this time.
    Nudge(Duration),
    /// It also counts other controllers, whose scales we do not watch. Its status may be wrong after a change.
    NudgeAfterChange,
    /// We do not serve it, and our annotation is still on it.
    RemoveAnnotation,
}

/// What a PDB's status depends on from our side. When it changes, the back-off starts over.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Inputs {
    pub replicas: Option<i64>,
    pub is_api_available: bool,
    /// Only while the status disagrees with it.
    pub healthy: Option<i64>,
}

pub struct Assessment {
    pub need: Need,
    pub inputs: Inputs,
    pub recheck: Option<Timestamp>,
    pub is_out_of_sync: bool,
    pub is_too_wide: bool,
    /// It allows nothing, although its limit would with every pod healthy.
    pub is_closed: bool,
}

/// `None` for a PDB that is none of our business.
pub fn assess(snapshot: Snapshot, pdb: &Pdb, now: Timestamp) -> Option<Assessment> {
    let coverage = match snapshot.coverage(pdb) {
        Err(Unknown::Unlisted) => return None,
        known => known.ok().filter(|_| snapshot.is_registered()),
    };
    let is_failed = pdb.status.sync_failure().is_some();
    let mut assessment = Assessment::of(Need::Nothing);
    let is_ours = |it: &&Coverage| it.has_linked_pods() || it.has_fallback() || it.is_guarded();
    assessment.is_closed = coverage.as_ref().filter(is_ours).is_some_and(is_closed);

    match coverage {
        Some(coverage) if coverage.has_linked_pods() || coverage.has_fallback() => {
            assessment.inputs.replicas = coverage.daemonset_replicas().ok();
            assessment.inputs.is_api_available = snapshot.is_api_available();
            assessment.recheck = snapshot.next_recount(&coverage, now);
            assessment.compare(&coverage, now);
            assessment.is_out_of_sync = is_failed || assessment.need == Need::Nudge(Duration::ZERO);
            assessment.is_too_wide = !coverage.cluster.rules().count_misscheduled && is_too_wide(&coverage);
        }
        _ if pdb.metadata.annotations.nudged_at.is_some() => assessment.need = Need::RemoveAnnotation,
        Some(coverage) if coverage.daemonsets.iter().any(|pods| pods.wants_links) => {
            assessment.is_out_of_sync = is_failed;
        }
        _ if assessment.is_closed => {}
        _ => return None,
    }
    Some(assessment)
}

impl Assessment {
    pub fn of(need: Need) -> Self {
        Self {
            need,
            inputs: Inputs::default(),
            recheck: None,
            is_out_of_sync: false,
            is_too_wide: false,
            is_closed: false,
        }
    }

    fn compare(&mut self, coverage: &Coverage, now: Timestamp) {
        // The pods of a DaemonSet that is gone follow it, and that wakes the controller.
        let Some(replicas) = self.inputs.replicas else { return };
        let status = &coverage.pdb.status;
        let is_shared = !coverage.other_controllers().is_empty();
        if let Some(failure) = status.sync_failure() {
            let can_succeed = coverage.has_fallback() || coverage.daemonsets.iter().all(|pods| pods.linked > 0);
            if can_succeed && !(is_shared && blames_another_owner(failure)) {
                self.need = Need::Nudge(Duration::ZERO);
            }
            return;
        }
        if !coverage.pdb.is_observed() {
            return;
        }
        let expected = if is_shared { status.expected_pods.max(replicas) } else { replicas };
        if expected != status.expected_pods {
            self.need = Need::Nudge(Duration::ZERO);
            return;
        }
        if is_shared {
            self.need = Need::NudgeAfterChange;
        }
        // A status from the fallback can miss the pod event that caused it, and nothing else expires its entries.
        if coverage.has_fallback() {
            let computed = complete(coverage, expected, now);
            self.recheck = earliest(self.recheck, computed.recheck);
            if Numbers::of(&computed.status) != Numbers::of(status)
                || computed.status.disrupted_pods != status.disrupted_pods
            {
                self.inputs.healthy = Some(computed.status.current_healthy);
                self.need = Need::Nudge(if coverage.has_unlinked_pods() { UNLINKED_PATIENCE } else { LINKED_PATIENCE });
            }
        }
    }
}

fn is_closed(coverage: &Coverage) -> bool {
    let status = &coverage.pdb.status;
    let expected = status.expected_pods.max(coverage.daemonset_replicas().unwrap_or(0));
    status.disruptions_allowed == 0
        && Numbers::compute(coverage.pdb.limit().as_ref(), expected, expected).disruptions_allowed > 0
}

/// Whether the PDB allows more than it would if the pods on tainted, dead or deleted nodes were counted.
fn is_too_wide(coverage: &Coverage) -> bool {
    let status = &coverage.pdb.status;
    let left_out = |it: &DaemonSet| scale::desired(it) + it.status.number_misscheduled - coverage.cluster.replicas(it);
    let misscheduled: i64 = coverage.known_daemonsets().map(|it| i64::from(left_out(it).max(0))).sum();
    let expected = (status.expected_pods + misscheduled).max(status.current_healthy);
    let strict = Numbers::compute(coverage.pdb.limit().as_ref(), expected, status.current_healthy);
    status.disruptions_allowed > strict.disruptions_allowed
}

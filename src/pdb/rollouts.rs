//! Whether a guarded PDB holds up a DaemonSet's rollout. It is read off the cluster, so a refusal stores nothing.

use k8s_openapi::jiff::Timestamp;

use super::{
    admit::{Reason, refusal, rollout_refusal},
    count::{Cause, Gap, Replica},
    coverage::{Coverage, count},
    loss::Loss,
    numbers::scaled,
    placement,
    pod_group::PodGroup,
    room::Room,
};
use crate::{collections::HashSet, k8s::objects::DaemonSet};

const REVISION_LABEL: &str = "controller-revision-hash";
/// Each question takes a pass over the pods.
const MOST_ZONES_ASKED: usize = 8;

/// Of a rollout whose controller would replace a pod now.
#[derive(Debug, PartialEq)]
pub enum Rollout {
    HasRoom,
    /// With the words of a refusal.
    Waits(String),
}

/// `guarded` are any guarded PDBs. `None` if there is no rollout, or its own strategy is what paces it just now.
pub fn of(daemonset: &DaemonSet, guarded: &[Coverage], now: Timestamp) -> Option<Rollout> {
    if !daemonset.is_rolling() {
        return None;
    }
    let is_its = |coverage: &&Coverage| {
        coverage
            .known_daemonsets()
            .any(|its| its.metadata.uid == daemonset.metadata.uid)
    };
    let answers = guarded.iter().filter(is_its).filter_map(|coverage| {
        let count = coverage.estimate(coverage.cluster.reservations(), now)?;
        ask(daemonset, coverage, &Room::of(&count), now)
    });
    let answers = Vec::from_iter(answers);
    let reasons = Vec::from_iter(answers.iter().flatten().cloned());
    match (answers.is_empty(), reasons.first()) {
        (true, _) => None,
        (false, None) => Some(Rollout::HasRoom),
        (false, Some(reason)) => Some(Rollout::Waits(rollout_refusal(reason))),
    }
}

/// `None` if the controller would not ask. Otherwise why no old pod may go, if none may.
fn ask<'a>(
    daemonset: &DaemonSet,
    coverage: &Coverage<'a>,
    room: &Room<'a>,
    now: Timestamp,
) -> Option<Option<Reason>> {
    let is_its = |group: &PodGroup| {
        group
            .daemonset()
            .is_some_and(|owner| owner.uid == daemonset.metadata.uid)
    };
    let desired = daemonset.status.desired_number_scheduled.into();
    if daemonset
        .rollout_max_surge()
        .is_some_and(|surge| scaled(&surge, desired) > 0)
    {
        return room
            .count
            .second_pods
            .iter()
            .any(|pod| is_its(pod.group))
            .then_some(None);
    }
    let is_unavailable = |gap: &&Gap| {
        matches!(
            gap.cause,
            Cause::Unhealthy(_) | Cause::Warming(_) | Cause::NoPod(_)
        ) && gap
            .daemonset
            .is_some_and(|its| its.metadata.uid == daemonset.metadata.uid)
    };
    let unavailable = count(room.count.gaps.iter().filter(is_unavailable).count())
        .max(daemonset.status.number_unavailable.into());
    if unavailable >= scaled(&daemonset.rollout_max_unavailable()?, desired).max(1) {
        return None;
    }

    // After an undo, the pods that were never replaced have the current revision and an earlier generation.
    let is_newest =
        |group: &&&PodGroup| is_its(group) && group.generation() == daemonset.template_generation();
    let current = coverage
        .groups
        .iter()
        .find(is_newest)
        .and_then(|group| group.shape.labels.get(REVISION_LABEL));
    let is_old = |Replica { group, pod, .. }: &&Replica| {
        let node = || coverage.cluster.node(pod.node.as_deref()?);
        is_its(group)
            && group.generation() != daemonset.template_generation()
            && (current.is_none() || group.shape.labels.get(REVISION_LABEL) != current)
            && node().is_none_or(|node| placement::is_wanted(daemonset.pod_spec(), node))
    };
    let mut old = Vec::from_iter(room.count.up.iter().filter(is_old).map(Loss::of_rolling));
    old.sort_by_cached_key(|loss| room.shortage(loss.node, loss.cost).is_some());
    let mut zones = HashSet::default();
    old.retain(|loss| zones.insert(room.zones_of(loss.node)));
    let reasons: Option<Vec<Reason>> = old
        .iter()
        .take(MOST_ZONES_ASKED)
        .map(|loss| refusal(room, loss, now))
        .collect();
    // With no old pod up, the rest are on reserved nodes, where they may go.
    Some(reasons.and_then(|reasons| reasons.into_iter().next()))
}

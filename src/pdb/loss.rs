//! What a disruption takes from one PDB.

use k8s_openapi::jiff::Timestamp;

use super::{
    count::{Cause, Count, Gap, Replica},
    coverage::Coverage,
    pod_group::PodGroup,
};
use crate::timings::LONG_UNHEALTHY;

pub struct Loss<'a> {
    pub node: Option<&'a str>,
    /// How many replicas go down. With none, the PDB must still be within its limit.
    pub cost: i64,
    pub is_of_a_node: bool,
    /// An autoscaler evicts a DaemonSet's pod from a node that it has not reserved yet.
    pub comes_before_the_guard_pod: bool,
    /// The group of a pod that a rollout replaces.
    pub rolled: Option<&'a PodGroup>,
}

impl<'a> Loss<'a> {
    /// `cost` is how many replicas are up on it. `None` if it may go past the limit.
    pub fn of_node(count: &Count, node: &'a str, cost: i64, now: Timestamp) -> Option<Self> {
        let mut own_gaps = count.gaps.iter().filter(|gap| gap.node() == Some(node));
        let is_lost_anyway =
            cost == 0 && own_gaps.all(|gap| may_go_past_the_limit(count, gap, now));
        (!is_lost_anyway).then_some(Self {
            node: Some(node),
            cost,
            is_of_a_node: true,
            comes_before_the_guard_pod: false,
            rolled: None,
        })
    }

    /// `None` if its node is reserved, or stays up without it, or it may go past the limit.
    pub fn of_pod(
        coverage: &Coverage<'a>,
        count: &Count<'a>,
        name: &str,
        now: Timestamp,
    ) -> Option<Self> {
        let (group, pod) = coverage.group_of(name)?;
        let node = pod.node.as_deref();
        let is_up = count.up.iter().any(|replica| replica.name == name);
        let owner = group.daemonset().map(|owner| &owner.uid);
        let stands_in = |other: &Replica| {
            other.name != name
                && other.node() == node
                && owner.is_some()
                && other.group.daemonset().map(|owner| &owner.uid) == owner
        };
        // Of two Ready pods that both warm up, the count names only one.
        let is_own =
            |replica: Replica| replica.name == name || pod.is_healthy() && stands_in(&replica);
        let own_gap = count
            .gaps
            .iter()
            .find(|gap| gap.replica().is_some_and(is_own));
        let is_free = node.is_some_and(|node| count.reservation_of(node).is_some())
            || count.up.iter().chain(&count.second_pods).any(stands_in)
            || !is_up && own_gap.is_none_or(|gap| may_go_past_the_limit(count, gap, now));
        (!is_free).then_some(Self {
            node,
            cost: is_up.into(),
            is_of_a_node: false,
            comes_before_the_guard_pod: false,
            rolled: None,
        })
    }

    pub fn by_eviction(self, coverage: &Coverage, pod: &str) -> Self {
        let is_daemon = coverage
            .group_of(pod)
            .is_some_and(|(group, _)| group.daemonset().is_some());
        let node = self.node.and_then(|node| coverage.cluster.node(node));
        let is_held = node.is_some_and(|node| {
            node.is_being_removed() && coverage.cluster.has_live_guard_pod(&node.metadata.name)
        });
        Self {
            comes_before_the_guard_pod: coverage.is_guarded() && is_daemon && is_held,
            ..self
        }
    }

    pub fn by_rollout(self, coverage: &Coverage<'a>, pod: &str) -> Self {
        Self {
            rolled: coverage.group_of(pod).map(|(group, _)| group),
            ..self
        }
    }

    /// Of a pod that is up, and the only one of its DaemonSet on its node.
    pub fn of_rolling(replica: &Replica<'a>) -> Self {
        Self {
            node: replica.node(),
            cost: 1,
            is_of_a_node: false,
            comes_before_the_guard_pod: false,
            rolled: Some(replica.group),
        }
    }

    /// Of each node that this PDB counts.
    pub fn of_each_node(count: &Count<'a>, now: Timestamp) -> impl Iterator<Item = Self> {
        let mut costs = count.costs();
        for node in count.gaps.iter().filter_map(Gap::node) {
            costs.entry(node).or_insert(0);
        }
        costs
            .into_iter()
            .filter_map(move |(node, cost)| Self::of_node(count, node, cost, now))
    }
}

/// `None` unless its pod is unhealthy or missing.
pub fn broken_since(count: &Count, gap: &Gap, now: Timestamp) -> Option<Timestamp> {
    match gap.cause {
        // One that was only let go may yet stay.
        Cause::Unhealthy(replica) if !replica.pod.is_healthy() => Some(replica.pod.since),
        Cause::NoPod(node) => Some(count.cluster.without_a_pod_since(gap.daemonset?, node, now)),
        _ => None,
    }
}

/// A pod that restarts must not let its node go, and one that stays broken must not stop that node's repair.
pub fn may_go_past_the_limit(count: &Count, gap: &Gap, now: Timestamp) -> bool {
    let Some(since) = broken_since(count, gap, now) else {
        return false;
    };
    let node = gap.node().and_then(|node| count.cluster.node(node));
    node.is_some_and(|node| node.is_dead())
        || now.duration_since(since) >= LONG_UNHEALTHY
        || count.pdb.always_allows_unhealthy()
}

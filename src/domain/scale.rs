//! A DaemonSet's scale.

use std::collections::HashSet;

use k8s_openapi::{
    api::autoscaling::v1::{Scale, ScaleSpec, ScaleStatus},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

use super::{placement, pod_group::PodGroup};
use crate::model::{DaemonSet, Node, Nodes};

/// Far above any cluster, and low enough that the disruption controller's sums cannot overflow.
pub const HIGHEST_FLOOR: i32 = 1_000_000;

/// The default count.
pub fn desired(daemonset: &DaemonSet) -> i32 {
    daemonset.status.desired_number_scheduled
}

/// The least that its scale may be. A value that is no count is ignored.
pub fn floor(daemonset: &DaemonSet) -> Option<i32> {
    let value = daemonset.metadata.annotations.min_replicas.as_deref()?;
    value.parse().ok().filter(|floor| (0..=HIGHEST_FLOOR).contains(floor))
}

/// What is wrong with its `min-replicas` annotation, if anything.
pub fn floor_mistake(daemonset: &DaemonSet) -> Option<String> {
    let value = daemonset.metadata.annotations.min_replicas.as_deref().filter(|_| floor(daemonset).is_none())?;
    let value: String = value.chars().take(40).collect();
    let name = crate::names::FLOOR_ANNOTATION;
    Some(format!("{name} is {value:?}, which is no count from 0 to {HIGHEST_FLOOR}, so it is ignored"))
}

/// Whether the count needs more than the DaemonSet's own status.
pub fn needs_census(daemonset: &DaemonSet, count_misscheduled: bool) -> bool {
    count_misscheduled || floor(daemonset).is_some()
}

/// Where a DaemonSet's pods are.
#[derive(Default)]
pub struct Census<'a> {
    /// The nodes with a bound pod.
    pub occupied: HashSet<&'a str>,
    /// The nodes for which a pod waits to be scheduled.
    awaited: HashSet<&'a str>,
}

impl<'a> Census<'a> {
    pub fn of(groups: &[&'a PodGroup]) -> Self {
        let mut census = Self::default();
        census.occupied.reserve(groups.iter().map(|group| group.pods().len()).sum());
        for pod in groups.iter().flat_map(|group| group.pods().values()) {
            let nodes = if pod.is_bound { &mut census.occupied } else { &mut census.awaited };
            nodes.extend(pod.node.as_deref());
        }
        census
    }

    /// The Scale's `spec.replicas`. `nodes` is `None` if they cannot be read.
    pub fn replicas(&self, daemonset: &DaemonSet, count_misscheduled: bool, nodes: Option<&Nodes>) -> i32 {
        let floor = floor(daemonset);
        let is_wanted = |node: &Node| placement::is_wanted(daemonset.pod_spec(), node);
        // The controller counts a Ready pod on a deleted node as healthy, so such a pod must not fill the floor.
        let with_floor = |on_nodes: i32| {
            let on_deleted =
                nodes.map_or(0, |nodes| self.occupied.iter().filter(|name| !nodes.contains_key(**name)).count());
            on_nodes.max(floor.unwrap_or(0)).saturating_add(count(on_deleted))
        };
        if !count_misscheduled {
            return if floor.is_some() { with_floor(desired(daemonset)) } else { desired(daemonset) };
        }

        // The status trails a change of the spec or of nodes, but a cache can trail the status.
        let by_status = desired(daemonset).saturating_add(daemonset.status.number_misscheduled);
        let Some(nodes) = nodes else { return with_floor(by_status.max(count(self.occupied.len()))) };
        // Nothing evicts a pod that was never scheduled, so it holds its node in the count only while that is wanted.
        let given_up =
            self.awaited.difference(&self.occupied).filter(|name| !nodes.get(**name).is_some_and(|it| is_wanted(it)));
        with_floor(self.existing_nodes(nodes, is_wanted)).max(by_status - count(given_up.count()))
    }

    /// How many of `nodes` have a pod, or should.
    pub fn existing_nodes(&self, nodes: &Nodes, is_wanted: impl Fn(&Node) -> bool) -> i32 {
        count(nodes.iter().filter(|(name, node)| self.occupied.contains(name.as_str()) || is_wanted(node)).count())
    }
}

fn count(items: usize) -> i32 {
    items.try_into().unwrap_or(i32::MAX)
}

pub fn scale(daemonset: &DaemonSet, replicas: i32) -> Scale {
    let meta = &daemonset.metadata;
    Scale {
        metadata: ObjectMeta {
            name: Some(meta.name.clone()),
            namespace: Some(meta.namespace.clone()),
            uid: Some(meta.uid.clone()),
            resource_version: Some(meta.resource_version.clone()),
            creation_timestamp: meta.creation_timestamp.clone(),
            ..Default::default()
        },
        spec: Some(ScaleSpec { replicas: Some(replicas) }),
        status: Some(ScaleStatus {
            replicas: daemonset.status.current_number_scheduled,
            selector: Some(daemonset.selector_text()),
        }),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    /// The nodes are "a" and "b", and "tainted".
    fn replicas(count_misscheduled: bool, floor: &str, status: [i32; 2], occupied: &str, awaited: &str) -> i32 {
        let daemonset = json!({
            "metadata": {"annotations": {"daemonset-scale.io/min-replicas": floor}},
            "status": {"desiredNumberScheduled": status[0], "numberMisscheduled": status[1]},
        });
        let tainted = json!({"spec": {"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]}});
        let nodes = [("a", json!({})), ("b", json!({})), ("tainted", tainted)];
        let nodes = nodes.map(|(name, node)| (name.to_owned(), from_value::<Node>(node).unwrap().into())).into();
        let census =
            Census { occupied: occupied.split_whitespace().collect(), awaited: awaited.split_whitespace().collect() };
        census.replicas(&from_value(daemonset).unwrap(), count_misscheduled, Some(&nodes))
    }

    #[test]
    fn a_node_counts_once_if_it_is_wanted_or_has_a_bound_pod() {
        for (status, occupied, awaited, expected) in [
            ([2, 0], "a b", "b", 2),
            ([2, 0], "a tainted deleted", "", 4),
            ([1, 0], "a", "b", 2),
            ([4, 1], "", "", 5),
            ([2, 1], "a b", "tainted", 2),
            ([4, 0], "a b", "tainted deleted", 2),
            ([2, 1], "a b tainted", "tainted", 3),
        ] {
            assert_eq!(replicas(true, "", status, occupied, awaited), expected, "{status:?} {occupied} / {awaited}");
        }
    }

    #[test]
    fn a_pod_on_a_deleted_node_does_not_fill_the_floor() {
        for count_misscheduled in [false, true] {
            let with = |floor, occupied| replicas(count_misscheduled, floor, [2, 0], occupied, "");
            assert_eq!([with("1", "a b"), with("4", "a b"), with("4", "a b deleted")], [2, 4, 5]);
            assert_eq!(["-4", "4.0", "four", "50%", "99999999999"].map(|floor| with(floor, "a b")), [2; 5]);
        }
    }
}

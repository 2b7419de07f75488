//! A guarded node that is deleted with no drain keeps its place like one that was drained.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;

use super::{
    coverage::{Coverage, LostNode},
    guard_settings,
    node_state::NodeState,
    placement,
    pools::Pools,
    reservations::{NodeAtReservation, Reservation, Reservations, Sizes},
};
use crate::k8s::objects::DaemonSet;

/// The lost nodes that this PDB has counted, and that have no reservation yet.
pub fn unrecorded<'a>(
    coverage: &Coverage<'a>,
    reservations: &Reservations,
) -> impl Iterator<Item = &'a LostNode> {
    let lost = coverage
        .cluster
        .lost_nodes()
        .iter()
        .filter(|_| coverage.is_guarded());
    lost.filter(|node| {
        !reservations.nodes.contains_key(&node.uid)
            && daemonsets_on(coverage, node).next().is_some()
    })
}

/// Gives each of those with one of these uids a reservation that awaits a replacement.
pub fn record(
    guarded: &[Coverage],
    uids: &[String],
    stored: &Reservations,
    now: Timestamp,
) -> Reservations {
    let mut recorded = stored.clone();
    for coverage in guarded {
        for node in unrecorded(coverage, stored).filter(|node| uids.contains(&node.uid)) {
            let at = &mut recorded
                .nodes
                .entry(node.uid.clone())
                .or_insert_with(|| reservation(node, now))
                .node;
            let last_seen = node.last_seen.as_ref().map(Arc::as_ref);
            at.zones.extend(
                last_seen
                    .into_iter()
                    .flat_map(|node| guard_settings::zones_of(coverage.pdb, node)),
            );
            // With no replacement good enough, the next count has the node in its pools.
            for daemonset in daemonsets_on(coverage, node) {
                let pools = Pools::new(daemonset, coverage.pdb);
                at.sizes.extend(
                    pools
                        .sizes_with(last_seen, &Sizes::new())
                        .map(|(pool, _)| (pool, i64::MAX)),
                );
            }
        }
    }

    let counts = guarded
        .iter()
        .filter_map(|coverage| coverage.estimate(&recorded, now));
    let sizes = Sizes::from_iter(counts.flat_map(|count| count.sizes()));
    let new = recorded
        .nodes
        .iter_mut()
        .filter(|(uid, _)| !stored.nodes.contains_key(*uid));
    for (pool, size) in new.flat_map(|(_, reservation)| &mut reservation.node.sizes) {
        *size = sizes.get(pool).copied().unwrap_or(*size);
    }
    recorded
}

fn reservation(node: &LostNode, now: Timestamp) -> Reservation {
    Reservation {
        name: node.name.clone(),
        since: now,
        admitted_at: now,
        boot_id: String::new(),
        state: NodeState::AwaitingReplacement { since: now },
        turn_began: None,
        node: NodeAtReservation::default(),
    }
}

fn daemonsets_on<'a>(
    coverage: &Coverage<'a>,
    node: &LostNode,
) -> impl Iterator<Item = &'a DaemonSet> {
    coverage.daemonsets.iter().filter_map(|pods| {
        let daemonset = pods.daemonset.ok()?;
        let is_wanted = node
            .last_seen
            .as_ref()
            .is_none_or(|node| placement::is_wanted_in_service(daemonset.pod_spec(), node));
        let mut members = pods.groups.iter().flat_map(|group| group.pods().values());
        let has_had_a_pod = is_wanted
            && (coverage
                .cluster
                .last_loss_of_a_pod(daemonset, &node.name)
                .is_some()
                || members.any(|pod| pod.node.as_deref() == Some(&node.name)));
        has_had_a_pod.then_some(daemonset)
    })
}

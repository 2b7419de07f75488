//! Which nodes need a guard pod, which may get one, and which are open.

use std::cell::LazyCell;

use k8s_openapi::jiff::Timestamp;

use crate::{
    cache::Snapshot,
    collections::HashSet,
    k8s::objects::{Node, Nodes},
    pdb::{
        coverage::{Cluster, Coverage, LostNode},
        lost, missing,
        node_state::NodeState,
        reservations::Reservations,
    },
};

/// The nodes that need a guard pod: those to which a DaemonSet pod of a guarded PDB is bound.
pub fn to_guard<'a>(guarded: &[Coverage<'a>]) -> HashSet<&'a str> {
    let groups = guarded
        .iter()
        .flat_map(|coverage| &coverage.groups)
        .filter(|group| group.daemonset().is_some());
    groups
        .flat_map(|group| group.pods().values())
        .filter(|pod| pod.is_bound)
        .filter_map(|pod| pod.node.as_deref())
        .collect()
}

/// The nodes of these PDBs that were deleted with no drain, and have no reservation yet.
pub fn lost<'a>(guarded: &[Coverage<'a>], reservations: &Reservations) -> Vec<&'a LostNode> {
    guarded
        .iter()
        .flat_map(|coverage| lost::unrecorded(coverage, reservations))
        .collect()
}

/// They stay while a guarded pod, its DaemonSet or its PDB is replaced.
pub fn keeps_its_guard_pods(snapshot: Snapshot, guarded: &[Coverage], node: &Node) -> bool {
    guarded
        .iter()
        .any(|coverage| coverage.expects_a_pod_on(node))
        || !snapshot.has_reservations()
        || missing::awaited_on(&snapshot, snapshot.reservations(), node)
            .next()
            .is_some()
}

/// The drain of a reserved node waits for its guard pod to be gone.
pub fn may_get_a_guard_pod(snapshot: Snapshot, node: &Node) -> bool {
    match snapshot.reservations().of(node) {
        Some(reservation) => node.is_in_service() && !reservation.state.is_leaving(),
        None => node.is_in_service() || !snapshot.has_lost_reservations(),
    }
}

/// `None` unless it is reserved, and waits for a guard pod to prove it back.
pub fn settled_at(snapshot: Snapshot, node: &Node) -> Option<Timestamp> {
    match snapshot.reservations().of(node)?.state {
        NodeState::Settled { since } => Some(since),
        _ => None,
    }
}

/// For a node that needs a guard pod: whether it could go without waiting. Autoscalers ignore a finished pod.
pub fn is_open(view: &dyn Cluster, node: &Node) -> bool {
    let name = &node.metadata.name;
    let is_held =
        view.has_live_guard_pod(name) || view.has_guard_pod(name) && !node.is_an_autoscalers();
    !is_held && view.reservations().of(node).is_none()
}

/// Those of these PDBs, in the order of their names.
pub fn open<'a>(view: &'a dyn Cluster, guarded: &[Coverage]) -> Vec<&'a Node> {
    let to_guard = LazyCell::new(|| to_guard(guarded));
    let nodes = view
        .nodes()
        .into_iter()
        .flat_map(Nodes::values)
        .map(AsRef::as_ref);
    nodes
        .filter(|node| is_open(view, node) && to_guard.contains(node.metadata.name.as_str()))
        .collect()
}

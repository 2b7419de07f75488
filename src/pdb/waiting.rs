//! The one rule for the drain of every node at once, from one count of each PDB.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;

use super::{
    admit::{Reason, refusal},
    count::Purpose,
    coverage::{Cluster, Coverage, Uncounted, Workloads},
    loss::Loss,
    missing,
    room::Room,
    turns::Queue,
};
use crate::collections::HashMap;

/// Why each node's drain must wait, by its name.
pub type Waiting = HashMap<Box<str>, Vec<Arc<Reason>>>;

/// It has the reasons that `admit` gives a node that does not go without waiting. A PDB that needs a read adds none.
pub fn drains(view: &dyn Cluster, workloads: &Workloads, now: Timestamp) -> Waiting {
    let mut waiting = Waiting::default();
    let mut add = |node: &str, reason: Arc<Reason>| {
        waiting
            .entry(node.into())
            .or_insert_with(|| Vec::with_capacity(1))
            .push(reason);
    };
    let nodes = || {
        view.nodes()
            .into_iter()
            .flat_map(|nodes| nodes.values().map(AsRef::as_ref))
    };
    for coverage in Coverage::all_guarded(view) {
        match coverage.count(workloads, Purpose::Decision, now) {
            Ok(count) => refuse_each(&Room::of(&count), now, &mut add),
            Err(Uncounted::Unread(_) | Uncounted::Unlisted) => {}
            Err(uncounted) => {
                let reason = Arc::new(Reason::uncounted(coverage.pdb, &uncounted));
                for node in coverage.concerned(nodes()) {
                    add(&node.metadata.name, reason.clone());
                }
            }
        }
    }
    if missing::is_any_awaited(view, view.reservations()) {
        for node in nodes() {
            for pdb in missing::awaited_on(view, view.reservations(), node) {
                add(&node.metadata.name, Reason::awaited(pdb).into());
            }
        }
    }
    waiting
}

/// Nodes that are alike get the same answer, so the rule is asked for one of them.
fn refuse_each(room: &Room, now: Timestamp, mut refuse: impl FnMut(&str, Arc<Reason>)) {
    let queue = Queue::of(room, now);
    let mut answers = HashMap::default();
    for loss in Loss::of_each_node(room.count, now) {
        let Some(node) = loss.node else { continue };
        let zones @ (turn, _) = room.zones_of(loss.node);
        let has_room = room.shortages(zones, loss.cost).next().is_none();
        let ahead = turn
            .filter(|_| has_room)
            .and_then(|zone| queue.ahead_of(node, zone));
        if has_room && ahead.is_none() {
            continue;
        }
        let answer = answers
            .entry((zones, loss.cost, ahead))
            .or_insert_with(|| refusal(room, &loss, now).map(Arc::new));
        if let Some(reason) = answer {
            refuse(node, reason.clone());
        }
    }
}

//! What a DaemonSet's PDBs allow now. It names only nodes that those PDBs count, and nothing of another namespace.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::{
    cache::{Snapshot, State},
    k8s::objects::DaemonSet,
    pdb::{
        coverage::{Cluster, Coverage},
        rollouts::{self, Rollout},
        room::Room,
    },
};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Disruptions {
    /// `None` without a PDB.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub room: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    zone: Option<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub reserved_nodes: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    waiting_nodes: BTreeSet<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rollout_waiting: Option<String>,
}

impl Disruptions {
    /// `None` while a cache is stale.
    pub fn of(daemonset: &DaemonSet, state: &State) -> Option<Self> {
        state.decide(|snapshot| Self::under_its_pdbs(daemonset, snapshot))
    }

    fn under_its_pdbs(daemonset: &DaemonSet, snapshot: Snapshot) -> Self {
        let mut found = Self::default();
        let neighbours = snapshot.pdbs().within(&daemonset.metadata.namespace);
        for pdb in neighbours.filter(|pdb| pdb.selects(daemonset.pod_labels())) {
            let mut allowed = pdb.status.disruptions_allowed;
            if let Some(coverage) = snapshot.coverage(pdb).ok().filter(Coverage::is_checked)
                && let Some(count) = coverage.estimate(snapshot.reservations(), snapshot.now())
            {
                if coverage.is_guarded()
                    && let Some(Rollout::Waits(why)) =
                        rollouts::of(daemonset, std::slice::from_ref(&coverage), snapshot.now())
                {
                    found.rollout_waiting = Some(why);
                }
                let room = Room::of(&count);
                allowed = room.size();
                found.zone = found
                    .zone
                    .or(room.current_zone().map(|zone| zone.to_string()));
                found.reserved_nodes.extend(
                    count
                        .reserved_nodes()
                        .iter()
                        .map(|reservation| reservation.name.clone()),
                );
                found
                    .waiting_nodes
                    .extend(count.waits().into_iter().map(|(node, _)| node.clone()));
            }
            found.room = Some(found.room.map_or(allowed, |room| room.min(allowed)));
        }
        found
    }
}

//! What has just gone, and still matters to the drain guard.

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use super::changes::PdbKey;
use crate::{
    collections::{HashMap, HashSet},
    timings::{LONG_UNHEALTHY, TIME_TO_REPLACE_A_PDB},
};

#[derive(Default)]
pub struct Departures {
    /// When the pods were last listed. A list does not show what went before it.
    listed_at: Option<Timestamp>,
    /// When each node last lost a pod that a PDB counts.
    pods: HashMap<String, Timestamp>,
    pdbs: HashMap<PdbKey, DeletedPdb>,
}

/// A guarded PDB that may be about to be made again.
pub struct DeletedPdb {
    pub awaited_until: Instant,
    node_uids: HashSet<String>,
}

impl Departures {
    pub fn last_loss_of_a_pod(&self, node: &str) -> Option<Timestamp> {
        self.pods.get(node).copied().max(self.listed_at)
    }

    /// Those that had a pod on this node.
    pub fn pdbs_of(&self, node_uid: &str) -> impl Iterator<Item = (&PdbKey, &DeletedPdb)> {
        let now = Instant::now();
        self.pdbs
            .iter()
            .filter(move |(_, pdb)| now < pdb.awaited_until && pdb.node_uids.contains(node_uid))
    }

    pub(super) fn note_list(&mut self, now: Timestamp) {
        self.listed_at = Some(now);
    }

    pub(super) fn note_pod(&mut self, node: &str, now: Timestamp) {
        self.pods.insert(node.into(), now);
    }

    pub(super) fn note_pdb(&mut self, pdb: PdbKey, node_uids: HashSet<String>) {
        let awaited_until = Instant::now() + TIME_TO_REPLACE_A_PDB;
        self.pdbs.insert(
            pdb,
            DeletedPdb {
                awaited_until,
                node_uids,
            },
        );
    }

    pub(super) fn expire(&mut self, now: Timestamp) {
        self.pods
            .retain(|_, lost| now.duration_since(*lost) < LONG_UNHEALTHY);
        self.pdbs
            .retain(|_, pdb| Instant::now() < pdb.awaited_until);
    }
}

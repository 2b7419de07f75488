//! The places that are taken in guarded PDBs. They are all in one ConfigMap, so that a write on its version takes one.
//!
//! Each time in it is by the clock of the replica that wrote it. To measure a wait, ask the cluster for its `age`.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::node_state::NodeState;
use crate::k8s::objects::Node;

/// So that one tenant's PDBs cannot fill the ConfigMap.
const MOST_BYTES_OF_PDBS: usize = 64 * 1024;
const MOST_BYTES_OF_SIZES: usize = 16 * 1024;

/// How many nodes each pool is meant to have, by its key. A DaemonSet's namespace and name is the key of all its nodes.
pub type Sizes = BTreeMap<String, i64>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reservations {
    /// The nodes whose drains were admitted, by uid.
    pub nodes: BTreeMap<String, Reservation>,
    /// The nodes whose drains are being refused, by name, which is how a drain asks.
    pub waits: BTreeMap<String, Wait>,
    /// The pods whose deletion was admitted, and may not be stored yet, by namespace and name.
    pub pods: BTreeMap<String, LeavingPod>,
    /// The guarded PDBs, by namespace and name, so that every replica notices when one is missing.
    pub pdbs: BTreeMap<String, GuardedPdb>,
    pub sizes: Sizes,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Reservation {
    #[serde(default)]
    pub name: String,
    pub since: Timestamp,
    /// Each admitted eviction changes it, which cancels a transition that was planned before then.
    pub admitted_at: Timestamp,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub boot_id: String,
    #[serde(default, skip_serializing_if = "NodeState::is_leaving")]
    pub state: NodeState,
    /// When its zone's turn began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn_began: Option<Timestamp>,
    #[serde(skip)]
    pub node: NodeAtReservation,
}

/// Where a node stood when it was reserved. It stays there, whatever happens to its taints, labels or pods.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeAtReservation {
    /// Of the pools that it was in.
    pub sizes: Sizes,
    /// Those of its labels that a PDB takes its zones from.
    pub zones: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Wait {
    pub since: Timestamp,
    pub asked_at: Timestamp,
    /// The namespace and name of the first PDB that refused it.
    pub pdb: String,
    /// Whether it waits for its zone's turn.
    pub is_for_turn: bool,
    /// The namespace and name of a pod that must leave the node first. `pdb` is then any that guards the node.
    pub for_pod: Option<String>,
    /// Whether the node was schedulable when it asked, as with `daemonset-scale reserve`.
    #[serde(default)]
    pub is_in_service: bool,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct LeavingPod {
    /// Empty stands for any pod of its name.
    pub uid: String,
    pub since: Timestamp,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GuardedPdb {
    /// Their names.
    pub daemon_sets: BTreeSet<String>,
    /// Since when it, or one of them, has been missing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub missing_since: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_turn: Option<LastTurn>,
}

/// A zone's turn, which outlasts the reservations that it began with.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LastTurn {
    pub zone: String,
    pub began: Timestamp,
    /// Since when no node of the zone has been down.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub whole_since: Option<Timestamp>,
}

impl Reservation {
    /// Since it was reserved, or last seen in service.
    pub fn has_rebooted(&self, node: &Node) -> bool {
        !self.boot_id.is_empty() && node.boot_id() != self.boot_id
    }
}

impl Reservations {
    pub const NONE: &Self = &Self {
        nodes: BTreeMap::new(),
        waits: BTreeMap::new(),
        pods: BTreeMap::new(),
        pdbs: BTreeMap::new(),
        sizes: BTreeMap::new(),
    };

    pub fn of(&self, node: &Node) -> Option<&Reservation> {
        self.nodes.get(&node.metadata.uid)
    }

    /// A node that is reserved already keeps its place, and is leaving again.
    pub fn reserve(
        &mut self,
        node: &Node,
        mut at: NodeAtReservation,
        turn_began: Option<Timestamp>,
        now: Timestamp,
    ) {
        self.waits.remove(&node.metadata.name);
        let mut since = now;
        if let Some(earlier) = self.of(node) {
            since = earlier.since;
            at.sizes.extend(earlier.node.sizes.clone());
            at.zones.extend(earlier.node.zones.clone());
        }
        let reservation = Reservation {
            name: node.metadata.name.clone(),
            since,
            admitted_at: now,
            boot_id: node.boot_id().into(),
            state: NodeState::Leaving,
            turn_began,
            node: at,
        };
        self.nodes.insert(node.metadata.uid.clone(), reservation);
    }

    pub fn wait_of(&self, node: &Node) -> Option<&Wait> {
        self.waits.get(&node.metadata.name)
    }

    /// A wait keeps its beginning.
    pub fn note_wait(&mut self, node: &Node, mut wait: Wait) {
        if let Some(earlier) = self.waits.remove(&node.metadata.name) {
            wait.since = earlier.since;
        }
        if self.of(node).is_none() {
            self.waits.insert(node.metadata.name.clone(), wait);
        }
    }

    /// A PDB for which there is no room is guarded all the same, but not awaited when it is deleted.
    pub fn remember(&mut self, pdb: String, entry: GuardedPdb) {
        if self.pdbs.get(&pdb) == Some(&entry) {
            return;
        }
        self.pdbs.insert(pdb.clone(), entry);
        let names = self
            .pdbs
            .iter()
            .flat_map(|(pdb, entry)| entry.daemon_sets.iter().chain([pdb]));
        if names.map(|name| name.len() + 16).sum::<usize>() > MOST_BYTES_OF_PDBS {
            self.pdbs.remove(&pdb);
        }
    }

    /// A pool for which there is no room takes no earlier node for a replacement. Whole DaemonSets have the shortest keys.
    pub fn set_sizes(&mut self, mut sizes: Vec<(String, i64)>) {
        sizes.sort_by_key(|(pool, _)| pool.len());
        let mut bytes = 0;
        let fits = |(pool, _): &(String, i64)| {
            bytes += pool.len() + 10;
            bytes <= MOST_BYTES_OF_SIZES
        };
        self.sizes = sizes.into_iter().take_while(fits).collect();
    }

    /// Every time that a wait is measured from.
    pub fn times(&self) -> impl Iterator<Item = Timestamp> {
        let of_nodes = self
            .nodes
            .values()
            .flat_map(|node| [Some(node.admitted_at), node.turn_began, node.state.since()]);
        let of_pdbs = self.pdbs.values().flat_map(|pdb| {
            let turn = pdb.last_turn.as_ref();
            [
                pdb.missing_since,
                turn.map(|turn| turn.began),
                turn.and_then(|turn| turn.whole_since),
            ]
        });
        let of_waits = self
            .waits
            .values()
            .flat_map(|wait| [wait.since, wait.asked_at]);
        of_nodes
            .chain(of_pdbs)
            .flatten()
            .chain(of_waits)
            .chain(self.pods.values().map(|pod| pod.since))
    }
}

//! When each node last lost a pod or a taint, or was itself lost, while that matters to the drain guard.

use k8s_openapi::jiff::Timestamp;

use crate::{collections::HashMap, pdb::coverage::LostNode, timings::LONG_UNHEALTHY};

#[derive(Default)]
pub struct Departures {
    /// A list does not show what went before it.
    pub listed_at: Option<Timestamp>,
    /// When a reservation last ended.
    pub last_release: Option<Timestamp>,
    /// By the node's name, and by the key of any DaemonSet: the node and a PDB may reach the cache after the loss.
    pub pods: HashMap<(String, String), Timestamp>,
    /// These two are by the node's uid.
    pub guard_pods: HashMap<String, Timestamp>,
    /// Any change of them, on a node with a guard pod.
    pub taints: HashMap<String, Timestamp>,
    /// By name, when a node was deleted.
    pub names: HashMap<String, Timestamp>,
    /// Until they have a reservation.
    pub lost_nodes: Vec<LostNode>,
}

impl Departures {
    pub fn expire(&mut self, now: Timestamp) {
        let is_recent = |lost: &Timestamp| now.duration_since(*lost) < LONG_UNHEALTHY;
        self.pods.retain(|_, lost| is_recent(lost));
        self.names.retain(|_, lost| is_recent(lost));
        self.lost_nodes.retain(|node| is_recent(&node.noticed_at));
        self.taints.retain(|_, lost| is_recent(lost));
        self.guard_pods.retain(|_, lost| is_recent(lost));
    }
}

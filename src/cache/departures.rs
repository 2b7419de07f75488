//! When each node last lost a pod or a taint, while that matters to the drain guard. A node is its uid.

use k8s_openapi::jiff::Timestamp;

use crate::{collections::HashMap, timings::LONG_UNHEALTHY};

#[derive(Default)]
pub struct Departures {
    /// A list does not show what went before it.
    pub listed_at: Option<Timestamp>,
    /// By node, and by the namespace and name of any DaemonSet: a PDB may come, or come back, after the loss.
    pub pods: HashMap<(String, String), Timestamp>,
    pub guard_pods: HashMap<String, Timestamp>,
    /// Any change of them, on a node with a guard pod.
    pub taints: HashMap<String, Timestamp>,
}

impl Departures {
    pub fn expire(&mut self, now: Timestamp) {
        let is_recent = |lost: &Timestamp| now.duration_since(*lost) < LONG_UNHEALTHY;
        self.pods.retain(|_, lost| is_recent(lost));
        self.taints.retain(|_, lost| is_recent(lost));
        self.guard_pods.retain(|_, lost| is_recent(lost));
    }
}

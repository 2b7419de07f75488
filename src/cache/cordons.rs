//! The cordoned nodes, and the pods that are not to be linked just now. The link's `cordon.rs` has the protocol.

use tokio::time::Instant;

use crate::{
    collections::{HashMap, HashSet},
    timings::{CORDON_DEADLINE, HOLD_AFTER_UNLINK, HOLD_WHEN_NEW},
};

/// The cordoned nodes, and the pods that wait for a cordon that may be on its way.
#[derive(Default)]
pub struct Cordons {
    nodes: HashSet<String>,
    /// By pod uid.
    holds: HashMap<String, Hold>,
}

struct Hold {
    until: Instant,
    node: Option<String>,
}

impl Cordons {
    pub fn is_cordoned(&self, node: &str) -> bool {
        self.nodes.contains(node)
    }

    pub fn any(&self) -> bool {
        !self.nodes.is_empty()
    }

    pub fn forget_nodes(&mut self) {
        self.nodes.clear();
    }

    /// Returns whether that is news, which ends the holds on the node.
    pub fn note_node(&mut self, node: &str, is_cordoned: bool) -> bool {
        let is_news = if is_cordoned {
            self.nodes.insert(node.into())
        } else {
            self.nodes.remove(node)
        };
        if is_news {
            self.holds
                .retain(|_, hold| hold.node.as_deref() != Some(node));
        }
        is_news
    }

    /// For a pod that should be linked and is not. Unless it has just lost its link, it is new.
    pub fn hold(&mut self, pod_uid: String, node: Option<String>, was_linked: bool) {
        let wait = if was_linked {
            HOLD_AFTER_UNLINK
        } else {
            HOLD_WHEN_NEW
        };
        self.holds.insert(
            pod_uid,
            Hold {
                until: Instant::now() + wait,
                node,
            },
        );
    }

    pub fn expire_holds(&mut self) {
        self.holds.retain(|_, hold| hold.until > Instant::now());
    }

    /// The pod is not to be linked before this moment.
    pub fn held_until(&self, pod_uid: &str) -> Option<Instant> {
        self.holds.get(pod_uid).map(|hold| hold.until)
    }

    /// Whether the pod's hold lasts until a cordon that arrives now is stored.
    pub fn holds_throughout_a_cordon(&self, pod_uid: &str) -> bool {
        self.held_until(pod_uid)
            .is_some_and(|until| until > Instant::now() + CORDON_DEADLINE)
    }
}

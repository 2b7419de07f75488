//! The cordoned nodes, and the pods that are not to be linked just now. The link's `cordon.rs` has the protocol.

use tokio::time::Instant;

use crate::{
    collections::HashMap,
    k8s::objects::compare_versions,
    timings::{CORDON_DEADLINE, HOLD_AFTER_UNLINK, HOLD_WHEN_NEW},
};

/// The cordoned nodes, and the pods that wait for a cordon that may be on its way.
#[derive(Default)]
pub struct Cordons {
    nodes: HashMap<String, Cordon>,
    /// By pod uid.
    holds: HashMap<String, Hold>,
}

struct Cordon {
    /// Of the node, when we first saw it cordoned.
    version: String,
    had_links: bool,
}

struct Hold {
    until: Instant,
    node: Option<String>,
}

impl Cordons {
    pub fn is_cordoned(&self, node: &str) -> bool {
        self.nodes.contains_key(node)
    }

    pub fn had_links(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|cordon| cordon.had_links)
    }

    /// A pod on this node was linked up to this version of it.
    pub fn note_linked_until(&mut self, node: &str, version: &str) {
        if let Some(cordon) = self.nodes.get_mut(node) {
            cordon.had_links |=
                compare_versions(version, &cordon.version).is_some_and(|order| order.is_gt());
        }
    }

    pub fn any(&self) -> bool {
        !self.nodes.is_empty()
    }

    pub fn forget_nodes(&mut self) {
        self.nodes.clear();
    }

    /// Takes the node's version if it is cordoned. Returns whether that is news, which ends the holds on the node.
    pub fn note_node(&mut self, node: &str, cordoned: Option<&str>) -> bool {
        let is_news = cordoned.is_some() != self.is_cordoned(node);
        match cordoned {
            Some(version) => {
                self.nodes.entry(node.into()).or_insert_with(|| Cordon {
                    version: version.into(),
                    had_links: false,
                });
            }
            None => {
                self.nodes.remove(node);
            }
        }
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

//! The guard pods that exist. There is one for each node, so little is kept of it.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use crate::{
    k8s::{client::watcher::Event, objects::Pod},
    names,
};

/// A guard pod bypasses the scheduler. Put back at once, it would take the room that was made for a user's pod.
const WAIT_AFTER_PREEMPTION: Duration = Duration::from_secs(30);

/// The longest name of a pod.
const NAME_LENGTH: usize = 253;

/// One name for each node, so that no node gets two guard pods.
pub fn pod_name(node: &str) -> String {
    let name = format!("{}-{node}", names::GUARD);
    if name.len() <= NAME_LENGTH {
        return name;
    }
    let start: String = name.chars().take(NAME_LENGTH - 17).collect();
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, node.as_bytes());
    let end: String = digest
        .as_ref()
        .iter()
        .take(8)
        .map(|byte| format!("{byte:02x}"))
        .collect();
    format!("{}-{end}", start.trim_end_matches('.'))
}

/// The node of a pod in our own namespace, if it is that node's guard pod.
pub fn guarded_node(pod: &Pod) -> Option<&str> {
    pod.spec
        .node_name
        .as_deref()
        .filter(|node| pod.name() == pod_name(node))
}

#[derive(Default)]
pub struct GuardPods {
    by_node: HashMap<Box<str>, GuardPod>,
    /// Until when each of these nodes gets no new one.
    preempted: HashMap<String, Instant>,
}

#[derive(PartialEq)]
pub enum GuardPod {
    Starting,
    Running,
    /// The kubelet's words, as on a full node.
    Failed(Box<str>),
}

impl GuardPods {
    pub fn on(&self, node: &str) -> Option<&GuardPod> {
        self.by_node.get(node)
    }

    pub fn all(&self) -> impl Iterator<Item = (&str, &GuardPod)> {
        self.by_node.iter().map(|(node, pod)| (&**node, pod))
    }

    pub fn preempted_until(&self, node: &str) -> Option<Instant> {
        self.preempted.get(node).copied()
    }

    /// Returns whether anything has changed.
    pub(super) fn apply(&mut self, event: &Event<Pod>, own_namespace: &str) -> bool {
        match event {
            Event::Init => self.by_node.clear(),
            Event::Confirmed(now) => self.preempted.retain(|_, until| *until > *now),
            Event::Apply(pod) | Event::Delete(pod) if pod.metadata.namespace == own_namespace => {
                let Some(node) = guarded_node(pod) else {
                    return false;
                };
                if pod.is_preempted() {
                    self.preempted
                        .insert(node.into(), Instant::now() + WAIT_AFTER_PREEMPTION);
                }
                match (event, pod.failure()) {
                    (Event::Delete(_), _) => self.by_node.remove(node),
                    (_, Some(words)) => self
                        .by_node
                        .insert(node.into(), GuardPod::Failed(words.into())),
                    _ if pod.is_pending() => self.by_node.insert(node.into(), GuardPod::Starting),
                    _ => self.by_node.insert(node.into(), GuardPod::Running),
                };
                return true;
            }
            _ => {}
        }
        false
    }
}

#[test]
fn long_node_names_get_distinct_valid_pod_names() {
    let [first, second] = ["a", "b"].map(|last| pod_name(&format!("{}{last}", "x.".repeat(126))));
    assert!(first != second && first.len() <= NAME_LENGTH && !first.contains(".-"));
}

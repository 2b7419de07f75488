//! The guard pods that exist. There is one for each node, so little is kept of it.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use crate::{client::watcher::Event, domain::guard, model::Pod};

/// A guard pod bypasses the scheduler. Put back at once, it would take the room that was made for a user's pod.
const WAIT_AFTER_PREEMPTION: Duration = Duration::from_secs(30);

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
                let Some(node) = guard::guarded_node(pod) else { return false };
                if pod.is_preempted() {
                    self.preempted.insert(node.into(), Instant::now() + WAIT_AFTER_PREEMPTION);
                }
                match (event, pod.failure()) {
                    (Event::Delete(_), _) => self.by_node.remove(node),
                    (_, Some(words)) => self.by_node.insert(node.into(), GuardPod::Failed(words.into())),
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

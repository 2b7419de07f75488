//! The server's own pods.

use std::collections::BTreeMap;

use crate::{
    k8s::{
        client::watcher::Event,
        objects::{Meta, Pod},
    },
    names,
};

/// By the pod's name, each with whether the watch brought it, and not a list.
#[derive(Default)]
pub struct Replicas(BTreeMap<String, (Replica, bool)>);

#[derive(Clone)]
pub struct Replica {
    pub pod: Meta,
    /// `None` unless it is in the Service.
    pub serves_from: Option<String>,
}

impl Replica {
    /// `None` unless the pod is one of the server's.
    pub fn of(pod: &Pod, own_namespace: &str) -> Option<Self> {
        let is_ours = pod.metadata.namespace == own_namespace
            && pod.metadata.labels.get(names::NAME_LABEL) == Some(names::APP);
        is_ours.then(|| Self {
            pod: pod.metadata.clone(),
            serves_from: pod
                .spec
                .node_name
                .clone()
                .filter(|_| pod.is_ready() && !pod.is_terminating()),
        })
    }
}

impl Replicas {
    pub fn all(&self) -> impl Iterator<Item = &Replica> {
        self.0.values().map(|(replica, _)| replica)
    }

    /// A list reads etcd, and so proves nothing of a kube-apiserver whose watches lag.
    pub(super) fn barrier_of(&self, pod: &str) -> Option<&str> {
        let (replica, _) = self.0.get(pod).filter(|(_, is_watched)| *is_watched)?;
        replica.pod.annotations.barrier.as_deref()
    }

    /// Returns whether it has changed one.
    pub(super) fn apply(
        &mut self,
        event: &Event<Pod>,
        own_namespace: &str,
        is_watched: bool,
    ) -> bool {
        match event {
            Event::Init => self.0.clear(),
            Event::Apply(pod) if let Some(replica) = Replica::of(pod, own_namespace) => {
                self.0.insert(pod.name().into(), (replica, is_watched));
                return true;
            }
            Event::Apply(pod) | Event::Delete(pod) if pod.metadata.namespace == own_namespace => {
                self.0.remove(pod.name());
            }
            _ => {}
        }
        false
    }
}

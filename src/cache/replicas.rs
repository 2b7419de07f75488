//! The server's own replicas that are Ready.

use std::collections::BTreeMap;

use crate::{
    k8s::{
        client::watcher::Event,
        objects::{ObjectRef, Pod},
    },
    names,
};

/// By the pod's name.
#[derive(Default)]
pub struct Replicas(BTreeMap<String, Replica>);

#[derive(Clone)]
pub struct Replica {
    pub pod: ObjectRef,
    pub node: String,
}

impl Replica {
    /// `None` unless the pod is a replica that serves.
    pub fn of(pod: &Pod, own_namespace: &str) -> Option<Self> {
        let is_ours = pod.metadata.namespace == own_namespace
            && pod.metadata.labels.get(names::NAME_LABEL) == Some(names::APP);
        if !is_ours || !pod.is_ready() || pod.is_terminating() {
            return None;
        }
        Some(Self {
            pod: (&pod.metadata).into(),
            node: pod.spec.node_name.clone()?,
        })
    }
}

impl Replicas {
    pub fn all(&self) -> impl Iterator<Item = &Replica> {
        self.0.values()
    }

    pub(super) fn apply(&mut self, event: &Event<Pod>, own_namespace: &str) {
        match event {
            Event::Init => self.0.clear(),
            Event::Apply(pod) if let Some(replica) = Replica::of(pod, own_namespace) => {
                self.0.insert(pod.name().into(), replica);
            }
            Event::Apply(pod) | Event::Delete(pod) if pod.metadata.namespace == own_namespace => {
                self.0.remove(pod.name());
            }
            _ => {}
        }
    }
}

//! Pods with the same labels and owners. They are matched against PDBs once, and each keeps only what differs.

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
};

use k8s_openapi::jiff::Timestamp;

use super::owner_references;
use crate::{
    collections::HashMap,
    k8s::objects::{Labels, Node, OwnerReference, Pod},
};

pub type Name = Arc<str>;

#[derive(Debug, PartialEq)]
pub struct Shape {
    pub labels: Labels,
    pub owners: Vec<OwnerReference>,
}

impl Eq for Shape {}

impl Hash for Shape {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.labels.hash(hasher);
        for owner in self.owners.iter() {
            owner.uid.hash(hasher);
        }
    }
}

pub struct PodGroup {
    pub shape: Arc<Shape>,
    /// The names of the PDBs that select it.
    pub pdbs: Vec<Name>,
    pods: HashMap<Name, Member>,
}

pub struct Member {
    pub uid: Box<str>,
    pub version: Box<str>,
    /// The node that it is bound to, or that it waits to be scheduled on.
    pub node: Option<Box<str>>,
    pub is_bound: bool,
    /// These two are by our own clock in the server, and as the pod states them in a command.
    pub first_seen: Timestamp,
    /// Since when it has been as healthy, or as unhealthy, as it is.
    pub since: Timestamp,
    /// When its readiness last changed, by its kubelet's clock.
    pub transition: Option<Timestamp>,
    /// Whether it has been as it is since before we first saw it.
    pub is_older_than_seen: bool,
    pub is_ready: bool,
    pub is_terminating: bool,
}

impl From<&Pod> for Member {
    fn from(pod: &Pod) -> Self {
        Self {
            uid: pod.metadata.uid.as_str().into(),
            version: pod.metadata.resource_version.as_str().into(),
            node: pod.spec.node().map(Into::into),
            is_bound: pod.spec.node_name.is_some(),
            first_seen: pod.created(),
            transition: pod.readiness_changed(),
            is_older_than_seen: false,
            since: match &pod.metadata.deletion_timestamp {
                Some(deleted) if pod.is_ready() => deleted.0,
                _ => pod.readiness_changed().unwrap_or(pod.created()),
            },
            is_ready: pod.is_ready(),
            is_terminating: pod.is_terminating(),
        }
    }
}

impl Member {
    /// `earlier` is what was last seen under its name.
    pub fn seen(pod: &Pod, earlier: Option<&Self>, now: Timestamp) -> Self {
        let new = Self {
            first_seen: now,
            since: now,
            ..Self::from(pod)
        };
        match earlier.filter(|earlier| earlier.uid == new.uid) {
            None => Self {
                is_older_than_seen: true,
                ..new
            },
            Some(earlier)
                if (earlier.is_healthy(), earlier.transition)
                    == (new.is_healthy(), new.transition) =>
            {
                Self {
                    first_seen: earlier.first_seen,
                    since: earlier.since,
                    is_older_than_seen: earlier.is_older_than_seen,
                    ..new
                }
            }
            Some(earlier) => Self {
                first_seen: earlier.first_seen,
                ..new
            },
        }
    }

    /// Since when it has been Ready, at least. Before we saw it, only its own kubelet's heartbeat measures that.
    pub fn ready_since(&self, node: Option<&Node>, now: Timestamp) -> Timestamp {
        let by_kubelet = || {
            now.checked_sub(node?.last_heartbeat()?.duration_since(self.transition?))
                .ok()
        };
        by_kubelet()
            .filter(|_| self.is_older_than_seen)
            .map_or(self.since, |since| since.min(self.since))
    }

    /// Unless it was evicted, which only a PDB's status shows.
    pub fn is_healthy(&self) -> bool {
        self.is_ready && !self.is_terminating
    }
}

impl PodGroup {
    pub fn new(shape: Arc<Shape>, pdbs: Vec<Name>) -> Self {
        Self {
            shape,
            pdbs,
            pods: HashMap::default(),
        }
    }

    pub fn daemonset(&self) -> Option<&OwnerReference> {
        owner_references::daemonset(&self.shape.owners)
    }

    pub fn is_linked(&self) -> bool {
        owner_references::is_linked(&self.shape.owners)
    }

    /// Of the DaemonSet's template, when these pods were made.
    pub fn generation(&self) -> i64 {
        let label = self.shape.labels.get("pod-template-generation");
        label.and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    /// By name.
    pub fn pods(&self) -> &HashMap<Name, Member> {
        &self.pods
    }

    pub fn insert(&mut self, name: Name, pod: Member) {
        self.pods.insert(name, pod);
    }

    pub fn remove(&mut self, name: &str) {
        self.pods.remove(name);
    }
}

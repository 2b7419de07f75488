//! Pods with the same labels and owners. They are matched against PDBs once, and each keeps only what differs.

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
};

use k8s_openapi::jiff::Timestamp;

use super::owner_references;
use crate::{
    collections::HashMap,
    k8s::objects::{Labels, OwnerReference, Pod},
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
    pub created: Timestamp,
    /// Since when it has been as healthy, or as unhealthy, as it is.
    pub since: Timestamp,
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
            created: pod.created(),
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

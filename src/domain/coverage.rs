//! What a PDB covers, whether it is served, and its numbers. The server and the command line both ask here.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::jiff::Timestamp;

use super::{
    owner_references,
    pdb_status::{DELETION_TIMEOUT, Numbers},
    pod_group::PodGroup,
    rules::{Choice, Rules},
    sync_failure::NoScale,
};
use crate::model::{DaemonSet, Nodes, OwnerReference, Pdb};

/// A view of a cluster: the server's caches, or what a command has read.
pub trait Cluster {
    fn rules(&self) -> &Rules;

    fn pdb(&self, namespace: &str, name: &str) -> Option<&Pdb>;

    /// The DaemonSet that `owner` refers to, and not a later one of the same name.
    fn daemonset(&self, namespace: &str, owner: &OwnerReference) -> Option<&DaemonSet>;

    /// `None` if they cannot be read.
    fn nodes(&self) -> Option<&Nodes>;

    /// Under whichever PDB.
    fn pods_of(&self, daemonset: &DaemonSet) -> Vec<&PodGroup>;

    /// Its Scale's `spec.replicas`.
    fn replicas(&self, daemonset: &DaemonSet) -> i32;

    /// The pods that an earlier status of any PDB listed as evicted, and when.
    fn evictions(&self, _namespace: &str) -> Option<&HashMap<String, Timestamp>> {
        None
    }

    /// Whether the group's pods get the link on a node that is not cordoned.
    /// `None` when the answer hangs on a DaemonSet that is unknown.
    fn wants_link(&self, namespace: &str, group: &PodGroup) -> Option<bool> {
        let pdbs = || group.pdbs.iter().filter_map(|name| self.pdb(namespace, name));
        let Some(owner) = group.daemonset().filter(|_| self.rules().wants_link(Choice::In, pdbs())) else {
            return Some(false);
        };
        let choice = Choice::of(&self.daemonset(namespace, owner)?.metadata);
        Some(self.rules().wants_link(choice, pdbs()))
    }
}

/// The scale behind a controller that is no DaemonSet.
#[derive(Clone, Debug)]
pub struct Workload {
    /// A Deployment stands for all its ReplicaSets. Any other controller stands for itself.
    pub reference: OwnerReference,
    pub replicas: Result<i32, NoScale>,
}

/// By the uid of each controller.
pub type Workloads = HashMap<String, Workload>;

/// One PDB with the pods that it selects.
pub struct Coverage<'a> {
    pub cluster: &'a dyn Cluster,
    pub pdb: &'a Pdb,
    pub groups: Vec<&'a PodGroup>,
    pub daemonsets: Vec<DaemonSetPods<'a>>,
}

/// The selected pods of one DaemonSet.
pub struct DaemonSetPods<'a> {
    pub owner: &'a OwnerReference,
    /// `None` if it is brand new, or gone.
    pub daemonset: Option<&'a DaemonSet>,
    pub linked: usize,
    pub unlinked: usize,
    /// Whether all of them get the link on a node that is not cordoned.
    pub wants_links: bool,
}

/// Why the expected pods cannot be added up.
#[derive(Debug)]
pub enum Uncounted {
    UnknownDaemonSet(OwnerReference),
    /// The scales of these controllers must be read first.
    Unread(Vec<OwnerReference>),
    /// The sync fails with this message, whatever is read.
    Failure(String),
}

/// The selected pods' health, as the disruption controller judges it.
pub struct Health<'a> {
    pub healthy: i64,
    /// The pods that were evicted, and have not begun to terminate, each with the time of its eviction.
    pub evicted: BTreeMap<&'a str, Timestamp>,
}

impl<'a> Coverage<'a> {
    pub fn of(cluster: &'a dyn Cluster, pdb: &'a Pdb, groups: Vec<&'a PodGroup>) -> Self {
        let namespace = &pdb.metadata.namespace;
        let mut daemonsets = BTreeMap::new();
        for group in &groups {
            let Some(owner) = group.daemonset() else { continue };
            let daemonset = cluster.daemonset(namespace, owner);
            let new = DaemonSetPods { owner, daemonset, linked: 0, unlinked: 0, wants_links: true };
            let pods = daemonsets.entry(&owner.uid).or_insert(new);
            let count = if group.is_linked() { &mut pods.linked } else { &mut pods.unlinked };
            *count += group.pods().len();
            pods.wants_links &= cluster.wants_link(namespace, group) != Some(false);
        }
        Self { cluster, pdb, groups, daemonsets: daemonsets.into_values().collect() }
    }

    pub fn has_linked_pods(&self) -> bool {
        self.daemonsets.iter().any(|pods| pods.linked > 0)
    }

    pub fn has_unlinked_pods(&self) -> bool {
        self.daemonsets.iter().any(|pods| pods.unlinked > 0)
    }

    fn wants_links(&self) -> bool {
        self.daemonsets.iter().all(|pods| pods.wants_links)
    }

    pub fn has_fallback(&self) -> bool {
        !self.daemonsets.is_empty() && self.cluster.rules().completes(self.pdb, self.wants_links())
    }

    pub fn is_served(&self) -> bool {
        self.cluster.rules().serves(self.pdb, self.wants_links())
    }

    /// The controllers that are no DaemonSets, each with its first pod by name. The order never varies.
    pub fn other_controllers(&self) -> Vec<(&'a OwnerReference, &'a str)> {
        let mut controllers = BTreeMap::new();
        for group in self.groups.iter().filter(|group| group.daemonset().is_none()) {
            if let Some((owner, pod)) = owner_references::controller(&group.shape.owners).zip(group.pods().keys().min())
            {
                let (_, first) = controllers.entry(&owner.uid).or_insert((owner, &**pod));
                *first = (*first).min(pod);
            }
        }
        controllers.into_values().collect()
    }

    /// The sum of the DaemonSets' scales.
    pub fn daemonset_replicas(&self) -> Result<i64, Uncounted> {
        self.sum_over_daemonsets(|cluster, daemonset| cluster.replicas(daemonset))
    }

    pub fn sum_over_daemonsets(&self, replicas: impl Fn(&dyn Cluster, &DaemonSet) -> i32) -> Result<i64, Uncounted> {
        let mut sum = 0;
        for pods in &self.daemonsets {
            let daemonset = pods.daemonset.ok_or_else(|| Uncounted::UnknownDaemonSet(pods.owner.clone()))?;
            sum += i64::from(replicas(self.cluster, daemonset));
        }
        Ok(sum)
    }

    /// The sum of the other workloads' scales.
    pub fn other_replicas(&self, workloads: &Workloads) -> Result<i64, Uncounted> {
        let mut scales = HashMap::new();
        let mut unread = Vec::new();
        for (controller, pod) in self.other_controllers() {
            match workloads.get(&controller.uid) {
                Some(Workload { reference, replicas: Ok(replicas) }) => {
                    scales.insert(&reference.uid, i64::from(*replicas));
                }
                Some(Workload { replicas: Err(cause), .. }) => {
                    return Err(Uncounted::Failure(cause.message(controller, pod)));
                }
                None => unread.push(controller.clone()),
            }
        }
        if unread.is_empty() { Ok(scales.values().sum()) } else { Err(Uncounted::Unread(unread)) }
    }

    pub fn expected_pods(&self, workloads: &Workloads) -> Result<i64, Uncounted> {
        if !self.pdb.needs_scale() {
            return Ok(count(self.groups.iter().map(|group| group.pods().len()).sum()));
        }
        Ok(self.daemonset_replicas()? + self.other_replicas(workloads)?)
    }

    /// Its cost follows the evictions, and not the number of pods.
    pub fn health(&self, now: Timestamp) -> Health<'a> {
        let listed = self.pdb.status.disrupted_pods.iter().map(|(name, at)| (name, at.0, true));
        let remembered = self.cluster.evictions(&self.pdb.metadata.namespace).into_iter().flatten();
        let recent = listed.chain(remembered.map(|(name, at)| (name, *at, false)));

        let mut health =
            Health { healthy: count(self.groups.iter().map(|it| it.healthy()).sum()), evicted: BTreeMap::new() };
        for (name, at, is_listed) in recent.filter(|(_, at, _)| now.duration_since(*at) < DELETION_TIMEOUT) {
            let Some(pod) = self.groups.iter().find_map(|group| group.pods().get(name.as_str())) else { continue };
            // A remembered eviction says nothing about a later pod of the same name.
            if !pod.is_terminating && (is_listed || pod.created <= at) && !health.evicted.contains_key(name.as_str()) {
                health.evicted.insert(name, at);
                health.healthy -= i64::from(pod.is_ready);
            }
        }
        health
    }

    pub fn numbers(&self, expected_pods: i64, now: Timestamp) -> Numbers {
        Numbers::compute(self.pdb.limit().as_ref(), expected_pods, self.health(now).healthy)
    }
}

pub fn count(items: usize) -> i64 {
    items.try_into().unwrap_or(i64::MAX)
}

//! What a PDB covers, and whether it is served or guarded. The server and the command line both ask here.

use std::{collections::BTreeMap, fmt};

use k8s_openapi::jiff::Timestamp;

use super::{
    install::{Choice, Install, asks_for_guard},
    numbers::DELETION_TIMEOUT,
    owner_references, placement,
    pod_group::{Member, PodGroup},
    reservations::Reservations,
    scale,
    sync_failure::{self, NoScale},
};
use crate::{
    collections::HashMap,
    k8s::objects::{DaemonSet, Node, Nodes, OwnerReference, Pdb},
};

/// A view of a cluster: the server's caches, or what a command has read.
pub trait Cluster {
    fn install(&self) -> &Install;

    fn pdb(&self, namespace: &str, name: &str) -> Option<&Pdb>;

    /// The DaemonSet that `owner` refers to, and not a later one of the same name.
    fn daemonset(&self, namespace: &str, owner: &OwnerReference) -> Option<&DaemonSet>;

    /// `None` if they cannot be read.
    fn nodes(&self) -> Option<&Nodes>;

    /// Empty if they cannot be read.
    fn reservations(&self) -> &Reservations;

    /// The pods that an earlier status of any PDB listed as evicted, and when.
    fn evictions(&self, _namespace: &str) -> Option<&HashMap<String, Timestamp>> {
        None
    }

    /// Whether the node has a guard pod that has not finished. Autoscalers see no other.
    fn has_live_guard_pod(&self, node: &str) -> bool;

    /// When the node last lost a pod that a PDB counts. If that is not known, the latest that it can have been.
    fn last_loss_of_a_pod(&self, _node: &str, now: Timestamp) -> Timestamp {
        now
    }

    /// Whether Karpenter is removing the node, and has yet to get past its guard pod.
    fn holds_karpenter(&self, node: &Node) -> bool {
        node.is_tainted_by_karpenter() && self.has_live_guard_pod(&node.metadata.name)
    }

    /// Whether the group's pods get the link on a node that is not cordoned.
    /// `None` when the answer hangs on a DaemonSet that is unknown.
    fn wants_link(&self, namespace: &str, group: &PodGroup) -> Option<bool> {
        let pdbs = || {
            group
                .pdbs
                .iter()
                .filter_map(|name| self.pdb(namespace, name))
        };
        let Some(owner) = group.daemonset() else {
            return Some(false);
        };
        if !self.install().wants_link(Choice::In, pdbs()) {
            return Some(false);
        }
        let choice = Choice::of(&self.daemonset(namespace, owner)?.metadata);
        Some(self.install().wants_link(choice, pdbs()))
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
    pub groups: Vec<&'a PodGroup>,
}

impl DaemonSetPods<'_> {
    pub fn linked(&self) -> usize {
        self.groups
            .iter()
            .filter(|group| group.is_linked())
            .map(|group| group.pods().len())
            .sum()
    }

    pub fn has_unlinked(&self) -> bool {
        self.groups.iter().any(|group| !group.is_linked())
    }
}

/// Why the expected pods cannot be added up.
#[derive(Debug)]
pub enum Uncounted {
    UnknownDaemonSet(OwnerReference),
    /// The scales of these controllers must be read first.
    Unread(Vec<OwnerReference>),
    /// The sync fails with this message, whatever is read.
    Failure(String),
    /// It selects more other controllers than we read. This message says so.
    TooManyOwners(String),
}

impl fmt::Display for Uncounted {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::UnknownDaemonSet(owner) => write!(out, "DaemonSet {} is not known", owner.name),
            Self::Unread(_) => out.write_str("the scale of another workload could not be read"),
            Self::Failure(message) | Self::TooManyOwners(message) => out.write_str(message),
        }
    }
}

impl<'a> Coverage<'a> {
    pub fn of(cluster: &'a dyn Cluster, pdb: &'a Pdb, groups: Vec<&'a PodGroup>) -> Self {
        let mut daemonsets = BTreeMap::new();
        for group in &groups {
            let Some(owner) = group.daemonset() else {
                continue;
            };
            let daemonset = cluster.daemonset(&pdb.metadata.namespace, owner);
            let pods = daemonsets.entry(&owner.uid).or_insert(DaemonSetPods {
                owner,
                daemonset,
                groups: Vec::new(),
            });
            pods.groups.push(*group);
        }
        Self {
            cluster,
            pdb,
            groups,
            daemonsets: daemonsets.into_values().collect(),
        }
    }

    pub fn has_linked_pods(&self) -> bool {
        self.daemonsets.iter().any(|pods| pods.linked() > 0)
    }

    pub fn has_unlinked_pods(&self) -> bool {
        self.daemonsets.iter().any(DaemonSetPods::has_unlinked)
    }

    /// Whether its status depends on us.
    pub fn is_served(&self) -> bool {
        !self.daemonsets.is_empty() && self.cluster.install().serves(self.pdb)
    }

    pub fn is_guarded(&self) -> bool {
        !self.daemonsets.is_empty()
            && self
                .cluster
                .install()
                .guards_pdb(self.pdb, self.known_daemonsets())
    }

    /// Whether its evictions pass the eviction check.
    pub fn is_checked(&self) -> bool {
        self.is_served() || self.is_guarded()
    }

    /// One that asks for the drain guard on the PDB's behalf.
    pub fn guarding_daemonset(&self) -> Option<&'a DaemonSet> {
        self.known_daemonsets()
            .find(|daemonset| asks_for_guard(&daemonset.metadata))
    }

    pub fn known_daemonsets(&self) -> impl Iterator<Item = &'a DaemonSet> {
        self.daemonsets.iter().filter_map(|pods| pods.daemonset)
    }

    pub fn pod(&self, name: &str) -> Option<&'a Member> {
        self.groups.iter().find_map(|group| group.pods().get(name))
    }

    /// Whether one of its DaemonSets belongs on this node while that is in service.
    pub fn expects_a_pod_on(&self, node: &Node) -> bool {
        self.known_daemonsets()
            .any(|daemonset| placement::is_wanted_in_service(daemonset.pod_spec(), node))
    }

    /// Whether it has a pod on this node, or should have.
    pub fn concerns(&self, node: &Node) -> bool {
        self.expects_a_pod_on(node) || self.pods_on(&node.metadata.name).next().is_some()
    }

    pub fn pods_on(&self, node: &str) -> impl Iterator<Item = &'a Member> {
        let pods = self.groups.iter().flat_map(|group| group.pods().values());
        pods.filter(move |pod| pod.node.as_deref() == Some(node))
    }

    /// Those of no DaemonSet.
    pub fn other_groups(&self) -> Vec<&'a PodGroup> {
        self.groups
            .iter()
            .copied()
            .filter(|group| group.daemonset().is_none())
            .collect()
    }

    /// The controllers that are no DaemonSets, each with its first pod by name. The order never varies.
    pub fn other_controllers(&self) -> Vec<(&'a OwnerReference, &'a str)> {
        let mut controllers = BTreeMap::new();
        for group in self.other_groups() {
            if let Some((owner, pod)) =
                owner_references::controller(&group.shape.owners).zip(group.pods().keys().min())
            {
                let (_, first) = controllers.entry(&owner.uid).or_insert((owner, &**pod));
                *first = (*first).min(pod);
            }
        }
        controllers.into_values().collect()
    }

    /// What the disruption controller reads for the DaemonSets.
    pub fn sum_of_scales(&self) -> i64 {
        self.known_daemonsets()
            .map(|daemonset| i64::from(scale::replicas(daemonset)))
            .sum()
    }

    /// The sum of the other workloads' scales. An integer `minAvailable` counts their pods instead.
    pub fn other_replicas(&self, workloads: &Workloads) -> Result<i64, Uncounted> {
        if !self.pdb.needs_scale() {
            return Ok(count(
                self.other_groups()
                    .iter()
                    .map(|group| group.pods().len())
                    .sum(),
            ));
        }
        let mut scales = HashMap::default();
        let mut unread = Vec::new();
        for (controller, pod) in self.other_controllers() {
            match workloads.get(&controller.uid) {
                Some(Workload {
                    reference,
                    replicas: Ok(replicas),
                }) => {
                    scales.insert(&reference.uid, i64::from(*replicas));
                }
                Some(Workload {
                    replicas: Err(cause),
                    ..
                }) => {
                    return Err(Uncounted::Failure(cause.message(controller, pod)));
                }
                None => unread.push(controller.clone()),
            }
        }
        if let Some(message) = sync_failure::too_many_owners(&unread) {
            return Err(Uncounted::TooManyOwners(message));
        }
        if unread.is_empty() {
            Ok(scales.values().sum())
        } else {
            Err(Uncounted::Unread(unread))
        }
    }

    /// The pods that were evicted, and have not begun to terminate, each with the time of its eviction.
    pub fn evicted(&self, now: Timestamp) -> BTreeMap<&'a str, Timestamp> {
        let mut evicted = BTreeMap::new();
        let is_recent = |at: Timestamp| now.duration_since(at) < DELETION_TIMEOUT;
        for (name, at) in self
            .cluster
            .evictions(&self.pdb.metadata.namespace)
            .into_iter()
            .flatten()
        {
            // A remembered eviction says nothing about a later pod of the same name.
            if is_recent(*at)
                && self
                    .pod(name)
                    .is_some_and(|pod| !pod.is_terminating && pod.created <= *at)
            {
                evicted.insert(name.as_str(), *at);
            }
        }
        for (name, at) in &self.pdb.status.disrupted_pods {
            if is_recent(at.0) && self.pod(name).is_some_and(|pod| !pod.is_terminating) {
                evicted.insert(name.as_str(), at.0);
            }
        }
        evicted
    }
}

pub fn count(items: usize) -> i64 {
    items.try_into().unwrap_or(i64::MAX)
}

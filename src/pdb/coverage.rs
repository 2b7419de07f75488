//! What a PDB covers, and whether it is served or guarded. The server and the command line both ask here.

use std::{collections::BTreeMap, fmt, sync::Arc};

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::{
    install::{Choice, Install, asks_for_guard, is_guard_asked_for},
    numbers::DELETION_TIMEOUT,
    owner_references, placement,
    pod_group::{Member, PodGroup},
    reservations::Reservations,
    scale,
    sync_failure::{self, NoScale},
};
use crate::{
    collections::{HashMap, HashSet},
    k8s::objects::{DaemonSet, Node, Nodes, OwnerReference, Pdb},
};

/// A view of a cluster: the server's caches, or what a command has read.
pub trait Cluster {
    fn install(&self) -> &Install;

    fn pdb(&self, namespace: &str, name: &str) -> Option<&Pdb>;

    /// Those in one namespace, or all.
    fn pdbs<'a>(&'a self, namespace: Option<&'a str>) -> Box<dyn Iterator<Item = &'a Pdb> + 'a>;

    /// `None` until its pods are listed.
    fn pods_selected_by(&self, pdb: &Pdb) -> Option<Vec<&PodGroup>>;

    /// The DaemonSets whose pod template it selects.
    fn templates_selected_by(&self, pdb: &Pdb) -> Vec<&DaemonSet>;

    fn all_daemonsets(&self) -> Box<dyn Iterator<Item = &DaemonSet> + '_>;

    fn daemonset_named(&self, namespace: &str, name: &str) -> Option<&DaemonSet>;

    /// The DaemonSet that `owner` refers to, and not a later one of the same name.
    fn daemonset(&self, namespace: &str, owner: &OwnerReference) -> Option<&DaemonSet> {
        self.daemonset_named(namespace, &owner.name)
            .filter(|daemonset| daemonset.metadata.uid == owner.uid)
    }

    /// `None` if they cannot be read.
    fn nodes(&self) -> Option<&Nodes>;

    fn node(&self, name: &str) -> Option<&Node> {
        self.nodes()?.get(name).map(AsRef::as_ref)
    }

    /// This very node, and not a later one of the same name.
    fn node_with(&self, name: &str, uid: &str) -> Option<&Node> {
        self.node(name).filter(|node| node.metadata.uid == uid)
    }

    /// Empty if they cannot be read.
    fn reservations(&self) -> &Reservations;

    /// When we first saw a time that another machine has stored, by our own clock. A command has only the time itself.
    fn first_seen(&self, stored: Timestamp) -> Option<Timestamp> {
        Some(stored)
    }

    /// How long ago something was stored, at least.
    fn age(&self, stored: Timestamp, now: Timestamp) -> SignedDuration {
        now.duration_since(self.first_seen(stored).unwrap_or(now))
    }

    fn has_guard_pod(&self, node: &str) -> bool;

    /// Whether the node has a guard pod that has not finished. Autoscalers see no other.
    fn has_live_guard_pod(&self, node: &str) -> bool;

    /// When the node lost this DaemonSet's pod, if that was recent and has been seen.
    fn last_loss_of_a_pod(&self, _daemonset: &DaemonSet, _node: &str) -> Option<Timestamp> {
        None
    }

    /// The nodes that were deleted just now with no reservation. Only the server follows them.
    fn lost_nodes(&self) -> &[LostNode] {
        &[]
    }

    /// A pod's status from before then says nothing of this node, if an earlier one had its name.
    fn has_had_its_name_since(&self, node: &Node) -> Option<Timestamp> {
        Some(node.metadata.creation_timestamp.as_ref()?.0)
    }

    /// Whether a pod was still linked when this node was cordoned, so that kubectl may have listed it for eviction.
    fn had_links_at_cordon(&self, _node: &str) -> bool {
        false
    }

    /// When a guarded node's taints changed, if that was recent.
    fn last_change_of_taints(&self, _node: &Node) -> Option<Timestamp> {
        None
    }

    /// What was lost before then has not been seen.
    fn pods_listed_at(&self) -> Option<Timestamp> {
        None
    }

    /// For a node that has none of this DaemonSet's. If that is not known, the latest that it can have been.
    fn without_a_pod_since(&self, daemonset: &DaemonSet, node: &str, now: Timestamp) -> Timestamp {
        self.last_loss_of_a_pod(daemonset, node)
            .max(self.pods_listed_at())
            .unwrap_or(now)
    }

    /// Whether the group's pods get the link on a node that is not cordoned.
    /// `None` when the answer hangs on a DaemonSet that is unknown.
    fn wants_link(&self, namespace: &str, group: &PodGroup) -> Option<bool> {
        let Some(owner) = group.daemonset() else {
            return Some(false);
        };
        let pdbs = group
            .pdbs
            .iter()
            .filter_map(|name| self.pdb(namespace, name));
        let daemonset = self.daemonset(namespace, owner);
        let choice = daemonset.map_or(Choice::In, |daemonset| Choice::of(&daemonset.metadata));
        let is_wanted = self.install().wants_link(choice, pdbs);
        // A DaemonSet that is not known yet may say no.
        (daemonset.is_some() || !is_wanted).then_some(is_wanted)
    }
}

pub struct LostNode {
    pub name: String,
    pub uid: String,
    /// `None` if only its guard pod shows that it was there.
    pub last_seen: Option<Arc<Node>>,
    pub noticed_at: Timestamp,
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
    /// Until then, it has no groups.
    pub is_listed: bool,
    /// Under the guard, also those that have no pod left.
    pub daemonsets: Vec<DaemonSetPods<'a>>,
    is_guarded: bool,
}

/// The selected pods of one DaemonSet.
pub struct DaemonSetPods<'a> {
    /// The pods' reference to it, if it is brand new or gone.
    pub daemonset: Result<&'a DaemonSet, &'a OwnerReference>,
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
    /// Its pods must be listed first.
    Unlisted,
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
            Self::Unlisted => out.write_str("its pods have not been listed"),
            Self::UnknownDaemonSet(owner) => write!(out, "DaemonSet {} is not known", owner.name),
            Self::Unread(_) => out.write_str("the scale of another workload could not be read"),
            Self::Failure(message) | Self::TooManyOwners(message) => out.write_str(message),
        }
    }
}

impl<'a> Coverage<'a> {
    pub fn of(cluster: &'a dyn Cluster, pdb: &'a Pdb) -> Self {
        let listed = cluster.pods_selected_by(pdb);
        let (is_listed, groups) = (listed.is_some(), listed.unwrap_or_default());
        let mut daemonsets = BTreeMap::new();
        for group in &groups {
            if let Some(owner) = group.daemonset() {
                let daemonset = cluster
                    .daemonset(&pdb.metadata.namespace, owner)
                    .ok_or(owner);
                let pods = daemonsets.entry(&owner.uid).or_insert(DaemonSetPods {
                    daemonset,
                    groups: Vec::new(),
                });
                pods.groups.push(*group);
            }
        }

        let by_template = cluster.templates_selected_by(pdb);
        let by_pod = daemonsets.values().filter_map(|pods| pods.daemonset.ok());
        let is_asked_for = cluster
            .install()
            .guards_pdb(pdb, by_pod.chain(by_template.iter().copied()));
        for daemonset in by_template
            .into_iter()
            .filter(|daemonset| is_asked_for && daemonset.metadata.deletion_timestamp.is_none())
        {
            daemonsets
                .entry(&daemonset.metadata.uid)
                .or_insert(DaemonSetPods {
                    daemonset: Ok(daemonset),
                    groups: Vec::new(),
                });
        }
        Self {
            cluster,
            pdb,
            groups,
            is_listed,
            is_guarded: is_asked_for && !daemonsets.is_empty(),
            daemonsets: daemonsets.into_values().collect(),
        }
    }

    /// The PDBs that the drain guard protects.
    pub fn all_guarded(cluster: &'a dyn Cluster) -> Vec<Self> {
        let asking = cluster
            .all_daemonsets()
            .filter(|daemonset| asks_for_guard(&daemonset.metadata));
        let asking = HashSet::from_iter(asking.map(|daemonset| &daemonset.metadata.namespace));
        cluster
            .pdbs(None)
            // Most PDBs are not, and that is quick to tell.
            .filter(|pdb| is_guard_asked_for(pdb, []) || asking.contains(&pdb.metadata.namespace))
            .map(|pdb| Self::of(cluster, pdb))
            .filter(Self::is_guarded)
            .collect()
    }

    pub fn has_daemonset_pods(&self) -> bool {
        self.daemonsets.iter().any(|pods| !pods.groups.is_empty())
    }

    pub fn has_linked_pods(&self) -> bool {
        self.daemonsets.iter().any(|pods| pods.linked() > 0)
    }

    pub fn has_unlinked_pods(&self) -> bool {
        self.daemonsets.iter().any(DaemonSetPods::has_unlinked)
    }

    /// Whether its status depends on us.
    pub fn is_served(&self) -> bool {
        self.has_daemonset_pods() && self.cluster.install().serves(self.pdb)
    }

    pub fn is_guarded(&self) -> bool {
        self.is_guarded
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
        self.daemonsets
            .iter()
            .filter_map(|pods| pods.daemonset.ok())
    }

    pub fn pod(&self, name: &str) -> Option<&'a Member> {
        Some(self.group_of(name)?.1)
    }

    pub fn group_of(&self, pod: &str) -> Option<(&'a PodGroup, &'a Member)> {
        self.groups
            .iter()
            .find_map(|group| Some((*group, group.pods().get(pod)?)))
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

    /// Those of the nodes that it [concerns](Self::concerns).
    pub fn concerned<'b>(&self, nodes: impl Iterator<Item = &'b Node>) -> Vec<&'b Node> {
        let pods = self.groups.iter().flat_map(|group| group.pods().values());
        let with_pods = HashSet::from_iter(pods.filter_map(|pod| pod.node.as_deref()));
        nodes
            .filter(|node| {
                with_pods.contains(node.metadata.name.as_str()) || self.expects_a_pod_on(node)
            })
            .collect()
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
        let with_pods = self
            .daemonsets
            .iter()
            .filter(|pods| !pods.groups.is_empty());
        with_pods
            .filter_map(|pods| pods.daemonset.ok())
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

    /// The pods that were evicted, and have not begun to terminate, each with when we first saw that.
    pub fn evicted(&self, now: Timestamp) -> BTreeMap<&'a str, Timestamp> {
        let listed = self.pdb.status.disrupted_pods.iter();
        let evicted =
            listed.map(|(name, at)| (name.as_str(), self.cluster.first_seen(at.0).unwrap_or(now)));
        evicted
            .filter(|(name, at)| {
                now.duration_since(*at) < DELETION_TIMEOUT
                    && self.pod(name).is_some_and(|pod| !pod.is_terminating)
            })
            .collect()
    }
}

pub fn count(items: usize) -> i64 {
    items.try_into().unwrap_or(i64::MAX)
}

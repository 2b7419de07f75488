//! Everything that `check` and `explain` have read.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::jiff::Timestamp;

use super::{
    observed::{Health, Observed},
    source::Source,
    unseen::Unseen,
};
use crate::{
    cache::guard_pods::GuardPods,
    collections::HashMap,
    k8s::objects::{DaemonSet, Node, Nodes, OwnerReference, Pdb, Pod},
    pdb::{
        admit::{self, Disruption},
        count::Purpose,
        coverage::{Cluster, Coverage, Uncounted, Workloads},
        eviction_api::{self, Answer},
        install::Install,
        owner_references,
        pod_group::{PodGroup, Shape},
        reservations::Reservations,
        room::Room,
    },
};

/// A collection is `None` if it could not be read.
pub struct Inventory {
    pub now: Timestamp,
    pub source: Source,
    pub install: Install,
    pub pdbs: Option<Vec<Pdb>>,
    /// By uid.
    pub daemonsets: Option<BTreeMap<String, DaemonSet>>,
    /// DaemonSet pods, and all pods that a PDB selects, by namespace.
    pub pods: Option<BTreeMap<String, Vec<Pod>>>,
    /// The same pods, as the core takes them.
    groups: BTreeMap<String, Vec<PodGroup>>,
    pub nodes: Option<Nodes>,
    /// Only read where the drain guard is installed.
    pub guard: Option<GuardObjects>,
    pub workloads: Workloads,
    /// The DaemonSet controller's last `FailedCreate` message. This and the next two are by DaemonSet uid.
    pub failed_creates: HashMap<String, String>,
    /// What admission said to a dry run of the link, and of the unlink.
    pub link_refusals: HashMap<String, String>,
    pub unlink_refusals: HashMap<String, String>,
    /// The message of each PDB's last `NudgeRefused` Event, by its uid.
    pub nudge_refusals: HashMap<String, String>,
    pub unseen: Unseen,
}

pub struct GuardObjects {
    /// The `Err` says why the server cannot read them either.
    pub reservations: Result<Reservations, String>,
    pub pods: GuardPods,
    /// The message of each node's last `GuardPodFailed` Event.
    pub failures: HashMap<String, String>,
}

pub fn daemonset_of(pod: &Pod) -> Option<&OwnerReference> {
    owner_references::daemonset(&pod.metadata.owner_references)
}

pub fn is_linked(pod: &Pod) -> bool {
    owner_references::is_linked(&pod.metadata.owner_references)
}

/// The cluster as it was read, judged with these flags.
pub struct Preview<'a>(pub &'a Inventory, pub &'a Install);

impl Cluster for Preview<'_> {
    fn install(&self) -> &Install {
        self.1
    }

    fn pdb(&self, namespace: &str, name: &str) -> Option<&Pdb> {
        self.0
            .pdbs
            .iter()
            .flatten()
            .find(|pdb| pdb.metadata.name == name && pdb.metadata.namespace == namespace)
    }

    fn pdbs<'a>(&'a self, namespace: Option<&'a str>) -> Box<dyn Iterator<Item = &'a Pdb> + 'a> {
        Box::new(self.0.pdbs.iter().flatten().filter(move |pdb| {
            namespace.is_none_or(|namespace| pdb.metadata.namespace == namespace)
        }))
    }

    fn pods_selected_by(&self, pdb: &Pdb) -> Option<Vec<&PodGroup>> {
        Some(
            self.0
                .groups_in(&pdb.metadata.namespace)
                .filter(|group| pdb.selects(&group.shape.labels))
                .collect(),
        )
    }

    fn templates_selected_by(&self, pdb: &Pdb) -> Vec<&DaemonSet> {
        self.0
            .daemonsets_in(&pdb.metadata.namespace)
            .filter(|daemonset| pdb.selects(daemonset.pod_labels()))
            .collect()
    }

    fn all_daemonsets(&self) -> Box<dyn Iterator<Item = &DaemonSet> + '_> {
        Box::new(self.0.daemonsets.iter().flat_map(BTreeMap::values))
    }

    fn daemonset_named(&self, namespace: &str, name: &str) -> Option<&DaemonSet> {
        self.0
            .daemonsets_in(namespace)
            .find(|daemonset| daemonset.metadata.name == name)
    }

    fn has_guard_pod(&self, node: &str) -> bool {
        self.0
            .guard
            .as_ref()
            .is_some_and(|guard| guard.pods.hold(node))
    }

    fn nodes(&self) -> Option<&Nodes> {
        self.0.nodes.as_ref()
    }

    fn reservations(&self) -> &Reservations {
        self.0
            .guard
            .as_ref()
            .and_then(|guard| guard.reservations.as_ref().ok())
            .unwrap_or(Reservations::NONE)
    }

    fn has_live_guard_pod(&self, node: &str) -> bool {
        self.0
            .guard
            .as_ref()
            .is_some_and(|guard| guard.pods.has_live_one(node))
    }
}

impl Inventory {
    pub fn new(source: Source) -> Self {
        Self {
            now: Timestamp::now(),
            install: source.install(),
            source,
            pdbs: None,
            daemonsets: None,
            pods: None,
            groups: BTreeMap::new(),
            nodes: None,
            guard: None,
            workloads: Workloads::default(),
            failed_creates: HashMap::default(),
            link_refusals: HashMap::default(),
            unlink_refusals: HashMap::default(),
            nudge_refusals: HashMap::default(),
            unseen: Unseen::default(),
        }
    }

    /// The PDBs must be set first.
    pub fn set_pods(&mut self, pods: Vec<Pod>) {
        let mut groups = HashMap::default();
        for pod in &pods {
            let shape = Arc::new(Shape {
                labels: pod.metadata.labels.clone(),
                owners: pod.metadata.owner_references.clone(),
            });
            let pdbs = || {
                self.pdbs_of(pod)
                    .iter()
                    .map(|pdb| pdb.metadata.name.as_str().into())
                    .collect()
            };
            let group = groups
                .entry((&pod.metadata.namespace, shape.clone()))
                .or_insert_with(|| PodGroup::new(shape, pdbs()));
            group.insert(pod.name().into(), pod.into());
        }
        for ((namespace, _), group) in groups {
            self.groups
                .entry(namespace.clone())
                .or_default()
                .push(group);
        }

        let by_namespace = self.pods.insert(BTreeMap::new());
        for pod in pods {
            by_namespace
                .entry(pod.metadata.namespace.clone())
                .or_default()
                .push(pod);
        }
    }

    pub fn observed(&self) -> &Observed {
        self.source.observed()
    }

    /// Whether the guard may be installed, and its reservations could not be read.
    pub fn lacks_guard_objects(&self) -> bool {
        let is_on = self
            .source
            .installed()
            .is_some_and(|install| install.guard_drains);
        self.guard.is_none() && (is_on || self.source.are_flags_unknown())
    }

    /// As far as the nodes show.
    pub fn has_karpenter(&self) -> bool {
        self.nodes
            .iter()
            .flat_map(Nodes::values)
            .any(|node| node.is_karpenters() || node.is_tainted_by_karpenter())
    }

    fn daemonsets_in(&self, namespace: &str) -> impl Iterator<Item = &DaemonSet> + use<'_> {
        let namespace = namespace.to_owned();
        self.daemonsets
            .iter()
            .flat_map(BTreeMap::values)
            .filter(move |daemonset| daemonset.metadata.namespace == namespace)
    }

    fn groups_in(&self, namespace: &str) -> impl Iterator<Item = &PodGroup> + use<'_> {
        self.groups.get(namespace).into_iter().flatten()
    }

    /// What an eviction of each pod would get now.
    pub fn eviction_answers(&self, pods: &[&Pod]) -> Vec<Answer> {
        let preview = Preview(self, &self.install);
        let pdbs = Vec::from_iter(pods.iter().map(|pod| self.pdbs_of(pod)));
        let mut refusals = HashMap::default();
        for pdb in BTreeMap::from_iter(
            pdbs.iter()
                .filter_map(|pdbs| Some((&pdbs.first()?.metadata.uid, *pdbs.first()?))),
        )
        .into_values()
        {
            let coverage = Coverage::of(&preview, pdb);
            let selected = pods.iter().filter(|pod| {
                pod.metadata.namespace == pdb.metadata.namespace
                    && coverage.pod(pod.name()).is_some()
            });
            if coverage.is_checked() {
                refusals.extend(self.refusals(&coverage, selected.copied().collect()));
            }
        }
        pods.iter()
            .zip(&pdbs)
            .map(|(pod, pdbs)| {
                eviction_api::answer(pod, pdbs, refusals.remove(&pod.metadata.key()))
            })
            .collect()
    }

    /// What the eviction check would say to those that it refuses, by namespace and name. One count serves them all.
    fn refusals(&self, coverage: &Coverage, pods: Vec<&Pod>) -> Vec<(String, String)> {
        let refuse_all = |cause: String| {
            pods.iter()
                .map(|pod| (pod.metadata.key(), cause.clone()))
                .collect()
        };
        if self.observed().eviction_webhook == Health::Broken {
            return refuse_all("the eviction check does not work, and it fails closed".into());
        }
        let count = match coverage.count(&self.workloads, Purpose::Decision, self.now) {
            Ok(count) => count,
            Err(Uncounted::Unread(_)) => return Vec::new(),
            Err(uncounted) => {
                return refuse_all(format!("its budget cannot be counted: {uncounted}"));
            }
        };
        let room = Room::of(&count);
        let refusal = |pod: &&Pod| {
            let eviction = Disruption::Eviction(coverage.pdb, pod.name());
            let reason =
                admit::refusal(&room, &eviction.loss(coverage, &count, self.now)?, self.now)?;
            Some((pod.metadata.key(), eviction.refusal(&[reason])))
        };
        pods.iter().filter_map(refusal).collect()
    }

    pub fn all_pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().flat_map(BTreeMap::values).flatten()
    }

    pub fn pods_in(&self, namespace: &str) -> &[Pod] {
        self.pods
            .as_ref()
            .and_then(|pods| pods.get(namespace))
            .map_or(&[], Vec::as_slice)
    }

    pub fn pods_of<'a>(&'a self, daemonset: &'a DaemonSet) -> impl Iterator<Item = &'a Pod> {
        let is_own =
            |pod: &&Pod| daemonset_of(pod).is_some_and(|owner| owner.uid == daemonset.metadata.uid);
        self.pods_in(&daemonset.metadata.namespace)
            .iter()
            .filter(is_own)
    }

    pub fn pdbs_of(&self, pod: &Pod) -> Vec<&Pdb> {
        let neighbours = self
            .pdbs
            .iter()
            .flatten()
            .filter(|pdb| pdb.metadata.namespace == pod.metadata.namespace);
        neighbours
            .filter(|pdb| pdb.selects(&pod.metadata.labels))
            .collect()
    }

    pub fn daemonset(&self, pod: &Pod) -> Option<&DaemonSet> {
        self.daemonsets.as_ref()?.get(&daemonset_of(pod)?.uid)
    }

    pub fn node(&self, pod: &Pod) -> Option<&Node> {
        self.nodes
            .as_ref()?
            .get(pod.spec.node()?)
            .map(AsRef::as_ref)
    }

    pub fn is_on_deleted_node(&self, pod: &Pod) -> bool {
        self.nodes.is_some() && pod.spec.node_name.is_some() && self.node(pod).is_none()
    }

    /// Whether it gets the link on a node that is not cordoned.
    pub fn wants_link(&self, install: &Install, pod: &Pod) -> bool {
        let namespace = &pod.metadata.namespace;
        let is_its = |group: &&PodGroup| {
            group.daemonset() == daemonset_of(pod) && group.pods().contains_key(pod.name())
        };
        let group = daemonset_of(pod).and_then(|_| self.groups_in(namespace).find(is_its));
        group
            .is_some_and(|group| Preview(self, install).wants_link(namespace, group) != Some(false))
    }

    pub fn should_be_linked(&self, install: &Install, pod: &Pod) -> bool {
        let is_cordoned = self.node(pod).is_some_and(|node| node.spec.unschedulable);
        self.wants_link(install, pod) && !is_cordoned
    }
}

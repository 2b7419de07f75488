//! Everything that `check` and `explain` have read.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::jiff::Timestamp;

use super::{install::Install, unseen::Unseen};
use crate::{
    cli::flags::Flags,
    client::scales::Workload,
    domain::{
        owner_references,
        rules::{Choice, Mode, Rules},
        scale,
    },
    model::{DaemonSet, Node, OwnerReference, Pdb, Pod},
};

/// A collection is `None` if it could not be read.
#[derive(Default)]
pub struct Inventory {
    pub now: Timestamp,
    /// From files, each workload has one pod that stands for its template, and nothing has a status.
    pub is_from_files: bool,
    pub install: Install,
    /// The flags that the caller asked to suppose.
    pub supposed: Flags,
    /// Why this cluster's pods cannot be linked.
    pub obstacle: Option<String>,
    pub pdbs: Option<Vec<Pdb>>,
    /// By uid.
    pub daemonsets: Option<BTreeMap<String, DaemonSet>>,
    /// DaemonSet pods, and all pods that a PDB selects, by namespace.
    pub pods: Option<BTreeMap<String, Vec<Pod>>>,
    /// By name.
    pub nodes: Option<BTreeMap<String, Node>>,
    /// By the uid of a controller that is no DaemonSet.
    pub workloads: HashMap<String, Workload>,
    /// The replicas in the served Scale. This and the next two are by DaemonSet uid.
    pub served: HashMap<String, i32>,
    /// The DaemonSet controller's last `FailedCreate` message.
    pub failed_creates: HashMap<String, String>,
    /// What admission said to a dry run of the link.
    pub link_refusals: HashMap<String, String>,
    pub unseen: Unseen,
}

pub fn daemonset_of(pod: &Pod) -> Option<&OwnerReference> {
    owner_references::daemonset(&pod.metadata.owner_references)
}

pub fn is_linked(pod: &Pod) -> bool {
    owner_references::is_linked(&pod.metadata.owner_references)
}

impl Inventory {
    /// The supposed flags, over the installed ones or else those of the default install.
    pub fn flags(&self) -> Flags {
        self.supposed.clone().or(self.install.flags.clone().unwrap_or_else(Flags::of_default_install))
    }

    pub fn rules(&self) -> Rules {
        self.rules_of(&self.flags())
    }

    /// `None` if we are not installed, or the flags cannot be read.
    pub fn installed_rules(&self) -> Option<Rules> {
        self.install.flags.as_ref().map(|flags| self.rules_of(flags))
    }

    fn rules_of(&self, flags: &Flags) -> Rules {
        let rules = flags.rules();
        if self.obstacle.is_some() { Rules { link: Mode::Off, ..rules } } else { rules }
    }

    /// Whether a server runs whose flags we cannot read, and the caller supposes none.
    pub fn are_flags_unknown(&self) -> bool {
        self.install.is_present() && self.install.flags.is_none() && self.supposed == Flags::default()
    }

    pub fn counts_misscheduled(&self, daemonset: &DaemonSet) -> bool {
        match self.served_replicas(daemonset).filter(|_| self.install.flags.is_none()) {
            Some(served) => served > scale::desired(daemonset),
            None => self.flags().count_misscheduled == Some(true),
        }
    }

    /// The served count, unless there is none or the caller supposes another way to count.
    pub fn replicas(&self, daemonset: &DaemonSet) -> i32 {
        self.served_replicas(daemonset).unwrap_or_else(|| {
            if !self.counts_misscheduled(daemonset) {
                return scale::desired(daemonset);
            }
            let occupied = self.pods_of(daemonset).filter_map(|pod| pod.spec.node());
            scale::with_misscheduled(daemonset, self.nodes.iter().flat_map(BTreeMap::values), occupied)
        })
    }

    fn served_replicas(&self, daemonset: &DaemonSet) -> Option<i32> {
        self.served.get(&daemonset.metadata.uid).copied().filter(|_| !self.supposes_another_count())
    }

    pub fn supposes_another_count(&self) -> bool {
        let installed = self.install.flags.as_ref().map(|flags| flags.count_misscheduled == Some(true));
        self.supposed.count_misscheduled.is_some_and(|supposed| Some(supposed) != installed)
    }

    pub fn all_pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().flat_map(BTreeMap::values).flatten()
    }

    pub fn pods_in(&self, namespace: &str) -> &[Pod] {
        self.pods.as_ref().and_then(|pods| pods.get(namespace)).map_or(&[], Vec::as_slice)
    }

    pub fn pods_of<'a>(&'a self, daemonset: &'a DaemonSet) -> impl Iterator<Item = &'a Pod> {
        let is_own = |pod: &&Pod| daemonset_of(pod).is_some_and(|owner| owner.uid == daemonset.metadata.uid);
        self.pods_in(&daemonset.metadata.namespace).iter().filter(is_own)
    }

    pub fn pdbs_of(&self, pod: &Pod) -> Vec<&Pdb> {
        let neighbours = self.pdbs.iter().flatten().filter(|pdb| pdb.metadata.namespace == pod.metadata.namespace);
        neighbours.filter(|pdb| pdb.selects(&pod.metadata.labels)).collect()
    }

    pub fn daemonset(&self, pod: &Pod) -> Option<&DaemonSet> {
        self.daemonsets.as_ref()?.get(&daemonset_of(pod)?.uid)
    }

    pub fn node(&self, pod: &Pod) -> Option<&Node> {
        self.nodes.as_ref()?.get(pod.spec.node()?)
    }

    /// Were its node not cordoned.
    pub fn wants_link(&self, rules: &Rules, pod: &Pod) -> bool {
        let choice = self.daemonset(pod).map_or(Choice::Unstated, |it| Choice::of(&it.metadata));
        daemonset_of(pod).is_some() && rules.wants_link(choice, self.pdbs_of(pod))
    }

    pub fn should_be_linked(&self, rules: &Rules, pod: &Pod) -> bool {
        let is_cordoned = self.node(pod).is_some_and(|node| node.spec.unschedulable);
        self.wants_link(rules, pod) && !(is_cordoned && rules.unlinks_cordoned())
    }
}

//! The pods that we keep in one namespace: those that are linked, and all pods of a PDB that selects a DaemonSet's.
//!
//! Other pods are dropped as they arrive. So a new PDB, or one that has only now met a DaemonSet's pod, may lack some.
//! One rule covers both: it is [`Listed::No`] until a list of pods has run for it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use super::changes::Changes;
use crate::{
    collections::{HashMap, HashSet},
    k8s::objects::{Pod, Selector},
    pdb::pod_group::{Member, Name, PodGroup, Shape},
};

/// A burst of PDBs has paused when none has come for this long.
pub const PAUSE: Duration = Duration::from_millis(500);
/// A burst lasts this long after a list, and no PDB waits longer for it to pause.
pub const BURST: Duration = Duration::from_secs(10);

/// When the next list is due, and how far more PDBs may put that off.
#[derive(Clone, Copy)]
pub struct Waiting {
    pub due: Instant,
    pub latest: Instant,
}

/// Whether we have the pods that existed before a PDB.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Listed {
    No,
    UnderWay,
    Yes,
    /// It selects no DaemonSet's pod, so its pods were dropped.
    NotKept,
}

#[derive(Default)]
pub struct Namespace {
    pub name: Name,
    /// By PDB name.
    pub tracked: HashMap<Name, Tracked>,
    pub groups: HashMap<Arc<Shape>, PodGroup>,
    /// By pod name.
    shapes: HashMap<Name, Arc<Shape>>,
    /// By DaemonSet uid.
    owned: HashMap<String, HashSet<Arc<Shape>>>,
    pub waiting: Option<Waiting>,
}

pub struct Tracked {
    pub selector: Selector,
    pub listed: Listed,
    /// The DaemonSets whose template it selects, or once did.
    pub templates: BTreeSet<Name>,
    /// Also by a template. It stays set when those pods go, so that a DaemonSet's restart costs no list.
    has_daemonset_pods: bool,
    shapes: HashSet<Arc<Shape>>,
}

impl Namespace {
    pub fn new(name: Name) -> Self {
        Self {
            name,
            ..Self::default()
        }
    }

    pub fn group_of(&self, pod: &str) -> Option<&PodGroup> {
        self.groups.get(self.shapes.get(pod)?)
    }

    pub fn owned_by(&self, daemonset_uid: &str) -> Vec<&PodGroup> {
        self.owned
            .get(daemonset_uid)
            .into_iter()
            .flatten()
            .filter_map(|shape| self.groups.get(shape))
            .collect()
    }

    pub fn selected_by(&self, tracked: &Tracked) -> Vec<&PodGroup> {
        tracked
            .shapes
            .iter()
            .filter_map(|shape| self.groups.get(shape))
            .collect()
    }

    pub fn track(&mut self, pdb: Name, selector: Selector) {
        let mut tracked = Tracked {
            selector,
            listed: Listed::No,
            templates: BTreeSet::new(),
            has_daemonset_pods: false,
            shapes: HashSet::default(),
        };
        for group in self
            .groups
            .values_mut()
            .filter(|group| tracked.selector.matches(&group.shape.labels))
        {
            group.pdbs.push(pdb.clone());
            tracked.shapes.insert(group.shape.clone());
            tracked.has_daemonset_pods |= group.daemonset().is_some();
        }
        self.tracked.insert(pdb, tracked);
        self.ask_for_list();
    }

    /// Its other pods are counted even while this DaemonSet has none.
    pub fn note_template(&mut self, pdb: &str, daemonset: &str) {
        let Some(tracked) = self.tracked.get_mut(pdb) else {
            return;
        };
        tracked.templates.insert(daemonset.into());
        tracked.has_daemonset_pods = true;
        if tracked.listed == Listed::NotKept {
            tracked.listed = Listed::No;
            self.ask_for_list();
        }
    }

    pub fn untrack(&mut self, pdb: &str) {
        for shape in self
            .tracked
            .remove(pdb)
            .map(|tracked| tracked.shapes)
            .unwrap_or_default()
        {
            if let Some(group) = self.groups.get_mut(&shape) {
                group.pdbs.retain(|name| &**name != pdb);
            }
            self.drop_unless_needed(&shape);
        }
    }

    pub fn ask_for_list(&mut self) {
        let now = Instant::now();
        let latest = self.waiting.map_or(now + BURST, |waiting| waiting.latest);
        self.waiting = Some(Waiting {
            due: latest.min(now + PAUSE),
            latest,
        });
    }

    /// A list of all pods follows, which covers every PDB that is tracked now.
    pub fn forget_pods(&mut self) {
        for tracked in self.tracked.values_mut() {
            tracked.shapes.clear();
            tracked.listed = Listed::Yes;
        }
        *self = Self {
            tracked: std::mem::take(&mut self.tracked),
            ..Self::new(self.name.clone())
        };
    }

    pub fn put(&mut self, pod: Pod, now: Timestamp, changes: &mut Changes) {
        let earlier = self
            .group_of(pod.name())
            .and_then(|group| group.pods().get(pod.name()));
        let member = Member::seen(&pod, earlier, now);
        let shape = Shape {
            labels: pod.metadata.labels,
            owners: pod.metadata.owner_references,
        };
        if let Some(group) = self.groups.get_mut(&shape)
            && let Some((name, old)) = group.pods().get_key_value(pod.metadata.name.as_str())
            && (&old.uid, &old.node, old.is_bound) == (&member.uid, &member.node, member.is_bound)
        {
            if (old.is_ready, old.is_terminating, old.since)
                != (member.is_ready, member.is_terminating, member.since)
            {
                for pdb in group.pdbs.iter() {
                    changes.pdb(&self.name, pdb);
                }
            }
            return group.insert(name.clone(), member);
        }

        let name = Name::from(pod.metadata.name);
        self.remove(&name, changes);
        let shape = match self.groups.get(&shape) {
            Some(group) => group.shape.clone(),
            None => self.add_group(shape),
        };
        self.shapes.insert(name.clone(), shape.clone());
        if let Some(group) = self.groups.get_mut(&shape) {
            group.insert(name, member);
        }
        self.drop_unless_needed(&shape);
        self.note(&shape, changes);
    }

    pub fn remove(&mut self, pod: &str, changes: &mut Changes) {
        let Some(shape) = self.shapes.remove(pod) else {
            return;
        };
        self.note(&shape, changes);
        let Some(group) = self.groups.get_mut(&shape) else {
            return;
        };
        group.remove(pod);
        if group.pods().is_empty() {
            self.drop_group(&shape);
        }
    }

    /// A pod has joined or left the group.
    fn note(&self, shape: &Shape, changes: &mut Changes) {
        let Some(group) = self.groups.get(shape) else {
            return;
        };
        for pdb in group.pdbs.iter() {
            changes.pdb(&self.name, pdb);
        }
        if group.daemonset().is_some() {
            changes.links();
        }
    }

    fn add_group(&mut self, shape: Shape) -> Arc<Shape> {
        let shape = Arc::new(shape);
        let mut group = PodGroup::new(shape.clone(), Vec::new());
        let mut needs_list = false;
        for (name, tracked) in self
            .tracked
            .iter_mut()
            .filter(|(_, tracked)| tracked.selector.matches(&shape.labels))
        {
            group.pdbs.push(name.clone());
            tracked.shapes.insert(shape.clone());
            tracked.has_daemonset_pods |= group.daemonset().is_some();
            if tracked.has_daemonset_pods && tracked.listed == Listed::NotKept {
                tracked.listed = Listed::No;
                needs_list = true;
            }
        }
        if needs_list {
            self.ask_for_list();
        }

        if let Some(daemonset) = group.daemonset() {
            self.owned
                .entry(daemonset.uid.clone())
                .or_default()
                .insert(shape.clone());
        }
        self.groups.insert(shape.clone(), group);
        shape
    }

    fn drop_unless_needed(&mut self, shape: &Shape) {
        let keeps_its_pods = |pdb: &Name| {
            self.tracked
                .get(pdb)
                .is_some_and(|tracked| tracked.has_daemonset_pods)
        };
        if !self
            .groups
            .get(shape)
            .is_some_and(|group| group.is_linked() || group.pdbs.iter().any(keeps_its_pods))
        {
            self.drop_group(shape);
        }
    }

    fn drop_group(&mut self, shape: &Shape) {
        let Some(group) = self.groups.remove(shape) else {
            return;
        };
        for pod in group.pods().keys() {
            self.shapes.remove(pod);
        }
        for pdb in &group.pdbs {
            let Some(tracked) = self.tracked.get_mut(pdb) else {
                continue;
            };
            tracked.shapes.remove(shape);
            if !group.pods().is_empty() && tracked.listed != Listed::No {
                tracked.listed = Listed::NotKept;
            }
        }

        if let Some(daemonset) = group.daemonset()
            && let Some(shapes) = self.owned.get_mut(&daemonset.uid)
            && shapes.remove(shape)
            && shapes.is_empty()
        {
            self.owned.remove(&daemonset.uid);
        }
    }
}

//! One PDB: what it selects, and the numbers that it has with a scale for DaemonSets.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::Serialize;

use super::{
    inventory::{Inventory, Preview, daemonset_of, is_linked},
    observed::Health,
};
use crate::{
    k8s::objects::{DaemonSet, Limit, Meta, OwnerReference, Pdb, Pod},
    pdb::{
        count::Purpose,
        coverage::{Coverage, count},
        install::Install,
        numbers::{Numbers, scaled},
        owner_references,
        room::Room,
        sync_failure::NoScale,
    },
    text::counted,
};

pub struct PdbAnalysis<'a> {
    pub inventory: &'a Inventory,
    pub pdb: &'a Pdb,
    pub pods: Vec<&'a Pod>,
    /// Those whose pods it selects, or would if they had any.
    pub daemonsets: Vec<&'a DaemonSet>,
    /// The other workloads whose pods it selects, by uid.
    pub others: BTreeMap<&'a str, Other<'a>>,
    /// Whether it works under the flags that are installed or supposed.
    pub is_served: bool,
    /// `None` if it cannot be computed even with us, or we cannot see enough.
    pub with_scale: Option<Numbers>,
}

pub struct Other<'a> {
    pub workload: &'a OwnerReference,
    /// `None` if it was not read.
    pub replicas: Option<&'a Result<i32, NoScale>>,
    pub pods: Vec<&'a Pod>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum State {
    Synced,
    /// The disruption controller has yet to see this spec.
    Pending,
    /// Its count is not the one that the scales give.
    Stale,
    SyncFailed,
}

impl<'a> PdbAnalysis<'a> {
    /// Of the chosen PDBs that have to do with DaemonSets.
    pub fn all(
        inventory: &'a Inventory,
        is_chosen: impl Fn(&Pdb) -> bool,
    ) -> impl Iterator<Item = Self> {
        inventory
            .pdbs
            .iter()
            .flatten()
            .filter(move |pdb| is_chosen(pdb))
            .filter_map(|pdb| Self::of(pdb, inventory))
    }

    pub fn of(pdb: &'a Pdb, inventory: &'a Inventory) -> Option<Self> {
        Some(Self::of_any(pdb, inventory)).filter(|analysis| {
            !analysis.daemonsets.is_empty() || analysis.daemonset_pods().next().is_some()
        })
    }

    pub fn of_any(pdb: &'a Pdb, inventory: &'a Inventory) -> Self {
        let namespace = &pdb.metadata.namespace;
        let pods: Vec<&Pod> = inventory
            .pods_in(namespace)
            .iter()
            .filter(|pod| pdb.selects(&pod.metadata.labels))
            .collect();
        let all = inventory.daemonsets.iter().flat_map(BTreeMap::values);
        let by_template = all.filter(|daemonset| {
            daemonset.metadata.namespace == *namespace && pdb.selects(daemonset.pod_labels())
        });
        let by_pod = pods.iter().filter_map(|pod| inventory.daemonset(pod));
        let by_name: BTreeMap<_, _> = by_template
            .chain(by_pod)
            .map(|daemonset| (&daemonset.metadata.name, daemonset))
            .collect();
        let others = others(&pods, inventory);
        let daemonsets = by_name.into_values().collect();
        let mut analysis = Self {
            inventory,
            pdb,
            pods,
            daemonsets,
            others,
            is_served: true,
            with_scale: None,
        };
        analysis.is_served = if inventory.source.are_flags_unknown() {
            pdb.status.sync_failure().is_none()
        } else {
            analysis.is_served_under(&inventory.install)
        };
        let is_computable =
            analysis.is_served && inventory.pods.is_some() && !inventory.source.is_files();
        if is_computable {
            analysis.with_scale = analysis.ask(&inventory.install, |coverage| {
                due_status(&coverage, inventory)
            });
        }
        analysis
    }

    /// Asks the core that the server asks.
    pub fn ask<T>(&self, install: &Install, question: impl FnOnce(Coverage) -> T) -> T {
        question(Coverage::of(&Preview(self.inventory, install), self.pdb))
    }

    /// The same of the room that a drain or an eviction would find now. `None` if the PDB cannot be counted.
    pub fn ask_room<T>(&self, question: impl FnOnce(&Room) -> T) -> Option<T> {
        let inventory = self.inventory;
        inventory.pods.as_ref()?;
        self.ask(&inventory.install, |coverage| {
            let count = coverage
                .count(&inventory.workloads, Purpose::Decision, inventory.now)
                .ok()?;
            Some(question(&Room::of(&count)))
        })
    }

    pub fn is_guarded(&self) -> bool {
        self.ask(&self.inventory.install, |coverage| coverage.is_guarded())
    }

    /// Whether the PDB, or each of its DaemonSets, says that it wants no guard.
    pub fn is_unguarded_on_purpose(&self) -> bool {
        let declines = |object: &Meta| object.annotations.guard_drains.as_deref() == Some("false");
        declines(&self.pdb.metadata)
            || self
                .daemonsets
                .iter()
                .all(|daemonset| declines(&daemonset.metadata))
    }

    pub fn subject(&self) -> String {
        self.pdb.metadata.key()
    }

    pub fn daemonset_names(&self) -> Vec<String> {
        let by_pod = self
            .pods
            .iter()
            .filter_map(|pod| Some(&daemonset_of(pod)?.name));
        let names: std::collections::BTreeSet<_> = self
            .daemonsets
            .iter()
            .map(|daemonset| &daemonset.metadata.name)
            .chain(by_pod)
            .collect();
        names.into_iter().cloned().collect()
    }

    pub fn daemonset_pods(&self) -> impl Iterator<Item = &'a Pod> {
        self.pods
            .iter()
            .copied()
            .filter(|pod| daemonset_of(pod).is_some())
    }

    pub fn is_served_under(&self, install: &Install) -> bool {
        !self.pdb.needs_scale() || install.serves(self.pdb)
    }

    /// By the server's scope.
    pub fn is_left_out(&self) -> bool {
        !self.is_served && !self.inventory.source.are_flags_unknown()
    }

    /// The disruption controller cannot have reached the scale of a pod that is not linked.
    pub fn uses_fallback(&self) -> bool {
        let is_computed = self.pdb.status.sync_failure().is_none() && self.pdb.is_observed();
        let has_unlinked_pods = self.daemonset_pods().any(|pod| !is_linked(pod));
        // A caller who may not read webhooks cannot see a webhook-only install.
        let observed = self.inventory.observed();
        (observed.is_present() || observed.fallback_webhook == Health::Unknown)
            && self.pdb.needs_scale()
            && is_computed
            && has_unlinked_pods
    }

    pub fn state(&self) -> State {
        let is_comparable = self.pdb.needs_scale();
        let is_off = self
            .with_scale
            .is_some_and(|due| due.expected_pods != self.pdb.status.expected_pods);
        match self.pdb.status.sync_failure() {
            Some(_) => State::SyncFailed,
            None if !self.pdb.is_observed() => State::Pending,
            None if is_comparable && is_off => State::Stale,
            None => State::Synced,
        }
    }

    /// Under the guard it leaves out what the status allows, since the guard's room is what counts.
    pub fn in_words(&self, numbers: Numbers) -> String {
        let Numbers {
            expected_pods: expected,
            current_healthy: healthy,
            desired_healthy: desired,
            ..
        } = numbers;
        let share = |amount: &IntOrString| match amount {
            IntOrString::Int(count) => count.to_string(),
            IntOrString::String(percent) => format!(
                "{percent} of that, rounded up to {},",
                scaled(amount, expected)
            ),
        };
        let rule = match &self.pdb.limit() {
            Some(Limit::MaxUnavailable(most)) => {
                format!("{} may be unavailable, so {desired} must stay healthy", share(most))
            }
            Some(Limit::MinAvailable(least)) => format!("{} must stay healthy", share(least)),
            None => return "It sets neither maxUnavailable nor minAvailable, so it allows no disruption.".into(),
        };
        let needs = format!("It expects {}; {rule}.", counted(expected, "pod"));
        if self.is_guarded() {
            return needs;
        }
        format!(
            "{needs} With {healthy} healthy, it allows {}.",
            counted(numbers.disruptions_allowed, "disruption")
        )
    }
}

fn due_status(coverage: &Coverage, inventory: &Inventory) -> Option<Numbers> {
    if coverage.pdb.needs_scale() {
        return Some(
            coverage
                .count(&inventory.workloads, Purpose::Status, inventory.now)
                .ok()?
                .numbers(),
        );
    }
    // The disruption controller computes this one alone, and counts pods.
    let evicted = coverage.evicted(inventory.now);
    let pods = || coverage.groups.iter().flat_map(|group| group.pods());
    let healthy = pods()
        .filter(|(name, pod)| pod.is_healthy() && !evicted.contains_key(&***name))
        .count();
    Some(Numbers::compute(
        coverage.pdb.limit().as_ref(),
        count(pods().count()),
        count(healthy),
    ))
}

fn others<'a>(pods: &[&'a Pod], inventory: &'a Inventory) -> BTreeMap<&'a str, Other<'a>> {
    let mut others = BTreeMap::new();
    for pod in pods.iter().filter(|pod| daemonset_of(pod).is_none()) {
        let Some(controller) = owner_references::controller(&pod.metadata.owner_references) else {
            continue;
        };
        let known = inventory.workloads.get(&controller.uid);
        let workload = known.map_or(controller, |known| &known.reference);
        let new = Other {
            workload,
            replicas: known.map(|known| &known.replicas),
            pods: Vec::new(),
        };
        others
            .entry(workload.uid.as_str())
            .or_insert(new)
            .pods
            .push(*pod);
    }
    others
}

/// "maxUnavailable=10%", or "<none>".
pub fn limit_text(limit: Option<&Limit>) -> String {
    limit.map_or_else(|| "<none>".into(), Limit::to_string)
}

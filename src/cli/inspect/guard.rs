//! What the drain guard has in the cluster, and what it would decide. The JSON form of the reports is a public contract.

use std::collections::HashMap;

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

use super::{
    analysis::PdbAnalysis,
    inventory::{GuardObjects, Inventory, Under},
    observed::Health,
};
use crate::{
    cli::output::Page,
    guard::decision::{self, Decision},
    k8s::objects::{Node, Pod},
    pdb::{coverage::Coverage, reservations::Reservations},
    text::{counted, some_of},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GuardReport {
    pub webhook: Health,
    /// Each as namespace and name.
    pub budgets: Vec<String>,
    /// These two are `None` in a preview, or if they could not be read.
    pub reservations: Option<Vec<Reserved>>,
    pub unguarded_nodes: Option<Vec<Unguarded>>,
}

#[derive(Serialize)]
pub struct Reserved {
    pub node: String,
    pub since: Timestamp,
}

#[derive(Serialize)]
pub struct Unguarded {
    pub node: String,
    pub reason: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeGuard {
    /// The guarded PDBs with a pod on the node.
    pub budgets: Vec<String>,
    pub guard_pod: Option<String>,
    pub reserved_since: Option<Timestamp>,
    /// `None` if that cannot be told.
    pub drain_waits: Option<bool>,
    pub reason: String,
}

/// The guarded ones among `analyses`.
fn coverages<'a>(under: &'a Under, analyses: &[PdbAnalysis<'a>]) -> Vec<Coverage<'a>> {
    analyses
        .iter()
        .map(|analysis| under.coverage(analysis.pdb))
        .filter(Coverage::is_guarded)
        .collect()
}

fn subject(coverage: &Coverage) -> String {
    format!(
        "{}/{}",
        coverage.pdb.metadata.namespace, coverage.pdb.metadata.name
    )
}

/// `None` if the node has a working guard pod.
fn why_unguarded(node: &Node, objects: &GuardObjects) -> Option<String> {
    let name = &node.metadata.name;
    match objects.pods.get(name) {
        Some(pod) => pod
            .failure()
            .map(|words| format!("its guard pod has failed ({words})")),
        None if !node.is_in_service() => {
            Some("it is cordoned or being removed, and gets no new guard pod".into())
        }
        None => Some(
            objects
                .failures
                .get(name)
                .cloned()
                .unwrap_or_else(|| "its guard pod has not been made yet".into()),
        ),
    }
}

impl GuardReport {
    /// `None` if the guard is off.
    pub fn of(inventory: &Inventory, analyses: &[PdbAnalysis]) -> Option<Self> {
        let under = Under(inventory, &inventory.install);
        let guarded = coverages(&under, analyses);
        let mut report = Self {
            webhook: inventory.observed().guard_webhook,
            budgets: guarded.iter().map(subject).collect(),
            reservations: None,
            unguarded_nodes: None,
        };

        if let Some((objects, nodes)) = inventory.guard.as_ref().zip(inventory.nodes.as_ref())
            && let Ok(reservations) = &objects.reservations
        {
            let held = reservations
                .iter()
                .filter(|(node, _)| nodes.contains_key(*node));
            report.reservations = Some(
                held.map(|(node, reservation)| Reserved {
                    node: node.clone(),
                    since: reservation.since,
                })
                .collect(),
            );
            let to_guard = decision::nodes_to_guard(&guarded);
            let exposed = nodes.iter().filter(|(name, _)| {
                to_guard.contains(name.as_str()) && !reservations.contains_key(*name)
            });
            let unguarded = |(name, node): (&String, &_)| {
                Some(Unguarded {
                    node: name.clone(),
                    reason: why_unguarded(node, objects)?,
                })
            };
            report.unguarded_nodes = Some(
                exposed
                    .map(|(name, node)| (name, &**node))
                    .filter_map(unguarded)
                    .collect(),
            );
        }
        inventory.install.guard_drains.then_some(report)
    }

    /// The nodes for each reason.
    pub fn unguarded_by_reason(&self) -> Vec<(&str, Vec<String>)> {
        let mut groups = HashMap::<_, Vec<_>>::new();
        for Unguarded { node, reason } in self.unguarded_nodes.iter().flatten() {
            groups
                .entry(reason.as_str())
                .or_default()
                .push(node.clone());
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort();
        groups
    }

    pub fn write(&self, page: &mut Page) {
        page.heading("Drain guard");
        page.line(&match self.budgets.len() {
            0 => "  No PDB here is guarded.".into(),
            count => format!(
                "  It guards {}: {}.",
                counted(count, "PDB"),
                some_of(&self.budgets)
            ),
        });
        for Reserved { node, since } in self.reservations.iter().flatten() {
            page.line(&format!(
                "  Node {node} has been reserved since {since:.0}."
            ));
        }
    }
}

impl NodeGuard {
    /// For when only some of the node's pods were looked at.
    pub fn doubt(&mut self) {
        self.drain_waits = None;
        self.reason = "A PDB in another namespace may still hold it.".into();
    }

    /// `None` if the guard is off.
    pub fn of(
        node: &Node,
        pods: &[Pod],
        inventory: &Inventory,
        analyses: &[PdbAnalysis],
    ) -> Option<Self> {
        let name = &node.metadata.name;
        let under = Under(inventory, &inventory.install);
        let guarded = coverages(&under, analyses);
        let objects = inventory.guard.as_ref();
        let reservations = objects.and_then(|objects| objects.reservations.as_ref().ok());
        let is_preview = inventory
            .source
            .installed()
            .is_none_or(|install| !install.guard_drains);
        let pod = objects.and_then(|objects| objects.pods.get(name));
        let reserved_since = reservations
            .and_then(|all| all.get(name))
            .map(|reservation| reservation.since);

        let none = Reservations::new();
        let decision = decision::decide(
            &guarded,
            name,
            reservations.unwrap_or(&none),
            &inventory.workloads,
            inventory.now,
        );
        let (drain_waits, reason) = match (objects, decision) {
            (None, _) if !is_preview => (
                None,
                "The guard pods and reservations could not be read.".into(),
            ),
            (Some(_), _) if pod.is_none() && reserved_since.is_some() => {
                (Some(false), "Its drain has been admitted.".into())
            }
            _ if pod.is_none() && guarded.is_empty() => {
                (Some(false), "No guarded PDB has a pod on it.".into())
            }
            (Some(objects), _) if pod.is_none() => (
                Some(false),
                format!(
                    "Nothing holds it: {}.",
                    why_unguarded(node, objects).unwrap_or_default()
                ),
            ),
            (
                Some(GuardObjects {
                    reservations: Err(cause),
                    ..
                }),
                _,
            ) => (Some(true), format!("No drain is admitted: {cause}.")),
            (Some(_), _) if inventory.observed().guard_webhook == Health::Broken => (
                Some(true),
                "The guard's webhook does not answer, and it fails closed.".into(),
            ),
            (Some(_), _) if inventory.observed().guard_webhook == Health::Absent => (
                Some(false),
                "Nothing holds it: the guard's webhook is missing.".into(),
            ),
            _ if inventory.nodes.is_none()
                || inventory.pdbs.is_none()
                || inventory.pods.is_none() =>
            {
                (None, "The nodes, PDBs or pods could not be read.".into())
            }
            (_, Decision::Wait(message)) => (Some(true), message),
            (_, Decision::Go(1..))
                if let Some(message) =
                    decision::waits_for_own_replica(node, pods, &inventory.install.namespace) =>
            {
                (Some(true), message)
            }
            (_, Decision::Go(_)) => (Some(false), "Every guarded PDB has room for it.".into()),
            (_, Decision::Read(..)) => (
                None,
                "The scale of another workload could not be read.".into(),
            ),
        };
        let budgets = guarded.iter().map(subject).collect();
        let report = Self {
            budgets,
            guard_pod: pod.map(|pod| pod.name().into()),
            reserved_since,
            drain_waits,
            reason,
        };
        inventory.install.guard_drains.then_some(report)
    }

    pub fn write(&self, page: &mut Page) {
        page.heading(match self.drain_waits {
            Some(true) => "Drain guard: a drain would wait",
            Some(false) => "Drain guard: a drain would not wait",
            None => "Drain guard: a drain may wait",
        });
        page.line(&format!("  {}", self.reason));
        if !self.budgets.is_empty() {
            page.line(&format!("  Guarded PDBs: {}", self.budgets.join(", ")));
        }
        if let Some(pod) = &self.guard_pod {
            page.line(&format!("  Guard pod: {pod}"));
        }
        if let Some(since) = self.reserved_since {
            page.line(&format!("  Reserved since: {since:.0}"));
        }
    }
}

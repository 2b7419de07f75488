//! What the drain guard has in the cluster, and what it would decide. The JSON form of the reports is a public contract.

use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

use super::{
    analysis::PdbAnalysis,
    inventory::{GuardObjects, Inventory, Preview},
    observed::Health,
};
use crate::{
    cli::output::Page,
    collections::HashMap,
    guard::{nodes, other_pods},
    k8s::objects::{Node, Pod},
    pdb::{
        admit::{Disruption, Verdict, admit, goes_without_waiting},
        coverage::{Cluster, Coverage},
    },
    text::{counted, some_of},
};

const MOST_LINES: usize = 10;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GuardReport {
    pub webhook: Health,
    /// Each as namespace and name.
    pub budgets: Vec<String>,
    /// These three are `None` in a preview, or if they could not be read.
    pub reservations: Option<Vec<NodeSince>>,
    pub waits: Option<Vec<NodeSince>>,
    pub unguarded_nodes: Option<Vec<Unguarded>>,
    /// The other nodes that only a finished guard pod holds. No autoscaler is known to have them.
    #[serde(skip)]
    pub hidden_from_autoscalers: Vec<String>,
    /// Why admission has refused one of those a pod that runs.
    #[serde(skip)]
    pub refusal: Option<String>,
}

#[derive(Serialize)]
pub struct NodeSince {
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
fn coverages<'a>(preview: &'a Preview, analyses: &[PdbAnalysis<'a>]) -> Vec<Coverage<'a>> {
    analyses
        .iter()
        .map(|analysis| Coverage::of(preview, analysis.pdb))
        .filter(Coverage::is_guarded)
        .collect()
}

fn why_unguarded(node: &str, objects: &GuardObjects) -> String {
    const IGNORED: &str = "its autoscaler ignores the finished guard pod that it has";
    match (objects.pods.hold(node), objects.failures.get(node)) {
        (true, Some(failure)) => format!("{IGNORED}, and one that runs cannot be made: {failure}"),
        (true, None) => format!("{IGNORED}, and none runs there"),
        (false, Some(failure)) => format!("its guard pod cannot be made: {failure}"),
        (false, None) => "its guard pod has not been made".into(),
    }
}

impl NodeSince {
    pub fn new(node: &str, since: Timestamp) -> Self {
        Self {
            node: node.into(),
            since,
        }
    }

    fn sorted(nodes: impl Iterator<Item = Self>) -> Vec<Self> {
        let mut nodes = Vec::from_iter(nodes);
        nodes.sort_by(|first, second| first.node.cmp(&second.node));
        nodes
    }

    /// One line for each of the first few. `state` is "reserved" or "waiting".
    pub fn write_all(nodes: &[Self], state: &str, page: &mut Page) {
        let most = if page.is_wide {
            nodes.len()
        } else {
            MOST_LINES
        };
        for Self { node, since } in nodes.iter().take(most) {
            page.line(&format!("  Node {node} has been {state} since {since:.0}."));
        }
        if nodes.len() > most {
            page.line(&format!(
                "  {} more are {state}; -o wide lists all.",
                nodes.len() - most
            ));
        }
    }
}

impl GuardReport {
    /// `None` if the guard is off.
    pub fn of(inventory: &Inventory, analyses: &[PdbAnalysis]) -> Option<Self> {
        let preview = Preview(inventory, &inventory.install);
        let guarded = coverages(&preview, analyses);
        let mut report = Self {
            webhook: inventory.observed().guard_webhook,
            budgets: guarded
                .iter()
                .map(|coverage| coverage.pdb.metadata.key())
                .collect(),
            reservations: None,
            waits: None,
            hidden_from_autoscalers: Vec::new(),
            refusal: None,
            unguarded_nodes: None,
        };

        let objects = inventory
            .guard
            .as_ref()
            .filter(|_| inventory.nodes.is_some());
        if let Some(Ok(reservations)) = objects.map(|objects| &objects.reservations) {
            let held = reservations
                .nodes
                .iter()
                .filter(|(uid, node)| preview.node_with(&node.name, uid).is_some());
            report.reservations = Some(NodeSince::sorted(
                held.map(|(_, node)| NodeSince::new(&node.name, node.since)),
            ));
            report.waits = Some(NodeSince::sorted(
                reservations
                    .waits
                    .iter()
                    .map(|(node, wait)| NodeSince::new(node, wait.since)),
            ));
        }
        if let Some(objects) = objects {
            let unguarded = nodes::open(&preview, &guarded)
                .into_iter()
                .map(|node| Unguarded {
                    node: node.metadata.name.clone(),
                    reason: why_unguarded(&node.metadata.name, objects),
                });
            report.unguarded_nodes = Some(unguarded.collect());

            let is_hidden = |node: &&Node| {
                !objects.pods.has_live_one(&node.metadata.name)
                    && !nodes::is_open(&preview, node)
                    && preview.reservations().of(node).is_none()
            };
            let to_guard = nodes::to_guard(&guarded)
                .into_iter()
                .filter_map(|name| preview.node(name));
            let mut hidden = Vec::from_iter(
                to_guard
                    .filter(is_hidden)
                    .map(|node| node.metadata.name.clone()),
            );
            hidden.sort();
            report.refusal = hidden
                .iter()
                .find_map(|node| objects.failures.get(node).cloned());
            report.hidden_from_autoscalers = hidden;
        }
        inventory.install.guard_drains.then_some(report)
    }

    /// The nodes for each reason.
    pub fn unguarded_by_reason(&self) -> Vec<(&str, Vec<String>)> {
        let mut groups = HashMap::<_, Vec<_>>::default();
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
        if let Some(open @ [_, ..]) = self.unguarded_nodes.as_deref() {
            page.line(&format!(
                "  But {} can go without waiting.",
                counted(open.len(), "node")
            ));
        }
        NodeSince::write_all(
            self.reservations.as_deref().unwrap_or_default(),
            "reserved",
            page,
        );
        NodeSince::write_all(self.waits.as_deref().unwrap_or_default(), "waiting", page);
    }
}

/// Whether a drain waits, and why.
fn as_the_server_decides(node: &Node, pods: &[Pod], preview: &Preview) -> (Option<bool>, String) {
    let (name, inventory, reservations) = (&node.metadata.name, preview.0, preview.reservations());
    if inventory.nodes.is_none() || inventory.pdbs.is_none() || inventory.pods.is_none() {
        return (None, "The nodes, PDBs or pods could not be read.".into());
    }
    if goes_without_waiting(node, reservations) {
        return (
            Some(false),
            "It is reserved already, or annotated to go without waiting.".into(),
        );
    }
    let remaining = other_pods::remaining(node, pods, |pod| inventory.pdbs_of(pod));
    let drain = Disruption::Drain(node);
    match admit(
        preview,
        &inventory.workloads,
        reservations,
        drain,
        inventory.now,
    ) {
        Verdict::Wait(reasons) => (Some(true), drain.refusal(&reasons)),
        Verdict::InDoubt(cause) => (
            None,
            format!("The server cannot decide it now, because {cause}."),
        ),
        Verdict::Read(..) | Verdict::List(_) => (
            None,
            "The scale of another workload could not be read.".into(),
        ),
        Verdict::Go(_) => match remaining
            .iter()
            .find(|pod| pod.is_awaited_at_length(preview, node))
        {
            Some(pod) => (Some(true), pod.message(name)),
            None => (Some(false), "Every guarded PDB has room for it.".into()),
        },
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
        let preview = Preview(inventory, &inventory.install);
        let guarded = coverages(&preview, analyses);
        let objects = inventory.guard.as_ref();
        let guard_pod = objects.and_then(|objects| objects.pods.holder(name));
        let reserved_since = preview
            .reservations()
            .of(node)
            .map(|reservation| reservation.since);
        let is_preview = inventory
            .source
            .installed()
            .is_none_or(|install| !install.guard_drains);
        let webhook = inventory.observed().guard_webhook;

        let (drain_waits, reason) = match objects {
            None if !is_preview => (
                None,
                "The guard pods and reservations could not be read.".into(),
            ),
            Some(_) if guard_pod.is_none() && reserved_since.is_some() => {
                (Some(false), "Its drain has been admitted.".into())
            }
            _ if guard_pod.is_none() && guarded.is_empty() => {
                (Some(false), "No guarded PDB has a pod on it.".into())
            }
            Some(objects) if guard_pod.is_none() => (
                Some(false),
                format!("Nothing holds it: {}.", why_unguarded(name, objects)),
            ),
            Some(objects) if !guarded.is_empty() && nodes::is_open(&preview, node) => (
                None,
                format!(
                    "It may be removed without waiting: {}.",
                    why_unguarded(name, objects)
                ),
            ),
            Some(GuardObjects {
                reservations: Err(cause),
                ..
            }) => (Some(true), format!("Its drain is not admitted: {cause}.")),
            Some(_) if webhook == Health::Broken => (
                Some(true),
                "The guard's webhook does not answer, and it fails closed.".into(),
            ),
            Some(_) if webhook == Health::Absent => (
                Some(false),
                "Nothing holds it: the guard's webhook is missing.".into(),
            ),
            _ => as_the_server_decides(node, pods, &preview),
        };
        let budgets = guarded
            .iter()
            .map(|coverage| coverage.pdb.metadata.key())
            .collect();
        let report = Self {
            budgets,
            guard_pod,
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

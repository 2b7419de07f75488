//! Whether a node can go now: what a drain, and what Karpenter, would do with each pod on it.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde::Serialize;

use super::do_not_disrupt::{self, Protection};
use crate::{
    cli::{
        global::Global,
        inspect::{
            analysis::PdbAnalysis,
            cluster,
            findings::{self, Finding},
            guard::NodeGuard,
            inventory::{Inventory, daemonset_of, is_linked},
            observed::Health,
        },
        output::{self, Colour, Page},
    },
    k8s::{
        client::{Client, Query},
        objects::{Node, Pdb, Pod, Taint},
    },
    link::writes::OwnerPatch,
    pdb::placement,
    server::flags::Flags,
    text::counted,
};

/// The JSON form of these types is a public contract.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    node: String,
    cordoned: bool,
    taints: Vec<String>,
    /// Whether anything stops a drain or Karpenter now. `None` if that cannot be told.
    blocked: Option<bool>,
    /// The node's own `karpenter.sh/do-not-disrupt` annotation.
    do_not_disrupt: bool,
    /// Without it, what it would do counts for nothing, and only the JSON has that.
    karpenter_runs: bool,
    /// Its DaemonSet pods.
    pods: Vec<PodReport>,
    /// Of its other pods, those that are or may be in the way.
    other_pods: Vec<PodReport>,
    /// Only where the drain guard is on.
    #[serde(skip_serializing_if = "Option::is_none")]
    guard: Option<NodeGuard>,
    /// About the install, and the PDBs of these pods.
    findings: Vec<Finding>,
    unseen: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PodReport {
    namespace: String,
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    daemon_set: Option<String>,
    linked: bool,
    budgets: Vec<String>,
    drain: Outcome,
    karpenter: Outcome,
}

#[derive(Serialize)]
struct Outcome {
    action: Action,
    reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
enum Action {
    Skips,
    Evicts,
    Blocked,
    Unknown,
}

impl Action {
    fn because(self, reason: impl Into<String>) -> Outcome {
        Outcome {
            action: self,
            reason: reason.into(),
        }
    }
}

impl PodReport {
    /// Of each drainer that this cluster has.
    fn outcomes(&self, karpenter_runs: bool) -> impl Iterator<Item = (&str, &Outcome)> {
        let karpenter = karpenter_runs.then_some(("Karpenter", &self.karpenter));
        [("kubectl drain", &self.drain)]
            .into_iter()
            .chain(karpenter)
    }
}

/// Returns whether the node is blocked, if that can be told.
pub async fn run(name: &str, supposed: Flags, global: &Global) -> Result<Option<bool>> {
    let (client, _) = global.connection.open().await?;
    let namespace = global.namespace.as_deref();
    cluster::ensure_namespace_exists(&client, namespace).await?;
    let node = client
        .get::<Node>(None, name)
        .await
        .with_context(|| format!("cannot read node {name}"))?;
    let node = node.with_context(|| format!("there is no node {name}; see kubectl get nodes"))?;
    let on_node = Query::within(namespace).fields(&format!("spec.nodeName={name}"));
    let pods = client
        .list::<Pod>(&on_node, |_| true)
        .await
        .context("cannot list the node's pods")?;

    let namespaces = Vec::from_iter(
        pods.iter()
            .map(|pod| Some(&*pod.metadata.namespace))
            .collect::<BTreeSet<_>>(),
    );
    let mut inventory = cluster::read(&client, &namespaces, supposed).await;
    let applies = |pdb: &Pdb| {
        pods.iter().any(|pod| {
            pod.metadata.namespace == pdb.metadata.namespace && pdb.selects(&pod.metadata.labels)
        })
    };
    cluster::read_details(&client, &mut inventory, applies).await;
    let mut findings = findings::of_install(&inventory, &[]);
    let analyses = Vec::from_iter(PdbAnalysis::all(&inventory, applies));
    findings.extend(analyses.iter().flat_map(findings::of_pdb));
    let mut reports = Vec::new();
    for pod in &pods {
        reports.push(PodReport {
            namespace: pod.metadata.namespace.clone(),
            name: pod.name().into(),
            daemon_set: daemonset_of(pod).map(|owner| owner.name.clone()),
            linked: is_linked(pod),
            budgets: inventory
                .pdbs_of(pod)
                .iter()
                .map(|pdb| pdb.metadata.name.clone())
                .collect(),
            drain: drain(&client, pod, &node, &inventory).await,
            karpenter: karpenter(pod, &inventory),
        });
    }

    let mut guard = NodeGuard::of(&node, &pods, &inventory, &analyses);
    let mut unseen = inventory.unseen.notes.clone();
    if let Some(namespace) = namespace {
        unseen.push(format!(
            "the pods outside namespace {namespace}, because of --namespace"
        ));
        if let Some(guard) = &mut guard
            && guard.drain_waits == Some(false)
        {
            guard.doubt();
        }
    }
    let do_not_disrupt = node.metadata.annotations.do_not_disrupt.as_deref() == Some("true");
    let drain_waits = guard
        .as_ref()
        .map_or(Some(false), |guard| guard.drain_waits);
    let karpenter_runs = inventory.has_karpenter() || node.is_karpenters();
    let has = |pod: &PodReport, action| {
        pod.outcomes(karpenter_runs)
            .any(|(_, outcome)| outcome.action == action)
    };
    let is_blocked = do_not_disrupt && karpenter_runs
        || drain_waits == Some(true)
        || reports.iter().any(|pod| has(pod, Action::Blocked));
    let is_unknown = namespace.is_some()
        || drain_waits.is_none()
        || inventory.source.are_flags_unknown()
        || reports.iter().any(|pod| has(pod, Action::Unknown));
    let (pods, mut other_pods): (_, Vec<_>) = reports
        .into_iter()
        .partition(|pod| pod.daemon_set.is_some());
    other_pods.retain(|pod| has(pod, Action::Blocked) || has(pod, Action::Unknown));

    let report = Report {
        node: name.into(),
        cordoned: node.spec.unschedulable,
        taints: node.hard_taints().map(Taint::to_string).collect(),
        blocked: (is_blocked || !is_unknown).then_some(is_blocked),
        do_not_disrupt,
        karpenter_runs,
        pods,
        other_pods,
        guard,
        findings,
        unseen,
    };
    output::show(&report, global.output, write)?;
    Ok(report.blocked)
}

/// `kubectl drain --ignore-daemonsets`, from 1.34. Older ones skip every DaemonSet pod.
async fn drain(client: &Client, pod: &Pod, node: &Node, inventory: &Inventory) -> Outcome {
    if daemonset_of(pod).is_none() {
        return if pod.is_static() {
            Action::Skips.because("it is a static pod")
        } else {
            evict(pod, inventory)
        };
    }
    if !is_linked(pod) {
        return Action::Skips.because("it is an ordinary DaemonSet pod");
    }
    let observed = inventory.observed();
    let why_linked = if inventory.source.are_flags_unknown() {
        return Action::Unknown.because(
            "it is linked, and whether a cordon unlinks it depends on flags that you cannot read",
        );
    } else if node.spec.unschedulable {
        "it is still linked on this cordoned node".into()
    } else if observed.api_service != Health::Healthy || observed.is_down {
        "it is linked, and the server that would unlink it is down".into()
    } else if matches!(observed.cordon_webhook, Health::Absent | Health::Broken) {
        "it is linked, and the cordon webhook is not working".into()
    } else if let Some(refusal) =
        cluster::dry_run(client, &pod.metadata, OwnerPatch::unlinking).await
    {
        format!("admission refuses to unlink it ({refusal})")
    } else {
        return Action::Skips.because("the cordon unlinks it first");
    };
    let Outcome { action, reason } = if pod.spec.has_empty_dir() {
        Action::Blocked.because("its emptyDir needs --delete-emptydir-data")
    } else {
        evict(pod, inventory)
    };
    action.because(format!(
        "{why_linked}; {reason}. With --pod-selector '!pod-template-generation' it is skipped"
    ))
}

fn karpenter(pod: &Pod, inventory: &Inventory) -> Outcome {
    if pod.is_finished() {
        return Action::Skips.because("it has finished");
    }
    if let Some(protection) = do_not_disrupt::protection(pod, inventory.now) {
        let until = if let Protection::Until(end) = protection {
            format!(" until {end:.0}")
        } else {
            String::new()
        };
        return Action::Blocked.because(format!(
            "karpenter.sh/do-not-disrupt on it rules out consolidation and drift{until}"
        ));
    }
    if pod.is_static() {
        return Action::Skips.because("it is a static pod");
    }
    if placement::tolerates(&pod.spec, &Taint::of_karpenter()) {
        return Action::Skips
            .because("it tolerates karpenter.sh/disrupted, and stays until the node goes");
    }
    if pod.is_terminating() {
        return Action::Skips.because("it is terminating already");
    }
    evict(pod, inventory)
}

fn evict(pod: &Pod, inventory: &Inventory) -> Outcome {
    if inventory.pdbs.is_none() {
        return Action::Unknown.because("its budgets could not be read");
    }
    match inventory.eviction_answers(&[pod]).pop() {
        Some(answer) if answer.allowed => Action::Evicts.because(answer.reason),
        Some(answer) => Action::Blocked.because(answer.reason),
        None => Action::Unknown.because("its budgets could not be read"),
    }
}

fn write(report: &Report, page: &mut Page) {
    let cordoned = if report.cordoned {
        " is cordoned, and"
    } else {
        ""
    };
    page.heading(&format!(
        "Node {}{cordoned} has {}",
        report.node,
        counted(report.pods.len(), "DaemonSet pod")
    ));
    if !report.taints.is_empty() {
        page.line(&format!("  Taints: {}", report.taints.join(", ")));
    }
    page.line(match report.blocked {
        Some(true) => "  It cannot go now.",
        Some(false) => "  Nothing stops it from going now.",
        None => "  Whether it can go now cannot be told from what was seen.",
    });
    if report.do_not_disrupt && report.karpenter_runs {
        page.line("  The node's karpenter.sh/do-not-disrupt annotation rules out consolidation and drift.");
    }

    for pod in report.pods.iter().chain(&report.other_pods) {
        let owner = pod
            .daemon_set
            .as_ref()
            .map(|name| format!(" (DaemonSet {name})"))
            .unwrap_or_default();
        page.heading(&format!("{}/{}{owner}", pod.namespace, pod.name));
        for (who, Outcome { action, reason }) in pod.outcomes(report.karpenter_runs) {
            let (colour, does) = match action {
                Action::Skips => (Colour::Green, "skips it"),
                Action::Evicts => (Colour::Green, "evicts it"),
                Action::Blocked => (Colour::Red, "is blocked"),
                Action::Unknown => (Colour::Yellow, "may evict it"),
            };
            page.labelled(colour, &format!("  {who} {does}"), &format!(": {reason}."));
        }
    }
    if let Some(guard) = &report.guard {
        guard.write(page);
    }
    findings::write(&report.findings, page);
    page.unseen(&report.unseen);
}

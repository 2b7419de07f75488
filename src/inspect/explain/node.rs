//! What a drain, and what Karpenter, would do with each DaemonSet pod on a node.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::{
    cli::{
        Global,
        flags::Flags,
        output::{self, Colour, Page},
    },
    client::{Client, Query, writes::OwnerPatch},
    domain::{eviction, placement},
    inspect::{
        analysis::PdbAnalysis,
        cluster,
        findings::{self, Finding},
        guard::NodeGuard,
        install::Health,
        inventory::{Inventory, daemonset_of, is_linked},
    },
    model::{Node, Pdb, Pod, Taint},
    text::counted,
};

/// The JSON form of these types is a public contract.
#[derive(Serialize)]
struct Report {
    node: String,
    cordoned: bool,
    taints: Vec<String>,
    pods: Vec<PodReport>,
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
    daemon_set: String,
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
        Outcome { action: self, reason: reason.into() }
    }
}

pub async fn run(name: &str, supposed: Flags, global: &Global) -> Result<()> {
    let (client, version) = global.connection.open().await?;
    let namespace = global.namespace.as_deref();
    cluster::ensure_namespace_exists(&client, namespace).await?;
    let node = client.get::<Node>(None, name).await.with_context(|| format!("cannot read node {name}"))?;
    let node = node.with_context(|| format!("there is no node {name}; see kubectl get nodes"))?;
    let on_node = Query::within(namespace).fields(&format!("spec.nodeName={name}"));
    let pods = client.list(&on_node, |pod| daemonset_of(pod).is_some()).await.context("cannot list the node's pods")?;

    let namespaces = Vec::from_iter(pods.iter().map(|pod| Some(&*pod.metadata.namespace)).collect::<BTreeSet<_>>());
    let mut inventory = cluster::read(&client, &version, &namespaces, supposed).await;
    let applies = |pdb: &Pdb| {
        pods.iter().any(|pod| pod.metadata.namespace == pdb.metadata.namespace && pdb.selects(&pod.metadata.labels))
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
            daemon_set: daemonset_of(pod).map(|owner| owner.name.clone()).unwrap_or_default(),
            linked: is_linked(pod),
            budgets: inventory.pdbs_of(pod).iter().map(|pdb| pdb.metadata.name.clone()).collect(),
            drain: drain(&client, pod, &node, &inventory).await,
            karpenter: karpenter(pod, &node, &inventory),
        });
    }
    let report = Report {
        node: name.into(),
        cordoned: node.spec.unschedulable,
        taints: node.hard_taints().map(Taint::to_string).collect(),
        pods: reports,
        guard: NodeGuard::of(&node, &inventory, &analyses),
        findings,
        unseen: inventory.unseen.notes.clone(),
    };
    output::show(&report, global.output, write)
}

/// `kubectl drain --ignore-daemonsets`, from 1.34. Older ones skip every DaemonSet pod.
async fn drain(client: &Client, pod: &Pod, node: &Node, inventory: &Inventory) -> Outcome {
    if !is_linked(pod) {
        return Action::Skips.because("it is an ordinary DaemonSet pod");
    }
    let install = inventory.install();
    let why_linked = if inventory.source.are_flags_unknown() {
        return Action::Unknown
            .because("it is linked, and whether a cordon unlinks it depends on flags that you cannot read");
    } else if node.spec.unschedulable {
        "it is still linked on this cordoned node".into()
    } else if install.api_service != Health::Healthy {
        "it is linked, and the server that would unlink it is down".into()
    } else if !inventory.rules.unlinks_cordoned() {
        "it is linked, and --unlink-cordoned is off".into()
    } else if inventory.source.supposed().unlink_cordoned.is_none()
        && matches!(install.cordon_webhook, Health::Absent | Health::Broken)
    {
        "it is linked, and the cordon webhook is not working".into()
    } else if let Some(refusal) = cluster::dry_run(client, &pod.metadata, OwnerPatch::unlinking).await {
        format!("admission refuses to unlink it ({refusal})")
    } else {
        return Action::Skips.because("the cordon unlinks it first");
    };
    let Outcome { action, reason } = if pod.spec.has_empty_dir() {
        Action::Blocked.because("its emptyDir needs --delete-emptydir-data")
    } else {
        evict(pod, inventory)
    };
    action.because(format!("{why_linked}; {reason}. With --pod-selector '!pod-template-generation' it is skipped"))
}

fn karpenter(pod: &Pod, node: &Node, inventory: &Inventory) -> Outcome {
    if pod.is_finished() {
        return Action::Skips.because("it has finished");
    }
    if placement::tolerates(&pod.spec, &Taint::of_karpenter()) {
        return Action::Skips.because("it tolerates karpenter.sh/disrupted, and stays until the node goes");
    }
    if pod.is_terminating() {
        return Action::Skips.because("it is terminating already");
    }
    if pod.metadata.annotations.do_not_disrupt.as_deref() == Some("true") {
        return Action::Blocked.because("it is annotated karpenter.sh/do-not-disrupt");
    }
    let mut outcome = evict(pod, inventory);
    let leaves_the_count = inventory.daemonset(pod).is_some_and(|daemonset| {
        !inventory.counts_misscheduled(daemonset) && placement::is_wanted(daemonset.pod_spec(), node)
    });
    if let [pdb] = inventory.pdbs_of(pod).as_slice()
        && outcome.action == Action::Blocked
        && leaves_the_count
        && pdb.needs_scale()
        && pdb.status.sync_failure().is_none()
    {
        outcome.reason += ". Without --count-misscheduled, Karpenter's taint can widen it by one";
    }
    outcome
}

fn evict(pod: &Pod, inventory: &Inventory) -> Outcome {
    if inventory.pdbs.is_none() {
        return Action::Unknown.because("its budgets could not be read");
    }
    let answer = eviction::answer(pod, &inventory.pdbs_of(pod));
    if answer.allowed { Action::Evicts } else { Action::Blocked }.because(answer.reason)
}

fn write(report: &Report, page: &mut Page) {
    let cordoned = if report.cordoned { " is cordoned, and" } else { "" };
    page.heading(&format!("Node {}{cordoned} has {}", report.node, counted(report.pods.len(), "DaemonSet pod")));
    if !report.taints.is_empty() {
        page.line(&format!("  Taints: {}", report.taints.join(", ")));
    }
    for pod in &report.pods {
        page.heading(&format!("{}/{} (DaemonSet {})", pod.namespace, pod.name, pod.daemon_set));
        for (who, Outcome { action, reason }) in [("kubectl drain", &pod.drain), ("Karpenter", &pod.karpenter)] {
            let (colour, does) = match action {
                Action::Skips => (Colour::Green, "skips it"),
                Action::Evicts => (Colour::Green, "evicts it"),
                Action::Blocked => (Colour::Red, "is blocked"),
                Action::Unknown => (Colour::Yellow, "may evict it"),
            };
            page.labelled(colour, &format!("  {who} {does}"), &format!(": {reason}."));
        }
    }
    report.guard.iter().for_each(|guard| guard.write(page));
    findings::write(&report.findings, page);
    page.unseen(&report.unseen);
}

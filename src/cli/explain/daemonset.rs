//! Where a DaemonSet's count comes from, and whether its pods can be evicted.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use k8s_openapi::{api::core::v1::Toleration, jiff::Timestamp};
use serde::Serialize;

use super::room::RoomReport;
use crate::{
    cli::{
        global::Global,
        inspect::{
            accounting::{self, Accounting},
            analysis::PdbAnalysis,
            cluster,
            findings::{self, Finding},
            inventory::{Inventory, is_linked},
        },
    },
    k8s::objects::{self, DaemonSet, DaemonSetStatus, Limit, Pdb, Pod, Taint},
    pdb::{
        numbers::Numbers,
        placement::{self, Cause},
        scale,
    },
    server::flags::Flags,
};

/// The JSON form of these types is a public contract. A part is `None` if it could not be read.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub namespace: String,
    pub name: String,
    pub replicas: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_replicas: Option<i32>,
    pub status: DaemonSetStatus,
    pub nodes: Option<Nodes>,
    pub pods: Option<Pods>,
    pub budgets: Option<Vec<BudgetReport>>,
    pub evictions: Option<Vec<Eviction>>,
    pub findings: Vec<Finding>,
    pub unseen: Vec<String>,
}

#[derive(Serialize)]
pub struct Nodes {
    pub total: usize,
    pub wanted: usize,
    pub excluded: Vec<Excluded>,
}

/// Nodes with the same causes.
#[derive(Serialize)]
pub struct Excluded {
    pub causes: Vec<CauseReport>,
    pub nodes: Vec<String>,
}

#[derive(Serialize)]
pub struct CauseReport {
    pub kind: &'static str,
    pub detail: String,
    pub toleration: Option<Toleration>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Pods {
    pub total: usize,
    pub linked: usize,
    pub min_ready_seconds: i64,
    pub not_ready: Vec<String>,
    /// Ready, but terminating or listed in `disruptedPods`, and so not healthy to a PDB.
    pub leaving: Vec<String>,
    pub ready_not_available: Vec<String>,
    /// Pods on a node that is tainted or no longer wanted.
    pub placed: Vec<Placed>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Placed {
    pub pod: String,
    pub node: String,
    pub taints: Vec<String>,
    pub misscheduled: bool,
    pub comes_back: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BudgetReport {
    pub name: String,
    pub limit: Option<Limit>,
    pub sync_failure: Option<String>,
    pub now: Numbers,
    pub with_scale: Option<Numbers>,
    pub arithmetic: Option<String>,
    pub uses_fallback: bool,
    pub accounting: Option<Accounting>,
    /// Only if it is guarded.
    pub guard: Option<RoomReport>,
}

/// Pods with the same answer.
#[derive(Serialize)]
pub struct Eviction {
    pub allowed: bool,
    pub reason: String,
    pub pods: Vec<String>,
}

pub async fn report(name: &str, supposed: Flags, global: &Global) -> Result<Report> {
    let (client, _) = global.connection.open().await?;
    let namespace = global
        .namespace
        .as_deref()
        .unwrap_or(client.default_namespace());
    cluster::ensure_namespace_exists(&client, Some(namespace)).await?;
    let daemonset = client.get::<DaemonSet>(Some(namespace), name).await;
    let daemonset =
        daemonset.with_context(|| format!("cannot read DaemonSet {namespace}/{name}"))?;
    let absent = || {
        format!(
            "there is no DaemonSet {name} in namespace {namespace}; see kubectl get daemonsets -A"
        )
    };
    let daemonset = daemonset.with_context(absent)?;

    let mut inventory = cluster::read(&client, &[Some(namespace)], supposed).await;
    let is_its =
        |analysis: &PdbAnalysis| analysis.daemonset_names().iter().any(|owner| owner == name);
    let pdbs: Vec<_> = PdbAnalysis::all(&inventory, |_| true)
        .filter(is_its)
        .map(|analysis| analysis.pdb.metadata.uid.clone())
        .collect();
    let is_chosen = |pdb: &Pdb| pdbs.contains(&pdb.metadata.uid);
    cluster::read_details(&client, &mut inventory, is_chosen).await;
    cluster::dry_run_links(&client, &mut inventory, is_chosen).await;
    if pdbs.is_empty() {
        cluster::read_served_scale(&client, &mut inventory, &(&daemonset.metadata).into()).await;
    }
    let analyses: Vec<_> = PdbAnalysis::all(&inventory, is_chosen).collect();
    let pods = inventory
        .pods
        .as_ref()
        .map(|_| Vec::from_iter(inventory.pods_of(&daemonset)));
    let mut findings = findings::of_install(&inventory, &[]);
    findings.extend(analyses.iter().flat_map(findings::of_pdb));
    Ok(Report {
        namespace: namespace.into(),
        name: name.into(),
        replicas: scale::replicas(&daemonset),
        min_replicas: scale::floor(&daemonset),
        status: daemonset.status.clone(),
        nodes: inventory
            .nodes
            .as_ref()
            .map(|nodes| Nodes::of(nodes, &daemonset)),
        pods: pods
            .as_ref()
            .map(|pods| Pods::of(pods, &daemonset, &inventory)),
        budgets: inventory
            .pdbs
            .as_ref()
            .map(|_| analyses.iter().map(BudgetReport::of).collect()),
        evictions: inventory
            .pdbs
            .as_ref()
            .and(pods.as_ref())
            .map(|pods| evictions(pods, &inventory)),
        findings,
        unseen: inventory.unseen.notes.clone(),
    })
}

impl Nodes {
    fn of(nodes: &objects::Nodes, daemonset: &DaemonSet) -> Self {
        let mut groups = BTreeMap::<Vec<Cause>, Vec<String>>::new();
        for (name, node) in nodes {
            groups
                .entry(placement::causes_against(daemonset.pod_spec(), node))
                .or_default()
                .push(name.clone());
        }
        let wanted = groups.remove(&Vec::new()).unwrap_or_default().len();
        let mut excluded: Vec<_> = groups
            .into_iter()
            .map(|(causes, nodes)| Excluded::of(causes, nodes))
            .collect();
        excluded.sort_by_key(|group| std::cmp::Reverse(group.nodes.len()));
        Self {
            total: nodes.len(),
            wanted,
            excluded,
        }
    }
}

impl Excluded {
    fn of(causes: Vec<Cause>, nodes: Vec<String>) -> Self {
        let tolerations_would_help = causes
            .iter()
            .all(|cause| matches!(cause, Cause::Taint(taint) if is_worth_tolerating(taint)));
        let report = |cause| match cause {
            Cause::NodeName(detail) => CauseReport {
                kind: "nodeName",
                detail,
                toleration: None,
            },
            Cause::NodeSelector(detail) => CauseReport {
                kind: "nodeSelector",
                detail,
                toleration: None,
            },
            Cause::Affinity(detail) => CauseReport {
                kind: "affinity",
                detail,
                toleration: None,
            },
            Cause::Taint(taint) => CauseReport {
                kind: "taint",
                detail: taint.to_string(),
                toleration: tolerations_would_help.then(|| toleration_of(taint)),
            },
        };
        Self {
            causes: causes.into_iter().map(report).collect(),
            nodes,
        }
    }
}

/// No pod would run, or stay, on a node that is dead, departing or serverless.
fn is_worth_tolerating(taint: &Taint) -> bool {
    const HOPELESS: [&str; 7] = [
        "node.kubernetes.io/",
        "node.cloudprovider.kubernetes.io/",
        "karpenter.sh/",
        "ToBeDeletedByClusterAutoscaler",
        "eks.amazonaws.com/compute-type",
        "virtual-kubelet.io/",
        "virtual-node.",
    ];
    !HOPELESS.iter().any(|prefix| taint.key.starts_with(prefix))
}

fn toleration_of(Taint { key, value, effect }: Taint) -> Toleration {
    let value = Some(value).filter(|value| !value.is_empty());
    let operator = if value.is_some() { "Equal" } else { "Exists" };
    Toleration {
        key: Some(key),
        operator: Some(operator.into()),
        value,
        effect: Some(effect),
        toleration_seconds: None,
    }
}

impl Pods {
    fn of(pods: &[&Pod], daemonset: &DaemonSet, inventory: &Inventory) -> Self {
        let min_ready_seconds = daemonset.spec.min_ready_seconds.into();
        let is_young = |since: Timestamp| {
            min_ready_seconds > 0
                && inventory.now.duration_since(since).as_secs() < min_ready_seconds
        };
        let is_leaving = |pod: &Pod| {
            let is_unhealthy =
                |pdb: &&Pdb| accounting::why_unhealthy(pod, pdb, inventory).is_some();
            pod.is_ready()
                && (pod.is_terminating() || inventory.pdbs_of(pod).iter().any(is_unhealthy))
        };
        let names = |chosen: &dyn Fn(&Pod) -> bool| {
            pods.iter()
                .filter(|pod| chosen(pod))
                .map(|pod| pod.name().into())
                .collect()
        };
        let place = |pod: &&Pod| {
            let node = inventory.node(pod)?;
            let taints: Vec<_> = node.hard_taints().map(ToString::to_string).collect();
            let comes_back = placement::is_wanted(daemonset.pod_spec(), node);
            let placed = Placed {
                pod: pod.name().into(),
                node: node.metadata.name.clone(),
                taints,
                misscheduled: !comes_back,
                comes_back,
            };
            Some(placed).filter(|placed| placed.misscheduled || !placed.taints.is_empty())
        };
        Self {
            total: pods.len(),
            linked: pods.iter().filter(|pod| is_linked(pod)).count(),
            min_ready_seconds,
            not_ready: names(&|pod| !pod.is_ready()),
            leaving: names(&is_leaving),
            ready_not_available: names(&|pod| {
                pod.is_ready() && pod.readiness_changed().is_some_and(is_young) && !is_leaving(pod)
            }),
            placed: pods.iter().filter_map(place).collect(),
        }
    }
}

impl BudgetReport {
    pub fn of(analysis: &PdbAnalysis) -> Self {
        let PdbAnalysis {
            pdb, with_scale, ..
        } = *analysis;
        let now = Numbers::of(&pdb.status);
        let sync_failure = pdb.status.sync_failure().map(String::from);
        let is_supposed = sync_failure.is_some();
        Self {
            name: pdb.metadata.name.clone(),
            limit: pdb.limit(),
            arithmetic: if is_supposed { with_scale } else { Some(now) }
                .map(|numbers| analysis.in_words(numbers)),
            sync_failure,
            now,
            with_scale,
            uses_fallback: analysis.uses_fallback(),
            accounting: Accounting::of(analysis),
            guard: if analysis.is_guarded() {
                analysis.ask_room(RoomReport::of)
            } else {
                None
            },
        }
    }
}

pub fn evictions(pods: &[&Pod], inventory: &Inventory) -> Vec<Eviction> {
    let mut groups = BTreeMap::<_, Vec<String>>::new();
    for (pod, answer) in pods.iter().zip(inventory.eviction_answers(pods)) {
        groups
            .entry(answer)
            .or_default()
            .push(pod.name().to_owned());
    }
    groups
        .into_iter()
        .map(|(answer, pods)| Eviction {
            allowed: answer.allowed,
            reason: answer.reason,
            pods,
        })
        .collect()
}

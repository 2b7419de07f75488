//! One PDB: its numbers, what uses it up, and whether its pods can be evicted. It is where an alert leads.

use anyhow::{Context, Result};
use serde::Serialize;

use super::{
    daemonset::{self, BudgetReport, Eviction},
    daemonset_text,
};
use crate::cli::inspect::guard::GuardReport;
use crate::{
    cli::{
        global::Global,
        inspect::{
            analysis::{PdbAnalysis, State},
            cluster,
            findings::{self, Finding},
        },
        output::Page,
    },
    k8s::objects::Pdb,
    server::flags::Flags,
    text::some_of,
};

/// The JSON form of this type is a public contract.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    namespace: String,
    #[serde(flatten)]
    budget: BudgetReport,
    state: State,
    daemon_sets: Vec<String>,
    guarded: bool,
    /// `None` if the pods could not be read.
    evictions: Option<Vec<Eviction>>,
    findings: Vec<Finding>,
    unseen: Vec<String>,
}

pub async fn report(name: &str, supposed: Flags, global: &Global) -> Result<Report> {
    let (client, _) = global.connection.open().await?;
    let namespace = global
        .namespace
        .as_deref()
        .unwrap_or(client.default_namespace());
    cluster::ensure_namespace_exists(&client, Some(namespace)).await?;
    let pdb = client
        .get::<Pdb>(Some(namespace), name)
        .await
        .with_context(|| format!("cannot read PDB {namespace}/{name}"))?;
    let pdb = pdb.with_context(|| {
        format!("there is no PDB {name} in namespace {namespace}; see kubectl get pdb -A")
    })?;

    let is_chosen = |other: &Pdb| other.metadata.name == name;
    let mut inventory = cluster::read(&client, &[Some(namespace)], supposed).await;
    cluster::read_details(&client, &mut inventory, is_chosen).await;
    cluster::dry_run_links(&client, &mut inventory, is_chosen).await;

    let listed = inventory
        .pdbs
        .iter()
        .flatten()
        .find(|listed| is_chosen(listed));
    let analysis = PdbAnalysis::of_any(listed.unwrap_or(&pdb), &inventory);
    let daemon_sets = analysis.daemonset_names();
    let mut findings = Vec::from_iter(findings::selects_nothing(analysis.pdb, &inventory, true));
    if !daemon_sets.is_empty() {
        findings.extend(
            findings::of_install(&inventory, &[])
                .into_iter()
                .chain(findings::of_pdb(&analysis)),
        );
    }
    let guard = GuardReport::of(&inventory, std::slice::from_ref(&analysis));
    findings.extend(
        guard
            .iter()
            .flat_map(|guard| findings::open_nodes(guard, &inventory)),
    );
    Ok(Report {
        namespace: namespace.into(),
        budget: BudgetReport::of(&analysis),
        state: analysis.state(),
        guarded: analysis.is_guarded(),
        daemon_sets,
        evictions: inventory
            .pods
            .as_ref()
            .map(|_| daemonset::evictions(&analysis.pods, &inventory)),
        findings,
        unseen: inventory.unseen.notes.clone(),
    })
}

pub fn write(report: &Report, page: &mut Page) {
    page.heading(&format!(
        "PDB {}/{} is {:?}",
        report.namespace, report.budget.name, report.state
    ));
    page.line(&match (report.daemon_sets.is_empty(), &report.evictions) {
        (true, Some(_)) => {
            "  It selects no DaemonSet's pods, so daemonset-scale has no part in it.".into()
        }
        (true, None) => "  Its pods could not be read.".into(),
        (false, _) if report.guarded => {
            format!(
                "  It selects pods of DaemonSet {}, and drains wait for it on each node with a guard pod.",
                some_of(&report.daemon_sets)
            )
        }
        (false, _) => {
            format!(
                "  It selects pods of DaemonSet {}. Drains do not wait for it.",
                some_of(&report.daemon_sets)
            )
        }
    });
    if report.daemon_sets.is_empty()
        && let Some(failure) = &report.budget.sync_failure
    {
        page.line(&format!("  The disruption controller says: {failure}."));
    }

    daemonset_text::budgets(std::slice::from_ref(&report.budget), page);
    if let Some(evictions) = report.evictions.as_ref().filter(|found| !found.is_empty()) {
        daemonset_text::evictions(evictions, page);
    }
    findings::write(&report.findings, page);
    page.unseen(&report.unseen);
}

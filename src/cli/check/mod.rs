//! `daemonset-scale check`: every PDB that selects DaemonSet pods, and the health of the install.

mod report;
mod text;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, ensure};

use self::report::{FilesReport, Report, Verdict};
use super::{
    global::{COULD_NOT_RUN, Global},
    inspect::{
        analysis::PdbAnalysis,
        cluster, files,
        findings::{self, Finding},
        guard::GuardReport,
        inventory::{Inventory, is_linked},
        observed::Health,
    },
    output,
};
use crate::{
    collections::HashSet,
    k8s::{
        client::{Client, Query},
        objects::{Meta, Partial, Pdb, Pod},
    },
    pdb::owner_references,
    server::flags::Flags,
    text::object_name,
};

#[derive(clap::Args)]
pub struct Options {
    /// Only these PDBs, as NAME or pdb/NAME
    #[arg(value_name = "NAME", value_parser = pdb_name, conflicts_with_all = ["all_namespaces", "selector"])]
    names: Vec<String>,
    /// Look in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Only the PDBs with these labels, as in team=storage
    #[arg(short = 'l', long, conflicts_with = "filename")]
    selector: Option<String>,
    /// Check the manifests in this file or folder, or - for standard input, with no cluster; repeat it for several
    #[arg(short = 'f', long, value_name = "FILE")]
    filename: Vec<PathBuf>,
    /// With -f, also read the subfolders of a folder
    #[arg(short = 'R', long, requires = "filename")]
    recursive: bool,

    /// Accept the findings with this code, as in NeverAllows; repeat it, or separate several by commas
    #[arg(long, value_name = "CODE", value_delimiter = ',', value_parser = finding_code)]
    ignore: Vec<String>,

    /// The least severe finding that gives exit code 1
    #[arg(long, value_enum, value_name = "SEVERITY", default_value = "error")]
    fail_on: FailOn,
    /// Report no finding for a PDB that is outside the server's namespaces
    #[arg(long)]
    ignore_left_out: bool,
    #[command(flatten)]
    supposed: Flags,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum FailOn {
    Error,
    Warning,
    Never,
}

fn pdb_name(text: &str) -> Result<String, &'static str> {
    match text.split_once('/') {
        Some((
            "pdb" | "poddisruptionbudget" | "poddisruptionbudgets" | "poddisruptionbudget.policy",
            name,
        )) => object_name(name),
        _ => object_name(text),
    }
}

fn finding_code(text: &str) -> Result<String, String> {
    let nearest = findings::CODES
        .iter()
        .min_by_key(|code| strsim::levenshtein(&code.to_lowercase(), &text.to_lowercase()));
    match nearest.copied().unwrap_or_default() {
        code if code == text => Ok(text.into()),
        code => Err(format!("no finding has that code; the nearest is {code}")),
    }
}

pub async fn run(options: Options, global: &Global) -> Result<ExitCode> {
    if options.filename.is_empty() {
        check_cluster(&options, global).await
    } else {
        check_files(&options, global)
    }
}

async fn check_cluster(options: &Options, global: &Global) -> Result<ExitCode> {
    let (client, _) = global.connection.open().await?;
    let namespace = if options.all_namespaces {
        None
    } else {
        Some(
            global
                .namespace
                .as_deref()
                .unwrap_or(client.default_namespace()),
        )
    };
    cluster::ensure_namespace_exists(&client, namespace).await?;
    let labelled = match &options.selector {
        Some(selector) => {
            let matching = client
                .list::<Partial<Pdb>>(&Query::within(namespace).labels(selector), |_| true)
                .await;
            Some(
                matching
                    .context("cannot list the PDBs")?
                    .into_iter()
                    .map(|pdb| pdb.metadata.uid)
                    .collect::<HashSet<_>>(),
            )
        }
        None => None,
    };
    let is_chosen = |pdb: &Pdb| {
        options.names(pdb)
            && labelled
                .as_ref()
                .is_none_or(|uids| uids.contains(&pdb.metadata.uid))
    };
    let mut inventory = cluster::read(&client, &[namespace], options.supposed.clone()).await;
    options.ensure_names_exist(&inventory)?;
    options.note_unexamined(&mut inventory);
    cluster::read_details(&client, &mut inventory, is_chosen).await;
    cluster::dry_run_links(&client, &mut inventory, is_chosen).await;

    let left_linked = left_linked(&client, &inventory, namespace).await;
    let analyses: Vec<_> = PdbAnalysis::all(&inventory, is_chosen).collect();
    let mut findings = findings::of_install(&inventory, left_linked.as_deref().unwrap_or_default());
    let guard = GuardReport::of(&inventory, &analyses);
    findings.extend(
        guard
            .iter()
            .flat_map(|report| findings::of_guard(report, &inventory)),
    );
    findings.extend(findings::set_aside(&inventory));
    let findings = options.findings(findings, &inventory, &analyses, is_chosen);
    let report = Report::new(
        &inventory,
        namespace,
        &analyses,
        guard,
        findings,
        left_linked.map(|pods| pods.len()),
    );
    output::show(&report, global.output, text::write)?;
    Ok(options.exit_code(report.verdict, &report.findings))
}

fn check_files(options: &Options, global: &Global) -> Result<ExitCode> {
    let namespace = global.namespace.as_deref().unwrap_or("default");
    let mut inventory = files::read(
        &options.filename,
        options.recursive,
        namespace,
        options.supposed.clone(),
    )?;
    options.ensure_names_exist(&inventory)?;
    options.note_unexamined(&mut inventory);
    let analyses: Vec<_> = PdbAnalysis::all(&inventory, |pdb| options.names(pdb)).collect();
    let report = FilesReport::new(
        &inventory,
        &analyses,
        options.findings(Vec::new(), &inventory, &analyses, |pdb| options.names(pdb)),
    );
    output::show(&report, global.output, text::write_for_files)?;
    Ok(options.exit_code(report.verdict, &report.findings))
}

impl Options {
    fn names(&self, pdb: &Pdb) -> bool {
        self.names.is_empty() || self.names.contains(&pdb.metadata.name)
    }

    fn ensure_names_exist(&self, inventory: &Inventory) -> Result<()> {
        for name in &self.names {
            let may_exist = inventory
                .pdbs
                .as_ref()
                .is_none_or(|pdbs| pdbs.iter().any(|pdb| pdb.metadata.name == *name));
            ensure!(
                may_exist,
                "there is no PDB {name} here; see kubectl get pdb -A"
            );
        }
        Ok(())
    }

    /// A PDB that the caller names must not pass as healthy if it is none of our business.
    fn note_unexamined(&self, inventory: &mut Inventory) {
        let named = inventory
            .pdbs
            .iter()
            .flatten()
            .filter(|pdb| self.names.contains(&pdb.metadata.name));
        let foreign = named.filter(|pdb| PdbAnalysis::of(pdb, inventory).is_none());
        let notes = Vec::from_iter(foreign.map(|pdb| {
            format!(
                "PDB {}: it selects no DaemonSet's pods, so it was not examined",
                pdb.metadata.name
            )
        }));
        inventory.unseen.is_incomplete |= !notes.is_empty();
        inventory.unseen.notes.extend(notes);
    }

    /// Adds those of the PDBs, and drops what the caller accepts.
    fn findings(
        &self,
        mut found: Vec<Finding>,
        inventory: &Inventory,
        analyses: &[PdbAnalysis],
        is_chosen: impl Fn(&Pdb) -> bool,
    ) -> Vec<Finding> {
        found.extend(
            analyses
                .iter()
                .filter(|analysis| !(self.ignore_left_out && analysis.is_left_out()))
                .flat_map(findings::of_pdb),
        );
        let chosen = inventory.pdbs.iter().flatten().filter(|pdb| is_chosen(pdb));
        found.extend(
            chosen.filter_map(|pdb| {
                findings::selects_nothing(pdb, inventory, !self.names.is_empty())
            }),
        );
        found.retain(|finding| !self.ignore.iter().any(|code| code == finding.code));
        found
    }

    fn exit_code(&self, verdict: Verdict, findings: &[Finding]) -> ExitCode {
        match (self.fail_on, verdict) {
            (FailOn::Never, _) => ExitCode::SUCCESS,
            (_, Verdict::Broken) => ExitCode::FAILURE,
            (FailOn::Warning, _) if !findings.is_empty() => ExitCode::FAILURE,
            (_, Verdict::Incomplete) => ExitCode::from(COULD_NOT_RUN),
            (_, Verdict::Healthy) => ExitCode::SUCCESS,
        }
    }
}

/// Pods that are linked and should not be. With no APIService nothing will mend them, so all namespaces count.
async fn left_linked(
    client: &Client,
    inventory: &Inventory,
    namespace: Option<&str>,
) -> Option<Vec<String>> {
    let name = |pod: &Meta| format!("{}/{}", pod.namespace, pod.name);
    let linked = inventory
        .pods
        .as_ref()
        .map(|_| inventory.all_pods().filter(|pod| is_linked(pod)));
    if inventory.observed().api_service != Health::Absent {
        if inventory.pdbs.is_none() || inventory.daemonsets.is_none() {
            return None;
        }
        let install = inventory.source.installed()?;
        return Some(
            linked?
                .filter(|pod| !inventory.should_be_linked(&install, pod))
                .map(|pod| name(&pod.metadata))
                .collect(),
        );
    }
    let has_link = |pod: &Partial<Pod>| owner_references::is_linked(&pod.metadata.owner_references);
    if namespace.is_some()
        && let Ok(pods) = client.list(&Query::default(), has_link).await
    {
        return Some(pods.iter().map(|pod| name(&pod.metadata)).collect());
    }
    Some(linked?.map(|pod| name(&pod.metadata)).collect())
}

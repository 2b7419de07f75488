//! `daemonset-scale plan`: the waves in which nodes can go. It changes nothing, and needs nothing of ours in the cluster.

use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use super::{
    global::Global,
    inspect::{
        cluster,
        inventory::{Inventory, Preview},
    },
    output::{self, Colour, Page},
};
use crate::{
    k8s::{
        client::{Client, Query},
        objects::{Node, Partial},
    },
    pdb::{coverage::Coverage, plan::Plan},
    server::flags::Flags,
    text::{counted, node_name, some_of},
};

#[derive(clap::Args)]
pub struct Options {
    /// The nodes that are to go [default: all]
    #[arg(value_name = "NODE", value_parser = node_name, conflicts_with = "selector")]
    nodes: Vec<String>,
    /// Only the nodes with these labels
    #[arg(short = 'l', long)]
    selector: Option<String>,

    #[command(flatten)]
    supposed: Flags,
}

/// The JSON form of these types is a public contract.
#[derive(Serialize)]
struct Report {
    /// The guarded PDBs, each as namespace and name.
    budgets: Vec<String>,
    waves: Vec<Wave>,
    blocked: Vec<Blocked>,
}

#[derive(Serialize)]
struct Wave {
    nodes: Vec<String>,
}

#[derive(Serialize)]
struct Blocked {
    node: String,
    reason: String,
}

pub async fn run(options: Options, global: &Global) -> Result<ExitCode> {
    let (client, _) = global.connection.open().await?;
    let mut inventory = cluster::read_objects(&client, &[None], options.supposed.clone()).await;
    let guarded = Coverage::all_guarded(&Preview(&inventory, &inventory.install))
        .iter()
        .map(|coverage| coverage.pdb.metadata.key())
        .collect::<Vec<_>>();
    cluster::read_scales(&client, &mut inventory, |pdb| {
        guarded.contains(&pdb.metadata.key())
    })
    .await;
    // A plan from a part of the cluster would have waves that are too large.
    if inventory.unseen.is_incomplete
        || inventory.nodes.is_none()
        || inventory.lacks_guard_objects()
    {
        bail!("cannot plan without {}", inventory.unseen.notes.join("; "));
    }
    if let Some(Err(cause)) = inventory.guard.as_ref().map(|guard| &guard.reservations) {
        bail!("cannot plan, because {cause}");
    }

    let nodes = chosen_nodes(&client, &options, &inventory).await?;
    let Plan { waves, blocked } = Plan::of(
        &Preview(&inventory, &inventory.install),
        &inventory.workloads,
        &nodes,
        inventory.now,
    );
    let report = Report {
        budgets: guarded,
        waves: waves.into_iter().map(|nodes| Wave { nodes }).collect(),
        blocked: blocked
            .into_iter()
            .map(|(node, reason)| Blocked { node, reason })
            .collect(),
    };
    output::show(&report, global.output, write)?;
    Ok(ExitCode::SUCCESS)
}

async fn chosen_nodes<'a>(
    client: &Client,
    options: &Options,
    inventory: &'a Inventory,
) -> Result<Vec<&'a Node>> {
    let all = inventory.nodes.as_ref().context("cannot read the nodes")?;
    let mut names = options.nodes.clone();
    if let Some(selector) = &options.selector {
        let labelled = client
            .list::<Partial<Node>>(&Query::default().labels(selector), |_| true)
            .await;
        let labelled = labelled.context("cannot list the nodes with that selector")?;
        ensure!(
            !labelled.is_empty(),
            "no node matches the selector {selector}"
        );
        names.extend(
            labelled
                .into_iter()
                .map(|node| node.metadata.name)
                .filter(|name| all.contains_key(name)),
        );
    } else if names.is_empty() {
        names.extend(all.keys().cloned());
    }
    names.sort();
    names.dedup();
    let node = |name: &String| {
        all.get(name)
            .map(AsRef::as_ref)
            .with_context(|| format!("there is no node {name}; see kubectl get nodes"))
    };
    names.iter().map(node).collect()
}

fn write(report: &Report, page: &mut Page) {
    let nodes: usize = report.waves.iter().map(|wave| wave.nodes.len()).sum();
    let under = match report.budgets.len() {
        0 => "since no PDB is guarded".into(),
        _ => format!("under {}", some_of(&report.budgets)),
    };
    page.line(&format!(
        "{} can go in {}, {under}.",
        counted(nodes, "node"),
        counted(report.waves.len(), "wave")
    ));
    for (number, Wave { nodes }) in (1..).zip(&report.waves) {
        page.labelled(
            Colour::Bold,
            &format!("Wave {number}:"),
            &format!(" {}", nodes.join(" ")),
        );
    }
    if !report.blocked.is_empty() {
        page.heading(&format!(
            "{} cannot go",
            counted(report.blocked.len(), "node")
        ));
        for Blocked { reason, .. } in &report.blocked {
            page.line(&format!("  {reason}"));
        }
    }
}

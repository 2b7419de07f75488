//! `daemonset-scale explain`, for a DaemonSet, a PDB or a node.

mod daemonset;
mod daemonset_text;
mod do_not_disrupt;
mod node;
mod pdb;
mod room;

use std::process::ExitCode;

use anyhow::{Result, anyhow, bail};

use super::{
    global::{COULD_NOT_RUN, Global},
    output,
};
use crate::{server::flags::Flags, text::object_name};

#[derive(clap::Args)]
pub struct Options {
    /// A DaemonSet, as NAME or ds/NAME; a PDB, as pdb/NAME; or a node, as node/NAME
    #[arg(value_name = "NAME")]
    target: String,
    /// The name, if the first argument is only the type
    #[arg(hide = true)]
    name: Option<String>,
    /// For a node: exit with 1 if it cannot go now, and with 2 if that cannot be told
    #[arg(long, value_name = "WHEN", value_parser = ["blocked", "never"], default_value = "never")]
    fail_on: String,

    #[command(flatten)]
    supposed: Flags,
}

pub async fn run(
    Options {
        target,
        name,
        fail_on,
        supposed,
    }: Options,
    global: &Global,
) -> Result<ExitCode> {
    let (kind, name) = match &name {
        Some(name) => (target.as_str(), name.as_str()),
        None => target.split_once('/').unwrap_or(("ds", &target)),
    };
    let name = object_name(kind)
        .and(object_name(name))
        .map_err(|cause| anyhow!("{target:?} is not valid: {cause}"))?;
    let fails_if_blocked = fail_on == "blocked";
    match kind.trim_end_matches(".apps").trim_end_matches(".policy") {
        "no" | "node" | "nodes" => match node::run(&name, supposed, global).await? {
            Some(true) if fails_if_blocked => return Ok(ExitCode::FAILURE),
            None if fails_if_blocked => return Ok(ExitCode::from(COULD_NOT_RUN)),
            _ => {}
        },
        _ if fails_if_blocked => bail!("--fail-on blocked is for a node; use check for a PDB"),
        "pdb" | "pdbs" | "poddisruptionbudget" | "poddisruptionbudgets" => output::show(
            &pdb::report(&name, supposed, global).await?,
            global.output,
            pdb::write,
        )?,
        "ds" | "daemonset" | "daemonsets" => output::show(
            &daemonset::report(&name, supposed, global).await?,
            global.output,
            daemonset_text::write,
        )?,
        _ => bail!("cannot explain a {kind}; give ds/NAME, pdb/NAME or node/NAME"),
    }
    Ok(ExitCode::SUCCESS)
}

//! `daemonset-scale explain`, for a DaemonSet or a node.

mod daemonset;
mod daemonset_text;
mod node;

use std::process::ExitCode;

use anyhow::{Result, anyhow, bail};

use crate::{
    cli::{Global, flags::Flags, output},
    text::object_name,
};

#[derive(clap::Args)]
pub struct Options {
    /// A DaemonSet, as NAME or ds/NAME, or a node, as node/NAME
    #[arg(value_name = "NAME")]
    target: String,
    /// The name, if the first argument is only the type
    #[arg(hide = true)]
    name: Option<String>,
    #[command(flatten)]
    supposed: Flags,
}

pub async fn run(Options { target, name, supposed }: Options, global: &Global) -> Result<ExitCode> {
    let (kind, name) = match &name {
        Some(name) => (target.as_str(), name.as_str()),
        None => target.split_once('/').unwrap_or(("ds", &target)),
    };
    let name = object_name(kind).and(object_name(name)).map_err(|cause| anyhow!("{target:?} is not valid: {cause}"))?;
    match kind.trim_end_matches(".apps") {
        "ds" | "daemonset" | "daemonsets" => {
            output::show(&daemonset::report(&name, supposed, global).await?, global.output, daemonset_text::write)?
        }
        "no" | "node" | "nodes" => node::run(&name, supposed, global).await?,
        _ => bail!("cannot explain a {kind}; give ds/NAME or node/NAME"),
    }
    Ok(ExitCode::SUCCESS)
}

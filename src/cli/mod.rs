//! The command line, and the exit codes.

mod arguments;
mod check;
mod explain;
mod global;
mod inspect;
mod output;
mod plan;
mod reserve;
mod unlink;

use std::{net::SocketAddr, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Parser, error::ErrorKind};

use self::global::{COULD_NOT_RUN, Global};
use crate::{
    names,
    server::{self},
    text,
};

/// Makes PodDisruptionBudgets with maxUnavailable or a percentage work on DaemonSets.
#[derive(Parser)]
#[command(name = names::APP, version)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Serve the scale of every DaemonSet, and make the PDBs on their pods use it
    Serve(server::Options),
    /// List the PDBs that select DaemonSet pods, and what is wrong with them or with the install
    ///
    /// Exits with 0 when nothing fails, 1 when a finding does, and 2 when it could not check.
    Check(check::Options),
    /// Say where a DaemonSet's count comes from, what uses up a PDB, or whether a node can go now
    Explain(explain::Options),
    /// Print the waves in which nodes can go under the guarded PDBs, and the nodes that cannot go
    Plan(plan::Options),
    /// Wait for a node's turn while it keeps its pods, and then cordon it
    ///
    /// Exits with 0 when the node is cordoned, 1 at the timeout, and 2 when it could not ask.
    Reserve(reserve::Options),
    /// Restore the owner references of every linked pod, and remove our annotations from PDBs
    Unlink(unlink::Options),
    /// Do nothing until SIGTERM; this is what a guard pod runs
    Pause {
        /// Answer probes on this address, for a cluster that demands them
        #[arg(long, value_name = "ADDRESS")]
        health_listen: Option<SocketAddr>,
    },
    /// Print the version of this program
    Version,
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

pub async fn run() -> ExitCode {
    let outcome = match CommandLine::try_parse() {
        Ok(line) => dispatch(line).await,
        Err(help)
            if !help.use_stderr()
                || help.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            help.exit()
        }
        Err(mistake) => Err(anyhow::anyhow!(arguments::one_line(&mistake))),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {}", text::printable(&format!("{error:#}")));
        ExitCode::from(COULD_NOT_RUN)
    })
}

async fn dispatch(CommandLine { command, global }: CommandLine) -> Result<ExitCode> {
    match command {
        Command::Serve(options) => server::run(options, global.namespace, &global.connection)
            .await
            .map(|()| ExitCode::SUCCESS),
        Command::Check(options) => check::run(options, &global).await,
        Command::Explain(options) => explain::run(options, &global).await,
        Command::Plan(options) => plan::run(options, &global).await,
        Command::Reserve(options) => reserve::run(options, &global).await,
        Command::Unlink(options) => unlink::run(options, &global).await,
        Command::Pause { health_listen } => server::pause(health_listen)
            .await
            .map(|()| ExitCode::SUCCESS),
        Command::Version => {
            const VERSION: &str = env!("CARGO_PKG_VERSION");
            let report = serde_json::json!({"clientVersion": VERSION});
            output::show(&report, global.output, |_, page| {
                page.line(&format!("{} {VERSION}", names::APP))
            })?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut CommandLine::command(), names::APP, &mut script);
            text::print(&String::from_utf8_lossy(&script))?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

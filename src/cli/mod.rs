//! The command line, and the exit codes.

mod check;
mod explain;
mod global;
mod inspect;
mod output;
mod unlink;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, error::ErrorKind};
use tokio::signal::unix::{SignalKind, signal};

use self::global::{COULD_NOT_RUN, Global};
use crate::{
    names,
    server::{self, flags::Flags},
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
    /// Restore the owner references of every linked pod, and remove our annotations from PDBs
    Unlink(unlink::Options),
    /// Do nothing until SIGTERM; this is what a guard pod runs
    Pause,
    /// Print the version of this program
    Version,
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

/// The flags of a container that runs `serve`.
pub fn flags_of(arguments: &[String]) -> Result<Option<Flags>, String> {
    let words = [names::APP].into_iter().chain(arguments.iter().map(String::as_str));
    match CommandLine::try_parse_from(words).map_err(|mistake| one_line(&mistake))?.command {
        Command::Serve(options) => Ok(Some(options.flags)),
        _ => Ok(None),
    }
}

pub async fn run() -> ExitCode {
    let outcome = match CommandLine::try_parse() {
        Ok(line) => dispatch(line).await,
        Err(help) if !help.use_stderr() || help.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            help.exit()
        }
        Err(mistake) => Err(anyhow::anyhow!(one_line(&mistake))),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {}", text::printable(&format!("{error:#}")));
        ExitCode::from(COULD_NOT_RUN)
    })
}

async fn dispatch(CommandLine { command, global }: CommandLine) -> Result<ExitCode> {
    match command {
        Command::Serve(options) => {
            server::run(options, global.namespace, &global.connection).await.map(|()| ExitCode::SUCCESS)
        }
        Command::Check(options) => check::run(options, &global).await,
        Command::Explain(options) => explain::run(options, &global).await,
        Command::Unlink(options) => unlink::run(options, &global).await,
        // A container's first process ignores a signal for which it has no handler.
        Command::Pause => {
            signal(SignalKind::terminate())?.recv().await;
            Ok(ExitCode::SUCCESS)
        }
        Command::Version => {
            const VERSION: &str = env!("CARGO_PKG_VERSION");
            let report = serde_json::json!({"clientVersion": VERSION});
            output::show(&report, global.output, |_, page| page.line(&format!("{} {VERSION}", names::APP)))?;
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

/// Clap's message and tip without the usage, so that it reads well as a container's last log line.
fn one_line(mistake: &clap::Error) -> String {
    let rendered = mistake.to_string();
    let lines = rendered.trim_start_matches("error: ").lines().map(str::trim).filter(|line| !line.is_empty());
    let kept: Vec<_> = lines.take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more")).collect();
    format!("{} (see --help)", kept.join(" "))
}

#[test]
fn the_binarys_defaults_are_the_charts() {
    let server = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/manifests/base/server.yaml")).unwrap();
    let items = server.lines().filter_map(|line| line.trim().strip_prefix("- "));
    let arguments = Vec::from_iter(items.filter(|item| *item == "serve" || item.starts_with("--")).map(String::from));
    let stated = flags_of(&arguments).unwrap().unwrap();
    assert!(stated.link.is_some() && stated.guard_drains.is_some() && stated.api_service.is_some());
    assert_eq!(stated.rules(), Flags::default().rules());
}

//! The options that all commands share.

use super::output::Format;
use crate::{k8s::client::Connection, text};

/// A command could not do its work at all. 1 is left for "it ran, and found a fault".
pub const COULD_NOT_RUN: u8 = 2;

/// As in kubectl, these go before or after the command.
#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The namespace [default: the context's; for unlink, all; plan and reserve ignore it; for serve, daemonset-scale]
    #[arg(short, long, global = true, value_parser = text::object_name)]
    pub namespace: Option<String>,
    /// The form of the output of check, explain, plan and version
    #[arg(short, long, global = true, value_enum, value_name = "FORMAT")]
    pub output: Option<Format>,
    #[command(flatten)]
    pub connection: Connection,
}

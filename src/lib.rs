//! Makes PodDisruptionBudgets with `maxUnavailable` or a percentage work on DaemonSets.
//!
//! `CONTRIBUTING.md` has the map of the folders.

#![cfg_attr(
    not(test),
    deny(
        clippy::unwrap_used,
        clippy::expect_used,
        clippy::panic,
        clippy::indexing_slicing
    )
)]

mod cache;
mod cli;
mod clock;
mod collections;
mod eviction;
mod fallback;
mod guard;
mod k8s;
mod link;
mod metrics;
mod names;
mod pdb;
mod runtime;
mod scale;
mod server;
mod tasks;
mod text;
mod timings;

pub use self::{
    cli::run,
    pdb::install::Mode,
    server::{flags::Flags, replica::Replica},
};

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

/// musl's allocator maps and unmaps memory in the course of single requests.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

// One thread is ample for this work, and keeps memory and idle CPU low.
#[tokio::main(flavor = "current_thread")]
async fn main() -> std::process::ExitCode {
    cli::run().await
}

//! Makes PodDisruptionBudgets with `maxUnavailable` or a percentage work on DaemonSets.
//!
//! The folders are layers, and each imports only from those before it: `model`, `domain`, `client`, `cordon`, `state`,
//! `http`, `tls`, `auth`, `api`, `admission`, `controller`, `cli`, `inspect`, `cmd`.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing))]

mod admission;
mod api;
mod auth;
mod cli;
mod client;
mod cmd;
mod controller;
mod cordon;
mod domain;
mod http;
mod inspect;
mod metrics;
mod model;
mod names;
mod patches;
mod state;
mod tasks;
mod text;
mod timings;
mod tls;

/// musl's allocator maps and unmaps memory in the course of single requests.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

// One thread is ample for this work, and keeps memory and idle CPU low.
#[tokio::main(flavor = "current_thread")]
async fn main() -> std::process::ExitCode {
    cmd::run().await
}

//! The program. The library holds the rest, so that the simulation can run it too.

/// musl's allocator maps and unmaps memory in the course of single requests.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

// One thread is ample for this work, and keeps memory and idle CPU low.
#[tokio::main(flavor = "current_thread")]
async fn main() -> std::process::ExitCode {
    daemonset_scale::run().await
}

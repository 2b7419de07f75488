//! Measures speed and size on the test bed. `docs/performance.md` has the method.

mod ceiling;
mod figures;
mod plot;
mod size;
mod speed;

use std::{fs, path::PathBuf};

use clap::Parser;
use testbed::{Lease, Options, Scene};

/// Measures daemonset-scale on a real control plane, prints a table and draws a plot.
#[derive(Parser)]
#[command(name = "scripts/bench")]
struct Arguments {
    /// Run only one part
    #[arg(long, value_parser = ["speed", "size"])]
    only: Option<String>,
    /// Interleaved rounds of the speed part
    #[arg(long, default_value_t = 24, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Nodes at the larger size; the smaller has a tenth
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u16).range(100..=10000))]
    nodes: u16,
    /// Minutes of churn at the larger size
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u8).range(1..))]
    churn: u8,
    /// Where to write the plot
    #[arg(long, default_value = "target/bench.svg")]
    plot: PathBuf,
    /// Be the constant-body server on this address
    #[arg(long, hide = true)]
    ceiling: Option<std::net::SocketAddr>,
}

fn main() -> std::io::Result<()> {
    let arguments = Arguments::parse();
    if let Some(address) = arguments.ceiling {
        return ceiling::serve(address);
    }
    let is_wanted = |part| arguments.only.as_deref().is_none_or(|only| only == part);
    let rates = if is_wanted("speed") { speed::measure(&scene(), arguments.rounds) } else { Vec::new() };
    let memory =
        if is_wanted("size") { size::measure(&scene(), arguments.nodes.into(), arguments.churn) } else { Vec::new() };
    fs::create_dir_all(arguments.plot.parent().unwrap_or(&arguments.plot))?;
    fs::write(&arguments.plot, plot::draw(&rates, &memory))?;
    println!("\nThe plot is in {}", arguments.plot.display());
    Ok(())
}

/// One replica, which kube-apiserver reaches with nothing in between.
fn scene() -> Scene {
    progress("starting a cluster");
    let scene = Scene::named(Lease::bare(Options { is_observed: false, ..Options::beside_this_program() }), "bench", 5);
    scene
        .helm("install daemonset-scale manifests/chart -n daemonset-scale --create-namespace --set replicas=1")
        .success();
    scene.await_install();
    scene.refresh_discovery();
    scene.budgeted_agent(5);
    scene
}

fn progress(step: &str) {
    static START: std::sync::LazyLock<std::time::Instant> = std::sync::LazyLock::new(std::time::Instant::now);
    eprintln!("[{:4} s] {step}", START.elapsed().as_secs());
}

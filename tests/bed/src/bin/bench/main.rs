//! Measures speed and size on the test bed. `docs/performance.md` has the method.

mod ceiling;
mod churn;
mod fallback;
mod faults;
mod figures;
mod guard;
mod load;
mod pdbs;
mod plot;
mod rollout;
mod size;
mod speed;
mod waiting;
mod waves;
mod workloads;

use std::{fs, path::PathBuf};

use clap::Parser;
use testbed::{Lease, Options, Scene};

/// Measures daemonset-scale on a real control plane, prints a table and draws a plot.
#[derive(Parser)]
#[command(name = "scripts/bench")]
struct Arguments {
    /// Run only one part; churn runs only this way, and waiting is also the end of reaction
    #[arg(long, value_parser = ["speed", "pdbs", "faults", "reaction", "waiting", "waves", "rollout", "size", "churn"])]
    only: Option<String>,
    /// Interleaved rounds of the speed part
    #[arg(long, default_value_t = 24, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Nodes in the reaction and size parts
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u16).range(100..=10000))]
    nodes: u16,
    /// Minutes of churn in the size and churn parts
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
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
    let rates = if is_wanted("speed") {
        speed::measure(&scene(), arguments.rounds)
    } else {
        Vec::new()
    };
    if is_wanted("pdbs") {
        pdbs::measure(&scene());
    }
    if is_wanted("faults") {
        faults::measure();
    }
    if is_wanted("reaction") {
        let scene = scene();
        size::measure_reaction(&scene, arguments.nodes.into());
        fallback::measure(&scene);
        guard::measure(&scene, arguments.nodes.into());
        waiting::measure(&scene, arguments.nodes.into());
    }
    if arguments.only.as_deref() == Some("waiting") {
        let (scene, nodes) = (scene(), arguments.nodes.into());
        size::Bench::grown(&scene, nodes);
        scene.budget("agent", serde_json::json!({"maxUnavailable": 1}));
        guard::turn_on(&scene, nodes);
        waiting::measure(&scene, nodes);
    }
    if is_wanted("waves") {
        waves::measure(&scene());
    }
    if is_wanted("rollout") {
        rollout::measure();
    }
    if arguments.only.as_deref() == Some("churn") {
        churn::measure(&scene(), arguments.churn);
    }
    let memory = if is_wanted("size") {
        size::measure(&scene(), arguments.nodes.into(), arguments.churn)
    } else {
        Vec::new()
    };
    fs::create_dir_all(arguments.plot.parent().unwrap_or(&arguments.plot))?;
    fs::write(&arguments.plot, plot::draw(&rates, &memory))?;
    println!("\nThe plot is in {}", arguments.plot.display());
    Ok(())
}

/// One replica, which kube-apiserver reaches with nothing in between.
fn scene() -> Scene {
    progress("starting a cluster");
    let scene = Scene::named(
        Lease::bare(Options {
            is_observed: false,
            ..Options::beside_this_program()
        }),
        "bench",
        5,
    );
    install(&scene, "");
    scene.refresh_discovery();
    scene.daemonset("agent", 5, workloads::real_size());
    scene.budget("agent", serde_json::json!({"maxUnavailable": 1}));
    scene.await_agent(5);
    scene
}

/// The old replica goes first, because a new one listens on the same address.
fn install(scene: &Scene, arguments: &str) {
    scene
        .kubectl("delete deployment daemonset-scale -n daemonset-scale --ignore-not-found")
        .success();
    testbed::eventually("replicas", 0, || scene.replicas().len());
    let chart = "daemonset-scale manifests/chart -n daemonset-scale --create-namespace --reset-values --no-hooks";
    scene
        .helm(&format!(
            "upgrade --install {chart} --set replicas=1 {arguments}"
        ))
        .success();
    scene.await_install();
}

fn progress(step: &str) {
    static START: std::sync::LazyLock<std::time::Instant> =
        std::sync::LazyLock::new(std::time::Instant::now);
    eprintln!("[{:4} s] {step}", START.elapsed().as_secs());
}

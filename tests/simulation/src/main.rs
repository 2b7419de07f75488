//! `scripts/simulate` runs this.

use std::{
    process::ExitCode,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Instant,
};

use clap::Parser;
use simulation::Run;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs the simulation, and fails with the first bad seed.
#[derive(Parser)]
#[command(name = "scripts/simulate")]
struct Options {
    /// How many seeds to run
    #[arg(default_value_t = 2000, value_parser = clap::value_parser!(u64).range(1..))]
    seeds: u64,
    /// The first of them
    #[arg(default_value_t = 0)]
    first: u64,
    /// Run all of them, and give each failure one line
    #[arg(long)]
    keep_going: bool,
    /// Print each seed's whole history
    #[arg(long)]
    show: bool,
}

fn main() -> ExitCode {
    let Options {
        seeds,
        first,
        keep_going,
        show,
    } = Options::parse();
    let (started, next, judged, simulated) = (
        Instant::now(),
        AtomicU64::new(first),
        AtomicU64::new(0),
        AtomicU64::new(0),
    );
    let failures = Mutex::new(Vec::new());
    let work = || {
        while keep_going || failures.lock().expect("no panic").is_empty() {
            let seed = next.fetch_add(1, Relaxed);
            if seed - first >= seeds {
                return;
            }
            let run = Run::of(seed);
            judged.fetch_add(run.judged as u64, Relaxed);
            simulated.fetch_add(run.duration.as_secs(), Relaxed);
            if show {
                println!("{}", run.report(true));
            }
            failures
                .lock()
                .expect("no panic")
                .extend(run.failure.is_some().then_some(run));
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });

    let mut failures = failures.into_inner().expect("no panic");
    failures.sort_by_key(|run| run.seed);
    match failures.first() {
        None => {
            let (judged, hours) = (judged.into_inner(), simulated.into_inner() / 3600);
            println!(
                "{seeds} seeds passed in {:.0?}, with {judged} admissions judged in {hours} simulated hours",
                started.elapsed()
            );
            return ExitCode::SUCCESS;
        }
        Some(_) if keep_going || show => {
            for run in &failures {
                println!(
                    "seed {}: {}",
                    run.seed,
                    run.failure.as_deref().unwrap_or_default()
                );
            }
            println!("{} of {seeds} seeds failed", failures.len());
        }
        Some(run) => println!(
            "{}\nscripts/simulate 1 {} --show prints all of its history.",
            run.report(false),
            run.seed
        ),
    }
    ExitCode::FAILURE
}

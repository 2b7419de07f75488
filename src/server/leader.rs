//! Runs the mechanisms' loops while this replica holds the Lease.

use std::{convert::Infallible, time::Duration};

use crate::{
    cache::{Caches, ReservationStore, State, barrier::Barrier},
    fallback::nudger::Nudger,
    guard::{
        announcer::Announcer, hints::Hints, keeper::GuardKeeper, releaser::Releaser,
        rollout_scope::RolloutScope, rollout_waker::RolloutWaker,
    },
    k8s::client::Client,
    link::linker::Linker,
    metrics::METRICS,
    pdb::install::Install,
    runtime::{driver::drive, lease::Candidate},
    scale::floor_reporter::FloorReporter,
};

pub async fn run(
    client: &Client,
    state: &State,
    barrier: &Barrier,
    store: &ReservationStore,
    install: &Install,
    pod_name: &str,
    stop: impl Future<Output = ()>,
) {
    let mut lease = Candidate::new(client, &install.namespace, pod_name);
    let terms = async {
        loop {
            lease.acquire().await;
            METRICS.leader.set(1);
            tokio::select! {
                biased;
                () = lease.hold() => {}
                _ = drive(Linker::new(), client, state) => {}
                _ = drive(Nudger::new(), client, state) => {}
                _ = drive(GuardKeeper::new(&install.namespace), client, state), if install.guard_drains => {}
                _ = drive(Releaser::new(barrier, store), client, state), if install.guard_drains => {}
                _ = drive(Hints::new(&install.namespace), client, state), if install.guard_drains => {}
                _ = drive(Announcer::default(), client, state), if install.guard_drains => {}
                _ = drive(RolloutScope::default(), client, state), if install.guard_drains => {}
                _ = drive(RolloutWaker::default(), client, state), if install.guard_drains => {}
                _ = drive(FloorReporter::default(), client, state) => {}
                _ = clear_gauges_while_stale(state) => {}
            }
            step_down();
        }
    };
    tokio::select! {
        biased;
        () = stop => {}
        () = terms => {}
    }
    step_down();
    lease.release().await;
}

/// A cache can go stale by time alone, with no event.
async fn clear_gauges_while_stale(state: &State) -> Infallible {
    loop {
        if !state.read(Caches::is_fresh) {
            METRICS.clear_leader_gauges();
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn step_down() {
    METRICS.leader.set(0);
    METRICS.clear_leader_gauges();
}

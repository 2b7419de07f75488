//! What the loss of one replica's node costs. It measures, and judges nothing:
//! `scripts/test-nodes --ignored --nocapture bench::`

use std::{
    thread::{self, sleep},
    time::{Duration, Instant},
};

use serde_json::json;
use testbed::{
    eventually,
    nodes::{RealCluster, serving},
};

use crate::{guarded_storage, nodes};

const WATCHED_FOR: Duration = Duration::from_secs(65);

#[test]
#[ignore = "a benchmark"]
fn a_replicas_node_goes_off() {
    println!(
        "| Install | Out of the Service after, s | Drains that got a 500, and the last one began after, s | Longest wait of a Deployment's PDB, s |"
    );
    for (install, values) in [
        ("Default", ""),
        ("Webhook-only", "--set apiService.enabled=false"),
    ] {
        let cluster = nodes(3);
        cluster.install_as_the_readme_says(values);
        guarded_storage(&cluster);
        cluster.refresh_discovery();
        let lost = cluster.replica_nodes().remove(0);
        let other = &cluster
            .nodes
            .iter()
            .find(|node| node.name != lost)
            .unwrap()
            .name;
        cluster.create(
            "deployments",
            &serving(
                "web",
                json!({"spec": {"template": {"spec": {"nodeName": other}}}}),
            ),
        );
        cluster.budget("web", json!({"maxUnavailable": 1}));
        cluster.await_numbers("web", [1, 1, 0, 1]);

        cluster.node(&lost).power_off();
        let cut = Instant::now();
        thread::scope(|scope| {
            let drains = scope.spawn(|| failed_drains(&cluster, other, cut));
            let wait = scope.spawn(|| longest_wait(&cluster, cut));
            eventually("the replica", false, || {
                cluster.replica_nodes().contains(&lost)
            });
            let out = cut.elapsed().as_secs();
            let (drains, wait) = (drains.join().unwrap(), wait.join().unwrap().as_secs_f64());
            let last = drains.iter().max().map_or(0, Duration::as_secs);
            println!(
                "| {install} | {out} | {}, {last} | {wait:.1} |",
                drains.len()
            );
        });
    }
}

/// A drain begins each second. Returns when those began that got a 500.
fn failed_drains(cluster: &RealCluster, node: &str, cut: Instant) -> Vec<Duration> {
    thread::scope(|scope| {
        let mut drains = Vec::new();
        while cut.elapsed() < WATCHED_FOR {
            drains.push((
                cut.elapsed(),
                scope.spawn(|| cluster.try_to_evict_guard_pod(node, "dryRun=All").code),
            ));
            sleep(Duration::from_secs(1));
        }
        let answers = drains
            .into_iter()
            .map(|(began, drain)| (began, drain.join().unwrap()));
        answers
            .filter(|(_, code)| *code == 500)
            .map(|(began, _)| began)
            .collect()
    })
}

/// Each change of the Deployment's PDB comes right behind a sync of the DaemonSet's.
fn longest_wait(cluster: &RealCluster, cut: Instant) -> Duration {
    let mut longest = Duration::ZERO;
    for step in 2.. {
        if cut.elapsed() >= WATCHED_FOR {
            break;
        }
        cluster.merge(
            "poddisruptionbudgets/storage",
            json!({"metadata": {"annotations": {"wake": step.to_string()}}}),
        );
        let started = Instant::now();
        cluster.merge(
            "poddisruptionbudgets/web",
            json!({"spec": {"maxUnavailable": step}}),
        );
        eventually("the Deployment's PDB", true, || {
            cluster.numbers("web").is_some()
        });
        longest = longest.max(started.elapsed());
        sleep(Duration::from_secs(1));
    }
    longest
}

//! How well a wave of drains uses the room: under a percentage, and a zone at a time.

use std::{
    collections::BTreeSet,
    sync::Mutex,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use serde_json::json;
use testbed::{
    Scene, eventually,
    guard::{ZONE, annotated, annotation, in_zone},
};

use crate::{
    figures::{print_table, row},
    progress,
    workloads::await_idle_controller_manager,
};

const NODES: usize = 300;
const ZONES: [&str; 3] = ["a", "b", "c"];
/// As kubectl does.
const RETRY: Duration = Duration::from_secs(5);
const MAINTENANCE: Duration = Duration::from_secs(20);

/// When a node's drain was admitted, and when it was uncordoned.
struct Outage {
    zone: &'static str,
    from: Instant,
    until: Instant,
}

pub fn measure(scene: &Scene) {
    progress("waves: making nodes");
    for at in 0..NODES {
        if at >= 5 {
            scene.add_node(json!({}));
        }
        scene.merge_node(&format!("worker-{at}"), in_zone(ZONES[at % 3]));
    }
    scene.await_pods("agent", NODES);
    let set_pdb = |limit: &str, metadata| {
        scene.merge("poddisruptionbudgets/agent", metadata);
        scene.merge(
            "poddisruptionbudgets/agent",
            json!({"spec": {"maxUnavailable": limit}}),
        );
        scene.await_guard_pods(NODES);
        eventually("reservations", 0, || scene.reserved().len());
        await_idle_controller_manager(scene);
    };

    set_pdb("10%", annotated());
    progress("waves: a tenth at a time");
    let (start, outages) = wave(scene);
    // After the last admission there is nobody left to use the room.
    let end = outages
        .iter()
        .map(|outage| outage.from)
        .max()
        .expect("a drain");
    let used: Duration = outages
        .iter()
        .map(|outage| outage.until.min(end) - outage.from)
        .sum();
    let share = used.as_secs_f64() / ((end - start).as_secs_f64() * (NODES / 10) as f64);

    set_pdb("100%", annotation("one-at-a-time", ZONE));
    progress("waves: a zone at a time");
    let (start, outages) = wave(scene);
    let turns = Vec::from_iter(outages.chunk_by(|first, second| first.zone == second.zone));
    let mut turn_began = start;
    let mut delays = Vec::new();
    for turn in &turns {
        let last = turn
            .iter()
            .map(|outage| outage.from)
            .max()
            .expect("a drain");
        delays.push(format!("{:.1}", (last - turn_began).as_secs_f64()));
        turn_began = turn
            .iter()
            .map(|outage| outage.until)
            .max()
            .expect("a drain");
    }
    assert_eq!(
        BTreeSet::from_iter(turns.iter().map(|turn| turn[0].zone)).len(),
        ZONES.len()
    );

    print_table(&[
        row(&format!("{NODES} drains at once"), [String::new()]),
        row(
            "At 10%, the room in use on average",
            [format!("{:.0}%", share * 100.0)],
        ),
        row(
            "With one of three zones at a time, the waves",
            [turns.len().to_string()],
        ),
        row(
            "From each turn to its last admission, s",
            [delays.join(", ")],
        ),
    ]);
}

/// Cordons and drains every node at once. Returns when that began, and the outages in the order of their admissions.
fn wave(scene: &Scene) -> (Instant, Vec<Outage>) {
    let (start, outages) = (Instant::now(), Mutex::new(Vec::new()));
    thread::scope(|scope| {
        for at in 0..NODES {
            let outages = &outages;
            scope.spawn(move || {
                let node = format!("worker-{at}");
                // Real drains do not retry in step.
                sleep(RETRY.mul_f64(at as f64 / NODES as f64));
                scene.set_cordoned(&node, true);
                while scene.try_to_evict_guard_pod(&node, "").code != 201 {
                    assert!(
                        start.elapsed().as_secs() < 900,
                        "the drain of {node} does not end"
                    );
                    sleep(RETRY);
                }
                let from = Instant::now();
                sleep(MAINTENANCE);
                scene.set_cordoned(&node, false);
                outages.lock().unwrap().push(Outage {
                    zone: ZONES[at % 3],
                    from,
                    until: Instant::now(),
                });
            });
        }
    });
    let mut outages = outages.into_inner().unwrap();
    outages.sort_by_key(|outage| outage.from);
    (start, outages)
}

//! The drain guard, with a guard pod on every node.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::json;
use testbed::{
    Json, Scene, eventually,
    guard::{CONFIG_MAPS, annotated},
    process::Process,
};

use crate::{
    fallback::{eviction_of, time_admission},
    figures::{mebibytes, mebibytes_of, median_and_p99, millis, print_table, row},
    progress,
    workloads::{await_count, await_idle_controller_manager},
};

const DECISIONS: usize = 200;

/// Returns how long it takes until every node has its guard pod.
pub fn turn_on(scene: &Scene, nodes: usize) -> Duration {
    progress("guard: making guard pods");
    let replica = scene.leader();
    let started = Instant::now();
    scene.merge("poddisruptionbudgets/agent", annotated());
    await_count("guard pods", nodes, || {
        replica.try_metric("guard_pods").map(|count| count as usize)
    });
    let creation = started.elapsed();
    await_idle_controller_manager(scene);
    creation
}

pub fn measure(scene: &Scene, nodes: usize) {
    let (replica, creation) = (scene.leader(), turn_on(scene, nodes));
    let audited = scene.audit().len();
    sleep(Duration::from_secs(20));
    let writes = scene.audit()[audited..]
        .iter()
        .filter(|call| call.is_our_write() && call.resource != "leases")
        .count();

    progress("guard: deciding");
    let caller = scene.direct(&replica, None);
    let decide = |at: usize, is_allowed: bool| {
        let request = json!({"uid": "u", "namespace": "daemonset-scale", "name": format!("daemonset-scale-guard-worker-{at}")});
        // The guard paces its own requests, and that wait is not the decision's.
        sleep(Duration::from_millis(50));
        let started = Instant::now();
        let answer = caller.create("/guard", &json!({"request": request}));
        assert_eq!(answer["response"]["allowed"], is_allowed, "{answer}");
        millis(started.elapsed())
    };
    let admitted = DECISIONS.min(nodes / 4 - 2);
    scene.merge(
        "poddisruptionbudgets/agent",
        json!({"spec": {"maxUnavailable": admitted}}),
    );
    for at in 2..2 + admitted {
        scene.set_cordoned(&format!("worker-{at}"), true);
    }
    await_idle_controller_manager(scene);
    // The same pod each time, which takes its place again and again. The 40 s for which it keeps that are waited out.
    let eviction = eviction_of(scene, "agent");
    let evictions =
        Vec::from_iter((0..DECISIONS).map(|_| time_admission(&caller, "/eviction", &eviction)));
    eventually("leaving pods", false, || {
        scene
            .admin
            .get(&format!("{CONFIG_MAPS}/daemonset-scale-guard"))["data"]["reservations"]
            .text()
            .contains(r#""pods""#)
    });
    let admissions = Vec::from_iter((2..2 + admitted).map(|at| decide(at, true)));
    let refusals = Vec::from_iter((2 + admitted..2 + 2 * admitted).map(|at| decide(at, false)));

    let mut pause = Process::spawn(
        scene.command(&scene.options.binary).arg("pause"),
        &scene.log_path("pause"),
    );
    sleep(Duration::from_secs(1));
    let own_memory = mebibytes_of(pause.id(), "RssAnon");
    pause.signal("TERM");
    eventually("its exit", Some(0), || pause.exit_code());

    print_table(&[
        row(
            &format!("The drain guard on {nodes} nodes"),
            [String::new()],
        ),
        row(
            "Admitting an eviction, median / p99, ms",
            [median_and_p99(&evictions, 1)],
        ),
        row(
            "Admitting a drain, median / p99, ms",
            [median_and_p99(&admissions, 1)],
        ),
        row(
            "Refusing one, median / p99, ms",
            [median_and_p99(&refusals, 1)],
        ),
        row(
            "A replica's peak memory, MiB",
            [format!("{:.1}", mebibytes(&replica, "VmHWM"))],
        ),
        row(
            "A guard pod's own memory, MiB",
            [format!("{own_memory:.1}")],
        ),
        row(
            "Making all guard pods, s",
            [format!("{:.0}", creation.as_secs_f64())],
        ),
        row(
            "Writes in 20 s at rest, but for the Lease",
            [writes.to_string()],
        ),
    ]);
}

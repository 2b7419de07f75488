//! What a cordon waits, and how long a fault of ours holds others up. Two replicas run, behind the taps.

use std::{
    thread::{self, sleep},
    time::{Duration, Instant},
};

use serde_json::json;
use testbed::{
    Component, Lease, Options, Scene, eventually,
    objects::{is_linked, merged, workload},
    tap::Fault,
};

use crate::{
    figures::{millis, print_table, row, spread},
    progress,
    workloads::{await_linked, real_size},
};

const NODES: usize = 5;
const DAEMONSETS: usize = 10;

pub fn measure() {
    progress("faults: starting a cluster");
    let scene = scene_with("manifests");
    let seconds = |time: Duration| format!("{:.1}", time.as_secs_f64());
    let mut rows = vec![row("With two replicas", ["".into()])];

    progress("faults: cordons, cut watches and a restart");
    let cordon = |_| {
        await_linked(&scene.leader(), NODES * DAEMONSETS);
        sleep(Duration::from_millis(500));
        let took = timed(|| scene.set_cordoned("worker-0", true));
        await_linked(&scene.leader(), (NODES - 1) * DAEMONSETS);
        scene.set_cordoned("worker-0", false);
        millis(took)
    };
    rows.push(row(
        "A cordon with ten linked pods on the node, ms",
        [spread(&(0..20).map(cordon).collect::<Vec<_>>(), 0)],
    ));

    let lists = scene.metric("watch_lists_total");
    scene.inject(Fault::CutWatchesAfter(3));
    sleep(Duration::from_secs(20));
    scene.inject(Fault::None);
    rows.push(row(
        "Lists in 20 s of watches cut every 3 s",
        [(scene.metric("watch_lists_total") - lists).to_string()],
    ));

    let lookups = || {
        scene
            .audit()
            .iter()
            .filter(|call| {
                call.user.ends_with("garbage-collector") && call.group == "daemonset-scale.io"
            })
            .count()
    };
    let before = lookups();
    scene.launch(Component::ControllerManager);
    eventually("the garbage collector", true, || lookups() > before);
    sleep(Duration::from_secs(5));
    let each = (lookups() - before) as f64 / (NODES * DAEMONSETS) as f64;
    rows.push(row(
        "Garbage collector's GETs to us for each linked pod, at its restart",
        [format!("{each:.1}")],
    ));

    progress("faults: a slow, a frozen and a silent replica");
    let replica = scene.follower();
    replica.tap().inject(Fault::HoldRequests);
    let read = timed(|| {
        assert_eq!(
            scene
                .proxied(&replica, "stranger")
                .fetch(&scene.view("daemonsets/d0/scale"))
                .code,
            504
        )
    });
    replica.tap().inject(Fault::None);
    rows.push(row(
        "A scale read while kube-apiserver hangs, s",
        [seconds(read)],
    ));

    let mut stalls = vec![row(
        "A Deployment's PDB keeps old numbers, s",
        ["Replica frozen".into(), "Its packets vanish".into()],
    )];
    stalls.push(row("Default", stalls_of(&scene).map(seconds)));
    drop(scene);
    for (name, overlay) in [
        ("Hands-off", "manifests/overlays/hands-off"),
        ("Webhook-only", "manifests/overlays/webhook-only"),
    ] {
        progress(&format!("faults: {name}"));
        stalls.push(row(name, stalls_of(&scene_with(overlay)).map(seconds)));
    }

    progress("faults: many cordons at once");
    let (took, left) = many_cordons();
    rows.push(row(
        "100 cordons at once with 500 linked pods: the slowest, s",
        [seconds(took)],
    ));
    rows.push(row(
        "Pods that a drain would then find linked",
        [left.to_string()],
    ));
    print_table(&rows);
    print_table(&stalls);
}

fn scene_with(kustomization: &'static str) -> Scene {
    let scene = Scene::named(
        Lease::pooled(Options::beside_this_program(), kustomization).for_good(),
        "bench",
        NODES,
    );
    for name in (0..DAEMONSETS).map(|at| format!("d{at}")) {
        scene.budget(&name, json!({"maxUnavailable": 1}));
        scene.daemonset(&name, NODES, real_size());
    }
    scene.create(
        "deployments",
        &merged(workload("web"), json!({"spec": {"replicas": 5}})),
    );
    scene.budget("web", json!({"maxUnavailable": 1}));
    scene.await_pods("web", 5);
    scene
}

fn stalls_of(scene: &Scene) -> [Duration; 2] {
    let replica = scene.follower();
    let starts = replica.starts();
    scene.route_to(Some(&replica));
    let frozen = hold_up(scene, || replica.signal("STOP"));
    eventually("its restart", true, || replica.starts() > starts);
    scene.await_install();
    scene.route_to(Some(&replica));
    wake(scene);
    [frozen, hold_up(scene, || scene.drop_packets_to(&replica))]
}

/// Each node's pods are listed as soon as its cordon returns, as a drain does it.
fn many_cordons() -> (Duration, usize) {
    let scene = Scene::named(
        Lease::pooled(Options::beside_this_program(), "manifests").for_good(),
        "bench",
        100,
    );
    for name in (0..5).map(|at| format!("d{at}")) {
        scene.budget(&name, json!({"maxUnavailable": 1}));
        scene.daemonset(&name, 100, real_size());
    }
    await_linked(&scene.leader(), 500);
    let cordon = |at| {
        let node = format!("worker-{at}");
        (
            timed(|| scene.set_cordoned(&node, true)),
            scene
                .pods_on(&node)
                .iter()
                .filter(|pod| is_linked(pod))
                .count(),
        )
    };
    let cordon = &cordon;
    thread::scope(|scope| {
        let cordons = Vec::from_iter((0..100).map(|at| scope.spawn(move || cordon(at))));
        let outcomes = cordons
            .into_iter()
            .map(|cordon| cordon.join().expect("a cordon"));
        outcomes.fold((Duration::ZERO, 0), |(slowest, left), (took, linked)| {
            (slowest.max(took), left + linked)
        })
    })
}

fn wake(scene: &Scene) {
    scene.merge(
        "poddisruptionbudgets/d0",
        json!({"metadata": {"annotations": {"wake": fastrand::u64(..).to_string()}}}),
    );
}

fn timed(work: impl FnOnce()) -> Duration {
    let started = Instant::now();
    work();
    started.elapsed()
}

/// How long an unrelated PDB stays wrong when the controller syncs one of ours right after the fault.
fn hold_up(scene: &Scene, fault: impl FnOnce()) -> Duration {
    let pod = scene.pods("web").remove(0);
    scene.set_ready(&pod, true);
    scene.await_numbers("web", [5, 5, 4, 1]);
    fault();
    let started = Instant::now();
    wake(scene);
    sleep(Duration::from_millis(200));
    scene.set_ready(&pod, false);
    eventually("the Deployment's PDB", Some([5, 4, 4, 0]), || {
        scene.numbers("web")
    });
    started.elapsed()
}

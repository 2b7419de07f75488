//! Many PDBs in one namespace, and very large DaemonSets.

use std::{
    thread::{self, sleep},
    time::{Duration, Instant},
};

use serde_json::json;
use testbed::{
    API, Json, Scene, eventually,
    objects::{budget, merged},
};

use crate::{
    figures::{cpu_time, mebibytes, millis, print_table, row},
    progress,
    workloads::{await_count, await_linked, create_all, daemonset, idle_daemonset, restart},
};

const CHANGES: u32 = 100;

pub fn measure(scene: &Scene) {
    let replica = scene.leader();
    let path = |namespace: &str, what: &str| {
        scene
            .path(what)
            .replace("/bench/", &format!("/{namespace}/"))
    };
    let mut linked = 5;
    let columns = [100, 1000].map(|size| {
        progress(&format!("pdbs: {size} DaemonSets, pods and PDBs"));
        let namespace = format!("many-{size}");
        scene.admin.create(
            "/api/v1/namespaces",
            &json!({"metadata": {"name": namespace}}),
        );
        eventually("its ServiceAccount", 200, || {
            scene
                .admin
                .fetch(&path(&namespace, "serviceaccounts/default"))
                .code
        });
        let names = || (0..size).map(|at| format!("d{at}"));
        let on_one_node = json!({"kubernetes.io/hostname": "worker-1"});
        create_all(
            scene,
            &path(&namespace, "daemonsets"),
            names().map(|name| daemonset(&name, on_one_node.clone())),
        );
        await_count("ready pods", size, || {
            sleep(Duration::from_secs(1));
            Some(
                scene
                    .admin
                    .list(&path(&namespace, "daemonsets"))
                    .iter()
                    .filter(|daemonset| daemonset["status"]["numberReady"] == 1)
                    .count(),
            )
        });

        let (cpu, fetched, started) = (cpu_time(&replica), pods_fetched(scene), Instant::now());
        create_all(
            scene,
            &path(&namespace, "poddisruptionbudgets"),
            names().map(|name| budget(&name, json!({"maxUnavailable": 1}))),
        );
        linked += size;
        await_linked(&replica, linked);
        let linking = started.elapsed();
        eventually("budgets out of sync", 0.0, || {
            replica.metric("budgets_out_of_sync")
        });
        let (cpu, fetched) = (cpu_time(&replica) - cpu, pods_fetched(scene) - fetched);

        scene.admin.create(
            &path(&namespace, "daemonsets"),
            &idle_daemonset("unrelated"),
        );
        // Each PDB may get one more nudge 15 s after its count was first seen, and each nudge causes a scale read.
        sleep(Duration::from_secs(15));
        eventually("the end of the nudges", true, || {
            let work = || {
                replica.metric("nudges_total") + replica.metric("requests_total{route=\"scale\"")
            };
            let before = work();
            sleep(Duration::from_secs(2));
            work() == before
        });
        let before = cpu_time(&replica);
        for change in 0..CHANGES {
            scene.admin.merge(
                &path(&namespace, "daemonsets/unrelated"),
                &json!({"metadata": {"labels": {"n": change.to_string()}}}),
            );
            sleep(Duration::from_millis(110));
        }
        let change = (cpu_time(&replica) - before) / CHANGES;
        [
            format!("{:.1}", linking.as_secs_f64()),
            format!("{:.0}", millis(cpu)),
            format!("{fetched:.0}"),
            format!("{:.2}", millis(change)),
        ]
    });
    let labels = [
        "Until all are linked, s",
        "Our CPU time, ms",
        "Pods that kube-apiserver fetched for lists",
        "CPU for a change that concerns no PDB, ms",
    ];
    let mut rows = vec![row("PDBs in one namespace", ["100".into(), "1000".into()])];
    rows.extend(
        labels
            .iter()
            .enumerate()
            .map(|(at, label)| row(label, columns.iter().map(|column| column[at].clone()))),
    );
    print_table(&rows);

    progress("pdbs: a nudge beside 500 new PDBs, and large DaemonSets");
    let strays = (0..500).map(|at| budget(&format!("stray-{at}"), json!({"maxUnavailable": 1})));
    create_all(scene, &path("many-1000", "poddisruptionbudgets"), strays);
    let (nudges, started) = (replica.metric("nudges_total"), Instant::now());
    scene.set_floor("agent", 6);
    eventually("the nudge", true, || {
        replica.metric("nudges_total") > nudges
    });
    println!(
        "\nFrom a new floor to its nudge, right after 500 PDBs in another namespace: {:.0} ms",
        millis(started.elapsed())
    );

    let container = json!({"name": "main", "image": "large.invalid/large", "env": [{"name": "LARGE", "value": "x".repeat(500_000)}]});
    let large = json!({"spec": {"template": {"spec": {"containers": [container]}}}});
    create_all(
        scene,
        &scene.path("daemonsets"),
        (0..100).map(|at| merged(idle_daemonset(&format!("large-{at}")), large.clone())),
    );
    let mut peak = mebibytes(&replica, "VmHWM");
    restart(scene, &replica);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert!(scene.admin.list(&format!("{API}/daemonsets")).len() > 1200));
        }
    });
    peak = peak.max(mebibytes(&replica, "VmHWM"));
    println!(
        "Peak memory with all that, 100 DaemonSets of 500 kB, a restart and four lists at once: {peak:.1} MiB"
    );
}

/// By kube-apiserver's own count, from etcd and from its cache.
fn pods_fetched(scene: &Scene) -> f64 {
    let metrics = scene.admin.get("/metrics");
    let series = metrics
        .text()
        .lines()
        .filter(|line| line.contains("_list_fetched_objects_total{") && line.contains("pods\""));
    series
        .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
        .reduce(|sum, value| sum + value)
        .expect("the metric")
}

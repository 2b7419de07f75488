//! The fallback and the eviction check, for a PDB with a pod on every node.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde_json::{Value, json};
use testbed::{
    Json, Scene,
    client::Client,
    objects::{failed_sync, merged, review},
};

use crate::{
    figures::{median_and_p99, millis, print_table, quantile, row},
    load::Load,
    progress,
    workloads::await_idle_controller_manager,
};

/// The p99 of fewer varies twofold between runs.
const EVICTIONS: usize = 10_000;
const ADMISSIONS: usize = 500;

pub fn measure(scene: &Scene) {
    progress("reaction: the fallback and the eviction check");
    await_idle_controller_manager(scene);
    let budget = scene.get("poddisruptionbudgets/agent");
    let review = review("PodDisruptionBudget", &budget, &failed_sync(budget.clone()));
    let fallback = Load::new().webhook(scene.direct(&scene.leader(), None), "/fallback", &review);

    add_single(scene);

    let checks_before = scene.metric("eviction_decisions_total");
    let writers = ["agent", "single", "web"].map(|app| place_taker(scene, app));
    let turns = Vec::from_iter((0..EVICTIONS).map(|_| writers.each_ref().map(|write| write())));
    assert_eq!(
        scene.metric("eviction_decisions_total") - checks_before,
        2.0 * EVICTIONS as f64
    );
    let [checked, single, unchecked] =
        [0, 1, 2].map(|at| Vec::from_iter(turns.iter().map(|turn| turn[at])));
    let added_to = |times: &[f64]| {
        let [at_median, at_p99] =
            [0.5, 0.99].map(|share| quantile(times, share) - quantile(&unchecked, share));
        format!("{at_median:.2} / {at_p99:.2}")
    };
    let (caller, eviction) = (
        scene.direct(&scene.leader(), None),
        eviction_of(scene, "agent"),
    );
    let admissions =
        Vec::from_iter((0..ADMISSIONS).map(|_| time_admission(&caller, "/eviction", &eviction)));
    scene.delete("poddisruptionbudgets/single");
    scene.delete("daemonsets/single");

    print_table(&[
        row("Webhooks", ["Median / p99, ms".into()]),
        row("The fallback, directly", [median_and_p99(&fallback, 2)]),
        row(
            "An eviction's status write, with no check",
            [median_and_p99(&unchecked, 2)],
        ),
        row(
            "An admitted eviction with its barrier, directly",
            [median_and_p99(&admissions, 2)],
        ),
        row(
            "What the check adds to a dry run, which has no barrier",
            [added_to(&checked)],
        ),
        row("The same for a DaemonSet on one node", [added_to(&single)]),
    ]);
}

/// A DaemonSet on one node, under a PDB. It is the slower case, because each other node is matched against it.
pub fn add_single(scene: &Scene) {
    scene.merge_node(
        "worker-0",
        json!({"metadata": {"labels": {"single": "true"}}}),
    );
    scene.daemonset(
        "single",
        1,
        json!({"spec": {"template": {"spec": {"nodeSelector": {"single": "true"}}}}}),
    );
    scene.budget("single", json!({"maxUnavailable": 1}));
    scene.await_numbers("single", [1, 1, 0, 1]);
    await_idle_controller_manager(scene);
}

/// Times a dry run of the write by which the Eviction API takes a place. That is all of an eviction that we are part of.
fn place_taker(scene: &Scene, app: &str) -> impl Fn() -> f64 {
    let client = scene
        .admin
        .with_header("impersonate-user", "system:apiserver");
    let client = client.with_header("impersonate-group", "system:masters");
    let budget = eviction_of(scene, app)["request"]["object"].take();
    let path = scene.path(&format!("poddisruptionbudgets/{app}/status?dryRun=All"));
    move || {
        let started = Instant::now();
        client.call("PUT", &path, &budget).ok();
        millis(started.elapsed())
    }
}

/// What kube-apiserver sends to the eviction check for one of the app's pods.
pub fn eviction_of(scene: &Scene, app: &str) -> Value {
    let pod = scene
        .admin
        .list(&scene.path(&format!("pods?limit=1&labelSelector=app={app}")))
        .remove(0);
    let taken = json!({"status": {"disruptionsAllowed": 0, "disruptedPods": {pod.name(): Time(Timestamp::now())}}});
    let budget = scene.get(&format!("poddisruptionbudgets/{app}"));
    review(
        "PodDisruptionBudget",
        &budget,
        &merged(budget.clone(), taken),
    )
}

pub fn time_admission(caller: &Client, path: &str, review: &Value) -> f64 {
    // The server paces its own requests, and that wait is not the decision's.
    sleep(Duration::from_millis(30));
    let started = Instant::now();
    let answer = caller.create(path, review);
    assert_eq!(answer["response"]["allowed"], true, "{answer}");
    millis(started.elapsed())
}

//! Objects as large as real ones, and ways to make and restart many things.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use testbed::{
    Component, RUNTIME, Replica, Scene,
    client::plain_get,
    eventually,
    objects::{self, merged, workload},
};

use crate::figures::process_cpu_time;

/// A patch for a workload. With managed fields and status, its pods come to about 7 kB of JSON.
pub fn real_size() -> Value {
    let variables: Vec<_> = (0..25)
        .map(|at| json!({"name": format!("SETTING_{at}"), "value": "x".repeat(40)}))
        .collect();
    json!({"spec": {"template": {"spec": {"containers": [{"name": "main", "image": "agent.invalid/agent", "env": variables}]}}}})
}

/// On the nodes with this label.
pub fn daemonset(name: &str, node_selector: Value) -> Value {
    merged(
        merged(workload(name), real_size()),
        json!({"spec": {"template": {"spec": {"nodeSelector": node_selector}}}}),
    )
}

pub fn idle_daemonset(name: &str) -> Value {
    daemonset(name, json!({"pool": "none"}))
}

/// It has a label of its own, and is never scheduled.
pub fn unrelated_pod(name: &str) -> Value {
    let template = merged(
        objects::template("unrelated"),
        real_size()["spec"]["template"].take(),
    );
    merged(
        template,
        json!({"metadata": {"name": name, "labels": {"name": name}}, "spec": {"schedulerName": "none"}}),
    )
}

/// With as many labels as a cloud provider's node has.
pub fn node(name: &str) -> Value {
    let labels: Value = (0..22)
        .map(|at| {
            (
                format!("provider.example.com/label-{at}"),
                "some-value-of-it",
            )
        })
        .collect();
    merged(
        objects::node(name, "worker"),
        json!({"metadata": {"labels": labels}}),
    )
}

pub fn create_all(scene: &Scene, path: &str, objects: impl Iterator<Item = Value>) {
    let create = |object| async move {
        scene
            .admin
            .exchange("POST", path, "application/json", &object)
            .await
            .ok()
    };
    RUNTIME.block_on(
        stream::iter(objects)
            .map(create)
            .buffer_unordered(8)
            .count(),
    );
}

/// In steps, because one wait has less patience than a large cluster needs.
pub fn await_count(what: &str, wanted: usize, mut count: impl FnMut() -> Option<usize>) {
    let mut distance = || count().map_or(usize::MAX, |count| count.abs_diff(wanted));
    while let left @ 1.. = distance() {
        eventually(what, true, || distance() < left);
        sleep(Duration::from_millis(100));
    }
}

pub fn await_linked(replica: &Replica, pods: usize) {
    await_count("linked pods", pods, || {
        replica
            .try_metric("linked_pods")
            .map(|count| count as usize)
    });
}

/// The controller manager works on a burst of new objects for minutes, and would slow whatever is timed next.
pub fn await_idle_controller_manager(scene: &Scene) {
    let id = scene.process_id(Component::ControllerManager);
    let is_idle = || {
        let before = process_cpu_time(id);
        sleep(Duration::from_secs(2));
        process_cpu_time(id) - before < Duration::from_millis(100)
    };
    assert!(
        (0..600).any(|_| is_idle()),
        "the controller manager is still busy after 20 minutes"
    );
}

/// Returns the time from the start of the process until it is ready.
pub fn restart(scene: &Scene, replica: &Replica) -> Duration {
    let starts = replica.starts();
    replica.signal("KILL");
    while replica.starts() == starts {
        sleep(Duration::from_millis(1));
    }
    let started = Instant::now();
    while plain_get(replica.health_address(), "/readyz").is_none_or(|(code, _)| code != 200) {
        sleep(Duration::from_millis(5));
    }
    let took = started.elapsed();
    scene.await_install();
    scene.leader();
    took
}

//! Resident memory over a long churn, with many PDBs.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::json;
use testbed::{Scene, objects::budget};

use crate::{
    figures::{mebibytes, print_table, row, spread},
    progress,
    workloads::{self, await_linked, create_all},
};

const PDBS: usize = 200;
const NODES: usize = 50;
const SAMPLE_EVERY: Duration = Duration::from_secs(5);
const STEP: Duration = Duration::from_millis(500);

pub fn measure(scene: &Scene, minutes: u8) {
    progress("churn: making 200 PDBs and 10,000 pods");
    scene.delete("daemonsets/agent");
    create_all(
        scene,
        "/api/v1/nodes",
        (5..NODES).map(|at| workloads::node(&format!("worker-{at}"))),
    );
    let names = Vec::from_iter((0..PDBS).map(|at| format!("d{at}")));
    let limit = json!({"maxUnavailable": 5});
    create_all(
        scene,
        &scene.path("poddisruptionbudgets"),
        names.iter().map(|name| budget(name, limit.clone())),
    );
    create_all(
        scene,
        &scene.path("daemonsets"),
        names.iter().map(|name| testbed::objects::workload(name)),
    );
    let replica = scene.leader();
    await_linked(&replica, PDBS * NODES);

    progress("churn: replacing pods");
    let started = Instant::now();
    let mut samples = Vec::new();
    let mut evicted = 0;
    for step in 0.. {
        if started.elapsed() >= Duration::from_mins(minutes.into()) {
            break;
        }
        let name = &names[step % PDBS];
        let pods = scene.admin.list(&scene.path(&format!(
            "pods?resourceVersion=0&fieldSelector=spec.nodeName=worker-{}&labelSelector=app={name}",
            step / 7 % NODES
        )));
        evicted += pods.iter().filter(|pod| scene.evict(pod) == 201).count();
        if step % 10 == 0 {
            let name = &names[step / 10 % PDBS];
            scene.delete(&format!("poddisruptionbudgets/{name}"));
            scene.budget(name, limit.clone());
        }
        while SAMPLE_EVERY * samples.len() as u32 <= started.elapsed() {
            samples.push(mebibytes(&replica, "VmRSS"));
        }
        sleep(STEP);
    }

    let mut rows = vec![row(
        &format!("From minute, with {evicted} evictions in all"),
        ["Resident memory, MiB".into()],
    )];
    for (at, part) in samples.chunks(60).enumerate() {
        rows.push(row(&(5 * at).to_string(), [spread(part, 1)]));
    }
    print_table(&rows);
}

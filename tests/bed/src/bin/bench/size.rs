//! Memory, reaction time and load on kube-apiserver in a large cluster, for both installs.

use std::{
    sync::{Arc, mpsc},
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::json;
use testbed::{
    Json, OUR_ACCOUNT, RUNTIME, Replica, Scene, eventually,
    objects::{self, merged, workload},
};
use tokio::task::JoinHandle;

use crate::{
    figures::{cpu_time, mebibytes, median_and_p99, millis, print_table, row, spread},
    install, progress,
    workloads::{
        self, await_count, await_idle_controller_manager, await_linked, create_all, idle_daemonset,
        real_size, restart, unrelated_pod,
    },
};

const HANDS_OFF: &str = "--set link=off";
const OTHER_DAEMONSETS: usize = 1000;
const REST: Duration = Duration::from_secs(30);
const CHANGES: usize = 100;
const REPLACEMENTS: usize = 20;
pub const SAMPLE_EVERY: Duration = Duration::from_secs(5);

pub struct Bench<'a> {
    scene: &'a Scene,
    replica: Arc<Replica>,
    nodes: usize,
}

/// The values that one status field of one object takes, each with the moment that a watch showed it.
struct FieldWatch {
    values: mpsc::Receiver<(i64, Instant)>,
    task: JoinHandle<anyhow::Result<()>>,
}

/// Returns the resident memory during the churn.
pub fn measure(scene: &Scene, nodes: usize, minutes: u8) -> Vec<f64> {
    let mut bench = Bench {
        scene,
        replica: scene.leader(),
        nodes,
    };
    let small = bench.peak_of_a_start();
    scene.delete("poddisruptionbudgets/agent");
    await_linked(&bench.replica, 0);
    install(scene, HANDS_OFF);
    bench.replica = scene.leader();
    bench.grow();
    scene.budget("agent", json!({"maxUnavailable": 1}));
    bench.await_budget("agent");
    let without_pods = bench.peak_of_a_start();
    bench.add_unrelated_pods();
    let with_pods = bench.peak_of_a_start();
    bench.add_idle_daemonsets();
    let hands_off = bench.survey();
    let deployment = bench.unready("web");

    progress("size: the default install");
    scene.delete("poddisruptionbudgets/agent");
    install(scene, "");
    bench.replica = scene.leader();
    let started = Instant::now();
    scene.budget("agent", json!({"maxUnavailable": 1}));
    await_linked(&bench.replica, nodes);
    let linking = started.elapsed();
    bench.await_budget("agent");
    let default = bench.survey();
    let counts = bench.count_changes();

    let mut rows = vec![row(
        &format!("{nodes} nodes"),
        ["Default".into(), "Hands-off".into()],
    )];
    rows.extend(
        default
            .into_iter()
            .zip(hands_off)
            .map(|((what, default), (_, hands_off))| row(what, [default, hands_off])),
    );
    print_table(&rows);
    let samples = bench.churn(Duration::from_secs(u64::from(minutes) * 60));
    let started = Instant::now();
    scene.delete("poddisruptionbudgets/agent");
    await_linked(&bench.replica, 0);
    let pod = scene
        .admin
        .list(&scene.path("pods?limit=1&labelSelector=app=agent"))
        .remove(0);
    print_table(&[
        row("Also", ["".into()]),
        row(
            "One of the DaemonSet's pods, bytes of JSON",
            [pod.to_string().len().to_string()],
        ),
        row(
            "Unready pod to a Deployment's PDB, median / p99, ms",
            [median_and_p99(&deployment, 0)],
        ),
        row(
            "Hands-off: peak of a start without the unrelated pods, MiB",
            [format!("{without_pods:.1}")],
        ),
        row(
            "Hands-off: the same with them, MiB",
            [format!("{with_pods:.1}")],
        ),
        row(
            "Default: changed count to PDB, median / p99, ms",
            [median_and_p99(&counts, 0)],
        ),
        row(
            "Default: linking all pods, s",
            [format!("{:.1}", linking.as_secs_f64())],
        ),
        row(
            "Default: unlinking them, s",
            [format!("{:.1}", started.elapsed().as_secs_f64())],
        ),
        row(
            "Default: peak with 5 nodes and nothing else, MiB",
            [format!("{small:.1}")],
        ),
    ]);
    samples
}

/// Hands-off beside a Deployment, with nothing else to keep the controller manager busy.
pub fn measure_reaction(scene: &Scene, nodes: usize) {
    let bench = Bench::grown(scene, nodes);
    bench.add_deployment();
    let mut rows = vec![row(
        "Unready pod to PDB",
        ["Median / p99, ms".into(), "Nudges".into()],
    )];
    for (app, what) in [("agent", "DaemonSet, hands-off"), ("web", "Deployment")] {
        progress(&format!("reaction: {what}"));
        scene.budget(app, json!({"maxUnavailable": 1}));
        bench.await_budget(app);
        await_idle_controller_manager(scene);
        let before = scene.metric("nudges_total");
        let times = bench.unready(app);
        rows.push(row(
            what,
            [
                median_and_p99(&times, 0),
                (scene.metric("nudges_total") - before).to_string(),
            ],
        ));
    }
    print_table(&rows);
}

impl FieldWatch {
    fn start(scene: &Scene, resource: &str, name: &'static str, field: &'static str) -> Self {
        let (client, path, (sender, values)) = (
            scene.admin.on_new_connection(),
            scene.path(resource),
            mpsc::channel(),
        );
        let mut version = client.get(&format!("{path}?limit=1"))["metadata"]["resourceVersion"]
            .text()
            .to_owned();
        let task = RUNTIME.spawn(async move {
            let note = |_: &str, object: serde_json::Value| {
                let _ = (object.name() == name)
                    .then(|| sender.send((object["status"][field].int(), Instant::now())));
            };
            client.watch(&path, &mut version, note).await
        });
        Self { values, task }
    }

    fn when(&self, wanted: usize) -> Instant {
        let mut values =
            std::iter::from_fn(|| self.values.recv_timeout(Duration::from_secs(120)).ok());
        values
            .find(|(value, _)| *value == wanted as i64)
            .expect("the value")
            .1
    }
}

impl Drop for FieldWatch {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl<'a> Bench<'a> {
    /// Hands-off, and with no PDB.
    pub fn grown(scene: &'a Scene, nodes: usize) -> Self {
        scene.delete("poddisruptionbudgets/agent");
        await_linked(&scene.leader(), 0);
        install(scene, HANDS_OFF);
        let bench = Self {
            scene,
            replica: scene.leader(),
            nodes,
        };
        bench.grow();
        bench
    }

    fn peak(&self) -> f64 {
        mebibytes(&self.replica, "VmHWM")
    }

    fn peak_of_a_start(&self) -> f64 {
        restart(self.scene, &self.replica);
        self.peak()
    }

    fn status(&self, what: &str, field: &str) -> Option<usize> {
        self.scene.get(what)["status"][field].int().try_into().ok()
    }

    fn grow(&self) {
        progress(&format!("size: growing to {} nodes", self.nodes));
        create_all(
            self.scene,
            "/api/v1/nodes",
            (5..self.nodes).map(|at| workloads::node(&format!("worker-{at}"))),
        );
        await_count("ready pods", self.nodes, || {
            self.status("daemonsets/agent", "numberReady")
        });
    }

    /// Last, since their controller looks at each of them for each new node, and for each new pod without an owner.
    fn add_idle_daemonsets(&self) {
        progress("size: adding DaemonSets");
        create_all(
            self.scene,
            &self.scene.path("daemonsets"),
            (0..OTHER_DAEMONSETS).map(|at| idle_daemonset(&format!("other-{at}"))),
        );
    }

    fn add_deployment(&self) {
        let spec = json!({"spec": {"replicas": self.nodes, "template": {"spec": {"nodeName": "worker-1"}}}});
        self.scene.create(
            "deployments",
            &merged(merged(workload("web"), real_size()), spec),
        );
        await_count("ready pods", self.nodes, || {
            self.status("deployments/web", "readyReplicas")
        });
    }

    /// Four for each node, of which one is a Deployment's under a PDB of its own.
    fn add_unrelated_pods(&self) {
        progress("size: adding unrelated pods");
        self.add_deployment();
        create_all(
            self.scene,
            &self.scene.path("pods"),
            (0..3 * self.nodes).map(|at| unrelated_pod(&format!("unrelated-{at}"))),
        );
        self.scene.budget("web", json!({"maxUnavailable": 1}));
        self.await_budget("web");
    }

    fn await_budget(&self, name: &str) {
        let nodes = self.nodes as i64;
        self.scene.await_numbers(name, [nodes, nodes, nodes - 1, 1]);
    }

    /// Starts and ends with every pod Ready.
    fn survey(&self) -> Vec<(&'static str, String)> {
        progress("size: restarting, changing pods and resting");
        await_idle_controller_manager(self.scene);
        let peak = self.peak();
        let start = restart(self.scene, &self.replica);
        let unready = self.unready("agent");
        let requests =
            self.requests_during(|| (0..REPLACEMENTS).for_each(|at| self.replace(at + 2)));
        self.await_budget("agent");
        sleep(Duration::from_secs(6));
        let (before, audited) = (cpu_time(&self.replica), self.scene.audit().len());
        sleep(REST);
        let resting = millis(cpu_time(&self.replica) - before) / REST.as_secs_f64();
        let writes = self.scene.audit()[audited..]
            .iter()
            .filter(|call| call.is_our_write() && call.resource != "leases")
            .count();
        vec![
            ("Peak memory, MiB", format!("{:.1}", peak.max(self.peak()))),
            ("Start to ready, s", format!("{:.1}", start.as_secs_f64())),
            (
                "Unready pod to PDB, median / p99, ms",
                median_and_p99(&unready, 0),
            ),
            (
                "Requests for each pod replaced",
                format!("{:.2}", requests as f64 / REPLACEMENTS as f64),
            ),
            ("At rest, millicores", format!("{resting:.2}")),
            ("At rest, writes but the Lease", writes.to_string()),
        ]
    }

    /// From the write of a pod's status to the PDB's new count of healthy pods.
    fn unready(&self, app: &'static str) -> Vec<f64> {
        let pod = self
            .scene
            .admin
            .list(
                &self
                    .scene
                    .path(&format!("pods?limit=1&labelSelector=app={app}")),
            )
            .remove(0);
        await_idle_controller_manager(self.scene);
        let healthy = FieldWatch::start(self.scene, "poddisruptionbudgets", app, "currentHealthy");
        let change = |_| {
            sleep(Duration::from_millis(200));
            let started = Instant::now();
            self.scene.set_ready(&pod, false);
            let took = healthy.when(self.nodes - 1) - started;
            self.scene.set_ready(&pod, true);
            healthy.when(self.nodes);
            millis(took)
        };
        (0..CHANGES).map(change).collect()
    }

    /// From the write of a floor, which comes with no pod event, to the PDB's new count.
    fn count_changes(&self) -> Vec<f64> {
        let expected =
            FieldWatch::start(self.scene, "poddisruptionbudgets", "agent", "expectedPods");
        let change = |step: usize| {
            let floor = self.nodes + usize::from(step.is_multiple_of(2));
            sleep(Duration::from_millis(300));
            let started = Instant::now();
            self.scene.set_floor("agent", floor);
            millis(expected.when(floor) - started)
        };
        (0..CHANGES).map(change).collect()
    }

    /// Apart from the watches and the Lease, which go on at rest too.
    fn requests_during(&self, work: impl FnOnce()) -> usize {
        let before = self.scene.audit().len();
        work();
        // The last pod's link waits for a second.
        sleep(Duration::from_secs(2));
        let audit = self.scene.audit();
        audit[before..]
            .iter()
            .filter(|call| {
                call.user == OUR_ACCOUNT && call.verb != "watch" && call.resource != "leases"
            })
            .count()
    }

    fn replace(&self, node: usize) {
        let path = self.scene.path(&format!(
            "pods?resourceVersion=0&fieldSelector=spec.nodeName=worker-{node}"
        ));
        let old = self.scene.admin.list(&path).remove(0);
        eventually("an eviction", 201, || self.scene.evict(&old));
        eventually("a new pod", true, || {
            self.scene
                .admin
                .list(&path)
                .iter()
                .any(|new| new.uid() != old.uid() && objects::is_healthy(new))
        });
    }

    fn churn(&self, length: Duration) -> Vec<f64> {
        progress("size: churn");
        let (started, mut samples, mut steps) = (Instant::now(), Vec::new(), 0);
        while started.elapsed() < length {
            steps += 1;
            self.replace(2 + steps % (self.nodes - 2));
            self.scene.set_tainted("worker-0", steps % 2 == 1, "agent");
            let name = format!("passing-{steps}");
            create_all(
                self.scene,
                &self.scene.path("pods"),
                (0..10).map(|at| unrelated_pod(&format!("{name}-{at}"))),
            );
            for at in 0..10 {
                self.scene.delete(&format!("pods/{name}-{at}"));
            }
            self.scene.create("daemonsets", &idle_daemonset(&name));
            self.scene.delete(&format!("daemonsets/{name}"));
            while SAMPLE_EVERY * samples.len() as u32 <= started.elapsed() {
                samples.push(mebibytes(&self.replica, "VmRSS"));
            }
        }
        let [first, last] = [
            &samples[..samples.len() / 3],
            &samples[samples.len() * 2 / 3..],
        ]
        .map(|third| spread(third, 1));
        println!(
            "\nMemory over {steps} steps of churn: {first} MiB in the first third, and {last} MiB in the last"
        );
        samples
    }
}

//! Memory, reaction time and load on kube-apiserver, as the cluster grows.

use std::{
    sync::mpsc,
    thread::sleep,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use testbed::{
    Json, OUR_ACCOUNT, RUNTIME, Replica, Scene,
    client::plain_get,
    eventually,
    objects::{self, merged, workload},
};

use crate::{
    figures::{cpu_time, mebibytes, median, millis, print_table, quantile, spread},
    progress,
};

const OTHER_DAEMONSETS: usize = 1000;
const UNRELATED_PODS: usize = 20_000;
const REST: Duration = Duration::from_secs(60);
const COUNT_CHANGES: usize = 100;
const REPLACEMENTS: usize = 20;
pub const SAMPLE_EVERY: Duration = Duration::from_secs(5);

struct Bench<'a> {
    scene: &'a Scene,
    replica: &'a Replica,
    nodes: usize,
}

/// Returns the resident memory during the churn.
pub fn measure(scene: &Scene, nodes: usize, minutes: u8) -> Vec<f64> {
    let mut bench = Bench { scene, replica: &scene.leader(), nodes: 5 };
    bench.restart();
    bench.relist();
    let small = bench.peak();

    progress("size: adding DaemonSets");
    bench
        .create_all(&scene.path("daemonsets"), (0..OTHER_DAEMONSETS).map(|at| other_daemonset(&format!("other-{at}"))));
    bench.grow(nodes / 10);
    bench.link();
    bench.restart();
    bench.relist();
    let without_pods = bench.peak();
    progress("size: adding unrelated pods");
    bench.create_all(&scene.path("pods"), (0..UNRELATED_PODS).map(|at| unrelated_pod(&format!("unrelated-{at}"))));
    bench.unlink();
    let smaller = bench.survey();
    bench.unlink();
    bench.grow(nodes);
    let larger = bench.survey();

    let mut rows = vec![vec!["Nodes".into(), (nodes / 10).to_string(), nodes.to_string()]];
    rows.extend(
        smaller.into_iter().zip(larger).map(|((what, smaller), (_, larger))| vec![what.into(), smaller, larger]),
    );
    print_table(&rows);
    println!("\nPeak memory with 5 nodes and nothing else: {small:.1} MiB");
    println!("Peak memory with {} nodes, before the unrelated pods: {without_pods:.1} MiB", nodes / 10);
    bench.churn(Duration::from_secs(u64::from(minutes) * 60))
}

/// About as large as a real one, and on no node.
fn other_daemonset(name: &str) -> Value {
    let variables: Vec<_> =
        (0..30).map(|at| json!({"name": format!("SETTING_{at}"), "value": "x".repeat(40)})).collect();
    let spec = json!({"nodeSelector": {"pool": "none"}, "containers": [{"name": "main", "image": "other.invalid/other", "env": variables}]});
    merged(workload(name), json!({"spec": {"template": {"spec": spec}}}))
}

fn unrelated_pod(name: &str) -> Value {
    merged(
        objects::template("unrelated"),
        json!({"metadata": {"name": name, "labels": {"name": name}}, "spec": {"schedulerName": "none"}}),
    )
}

impl Bench<'_> {
    fn create_all(&self, path: &str, objects: impl Iterator<Item = Value>) {
        let create =
            |object| async move { self.scene.admin.exchange("POST", path, "application/json", &object).await.ok() };
        RUNTIME.block_on(stream::iter(objects).map(create).buffer_unordered(8).count());
    }

    fn peak(&self) -> f64 {
        mebibytes(self.replica, "VmHWM")
    }

    fn agent_status(&self, field: &str) -> usize {
        self.scene.get("daemonsets/agent")["status"][field].int().try_into().unwrap_or(0)
    }

    /// Leaves the DaemonSet without a budget.
    fn grow(&mut self, nodes: usize) {
        self.unlink();
        while self.nodes < nodes {
            let next = nodes.min(self.nodes + 500);
            progress(&format!("size: growing to {next} nodes"));
            self.create_all(
                "/api/v1/nodes",
                (self.nodes..next).map(|at| objects::node(&format!("worker-{at}"), "worker")),
            );
            eventually("ready pods", next, || self.agent_status("numberReady"));
            self.nodes = next;
        }
    }

    /// In steps, because one wait has less patience than a large cluster needs.
    fn await_linked(&self, pods: usize) {
        let distance = || (self.replica.metric("linked_pods") as usize).abs_diff(pods);
        while let left @ 1.. = distance() {
            eventually("progress", true, || distance() < left);
            sleep(Duration::from_millis(100));
        }
    }

    fn await_budget(&self) {
        let nodes = self.nodes as i64;
        self.scene.await_numbers("agent", [nodes, nodes, nodes - 1, 1]);
    }

    fn link(&self) -> Duration {
        let started = Instant::now();
        self.scene.budget("agent", json!({"maxUnavailable": 1}));
        self.await_linked(self.nodes);
        self.await_budget();
        started.elapsed()
    }

    fn unlink(&self) -> Duration {
        let started = Instant::now();
        self.scene.delete("poddisruptionbudgets");
        self.await_linked(0);
        started.elapsed()
    }

    /// Returns the time from the start of the process until it is ready.
    fn restart(&self) -> Duration {
        let starts = self.replica.starts();
        self.replica.signal("KILL");
        while self.replica.starts() == starts {
            sleep(Duration::from_millis(1));
        }
        let started = Instant::now();
        while plain_get(self.replica.health_address(), "/readyz").is_none_or(|(code, _)| code != 200) {
            sleep(Duration::from_millis(5));
        }
        let took = started.elapsed();
        self.await_linked(self.nodes);
        took
    }

    /// A freeze past the staleness bound makes every watch list again.
    fn relist(&self) {
        self.replica.signal("STOP");
        sleep(Duration::from_secs(16));
        self.replica.signal("CONT");
        sleep(Duration::from_secs(1));
        self.await_linked(self.nodes);
        self.scene.await_install();
    }

    /// Starts and ends with every pod Ready; starts without a budget, and ends with one.
    fn survey(&self) -> Vec<(&'static str, String)> {
        progress(&format!("size: {} nodes: linking, unlinking and restarting", self.nodes));
        let seconds = |time: Duration| format!("{:.1}", time.as_secs_f64());
        let (linking, unlinking) = (self.link(), self.unlink());
        self.link();
        let mut peak = self.peak();
        let starts: Vec<f64> =
            (0..3).map(|_| millis(self.restart())).inspect(|_| peak = peak.max(self.peak())).collect();
        self.relist();
        progress("size: changing the count, replacing pods and resting");
        let reactions = self.reactions();
        let requests = self.requests_during(|| (0..REPLACEMENTS).for_each(|at| self.replace(at)));
        let before = cpu_time(self.replica);
        let writes = self.scene.audit().len();
        sleep(REST);
        let resting = millis(cpu_time(self.replica) - before) / REST.as_secs_f64();
        let writes =
            self.scene.audit()[writes..].iter().filter(|it| it.is_our_write() && it.resource != "leases").count();
        vec![
            ("Peak memory, MiB", format!("{:.1}", peak.max(self.peak()))),
            ("Start to ready, ms", spread(&starts, 0)),
            ("Count to budget, median, ms", format!("{:.0}", median(&reactions))),
            ("Count to budget, p99, ms", format!("{:.0}", quantile(&reactions, 0.99))),
            ("Linking all pods, s", seconds(linking)),
            ("Unlinking all pods, s", seconds(unlinking)),
            ("Requests for each pod replaced", format!("{:.2}", requests as f64 / REPLACEMENTS as f64)),
            ("At rest, millicores", format!("{resting:.2}")),
            ("At rest, writes but the Lease", writes.to_string()),
        ]
    }

    /// From a new count in the DaemonSet's status to the same in the budget's. A taint moves it with no pod event.
    fn reactions(&self) -> Vec<f64> {
        let follow = |resource: &str, field: &'static str| {
            let (client, path, (sender, counts)) =
                (self.scene.admin.on_new_connection(), self.scene.path(resource), mpsc::channel());
            let mut version = client.get(&format!("{path}?limit=1"))["metadata"]["resourceVersion"].text().to_owned();
            let task = RUNTIME.spawn(async move {
                client
                    .watch(&path, &mut version, |_, object| {
                        let _ = sender.send((object["status"][field].int(), Instant::now()));
                    })
                    .await
            });
            (counts, task)
        };
        let watches = [follow("daemonsets", "desiredNumberScheduled"), follow("poddisruptionbudgets", "expectedPods")];
        let change = |step: usize| {
            let is_tainted = step.is_multiple_of(2);
            self.scene.set_tainted("worker-0", is_tainted, "agent");
            let wanted = (self.nodes - usize::from(is_tainted)) as i64;
            let [cause, effect] = watches
                .each_ref()
                .map(|(counts, _)| counts.iter().find(|(count, _)| *count == wanted).expect("a watch").1);
            millis(effect.saturating_duration_since(cause))
        };
        let reactions = (0..COUNT_CHANGES).map(change).collect();
        watches.iter().for_each(|(_, task)| task.abort());
        reactions
    }

    /// Apart from the watches and the Lease, which go on at rest too.
    fn requests_during(&self, work: impl FnOnce()) -> usize {
        let before = self.scene.audit().len();
        work();
        self.scene.audit()[before..]
            .iter()
            .filter(|it| it.user == OUR_ACCOUNT && it.verb != "watch" && it.resource != "leases")
            .count()
    }

    fn replace(&self, node: usize) {
        let path = self.scene.path(&format!("pods?resourceVersion=0&fieldSelector=spec.nodeName=worker-{node}"));
        let old = self.scene.admin.list(&path).remove(0);
        eventually("an eviction", 201, || self.scene.evict(&old));
        eventually("a new pod", true, || {
            self.scene.admin.list(&path).iter().any(|new| new.uid() != old.uid() && objects::is_healthy(new))
        });
    }

    fn churn(&self, length: Duration) -> Vec<f64> {
        let (started, mut samples, mut steps) = (Instant::now(), Vec::new(), 0);
        while started.elapsed() < length {
            steps += 1;
            self.replace(1 + steps % (self.nodes - 1));
            self.scene.set_tainted("worker-0", steps % 2 == 1, "agent");
            let name = format!("passing-{steps}");
            self.create_all(&self.scene.path("pods"), (0..10).map(|at| unrelated_pod(&format!("{name}-{at}"))));
            (0..10).for_each(|at| self.scene.delete(&format!("pods/{name}-{at}")));
            self.scene.create("daemonsets", &other_daemonset(&name));
            self.scene.delete(&format!("daemonsets/{name}"));
            while SAMPLE_EVERY * samples.len() as u32 <= started.elapsed() {
                samples.push(mebibytes(self.replica, "VmRSS"));
                if samples.len() % 12 == 1 {
                    progress(&format!("size: churn, minute {} of {}", samples.len() / 12, length.as_secs() / 60));
                }
            }
        }
        let [first, last] =
            [&samples[..samples.len() / 3], &samples[samples.len() * 2 / 3..]].map(|third| spread(third, 1));
        println!("Memory over {steps} steps of churn: {first} MiB in the first third, and {last} MiB in the last");
        samples
    }
}

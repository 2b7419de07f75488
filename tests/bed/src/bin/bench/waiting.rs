//! A patch of a large cluster: two nodes in five ask for their turn, as `reserve` does.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::json;
use testbed::{Component, Json, RUNTIME, Scene, client::Client, guard::PODS};

use crate::{
    fallback::{add_single, eviction_of, time_admission},
    figures::{cpu_time, mebibytes, median_and_p99, millis, print_table, process_cpu_time, row},
    progress,
    workloads::{await_count, await_idle_controller_manager},
};

const RETRY: Duration = Duration::from_secs(5);
const JSON: &str = "application/json";
const SAMPLES: usize = 200;
const BETWEEN_ADMISSIONS: Duration = Duration::from_millis(500);
const STEADY: Duration = Duration::from_secs(30);

/// The PDB "agent" is guarded, and the nodes of its upper half are in service.
pub fn measure(scene: &Scene, nodes: usize) {
    progress("waiting: a plan, and another PDB at rest");
    let set_room = |room: usize, reserved: usize| {
        scene.merge(
            "poddisruptionbudgets/agent",
            json!({"spec": {"maxUnavailable": reserved + room}}),
        );
    };
    let reserved = scene.reserved().len();
    set_room(1, reserved);
    add_single(scene);
    let started = Instant::now();
    let plan = scene.cli("plan -l pool=worker -o json").json();
    let planning = started.elapsed();
    assert!(plan["blocked"].items().is_empty());

    set_room(0, reserved);
    await_idle_controller_manager(scene);
    let replica = scene.leader();
    let (caller, eviction) = (scene.direct(&replica, None), eviction_of(scene, "single"));
    let evictions =
        || Vec::from_iter((0..SAMPLES).map(|_| time_admission(&caller, "/eviction", &eviction)));
    let at_rest = evictions();

    progress("waiting: asking");
    let (waiters, admitted) = (nodes * 2 / 5, mpsc::channel());
    let next_node = Arc::new(AtomicUsize::new(nodes / 2));
    let start_callers = |webhook: Option<&Client>| {
        let start = |at: usize| {
            let caller = Caller {
                admin: scene.admin.clone(),
                webhook: webhook.cloned(),
                next_node: next_node.clone(),
                admitted: admitted.0.clone(),
            };
            RUNTIME.spawn(caller.keep_asking(RETRY.mul_f64(at as f64 / waiters as f64)))
        };
        Vec::from_iter((0..waiters).map(start))
    };
    let cores_during = |work: &mut dyn FnMut()| {
        let (before, started) = (cpu_time(&replica), Instant::now());
        work();
        format!(
            "{:.2}",
            (cpu_time(&replica) - before).div_duration_f64(started.elapsed())
        )
    };
    let callers = start_callers(Some(&caller.on_new_connection()));
    await_count("waiting drains", waiters, || {
        replica
            .try_metric("waiting_drains")
            .map(|count| count as usize)
    });
    let mut under_load = Vec::new();
    let steady = cores_during(&mut || {
        sleep(STEADY);
        under_load = evictions();
    });

    progress("waiting: admitting");
    let mut admissions = Vec::new();
    let admitting = cores_during(&mut || {
        for room in 1..=SAMPLES.min(nodes / 10) {
            set_room(room, reserved);
            admissions.push(admitted.1.recv_timeout(10 * RETRY).expect("an admission"));
            sleep(BETWEEN_ADMISSIONS);
        }
    });
    callers.iter().for_each(|caller| caller.abort());
    assert_eq!(scene.reserved().len(), reserved + admissions.len());
    let peak = mebibytes(&replica, "VmHWM");

    progress("waiting: through kube-apiserver");
    next_node.store(nodes / 2 + admissions.len(), Relaxed);
    let mut callers = Vec::new();
    let api_server = scene.process_id(Component::ApiServer);
    let before = process_cpu_time(api_server);
    let relayed = cores_during(&mut || {
        callers = start_callers(None);
        sleep(STEADY);
    });
    let relaying = (process_cpu_time(api_server) - before).div_duration_f64(STEADY);
    let beside_relayed = evictions();
    callers.iter().for_each(|caller| caller.abort());

    print_table(&[
        row(
            &format!("{waiters} of {nodes} nodes ask every 5 s"),
            [String::new()],
        ),
        row("Cores while all are refused", [steady]),
        row("Cores while one is admitted every half second", [admitting]),
        row(
            "An admission, median / p99, ms",
            [median_and_p99(&admissions, 1)],
        ),
        row(
            "Another PDB's eviction at rest, median / p99, ms",
            [median_and_p99(&at_rest, 1)],
        ),
        row("The same meanwhile", [median_and_p99(&under_load, 1)]),
        row("A replica's peak memory, MiB", [format!("{peak:.1}")]),
        row(
            "Through kube-apiserver: our cores, and its",
            [format!("{relayed}, {relaying:.2}")],
        ),
        row(
            "The other PDB's eviction then",
            [median_and_p99(&beside_relayed, 1)],
        ),
        row(
            "The peak then, MiB",
            [format!("{:.1}", mebibytes(&replica, "VmHWM"))],
        ),
        row(
            &format!("A plan with {} waves, s", plan["waves"].items().len()),
            [format!("{:.1}", planning.as_secs_f64())],
        ),
    ]);
}

struct Caller {
    admin: Client,
    /// `None` asks through kube-apiserver.
    webhook: Option<Client>,
    next_node: Arc<AtomicUsize>,
    /// How long each admission took.
    admitted: mpsc::Sender<f64>,
}

impl Caller {
    /// A node that is admitted is cordoned, and the next one begins to ask.
    async fn keep_asking(self, delay: Duration) {
        tokio::time::sleep(delay).await;
        let mut retry = tokio::time::interval(RETRY);
        retry.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let node = format!("worker-{}", self.next_node.fetch_add(1, Relaxed));
            let pod = format!("daemonset-scale-guard-{node}");
            let took = loop {
                retry.tick().await;
                let started = Instant::now();
                if self.is_admitted(&pod).await {
                    break millis(started.elapsed());
                }
            };
            self.admin
                .exchange("DELETE", &format!("{PODS}/{pod}"), JSON, &json!({}))
                .await;
            let cordon = json!({"spec": {"unschedulable": true}});
            self.admin
                .exchange(
                    "PATCH",
                    &format!("/api/v1/nodes/{node}"),
                    "application/merge-patch+json",
                    &cordon,
                )
                .await
                .ok();
            let _ = self.admitted.send(took);
        }
    }

    async fn is_admitted(&self, pod: &str) -> bool {
        let Some(webhook) = &self.webhook else {
            let eviction =
                json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
            return self
                .admin
                .exchange("POST", &format!("{PODS}/{pod}/eviction"), JSON, &eviction)
                .await
                .code
                == 201;
        };
        let review = json!({"request": {"uid": "u", "namespace": "daemonset-scale", "name": pod}});
        webhook.exchange("POST", "/guard", JSON, &review).await.body["response"]["allowed"] == true
    }
}

//! Runs two real replicas against an API server in memory and small models of Kubernetes, on a paused clock.
//!
//! A seed decides everything. The judge reads the true history, and `CONTRIBUTING.md` says what is not modelled.

mod api_server;
mod daemonset_controller;
mod dice;
mod disruption_controller;
mod drainers;
mod etcd;
mod events;
mod eviction_api;
mod guard_pods;
mod nodes;
mod patch;
mod replicas;
mod scenario;
mod watch;
mod world;

use std::time::Duration;

use judge::json::{Json, daemonset_of, is_healthy};
use serde_json::json;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use self::{
    daemonset_controller::{DaemonSetController, EXCLUDED},
    dice::millis,
    etcd::Kind,
    scenario::{Install, Scenario},
    world::{APPS, GUARD, OURS, State, World},
};

/// For all work to end, once the faults have.
const PATIENCE: Duration = Duration::from_secs(5000);
const LINES_SHOWN: usize = 40;

pub struct Run {
    pub seed: u64,
    pub failure: Option<String>,
    pub summary: String,
    pub history: Vec<String>,
    /// How many admissions the judge held to a limit.
    pub judged: usize,
    pub duration: Duration,
}

impl Run {
    pub fn of(seed: u64) -> Self {
        dice::seed(seed);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .expect("a runtime");
        runtime.block_on(async {
            let world = World::new(Scenario::of(seed));
            let mut tasks = JoinSet::new();
            let unfinished = play(&world, &mut tasks).await;
            let panic = tasks
                .try_join_next()
                .and_then(Result::err)
                .map(|panic| panic.to_string());
            let mut state = world.lock();
            // A replica holds the world through its connection.
            state.replicas = Default::default();
            Self {
                seed,
                failure: panic.or(state.breach.take()).or(unfinished),
                summary: state.scenario.summary(),
                history: std::mem::take(&mut state.notes),
                judged: state.judge.judged,
                duration: state.now(),
            }
        })
    }

    /// With the end of its history, or all of it.
    pub fn report(&self, is_whole: bool) -> String {
        let skipped = if is_whole {
            0
        } else {
            self.history.len().saturating_sub(LINES_SHOWN)
        };
        let verdict = self.failure.as_deref().unwrap_or("passed");
        format!(
            "{}\n\n{}\n\nseed {}: {verdict}",
            self.summary,
            self.history[skipped..].join("\n"),
            self.seed
        )
    }
}

/// Returns what has not ended, in words.
async fn play(world: &World, tasks: &mut JoinSet<()>) -> Option<String> {
    let scenario = world.lock().scenario.clone();
    world.with(State::build_cluster);
    tasks.spawn(run_controllers(world.clone()));
    tasks.spawn(disruption_controller::run(world.clone()));
    sleep(Duration::from_secs(6)).await;
    for replica in 0..2 {
        tasks.spawn(replicas::keep_running(world.clone(), replica));
    }
    sleep(Duration::from_secs(14)).await;
    world.lock().notes.clear();

    let mut events = JoinSet::new();
    let mut elapsed = Duration::ZERO;
    for (at, event) in &scenario.events {
        sleep(*at - std::mem::replace(&mut elapsed, *at)).await;
        events.spawn(events::happen(world.clone(), *event));
    }
    let end = async {
        loop {
            sleep(Duration::from_secs(5)).await;
            while let Some(outcome) = events.try_join_next() {
                outcome.expect("an event");
            }
            let has_ended = |state: &mut State| {
                state.breach.is_some() || events.is_empty() && state.unfinished().is_empty()
            };
            world.call(State::mend_after_restore).await;
            if world.with(has_ended) {
                return;
            }
        }
    };
    let end = async {
        end.await;
        // A restore can bring back nodes whose machines are gone, so the cluster is not calm.
        let is_calm = world.with(|state| state.breach.is_none() && state.restores == 0);
        if let Some(patch) = scenario.patch.filter(|_| is_calm)
            && let Err(broken) = patch::run(world, patch).await
        {
            world.lock().breach.get_or_insert(broken);
        }
    };
    timeout(PATIENCE, end).await.err()?;
    world.with(|state| {
        for config_map in state.etcd.all(Kind::ConfigMap) {
            state.note(config_map["data"]["reservations"].text());
        }
        for object in [Kind::PodDisruptionBudget, Kind::DaemonSet]
            .map(|kind| state.etcd.all(kind))
            .concat()
        {
            state.note(format_args!(
                "the status of {}: {}",
                object.name(),
                object["status"]
            ));
        }
    });
    Some(format!(
        "this never ended: {}",
        world.lock().unfinished().join(", ")
    ))
}

async fn run_controllers(world: World) {
    let changes = world.lock().controllers.clone();
    let mut daemonsets = DaemonSetController::default();
    loop {
        let pause = world.call(|state| {
            let now = state.now();
            state.alarms.retain(|alarm| *alarm > now);
            state.run_nodes();
            daemonsets.sync_all(&world, state);
            state
                .alarms
                .first()
                .map_or(Duration::from_secs(30), |alarm| alarm.saturating_sub(now))
        });
        let _ = timeout(pause.await, changes.notified()).await;
        sleep(millis(5..80)).await;
    }
}

impl State {
    fn build_cluster(&mut self) {
        let scenario = self.scenario.clone();
        self.register();
        self.install_config_map();
        self.create(Kind::GuardWebhooks, json!({"metadata": {"name": GUARD}, "webhooks": [{"name": "rollout.daemonset-scale.io"}]}));
        let spec =
            json!({"nodeSelector": {"no-node": "true"}, "containers": [{"livenessProbe": {}}]});
        let template =
            json!({"metadata": {"labels": {"app.kubernetes.io/name": GUARD}}, "spec": spec});
        self.create(
            Kind::DaemonSet,
            json!({"metadata": {"name": GUARD, "namespace": OURS}, "spec": {"template": template}}),
        );

        for (zone, nodes) in scenario.zones.iter().enumerate() {
            for _ in 0..*nodes {
                self.add_node(None, zone);
            }
        }
        for at in 0..scenario.excluded_nodes {
            let name = format!("excluded{at}");
            self.add_node(Some(name.clone()), at % scenario.zones.len());
            self.merge(
                Kind::Node,
                &name,
                json!({"metadata": {"labels": {EXCLUDED: "true"}}}),
            );
        }
        for daemonset in &scenario.daemonsets {
            self.create(Kind::DaemonSet, daemonset.clone());
        }
        for pdb in &scenario.pdbs {
            self.create(Kind::PodDisruptionBudget, pdb.clone());
        }
        if scenario.has_skipped_pod {
            let metadata =
                json!({"name": "engine", "namespace": APPS, "labels": {"app": "engine"}});
            let spec = json!({"nodeName": "a0", "tolerations": [{"operator": "Exists"}]});
            self.create(
                Kind::Pod,
                json!({"metadata": metadata, "spec": spec, "status": {"phase": "Pending"}}),
            );
            let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": "engine"}}});
            self.create(
                Kind::PodDisruptionBudget,
                json!({"metadata": metadata, "spec": spec}),
            );
        }
    }

    fn register(&mut self) {
        let name = if self.scenario.install == Install::WebhookOnly {
            OURS
        } else {
            "v1.daemonset-scale.io"
        };
        let available = json!({"conditions": [{"type": "Available", "status": "True"}]});
        self.create(
            Kind::Registration,
            json!({"metadata": {"name": name}, "spec": {}, "status": available}),
        );
    }

    /// What an operator would do: etcd has cordons that were lifted and nodes that were deleted, and lacks what is new.
    fn mend_after_restore(&mut self) {
        if self.restores == 0 {
            return;
        }
        if self.etcd.all(Kind::Registration).is_empty() {
            self.register();
        }
        for daemonset in &self.scenario.clone().daemonsets {
            if self.etcd.get(Kind::DaemonSet, daemonset.name()).is_none() {
                self.create(Kind::DaemonSet, daemonset.clone());
            }
        }
        for uid in self.counted_nodes() {
            match &self.machines[&uid] {
                machine if machine.is_busy => {}
                machine
                    if machine
                        .off_since
                        .is_some_and(|since| self.now() > since + Duration::from_secs(120)) =>
                {
                    self.remove_machine(&uid)
                }
                _ => self.put_back_in_service(&uid),
            }
        }
        for (zone, wanted) in self.scenario.clone().zones.iter().enumerate() {
            if self
                .counted_nodes()
                .iter()
                .filter(|uid| self.machines[*uid].zone == zone)
                .count()
                < *wanted
            {
                self.add_node(None, zone);
            }
        }
    }

    fn unfinished(&self) -> Vec<String> {
        let mut unfinished = self.judge.unfinished();
        let mut pods = self.etcd.all(Kind::Pod);
        pods.retain(|pod| {
            let stays_broken = self
                .broken_pods
                .get(pod.uid())
                .is_some_and(|until| *until >= patch::FOR_GOOD);
            daemonset_of(pod).is_some()
                && !is_healthy(pod)
                && !self.stuck_pods.contains(pod.uid())
                && !stays_broken
        });
        unfinished.extend(
            pods.iter()
                .map(|pod| format!("the start of {}", pod.name())),
        );
        unfinished
    }
}

//! Makes each event of a scenario happen. Every fault ends by itself.

use std::{sync::Arc, time::Duration};

use judge::{
    FAR_FUTURE, Fact,
    json::{Json, daemonset_of, is_healthy, selects},
};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    daemonset_controller::{EXCLUDED, node_of},
    dice::{any, one_in, roll, seconds},
    drainers::{self, drain},
    etcd::{KINDS, Kind},
    guard_pods,
    nodes::ZONE,
    scenario::{Afterwards, Drainer, Event, Install},
    world::{APPS, State, UNLISTED, World},
};

/// A fault, and the back-off after it.
const LONGEST_DISTURBANCE: Duration = Duration::from_secs(150);

pub async fn happen(world: World, event: Event) {
    if event.disturbs_replicas() {
        world.with(|state| state.disturbed_until = state.now() + LONGEST_DISTURBANCE);
    }
    match event {
        Event::DeleteGuardPods => guard_pods::delete_guard_pods(&world).await,
        Event::DeleteConfigMap => guard_pods::delete_config_map(&world).await,
        Event::Drain(drainer, afterwards) => {
            if let Some(node) = world.call(State::any_node).await {
                drain(world, node, drainer, afterwards).await;
            }
        }
        Event::DrainZone(drainer, afterwards) => world.with(|state| {
            let zone = roll(|dice| dice.usize(..state.scenario.zones.len()));
            for uid in state
                .counted_nodes()
                .into_iter()
                .filter(|uid| state.machines[uid].zone == zone)
            {
                tokio::spawn(drain(world.clone(), uid, drainer, afterwards));
            }
        }),
        Event::DrainTwice => {
            if let Some(node) = world.call(State::any_node).await {
                drain(
                    world.clone(),
                    node.clone(),
                    Drainer::Kubectl,
                    Afterwards::Uncordon,
                )
                .await;
                sleep(seconds(14..22)).await;
                drain(world, node, Drainer::Kubectl, Afterwards::Uncordon).await;
            }
        }
        Event::DrainNewNode => {
            let join = |state: &mut State| {
                state.add_node(None, roll(|dice| dice.usize(..state.scenario.zones.len())))
            };
            let node = world.call(join).await;
            sleep(seconds(2..10)).await;
            drain(world, node, Drainer::Kubectl, Afterwards::Uncordon).await;
        }
        Event::Surge => {
            let join = |state: &mut State| {
                let node = state.any_node()?;
                state.add_node(None, state.machines[&node].zone);
                Some(node)
            };
            if let Some(node) = world.call(join).await {
                sleep(seconds(2..20)).await;
                drain(world, node, Drainer::Kubectl, Afterwards::DeleteForGood).await;
            }
        }
        Event::SetAside => world.call(State::set_a_node_aside).await,
        Event::Evict => evict_some(&world).await,
        Event::Rollout => world.call(State::start_rollout).await,
        Event::BreakPod => world.with(State::break_pod),
        Event::NodeDies | Event::NodeVanishes => {
            lose_node(world, event == Event::NodeVanishes).await
        }
        Event::WayPast => {
            let Some(node) = world
                .call(|state| state.any_node().and_then(|uid| state.node(&uid)))
                .await
            else {
                return;
            };
            let annotation =
                json!({"metadata": {"annotations": {"daemonset-scale.io/guard-drains": "false"}}});
            world.lock().note(format_args!(
                "{} is annotated to go without waiting",
                node.name()
            ));
            world.lock().merge(Kind::Node, node.name(), annotation);
            drain(
                world,
                node.uid().into(),
                Drainer::Kubectl,
                Afterwards::Uncordon,
            )
            .await;
        }
        Event::ReplacePdb => replace(&world, Kind::PodDisruptionBudget, seconds(0..20)).await,
        Event::TightenPdb => world.call(State::tighten_pdb).await,
        Event::ReplaceDaemonSet => replace(&world, Kind::DaemonSet, seconds(0..3)).await,
        Event::Unregister if world.lock().scenario.install == Install::WebhookOnly => {}
        Event::Unregister => replace(&world, Kind::Registration, seconds(5..40)).await,
        Event::RemoveGuard => world.call(State::remove_guard).await,
        Event::UnlistedPdb => world.call(State::add_unlisted_pdb).await,
        Event::Restore => restore(&world).await,
        Event::MissChanges => {
            let until = world.lock().begin_fault(event);
            world
                .until(|state| state.now() + Duration::from_secs(1) > until)
                .await;
            world.with(|state| state.etcd.compacted = state.etcd.revision);
        }
        fault => {
            world.lock().begin_fault(fault);
        }
    }
}

async fn evict_some(world: &World) {
    let mut pods = world.call(|state| state.etcd.all(Kind::Pod)).await;
    pods.retain(|pod| daemonset_of(pod).is_some());
    roll(|dice| dice.shuffle(&mut pods));
    let evict = async |pod: &Arc<Value>| {
        for _ in 0..3 {
            if world.evict(pod).await.is_err() {
                sleep(seconds(1..6)).await;
            }
        }
    };
    futures::future::join_all(pods.iter().take(3).map(evict)).await;
}

async fn lose_node(world: World, is_deleted: bool) {
    let Some(uid) = world.call(State::any_node).await else {
        return;
    };
    if is_deleted {
        let (name, zone) = world.with(|state| {
            if state.scenario.spares_the_replicas() {
                state.tell(Fact::Lost(uid.clone()));
            }
            state.remove_machine(&uid);
            (state.machines[&uid].name.clone(), state.machines[&uid].zone)
        });
        return drainers::join(world, one_in(2).then_some(name), zone, seconds(1..60)).await;
    }
    world.lock().power_off(&uid);
    let since = world.lock().machine(&uid).off_since;
    sleep(seconds(10..110)).await;
    // A drainer may have rebooted or deleted it meanwhile.
    world.with(|state| {
        if state.machine(&uid).off_since == since {
            state.power_on(&uid);
        }
    });
}

/// Deletes an object, and makes it again as its owner first wrote it. One of a DaemonSet's pods gets stuck meanwhile.
async fn replace(world: &World, kind: Kind, absence: Duration) {
    let delete = |state: &mut State| {
        let mut candidates = state.etcd.all(kind);
        candidates
            .retain(|object| kind == Kind::Registration || object["metadata"]["namespace"] == APPS);
        let old = any(candidates)?;
        let is_its =
            |pod: &&Arc<Value>| daemonset_of(pod).is_some_and(|owner| owner["uid"] == old.uid());
        state.stuck_pods.extend(
            state
                .etcd
                .all(Kind::Pod)
                .iter()
                .find(is_its)
                .map(|pod| pod.uid().into()),
        );
        state.note(format_args!("{kind:?} {} is deleted", old.name()));
        state.remove(kind, old.name());
        let mut new = json!({"metadata": old["metadata"], "spec": old["spec"]});
        let marks =
            json!({"daemonset-scale.io/nudged-at": null, "daemonset-scale.io/guarded-by": null});
        json_patch::merge(&mut new["metadata"]["annotations"], &marks);
        Some(if kind == Kind::Registration {
            (*old).clone()
        } else {
            new
        })
    };
    let Some(new) = world.call(delete).await else {
        return;
    };
    sleep(absence).await;
    let create = |state: &mut State| {
        if state.etcd.get(kind, new.name()).is_none() {
            state.note(format_args!("{kind:?} {} is made again", new.name()));
            state.create(kind, new);
        }
    };
    world.call(create).await;
}

/// Sometimes kube-apiserver is restarted only later, and its cache stands still until then. Sometimes no watch breaks,
/// and only the versions, which are far behind, tell of the restore.
async fn restore(world: &World) {
    let is_silent = one_in(4);
    let backup = |state: &mut State| {
        state.note("etcd is backed up");
        (
            state.now(),
            state.restores,
            state.etcd.revision,
            state.etcd.objects.clone(),
        )
    };
    let (backup_time, restores, revision, objects) = world.call(backup).await;
    if is_silent {
        world.lock().etcd.revision += 100_000;
        sleep(Duration::from_secs(70)).await;
    }
    sleep(seconds(1..30)).await;
    let frozen_for = if !is_silent && one_in(3) {
        seconds(5..30)
    } else {
        Duration::ZERO
    };
    let go_back = |state: &mut State| {
        if state.restores != restores {
            return;
        }
        state.note("etcd is restored");
        state.restores += 1;
        state.tell(Fact::Restored(
            backup_time,
            objects
                .iter()
                .flat_map(|kind| kind.values().cloned())
                .collect(),
        ));
        let forgotten = state.etcd.revision - revision;
        state.etcd.restore(revision, objects);
        // In a busy cluster, other writes soon use up the forgotten versions.
        if !is_silent && one_in(2) {
            state.etcd.revision += forgotten;
        }
        for replica in 0..2 {
            state.replicas[replica].lag = [(revision, state.now() + frozen_for); KINDS];
        }
        for machine in state.machines.values_mut() {
            machine.next_heartbeat = Duration::ZERO;
        }
        if !is_silent && frozen_for.is_zero() {
            state.restart_after_restore();
        }
    };
    world.call(go_back).await;
    if !frozen_for.is_zero() {
        sleep(frozen_for).await;
        world.lock().restart_after_restore();
    }
}

impl State {
    /// By uid. They are the nodes that DaemonSets run on.
    pub fn counted_nodes(&self) -> Vec<String> {
        let mut nodes = self.etcd.all(Kind::Node);
        nodes.retain(|node| node["metadata"]["labels"][EXCLUDED].is_null());
        nodes.iter().map(|node| node.uid().into()).collect()
    }

    fn any_node(&mut self) -> Option<String> {
        let mut nodes = self.counted_nodes();
        nodes.retain(|uid| !self.machines[uid].is_busy);
        any(nodes)
    }

    fn start_rollout(&mut self) {
        let mut daemonsets = self.etcd.all(Kind::DaemonSet);
        daemonsets.retain(|daemonset| daemonset["metadata"]["namespace"] == APPS);
        let Some(daemonset) = any(daemonsets) else {
            return;
        };
        self.note(format_args!("{} begins to roll", daemonset.name()));
        self.tell(Fact::Began(format!("the rollout of {}", daemonset.name())));
        let revision = self.new_id().to_string();
        let template = json!({"metadata": {"labels": {"revision": revision}}});
        let generation = daemonset["metadata"]["generation"].int() + 1;
        self.merge(
            Kind::DaemonSet,
            daemonset.name(),
            json!({"metadata": {"generation": generation, "annotations": {"deprecated.daemonset.template.generation": revision}}, "spec": {"template": template}}),
        );
    }

    fn break_pod(&mut self) {
        let mut pods = self.etcd.all(Kind::Pod);
        pods.retain(|pod| daemonset_of(pod).is_some() && is_healthy(pod));
        let until = self.now()
            + if one_in(12) {
                seconds(300..340)
            } else {
                seconds(2..50)
            };
        for pod in [any(pods.clone()), any(pods).filter(|_| one_in(2))]
            .into_iter()
            .flatten()
        {
            self.broken_pods.insert(pod.uid().into(), until);
        }
        self.wake_controllers_at(self.now());
    }

    /// Mostly one with a pod that is down. Sometimes the time has passed, or is no time.
    fn set_a_node_aside(&mut self) {
        let pods = self.etcd.all(Kind::Pod);
        let down = pods
            .iter()
            .filter(|pod| daemonset_of(pod).is_some() && !is_healthy(pod));
        let down = any(down.map(|pod| node_of(pod).to_owned()).collect());
        let Some(node) = down.or_else(|| {
            Some(
                self.any_node()
                    .and_then(|uid| self.node(&uid))?
                    .name()
                    .into(),
            )
        }) else {
            return;
        };
        let until = any(vec![
            FAR_FUTURE,
            FAR_FUTURE,
            "2020-01-01T00:00:00Z",
            "next week",
        ]);
        self.note(format_args!("{node} is set aside until {until:?}"));
        self.merge(
            Kind::Node,
            &node,
            json!({"metadata": {"annotations": {"daemonset-scale.io/ignore-until": until}}}),
        );
    }

    /// To what one node takes.
    fn tighten_pdb(&mut self) {
        let Some(pdb) = self.etcd.get(Kind::PodDisruptionBudget, "storage") else {
            return;
        };
        let is_on_every_node = |daemonset: &&Value| {
            let template = &daemonset["spec"]["template"];
            selects(&pdb, template) && template["spec"]["nodeSelector"][ZONE].is_null()
        };
        let most = self
            .scenario
            .daemonsets
            .iter()
            .filter(is_on_every_node)
            .count()
            .max(1);
        self.note(format_args!("storage gets maxUnavailable: {most}"));
        let generation = pdb["metadata"]["generation"].int() + 1;
        self.merge(
            Kind::PodDisruptionBudget,
            "storage",
            json!({"metadata": {"generation": generation}, "spec": {"minAvailable": null, "maxUnavailable": most}}),
        );
    }

    fn remove_guard(&mut self) {
        self.note("the annotations of the guard are removed from storage");
        let none = json!({"daemonset-scale.io/guard-drains": null, "daemonset-scale.io/one-at-a-time": null, "daemonset-scale.io/limit-per": null});
        self.merge(
            Kind::PodDisruptionBudget,
            "storage",
            json!({"metadata": {"annotations": none}}),
        );
        self.merge(
            Kind::DaemonSet,
            "storage0",
            json!({"metadata": {"annotations": none}}),
        );
    }

    fn add_unlisted_pdb(&mut self) {
        if self.etcd.get(Kind::PodDisruptionBudget, UNLISTED).is_none() {
            self.note("another tenant makes a PDB whose pods cannot be listed");
            let spec = json!({"maxUnavailable": 1, "selector": {"matchLabels": {"app": UNLISTED}}});
            self.create(
                Kind::PodDisruptionBudget,
                json!({"metadata": {"name": UNLISTED, "namespace": UNLISTED}, "spec": spec}),
            );
        }
    }

    /// A restore that is over within one turn of a stalled watch would go unnoticed. No real one is that quick.
    fn restart_after_restore(&mut self) {
        let is_stalled = self.replicas.iter().any(|process| {
            process
                .stalled_until
                .iter()
                .any(|until| *until > self.now())
        });
        self.outage_until = self.outage_until.max(
            self.now()
                + if is_stalled {
                    seconds(13..20)
                } else {
                    seconds(3..12)
                },
        );
        self.note(format_args!(
            "kube-apiserver is down until {:.1}",
            self.outage_until.as_secs_f64()
        ));
        self.watches
            .iter()
            .for_each(|watches| watches.notify_waiters());
    }

    /// Returns when it ends.
    fn begin_fault(&mut self, fault: Event) -> Duration {
        let until = self.now() + seconds(if one_in(4) { 30..60 } else { 3..30 });
        let replicas = [&[0][..], &[1], &[0, 1]][roll(|dice| dice.usize(..3))];
        self.note(format_args!(
            "{fault:?} for replicas {replicas:?}, until {:.1} at most",
            until.as_secs_f64()
        ));
        for &replica in replicas {
            let cached = std::array::from_fn(|kind| {
                let (revision, lag_until) = self.replicas[replica].lag[kind];
                (
                    if self.now() < lag_until {
                        revision
                    } else {
                        self.etcd.revision
                    },
                    until.max(lag_until),
                )
            });
            let process = &mut self.replicas[replica];
            match fault {
                Event::Crash => process.kill.notify_waiters(),
                Event::CrashBetweenWrites => {
                    process.writes_until_crash = Some(roll(|dice| dice.u32(..5)))
                }
                Event::Stall(kind) => process.stalled_until[kind as usize] = until,
                Event::LagOfPods => process.lag[Kind::Pod as usize] = cached[Kind::Pod as usize],
                Event::LagOfAll => process.lag = cached,
                Event::LoseEtcd => (process.lag, process.without_etcd_until) = (cached, until),
                Event::MissChanges => process.stalled_until = [until; KINDS],
                Event::SlowRequests => process.slow_until = until,
                Event::FailLists => process.without_lists_until = until,
                Event::StallDisruptionController => {
                    self.without_disruption_controller_until = until
                }
                Event::LoseAnswers => self.lossy_until = until,
                _ => self.outage_until = self.outage_until.max(self.now() + seconds(3..12)),
            }
        }
        self.watches
            .iter()
            .for_each(|watches| watches.notify_waiters());
        until
    }
}

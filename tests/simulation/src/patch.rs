//! A patch of every node in a calm cluster, which holds `plan` and `reserve` to their promises.

use std::{collections::BTreeSet, time::Duration};

use futures::future::join_all;
use judge::{
    Fact,
    json::{Json, annotation, daemonset_of, is_healthy},
};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    dice::any,
    drainers::Drain,
    etcd::Kind,
    scenario::{Afterwards, Drainer, Patch},
    world::{State, World},
};

/// Longer than any `minReadySeconds`, and than a replica's cache may be stale.
const TIME_TO_CALM_DOWN: Duration = Duration::from_secs(20);
pub const FOR_GOOD: Duration = Duration::from_hours(24);

/// The `Err` says which promise was broken.
pub async fn run(world: &World, patch: Patch) -> Result<(), String> {
    world
        .until(|state| state.now() > state.disturbed_until)
        .await;
    if matches!(patch, Patch::ReserveAllAtOnce) {
        world.with(State::end_ways_past);
    }
    // By then no zone keeps the turn of an earlier drain, and no old pod speaks for a new node.
    sleep(Duration::from_secs(200)).await;
    world
        .lock()
        .note(format_args!("the patch begins: {patch:?}"));
    match patch {
        Patch::ByPlan => by_plan(world).await,
        Patch::ByPlanBesideABrokenPod => {
            world.with(State::break_a_pod_for_good);
            by_plan(world).await
        }
        Patch::ReserveAllAtOnce => reserve_all(world).await,
    }
}

async fn by_plan(world: &World) -> Result<(), String> {
    sleep(TIME_TO_CALM_DOWN).await;
    let replica = world
        .lock()
        .replicas
        .iter()
        .find_map(|process| process.serving.clone());
    let waves = replica
        .and_then(|replica| replica.plan())
        .ok_or("no replica has a plan")?;
    world.lock().note(format_args!("the plan is {waves:?}"));
    for wave in waves {
        let uid_of = |name: &String| {
            world
                .lock()
                .etcd
                .get(Kind::Node, name)
                .expect("a node")
                .uid()
                .to_owned()
        };
        let uids = Vec::from_iter(wave.iter().map(uid_of));
        let drains = begin(world, &uids);
        join_all(drains.iter().map(drain_without_waiting))
            .await
            .into_iter()
            .collect::<Result<(), _>>()?;
        for uid in &uids {
            world.lock().tell(Fact::Drained(uid.clone()));
        }
        for uid in &uids {
            world.lock().put_back_in_service(uid);
            world.lock().tell(Fact::Back(uid.clone()));
        }
        world.until(|state| state.unfinished().is_empty()).await;
        sleep(TIME_TO_CALM_DOWN).await;
    }
    Ok(())
}

/// A doubt, or a wait for another workload's pod, is no refusal by a guarded PDB.
async fn drain_without_waiting(drain: &Drain) -> Result<(), String> {
    while let Err(refusal) = drain.try_once().await {
        if refusal.contains("must wait for PodDisruptionBudget") {
            return Err(format!("a wave was not admitted whole: {refusal}"));
        }
        sleep(Duration::from_secs(5)).await;
    }
    Ok(())
}

async fn reserve_all(world: &World) -> Result<(), String> {
    let uids = world.lock().counted_nodes();
    let afterwards = if world.lock().scenario.has_virtual_nodes {
        Afterwards::Uncordon
    } else {
        Afterwards::Reboot
    };
    let patch = async |drain: &Drain| {
        let asked_for = drain.reserve().await.unwrap_or_default();
        let admitted_at = world.lock().now();
        drain.run(asked_for, afterwards).await;
        (admitted_at, drain.zone)
    };
    let mut admissions = join_all(begin(world, &uids).iter().map(patch)).await;
    world.until(|state| state.unfinished().is_empty()).await;

    admissions.sort();
    let mut turns = Vec::from_iter(admissions.into_iter().map(|(_, zone)| zone));
    turns.dedup();
    let pdbs = world.lock().etcd.all(Kind::PodDisruptionBudget);
    let has_turns = pdbs
        .iter()
        .any(|pdb| annotation(pdb, "one-at-a-time").is_some());
    if has_turns && turns.len() > BTreeSet::from_iter(&turns).len() {
        return Err(format!("a zone took more than one turn: {turns:?}"));
    }
    Ok(())
}

fn begin(world: &World, uids: &[String]) -> Vec<Drain> {
    let begin = |uid: &String| Drain::begin(world, &mut world.lock(), uid, Drainer::Kubectl);
    uids.iter().filter_map(begin).collect()
}

impl State {
    /// A node that goes without waiting takes a turn of its own.
    fn end_ways_past(&mut self) {
        let removal =
            json!({"metadata": {"annotations": {"daemonset-scale.io/guard-drains": null}}});
        for node in self.etcd.all(Kind::Node) {
            if annotation(&node, "guard-drains").is_some() {
                self.merge(Kind::Node, node.name(), removal.clone());
            }
        }
    }

    fn break_a_pod_for_good(&mut self) {
        let mut pods = self.etcd.all(Kind::Pod);
        pods.retain(|pod| daemonset_of(pod).is_some() && is_healthy(pod));
        if let Some(pod) = any(pods) {
            self.broken_pods
                .insert(pod.uid().into(), self.now() + FOR_GOOD);
            self.wake_controllers_at(self.now());
        }
    }
}

//! The disruption controller. It has one worker, watches only pods and PDBs, and does not retry a failed sync.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use judge::json::{
    Json, annotation, daemonset_of, desired_healthy, is_healthy, is_linked, is_terminating,
    needs_scale, selects,
};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Map, Value, json};
use tokio::time::{sleep, timeout};

use crate::{
    dice::millis,
    etcd::Kind,
    replicas::Verdict,
    world::{State, World},
};

const DELETION_TIMEOUT: SignedDuration = SignedDuration::from_mins(2);

pub async fn run(world: World) {
    let changes = world.lock().disruption_controller.clone();
    // The versions that each PDB was last computed from.
    let mut synced = BTreeMap::new();
    loop {
        let _ = timeout(Duration::from_secs(20), changes.notified()).await;
        sleep(millis(5..60)).await;
        world
            .until(|state| state.now() >= state.without_disruption_controller_until)
            .await;
        for pdb in world
            .call(|state| state.etcd.all(Kind::PodDisruptionBudget))
            .await
        {
            let mut pods = world.lock().etcd.all(Kind::Pod);
            pods.retain(|pod| selects(&pdb, pod));
            let versions = Vec::from_iter(
                pods.iter()
                    .chain([&pdb])
                    .map(|object| object["metadata"]["resourceVersion"].clone()),
            );
            let is_news = synced.get(pdb.name()) != Some(&versions);
            synced.insert(pdb.name().to_owned(), versions);
            if is_news || !pdb["status"]["disruptedPods"].is_null() {
                sync(&world, &pdb, &pods).await;
            }
        }
    }
}

async fn sync(world: &World, pdb: &Arc<Value>, pods: &[Arc<Value>]) {
    let mut new = (**pdb).clone();
    let has_failed = world.with(|state| state.compute(&mut new, pods));
    if new == **pdb && !has_failed {
        return;
    }
    let names_us = |pdb: &Value| {
        let message = pdb.condition("DisruptionAllowed")["message"].text();
        message.contains("daemonsets.apps") || message.contains("daemonset-scale.io")
    };
    if needs_scale(pdb)
        && (annotation(pdb, "nudged-at").is_some() || names_us(pdb) || names_us(&new))
        && let Verdict::Admitted(patch) = world
            .call_webhook("fallback", json!({"oldObject": **pdb, "object": new}))
            .await
    {
        json_patch::patch(&mut new, &patch).expect("a patch that applies");
    }
    new["status"]
        .as_object_mut()
        .expect("a status")
        .retain(|_, value| !value.is_null());
    let store = |state: &mut State| {
        if state
            .etcd
            .get(Kind::PodDisruptionBudget, pdb.name())
            .as_ref()
            == Some(pdb)
        {
            state.update(Kind::PodDisruptionBudget, new);
        }
    };
    world.call(store).await;
}

impl State {
    /// Returns whether the sync has failed.
    fn compute(&self, pdb: &mut Value, pods: &[Arc<Value>]) -> bool {
        let expected = if needs_scale(pdb) {
            self.sum_of_scales(pods)
        } else {
            Ok(pods.len() as i64)
        };
        let (reason, message) = match expected {
            Ok(expected) => (self.count(pdb, pods, expected), ""),
            Err(message) => {
                pdb["status"]["disruptionsAllowed"] = 0.into();
                ("SyncFailed", message)
            }
        };
        let (old, status) = (
            pdb.condition("DisruptionAllowed"),
            if reason == "SufficientPods" {
                "True"
            } else {
                "False"
            },
        );
        let time = if old["status"] == status {
            old["lastTransitionTime"].clone()
        } else {
            self.stamp(0).into()
        };
        pdb["status"]["conditions"] = json!([{
            "type": "DisruptionAllowed", "status": status, "reason": reason, "message": message,
            "observedGeneration": pdb["metadata"]["generation"], "lastTransitionTime": time,
        }]);
        expected.is_err()
    }

    fn count(&self, pdb: &mut Value, pods: &[Arc<Value>], expected: i64) -> &'static str {
        let mut disrupted = pdb["status"]["disruptedPods"]
            .as_object()
            .cloned()
            .unwrap_or_else(Map::new);
        disrupted.retain(|name, at| {
            let at: Timestamp = at.text().parse().expect("a time");
            self.time_of_day(0) < at + DELETION_TIMEOUT
                && pods
                    .iter()
                    .any(|pod| pod.name() == name && !is_terminating(pod))
        });
        let healthy = pods
            .iter()
            .filter(|pod| is_healthy(pod) && !disrupted.contains_key(pod.name()))
            .count() as i64;
        let desired = desired_healthy(&pdb["spec"], expected);
        let allowed = if expected > 0 {
            (healthy - desired).max(0)
        } else {
            0
        };
        let status = json!({
            "observedGeneration": pdb["metadata"]["generation"], "expectedPods": expected, "currentHealthy": healthy,
            "desiredHealthy": desired, "disruptionsAllowed": allowed, "disruptedPods": null,
        });
        json_patch::merge(&mut pdb["status"], &status);
        if !disrupted.is_empty() {
            pdb["status"]["disruptedPods"] = disrupted.into();
        }
        if allowed > 0 {
            "SufficientPods"
        } else {
            "InsufficientPods"
        }
    }

    /// It reads one scale for each uid, through the first pod that has that controller.
    fn sum_of_scales(&self, pods: &[Arc<Value>]) -> Result<i64, &'static str> {
        let mut scales = BTreeMap::new();
        for (pod, owner) in pods
            .iter()
            .filter_map(|pod| Some((pod, daemonset_of(pod)?)))
        {
            if scales.contains_key(owner["uid"].text()) {
                continue;
            }
            if !is_linked(pod) {
                return Err("daemonsets.apps does not implement the scale subresource");
            }
            if self.etcd.all(Kind::Registration).is_empty()
                || self
                    .replicas
                    .iter()
                    .all(|process| process.serving.is_none())
            {
                return Err(
                    "the server cannot handle the request (get daemonsets.daemonset-scale.io)",
                );
            }
            let daemonset = self
                .etcd
                .get(Kind::DaemonSet, owner["name"].text())
                .filter(|daemonset| owner["uid"] == daemonset.uid());
            let daemonset = daemonset.ok_or("found no controllers for pod")?;
            let floor = annotation(&daemonset, "min-replicas")
                .and_then(|floor| floor.parse().ok())
                .unwrap_or(0);
            scales.insert(
                owner["uid"].text(),
                daemonset["status"]["desiredNumberScheduled"]
                    .int()
                    .max(floor),
            );
        }
        Ok(scales.values().sum())
    }
}

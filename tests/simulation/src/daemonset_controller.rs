//! The DaemonSet controller, and the collectors of pods whose DaemonSet or node is gone.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use judge::{
    Fact,
    json::{Json, daemonset_of, has_labels, is_healthy, is_terminating},
};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    dice::seconds,
    etcd::Kind,
    replicas::Verdict,
    world::{APPS, OURS, State, World},
};

/// OpenShift's controller also applies the namespace's node selector, which no DaemonSet shows.
pub const EXCLUDED: &str = "excluded-by-namespace";
const POD_COLLECTOR_DELAY: Duration = Duration::from_secs(40);

#[derive(Default)]
pub struct DaemonSetController {
    /// By uid, as is all below. Since when each pod has been Ready.
    ready_since: BTreeMap<String, Duration>,
    /// The pods whose deletion has been asked for. It is asked again until it passes.
    deleting: BTreeSet<String>,
    without_node_since: BTreeMap<String, Duration>,
    /// The versions that each DaemonSet was last synced from.
    synced: BTreeMap<String, Vec<Value>>,
    restores: u32,
}

pub fn node_of(pod: &Value) -> &str {
    let terms = &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        ["nodeSelectorTerms"];
    pod["spec"]["nodeName"]
        .as_str()
        .unwrap_or_else(|| terms[0]["matchFields"][0]["values"][0].text())
}

/// A DaemonSet here tolerates every taint, or only those that the controller adds.
pub fn is_tolerant(pod: &Value) -> bool {
    pod["spec"]["tolerations"]
        .items()
        .contains(&json!({"operator": "Exists"}))
}

fn should_run(daemonset: &Value, node: &Value) -> bool {
    let template = &daemonset["spec"]["template"];
    has_labels(node, &template["spec"]["nodeSelector"])
        && node["metadata"]["labels"][EXCLUDED].is_null()
        && (node["spec"]["taints"].items().is_empty() || is_tolerant(template))
}

impl DaemonSetController {
    pub fn sync_all(&mut self, world: &World, state: &mut State) {
        if self.restores != state.restores {
            *self = Self {
                restores: state.restores,
                ..Self::default()
            };
        }
        let mut pods = state.etcd.all(Kind::Pod);
        pods.retain(|pod| pod["metadata"]["labels"]["app.kubernetes.io/name"] != OURS);
        for pod in &pods {
            self.collect(state, pod);
        }
        let nodes = state.etcd.all(Kind::Node);
        for daemonset in state
            .etcd
            .all(Kind::DaemonSet)
            .iter()
            .filter(|daemonset| daemonset["metadata"]["namespace"] == APPS)
        {
            let own = pods.iter().filter(|pod| {
                daemonset_of(pod).is_some_and(|owner| owner["uid"] == daemonset.uid())
            });
            self.sync(world, state, daemonset, &nodes, &Vec::from_iter(own));
        }
    }

    fn collect(&mut self, state: &mut State, pod: &Value) {
        let is_gone = |owner: &Value| {
            state
                .etcd
                .get(Kind::DaemonSet, owner["name"].text())
                .is_none_or(|found| owner["uid"] != found.uid())
        };
        if daemonset_of(pod).is_some_and(is_gone) {
            state.delete_pod(pod);
        }
        if !node_of(pod).is_empty() && state.etcd.get(Kind::Node, node_of(pod)).is_none() {
            let due = *self
                .without_node_since
                .entry(pod.uid().into())
                .or_insert(state.now())
                + POD_COLLECTOR_DELAY;
            if state.now() >= due {
                state.remove(Kind::Pod, pod.name())
            } else {
                state.wake_controllers_at(due)
            }
        }
    }

    fn sync(
        &mut self,
        world: &World,
        state: &mut State,
        daemonset: &Arc<Value>,
        nodes: &[Arc<Value>],
        pods: &[&Arc<Value>],
    ) {
        let revision = &daemonset["spec"]["template"]["metadata"]["labels"]["revision"];
        let rolling = &daemonset["spec"]["updateStrategy"]["rollingUpdate"];
        let (mut desired, mut current, mut misscheduled, mut unavailable, mut surging) =
            (0, 0, 0, 0, 0);
        let mut outdated = Vec::new();
        for node in nodes {
            let on_node = || pods.iter().filter(|pod| node_of(pod) == node.name());
            if !should_run(daemonset, node) {
                misscheduled += i64::from(on_node().next().is_some());
                continue;
            }
            desired += 1;
            current += 1;
            let find = |is_new| {
                on_node().find(|pod| {
                    !is_terminating(pod)
                        && (pod["metadata"]["labels"]["revision"] == *revision) == is_new
                })
            };
            let (old, new) = (find(false), find(true));
            let is_new_available = new.is_some_and(|pod| self.is_available(state, daemonset, pod));
            match old {
                None if on_node().next().is_none() => {
                    create_pod(state, daemonset, node);
                    unavailable += 1;
                }
                None => unavailable += i64::from(!is_new_available),
                Some(old) if !is_healthy(old) => {
                    state.delete_pod(old);
                    unavailable += 1;
                }
                Some(old) if is_new_available => self.delete(world, state, old),
                Some(old) if new.is_some() || self.deleting.contains(old.uid()) => surging += 1,
                Some(old) => outdated.push((node, old)),
            }
        }

        let is_rolled = outdated.is_empty() && surging + unavailable == 0;
        if rolling["maxSurge"].int() > 0 {
            for (node, _) in outdated
                .iter()
                .take((rolling["maxSurge"].int() - surging).max(0) as usize)
            {
                create_pod(state, daemonset, node);
            }
        } else {
            for (_, old) in outdated
                .iter()
                .take((rolling["maxUnavailable"].int() - unavailable - surging).max(0) as usize)
            {
                self.delete(world, state, old);
            }
        }

        // A NoSchedule taint does not wake the real controller, so its count falls only at the next pod event.
        let versions = Vec::from_iter(
            pods.iter()
                .chain([&daemonset])
                .map(|object| object["metadata"]["resourceVersion"].clone()),
        );
        if self.synced.insert(daemonset.uid().into(), versions.clone()) != Some(versions)
            || desired > daemonset["status"]["desiredNumberScheduled"].int()
        {
            let status = json!({
                "observedGeneration": daemonset["metadata"]["generation"], "desiredNumberScheduled": desired,
                "currentNumberScheduled": current, "numberMisscheduled": misscheduled,
            });
            if daemonset["status"] != status {
                state.merge(Kind::DaemonSet, daemonset.name(), json!({"status": status}));
            }
        }
        if is_rolled {
            state.tell(Fact::Ended(format!("the rollout of {}", daemonset.name())));
        }
    }

    fn is_available(&mut self, state: &mut State, daemonset: &Value, pod: &Value) -> bool {
        if !is_healthy(pod) {
            self.ready_since.remove(pod.uid());
            return false;
        }
        let warm_up = Duration::from_secs(daemonset["spec"]["minReadySeconds"].int() as u64);
        let available_at = *self
            .ready_since
            .entry(pod.uid().into())
            .or_insert(state.now())
            + warm_up;
        if state.now() < available_at {
            state.wake_controllers_at(available_at);
        }
        state.now() >= available_at
    }

    fn delete(&mut self, world: &World, state: &State, pod: &Value) {
        if self.deleting.insert(pod.uid().into()) {
            tokio::spawn(keep_deleting(
                world.clone(),
                pod.name().to_owned(),
                state.restores,
            ));
        }
    }
}

/// The real controller's back-off grows to 1,000 s, which would only make a run longer.
async fn keep_deleting(world: World, name: String, restores: u32) {
    let is_due = |state: &mut State| {
        state
            .etcd
            .get(Kind::Pod, &name)
            .filter(|pod| is_healthy(pod) && state.restores == restores)
    };
    while let Some(pod) = world.call(is_due).await {
        let delete = async {
            match world
                .call_webhook("rollout", json!({"oldObject": *pod}))
                .await
            {
                Verdict::Admitted(_) => {
                    world
                        .delete_admitted(&name, restores, Some(Fact::Rolled))
                        .await
                }
                Verdict::Refused(message) => Err(message),
                // The webhook fails open.
                Verdict::Unanswered => world.delete_admitted(&name, restores, None).await,
            }
        };
        let _ = world.ask_about(&pod, delete).await;
        sleep(seconds(1..12)).await;
    }
}

fn create_pod(state: &mut State, daemonset: &Value, node: &Value) {
    let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": daemonset.name(), "uid": daemonset.uid(), "controller": true, "blockOwnerDeletion": true});
    let terms = json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name()]}]}]);
    let mut pod = daemonset["spec"]["template"].clone();
    let rest = json!({
        "metadata": {"name": format!("{}-{}", daemonset.name(), state.new_id()), "namespace": APPS, "ownerReferences": [owner]},
        "spec": {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}},
        "status": {"phase": "Pending"},
    });
    json_patch::merge(&mut pod, &rest);
    state.create(Kind::Pod, pod);
}

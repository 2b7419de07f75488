//! The DaemonSet controller, and the collectors of pods whose DaemonSet or node is gone.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use judge::{
    Fact,
    json::{Json, daemonset_of, has_labels, is_healthy, is_terminating},
};
use serde_json::{Value, json};

use crate::{
    dice::roll,
    etcd::Kind,
    eviction_api::fail_closed,
    world::{APPS, GUARD, OURS, State, World},
};

/// OpenShift's controller also applies the namespace's node selector, which no DaemonSet shows.
pub const EXCLUDED: &str = "excluded-by-namespace";
const LONGEST_BACK_OFF: Duration = Duration::from_secs(1000);
const POD_COLLECTOR_DELAY: Duration = Duration::from_secs(40);

#[derive(Default)]
pub struct DaemonSetController {
    /// By uid, as is all below. Since when each pod has been Ready.
    ready_since: BTreeMap<String, Duration>,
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
        let (mut outdated, mut to_delete, mut updated) = (Vec::new(), Vec::new(), 0);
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
            updated += i64::from(old.is_none());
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
                Some(old) if is_new_available => to_delete.push(Arc::clone(old)),
                Some(_) if new.is_some() => surging += 1,
                Some(old) => outdated.push((node, old)),
            }
        }

        let is_rolled = updated == desired && unavailable == 0;
        roll(|dice| dice.shuffle(&mut outdated));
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
                to_delete.push(Arc::clone(old));
            }
        }

        // A NoSchedule taint does not wake the real controller, so its count falls only at the next pod event.
        let versions = Vec::from_iter(
            pods.iter()
                .chain([&daemonset])
                .map(|object| object["metadata"]["resourceVersion"].clone()),
        );
        let has_news =
            self.synced.insert(daemonset.uid().into(), versions.clone()) != Some(versions);
        delete(world, state, daemonset, to_delete, has_news);
        if has_news
            || desired > daemonset["status"]["desiredNumberScheduled"].int()
            || unavailable < daemonset["status"]["numberUnavailable"].int()
        {
            let status = json!({
                "observedGeneration": daemonset["metadata"]["generation"], "desiredNumberScheduled": desired,
                "currentNumberScheduled": current, "numberMisscheduled": misscheduled,
                "updatedNumberScheduled": updated, "numberUnavailable": unavailable,
            });
            state.merge(Kind::DaemonSet, daemonset.name(), json!({"status": status}));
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
}

/// After a refusal it asks again only when something changes, or its back-off is over.
fn delete(
    world: &World,
    state: &mut State,
    daemonset: &Value,
    pods: Vec<Arc<Value>>,
    has_news: bool,
) {
    let (now, restores, uid) = (state.now(), state.restores, daemonset.uid().to_owned());
    let deletions = state.deletions.entry(uid.clone()).or_default();
    deletions.has_news |= has_news;
    if pods.is_empty() || deletions.are_in_flight || !deletions.has_news && now < deletions.retry_at
    {
        return;
    }
    (deletions.are_in_flight, deletions.has_news) = (true, false);
    let world = world.clone();
    tokio::spawn(async move {
        let answers = join_all(
            pods.iter()
                .map(|pod| world.ask_about(pod, ask_to_delete(&world, pod, restores))),
        )
        .await;
        let mut state = world.lock();
        let now = state.now();
        let deletions = state.deletions.entry(uid).or_default();
        deletions.are_in_flight = false;
        deletions.failed_syncs = if answers.iter().all(Result::is_ok) {
            0
        } else {
            deletions.failed_syncs + 1
        };
        // The real one begins at 5 ms, which would only make a run longer.
        let retry_at = now
            + LONGEST_BACK_OFF
                .min(Duration::from_millis(200) * 4u32.pow(deletions.failed_syncs.min(8)));
        deletions.retry_at = retry_at;
        state.wake_controllers_at(now);
        state.wake_controllers_at(retry_at);
    });
}

async fn ask_to_delete(world: &World, pod: &Value, restores: u32) -> Result<(), String> {
    let (is_listed, is_settled) = world.with(|state| {
        let webhook = state
            .etcd
            .get(Kind::GuardWebhooks, GUARD)
            .expect("it is never deleted")["webhooks"][0]
            .clone();
        let key = format!(
            "\"{APPS}/{}\"",
            daemonset_of(pod).expect("an owner")["name"].text()
        );
        let is_listed = webhook["rules"].is_array()
            && webhook["matchConditions"][0]["expression"]
                .text()
                .contains(&key);
        (is_listed, state.disturbed_until.is_zero())
    });
    if is_listed {
        fail_closed(
            world
                .call_webhook("rollout", json!({"oldObject": pod}))
                .await,
        )?;
    }
    // Until something disturbs the server, a DaemonSet that it has not listed must be one that it need not hold.
    world
        .delete_admitted(
            pod.name(),
            restores,
            (is_listed || is_settled).then_some(Fact::Rolled),
        )
        .await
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
    pod["metadata"]["labels"]["pod-template-generation"] =
        pod["metadata"]["labels"]["revision"].clone();
    state.create(Kind::Pod, pod);
}

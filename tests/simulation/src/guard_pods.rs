//! What takes guard pods and their ConfigMap away, and how soon a node must be held again.

use std::time::Duration;

use judge::{
    Fact,
    json::{
        Json, annotation, asks_for_guard, daemonset_of, is_guard_pod, is_terminating,
        reserved_uids, selects,
    },
};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    dice::{any, one_in, seconds},
    etcd::Kind,
    scenario::{Admission, Event},
    world::{GUARD, OURS, State, World},
};

/// Holds the server to having a guard pod on a node, unless something gets in its way meanwhile.
pub struct Expectation {
    node: String,
    /// `None` if nothing can be expected.
    circumstances: Option<[u32; 3]>,
}

impl Expectation {
    pub fn begin(state: &State, node: &str) -> Self {
        Self {
            node: node.into(),
            circumstances: state.calm_circumstances(node),
        }
    }

    pub fn end(self, state: &mut State, is_wanted: fn(&Value) -> bool, when: &str) {
        let name = state.machine(&self.node).name.clone();
        let is_own = |pod: &Value| is_guard_pod(pod) && annotation(pod, "node") == Some(&name);
        if state
            .pods_on(&name)
            .iter()
            .any(|pod| is_own(pod) && is_wanted(pod))
        {
            return;
        }
        if self.circumstances.is_some()
            && self.circumstances == state.calm_circumstances(&self.node)
        {
            state
                .breach
                .get_or_insert(format!("{name} was open {when}"));
        }
        state.tell(Fact::Open(self.node));
    }
}

pub fn is_finished(pod: &Value) -> bool {
    pod["status"]["phase"] == "Succeeded" || pod["status"]["phase"] == "Failed"
}

pub async fn delete_guard_pods(world: &World) {
    let delete = |state: &mut State| {
        let uid = any(state.counted_nodes())?;
        let name = state.machine(&uid).name.clone();
        let mut pods = state.pods_on(&name);
        pods.retain(|pod| is_guard_pod(pod) && annotation(pod, "node") == Some(&name));
        pods.first()?;
        state.note(format_args!("somebody deletes the guard pods of {name}"));
        state.guard_pod_deletions += 1;
        state.tell(Fact::Open(uid.clone()));
        for pod in pods {
            state.delete_pod(&pod);
        }
        let watch_delay = state.scenario.watch_delay.into_iter().max()?;
        Some((
            Expectation::begin(state, &uid),
            Duration::from_millis(watch_delay),
        ))
    };
    if let Some((expectation, watch_delay)) = world.call(delete).await {
        sleep(Duration::from_secs(1) + watch_delay).await;
        expectation.end(
            &mut world.lock(),
            |_| true,
            "a second after it had lost its guard pod",
        );
    }
}

/// Sometimes a GitOps tool makes it again first.
pub async fn delete_config_map(world: &World) {
    let delete = |state: &mut State| {
        state.note("a cleaner deletes the ConfigMap");
        let mut others = state
            .scenario
            .events
            .iter()
            .filter(|(_, event)| *event != Event::DeleteConfigMap);
        if others.any(|(_, event)| *event == Event::Crash || event.disturbs_replicas()) {
            state.tell(Fact::MayForget);
        }
        state.remove(Kind::ConfigMap, GUARD);
    };
    world.call(delete).await;
    if one_in(2) {
        sleep(seconds(0..2)).await;
        world.call(State::install_config_map).await;
    }
}

impl State {
    pub fn install_config_map(&mut self) {
        if self.etcd.get(Kind::ConfigMap, GUARD).is_none() {
            self.create(
                Kind::ConfigMap,
                json!({"metadata": {"name": GUARD, "namespace": OURS}}),
            );
        }
    }

    pub fn admits(&self, guard_pod: &Value) -> bool {
        match self.scenario.admission {
            Admission::Plain => true,
            Admission::DemandsProbes => {
                guard_pod["spec"]["containers"][0]["livenessProbe"].is_object()
            }
            Admission::AddsSidecar => {
                guard_pod["spec"]["schedulingGates"][0]["name"] == "daemonset-scale.io/finish"
            }
        }
    }

    /// `None` unless the node needs a guard pod, and a replica can give it one.
    fn calm_circumstances(&self, uid: &str) -> Option<[u32; 3]> {
        let mut pdbs = self.etcd.all(Kind::PodDisruptionBudget);
        pdbs.retain(|pdb| asks_for_guard(pdb));
        let is_guarded = |pod: &Value| {
            daemonset_of(pod).is_some()
                && !is_terminating(pod)
                && pdbs.iter().any(|pdb| selects(pdb, pod))
        };
        let is_calm = self.now() >= self.disturbed_until
            && self.restores == 0
            && self
                .replicas
                .iter()
                .any(|process| process.serving.is_some())
            && self
                .pods_on(self.node(uid)?.name())
                .iter()
                .any(|pod| is_guarded(pod))
            && !reserved_uids(&*self.etcd.get(Kind::ConfigMap, GUARD)?).contains(&uid.to_owned());
        is_calm.then(|| {
            [
                self.replicas[0].starts,
                self.replicas[1].starts,
                self.guard_pod_deletions,
            ]
        })
    }
}

//! The tools that take nodes out of service, and what becomes of those nodes.

use std::{ops::Range, sync::Arc, time::Duration};

use futures::future::join_all;
use judge::{
    Fact,
    json::{Json, annotation, daemonset_of, is_guard_pod, is_linked, is_terminating},
};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    daemonset_controller::is_tolerant,
    dice::{millis, one_in, seconds},
    etcd::Kind,
    guard_pods::{Expectation, is_finished},
    scenario::{Admission, Afterwards, Drainer, Install},
    world::{State, World},
};

const KARPENTER_TAINT: &str = "karpenter.sh/disrupted";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

pub struct Drain {
    world: World,
    drainer: Drainer,
    uid: String,
    name: String,
    pub zone: usize,
    restores: u32,
}

/// Does nothing to a node that is gone, or that something else is at work on.
pub async fn drain(world: World, uid: String, drainer: Drainer, afterwards: Afterwards) {
    let Some(drain) = world
        .call(|state| Drain::begin(&world, state, &uid, drainer))
        .await
    else {
        return;
    };
    let work = format!("the drain of {}", drain.name);
    world.with(|state| {
        state.note(format_args!(
            "{drainer:?} begins to drain {}, then {afterwards:?}",
            drain.name
        ));
        state.tell(Fact::Began(work.clone()));
    });
    let reserves_first = world.lock().scenario.reserves_first
        && matches!(drainer, Drainer::Kubectl | Drainer::Impatient);
    let asked_for = if reserves_first {
        drain.reserve().await
    } else {
        Some(Vec::new())
    };
    if let Some(asked_for) = asked_for {
        drain.run(asked_for, afterwards).await;
    }
    world.with(|state| {
        state.machine(&uid).is_busy = false;
        state.tell(Fact::Ended(work));
    });
}

impl Drain {
    pub fn begin(world: &World, state: &mut State, uid: &str, drainer: Drainer) -> Option<Self> {
        let (name, restores) = (state.node(uid)?.name().to_owned(), state.restores);
        let machine = state.machine(uid);
        let is_free = !std::mem::replace(&mut machine.is_busy, true);
        is_free.then(|| Self {
            world: world.clone(),
            drainer,
            uid: uid.into(),
            name,
            zone: machine.zone,
            restores,
        })
    }

    /// Evicts the guard pods while the node is in service, and returns them unless it gives up.
    pub async fn reserve(&self) -> Option<Vec<Arc<Value>>> {
        let mut pods = self.world.call(|state| self.pods_to_evict(state)).await;
        pods.retain(|pod| is_guard_pod(pod));
        let has_turn = self.evict_until_done(|_| pods.clone(), &pods, 5..6).await;
        // Its cordon can be late enough for the reservation to end.
        let is_late = self.world.lock().loses_this();
        sleep(if is_late {
            seconds(1..30)
        } else {
            millis(1..50)
        })
        .await;
        has_turn.then_some(pods)
    }

    /// Cordons the node and evicts its pods once. The `Err` has the words of a refusal.
    pub async fn try_once(&self) -> Result<(), String> {
        self.take_out_of_service().await;
        let pods = self.world.with(|state| self.pods_to_evict(state));
        join_all(pods.iter().map(|pod| self.world.evict(pod)))
            .await
            .into_iter()
            .collect()
    }

    /// It asks again for the guard pods that `reserve` has evicted.
    pub async fn run(&self, asked_for: Vec<Arc<Value>>, afterwards: Afterwards) {
        let boots = self.world.lock().machine(&self.uid).boots;
        self.take_out_of_service().await;
        if self.drainer == Drainer::Karpenter {
            self.launch_replacement(None, seconds(0..20));
        }
        let list = |state: &State| [self.pods_to_evict(state), asked_for.clone()].concat();
        if !self.evict_until_done(list, &asked_for, 3..7).await {
            self.world
                .lock()
                .note(format_args!("the drain of {} is given up", self.name));
            self.put_back().await;
            return self.world.lock().tell(Fact::Back(self.uid.clone()));
        }
        self.world.with(|state| {
            state.note(format_args!("{} is drained", self.name));
            state.tell(Fact::Drained(self.uid.clone()));
        });

        sleep(seconds(0..10)).await;
        match afterwards {
            Afterwards::Uncordon => self.put_back().await,
            Afterwards::Reboot => {
                self.reboot().await;
                self.put_back().await;
            }
            Afterwards::UncordonAndReboot => {
                self.put_back().await;
                sleep(seconds(0..14)).await;
                // The server takes any reboot for the maintenance, also one after a power cut.
                if self.world.lock().machine(&self.uid).boots == boots {
                    self.reboot().await;
                }
            }
            Afterwards::Delete | Afterwards::DeleteForGood | Afterwards::RegisterAgain => {
                self.world
                    .call(|state| state.remove_machine(&self.uid))
                    .await;
                if self.drainer != Drainer::Karpenter && afterwards != Afterwards::DeleteForGood {
                    let name = (afterwards == Afterwards::RegisterAgain).then(|| self.name.clone());
                    self.launch_replacement(name, seconds(1..60));
                }
                return;
            }
        }
        sleep(self.world.with(|state| {
            state
                .machine(&self.uid)
                .reports_from
                .saturating_sub(state.now())
        }))
        .await;
        self.world.lock().tell(Fact::Back(self.uid.clone()));
    }

    async fn take_out_of_service(&self) {
        let expectation = Expectation::begin(&self.world.lock(), &self.uid);
        match self.drainer {
            Drainer::Karpenter | Drainer::ClusterAutoscaler => {
                let taint = if self.drainer == Drainer::Karpenter {
                    KARPENTER_TAINT
                } else {
                    AUTOSCALER_TAINT
                };
                self.world.lock().set_taint(&self.uid, taint, true);
                let is_live = |pod: &Value| !is_finished(pod);
                let is_own =
                    |pod: &Arc<Value>| annotation(pod, "node") == Some(&self.name) && is_live(pod);
                if self.world.lock().pods_on(&self.name).iter().any(is_own) {
                    return;
                }
                // Neither takes a node for drained sooner.
                sleep(Duration::from_secs(5)).await;
                self.world.with(|state| match state.scenario.admission {
                    Admission::AddsSidecar => state.tell(Fact::Open(self.uid.clone())),
                    _ => expectation.end(state, is_live, "to its autoscaler"),
                });
            }
            Drainer::Kubectl | Drainer::Impatient => {
                if self.world.lock().scenario.install == Install::Default {
                    let cordon = json!({"name": self.name, "oldObject": {"spec": {}}, "object": {"spec": {"unschedulable": true}}});
                    self.world.call_webhook("cordon", cordon).await;
                    expectation.end(&mut self.world.lock(), |_| true, "at its cordon");
                }
                self.world
                    .call(|state| {
                        state.merge(
                            Kind::Node,
                            &self.name,
                            json!({"spec": {"unschedulable": true}}),
                        )
                    })
                    .await;
            }
        }
        sleep(millis(1..30)).await;
    }

    async fn put_back(&self) {
        self.world
            .call(|state| state.put_back_in_service(&self.uid))
            .await;
    }

    /// Returns false if it gives up. The evictions of `asked_for` name the node, as those of `reserve` do.
    async fn evict_until_done(
        &self,
        list: impl Fn(&State) -> Vec<Arc<Value>>,
        asked_for: &[Arc<Value>],
        pause: Range<u64>,
    ) -> bool {
        let (began, mut pods) = self.world.call(|state| (state.now(), list(state))).await;
        let patience = match self.drainer {
            Drainer::Impatient => seconds(1..40),
            Drainer::ClusterAutoscaler => Duration::from_secs(120),
            Drainer::Kubectl | Drainer::Karpenter => Duration::from_secs(100_000),
        };
        if self.drainer == Drainer::ClusterAutoscaler {
            self.evict_daemons().await;
        }

        let (mut last_refusal, mut attempt) = (String::new(), 0);
        loop {
            attempt += 1;
            let is_over = |state: &mut State| {
                state.now() > began + patience
                    || state.restores != self.restores
                    || state.node(&self.uid).is_none()
            };
            if self.world.call(is_over).await {
                return false;
            }
            let eviction_of = |pod| {
                if asked_for.contains(pod) {
                    json!({"metadata": {"annotations": {"daemonset-scale.io/node": self.name}}})
                } else {
                    json!({})
                }
            };
            let evictions = pods
                .iter()
                .map(|pod| self.world.evict_with(pod, eviction_of(pod)));
            let answers = join_all(evictions).await;
            let mut refusals = answers.iter().map(Result::is_err);
            pods.retain(|_| refusals.next() == Some(true));
            let Some(refusal) = answers.into_iter().find_map(Result::err) else {
                return true;
            };
            if refusal != last_refusal {
                self.world
                    .lock()
                    .note(format_args!("{} waits: {refusal}", self.name));
                last_refusal = refusal;
            }
            sleep(seconds(pause.clone())).await;
            // kubectl keeps to its first list, until it times out and is run again.
            if self.drainer == Drainer::Karpenter || attempt % 100 == 0 {
                pods = self.world.call(|state| list(state)).await;
            }
        }
    }

    /// cluster-autoscaler ignores a refusal of these, and may get to them first.
    async fn evict_daemons(&self) {
        let mut daemons = self.world.lock().pods_on(&self.name);
        daemons.retain(|pod| daemonset_of(pod).is_some());
        join_all(daemons.iter().map(|pod| self.world.evict(pod))).await;
        if one_in(2) {
            sleep(seconds(0..10)).await;
        }
    }

    fn pods_to_evict(&self, state: &State) -> Vec<Arc<Value>> {
        let mut pods = state.pods_on(&self.name);
        pods.retain(|pod| match self.drainer {
            Drainer::Kubectl | Drainer::Impatient => is_guard_pod(pod) || is_linked(pod),
            _ if is_finished(pod) || is_terminating(pod) => false,
            Drainer::Karpenter => !is_tolerant(pod),
            Drainer::ClusterAutoscaler => is_guard_pod(pod),
        });
        pods
    }

    async fn reboot(&self) {
        self.world.lock().power_off(&self.uid);
        sleep(seconds(3..60)).await;
        self.world.lock().power_on(&self.uid);
    }

    fn launch_replacement(&self, name: Option<String>, delay: Duration) {
        tokio::spawn(join(self.world.clone(), name, self.zone, delay));
    }
}

pub async fn join(world: World, name: Option<String>, zone: usize, delay: Duration) {
    let work = world.with(|state| format!("the launch of node {}", state.new_id()));
    world.lock().tell(Fact::Began(work.clone()));
    sleep(delay).await;
    let add = |state: &mut State| {
        let name = name.filter(|name| state.etcd.get(Kind::Node, name).is_none());
        state.add_node(name, zone);
        state.tell(Fact::Ended(work));
    };
    world.call(add).await;
}

impl State {
    pub fn put_back_in_service(&mut self, uid: &str) {
        let Some(node) = self.node(uid) else { return };
        self.merge(
            Kind::Node,
            node.name(),
            json!({"spec": {"unschedulable": null}}),
        );
        for taint in [KARPENTER_TAINT, AUTOSCALER_TAINT] {
            self.set_taint(uid, taint, false);
        }
        if self.node(uid).is_some_and(|now| now != node) {
            self.note(format_args!("{} is in service", node.name()));
        }
    }

    pub fn remove_machine(&mut self, uid: &str) {
        self.power_off(uid);
        if let Some(node) = self.node(uid) {
            self.note(format_args!("{} is deleted", node.name()));
            self.remove(Kind::Node, node.name());
        }
    }
}

//! The Eviction API, with the webhooks that the chart puts in its way.

use std::time::Duration;

use judge::{
    Fact,
    json::{
        Json, annotation, asks_for_guard, is_guard_pod, is_healthy, is_terminating, needs_scale,
        selects,
    },
};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    dice::millis,
    etcd::Kind,
    replicas::Verdict,
    world::{OURS, State, World},
};

/// The server promises to have seen a change of a node, a PDB or a DaemonSet after this time.
const STALENESS_BOUND: Duration = Duration::from_secs(15);

/// In milliseconds. A change of a node counts once the DaemonSet's status has it.
const CONTROLLER_DELAY: u64 = 100;

/// How the Eviction API has let a pod through.
enum Way {
    Budget,
    /// It is not Ready, or no PDB selects it.
    Free,
    Conflict,
}

impl State {
    /// Tells the judge that a request begins.
    fn ask(&mut self, uid: &str) {
        let recent = self.now().saturating_sub(STALENESS_BOUND);
        let has_lagged = |kind: Kind| {
            let mut processes = self.replicas.iter();
            processes.any(|process| {
                process.stalled_until[kind as usize]
                    .max(process.lag[kind as usize].1)
                    .max(process.slow_until)
                    > recent
            })
        };
        let lag = if [Kind::Node, Kind::PodDisruptionBudget, Kind::DaemonSet]
            .into_iter()
            .any(has_lagged)
            || self.outage_until.max(self.lossy_until) > recent
        {
            STALENESS_BOUND
        } else {
            Duration::from_millis(self.scenario.watch_delay.iter().sum::<u64>() + CONTROLLER_DELAY)
        };
        self.tell(Fact::Asked(uid.into(), lag));
    }
}

/// The chart's match condition.
fn is_checked(pdb: &Value) -> bool {
    asks_for_guard(pdb)
        || annotation(pdb, "nudged-at").is_some()
            && (needs_scale(pdb) || annotation(pdb, "guarded-by").is_some())
}

pub fn fail_closed(verdict: Verdict) -> Result<(), String> {
    match verdict {
        Verdict::Admitted(_) => Ok(()),
        Verdict::Refused(message) => Err(message),
        Verdict::Unanswered => Err("the webhook did not answer".into()),
    }
}

impl World {
    /// The `Err` has the words of the refusal.
    pub async fn evict(&self, listed: &Value) -> Result<(), String> {
        self.evict_with(listed, json!({})).await
    }

    pub async fn evict_with(&self, listed: &Value, eviction: Value) -> Result<(), String> {
        let restores = self.call(|state| state.restores).await;
        if is_guard_pod(listed) {
            self.with(|state| {
                state
                    .etcd
                    .get(Kind::Node, listed["spec"]["nodeName"].text())
                    .map(|node| state.ask(node.uid()))
            });
            fail_closed(
                self.call_webhook(
                    "guard",
                    json!({"name": listed.name(), "namespace": OURS, "object": eviction}),
                )
                .await,
            )?;
            return self.delete_admitted(listed.name(), restores, None).await;
        }
        let evict = async {
            loop {
                match self.take_from_budget(listed.name()).await? {
                    Way::Budget => {
                        return self
                            .delete_admitted(listed.name(), restores, Some(Fact::Evicted))
                            .await;
                    }
                    Way::Free => return self.delete_admitted(listed.name(), restores, None).await,
                    Way::Conflict => sleep(Duration::from_millis(500)).await,
                }
            }
        };
        self.ask_about(listed, evict).await
    }

    /// Makes one request for a pod at a time, so that the judge knows which one was admitted.
    pub async fn ask_about(
        &self,
        pod: &Value,
        request: impl Future<Output = Result<(), String>>,
    ) -> Result<(), String> {
        self.until(|state| state.asked_about.insert(pod.uid().into()))
            .await;
        self.lock().ask(pod.uid());
        let outcome = request.await;
        self.lock().asked_about.remove(pod.uid());
        outcome
    }

    /// Stores a deletion that has passed admission. That takes a moment, and can still fail.
    pub async fn delete_admitted(
        &self,
        name: &str,
        restores: u32,
        fact: Option<fn(String) -> Fact>,
    ) -> Result<(), String> {
        let longest = self.with(|state| {
            if state.loses_this() {
                9000
            } else {
                state.scenario.deletion_delay
            }
        });
        sleep(millis(1..longest)).await;
        self.with(|state| {
            if state.loses_this() || !state.is_up() || state.restores != restores {
                return Err("the deletion failed".into());
            }
            if let Some(pod) = state
                .etcd
                .get(Kind::Pod, name)
                .filter(|pod| !is_terminating(pod))
            {
                state.note(format_args!(
                    "{name} on {} is deleted",
                    pod["spec"]["nodeName"].text()
                ));
                if let Some(fact) = fact {
                    state.tell(fact(pod.uid().into()));
                }
                state.delete_pod(&pod);
            }
            Ok(())
        })
    }

    async fn take_from_budget(&self, name: &str) -> Result<Way, String> {
        let found = self.with(|state| {
            let pod = state
                .etcd
                .get(Kind::Pod, name)
                .filter(|pod| pod["status"]["phase"] == "Running" && !is_terminating(pod))?;
            let pdb = state
                .etcd
                .all(Kind::PodDisruptionBudget)
                .into_iter()
                .find(|pdb| selects(pdb, &pod))?;
            Some((pod, pdb, state.stamp(0)))
        });
        let Some((pod, pdb, now)) = found else {
            return Ok(Way::Free);
        };
        let status = &pdb["status"];
        let is_intact =
            (1..=status["currentHealthy"].int()).contains(&status["desiredHealthy"].int());
        if !is_healthy(&pod)
            && (is_intact || pdb["spec"]["unhealthyPodEvictionPolicy"] == "AlwaysAllow")
        {
            return Ok(Way::Free);
        }
        if status["observedGeneration"] != pdb["metadata"]["generation"]
            || status["disruptionsAllowed"].int() == 0
        {
            return Err(format!(
                "the status of {} allows no disruption: {}",
                pdb.name(),
                pdb.condition("DisruptionAllowed")["message"]
            ));
        }

        let mut new = (*pdb).clone();
        new["status"]["disruptionsAllowed"] = (status["disruptionsAllowed"].int() - 1).into();
        new["status"]["disruptedPods"][name] = now.into();
        if is_checked(&pdb) {
            fail_closed(
                self.call_webhook("eviction", json!({"oldObject": *pdb, "object": new}))
                    .await,
            )?;
        }
        let mut state = self.lock();
        if state.etcd.get(Kind::PodDisruptionBudget, pdb.name()) != Some(pdb) {
            return Ok(Way::Conflict);
        }
        state.update(Kind::PodDisruptionBudget, new);
        Ok(Way::Budget)
    }
}

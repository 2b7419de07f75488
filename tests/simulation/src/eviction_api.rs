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
    etcd::Kind,
    replicas::Verdict,
    world::{OURS, State, World, millis},
};

/// The server promises to have seen a change of a node, a PDB or a DaemonSet after this time.
const STALENESS_BOUND: Duration = Duration::from_secs(15);

impl State {
    /// Tells the judge that a request begins.
    pub fn ask(&mut self, uid: &str) {
        let recent = self.now().saturating_sub(STALENESS_BOUND);
        let has_lagged = |kind: Kind| {
            let mut processes = self.replicas.iter();
            processes.any(|process| {
                process.stalled_until[kind as usize].max(process.lag[kind as usize].1) > recent
            })
        };
        let lag = if [Kind::Node, Kind::PodDisruptionBudget, Kind::DaemonSet]
            .into_iter()
            .any(has_lagged)
            || self.outage_until.max(self.lossy_until) > recent
        {
            STALENESS_BOUND
        } else {
            Duration::from_millis(self.scenario.watch_delay.iter().sum::<u64>() + 20)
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

fn fail_closed(verdict: Verdict) -> Result<(), String> {
    match verdict {
        Verdict::Admitted(_) => Ok(()),
        Verdict::Refused(message) => Err(message),
        Verdict::Unanswered => Err("the webhook did not answer".into()),
    }
}

impl World {
    /// The `Err` has the words of the refusal.
    pub async fn evict(&self, listed: &Value) -> Result<(), String> {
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
                    json!({"name": listed.name(), "namespace": OURS, "object": {}}),
                )
                .await,
            )?;
        } else {
            self.lock().ask(listed.uid());
            while !self.take_from_budget(listed.name()).await? {
                sleep(Duration::from_millis(500)).await;
            }
        }
        self.delete_admitted(listed.name(), restores, Fact::Evicted)
            .await
    }

    /// Stores a deletion that has passed admission. That takes a moment, and can still fail.
    pub async fn delete_admitted(
        &self,
        name: &str,
        restores: u32,
        fact: fn(String) -> Fact,
    ) -> Result<(), String> {
        sleep(if self.lock().loses_this() {
            millis(0..9000)
        } else {
            millis(1..20)
        })
        .await;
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
                state.tell(fact(pod.uid().into()));
                state.delete_pod(&pod);
            }
            Ok(())
        })
    }

    /// Returns false after a conflict.
    async fn take_from_budget(&self, name: &str) -> Result<bool, String> {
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
            return Ok(true);
        };
        let status = &pdb["status"];
        let is_intact =
            (1..=status["currentHealthy"].int()).contains(&status["desiredHealthy"].int());
        if !is_healthy(&pod)
            && (is_intact || pdb["spec"]["unhealthyPodEvictionPolicy"] == "AlwaysAllow")
        {
            return Ok(true);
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
        Ok(self.with(|state| {
            let is_current = state.etcd.get(Kind::PodDisruptionBudget, pdb.name()) == Some(pdb);
            is_current
                .then(|| state.update(Kind::PodDisruptionBudget, new))
                .is_some()
        }))
    }
}

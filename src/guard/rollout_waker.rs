//! Says in a DaemonSet's status why its rollout waits, and wakes its controller when there is room.
//!
//! Each refusal doubles that controller's back-off, up to 1,000 s, but any change of the DaemonSet makes it sync at once.

use std::time::Duration;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::core::params::Patch;
use serde_json::{Value, json};
use tokio::time::Instant;
use tracing::warn;

use crate::{
    cache::{Revisions, Snapshot},
    collections::HashMap,
    k8s::{
        client::{ApiError, Client},
        objects::{DaemonSet, ObjectRef, Partial},
    },
    names,
    pdb::{
        coverage::Cluster,
        rollouts::{self, Rollout},
    },
    runtime::{
        driver::{Planner, Round},
        events::Event,
        scheduler::{Outcome, Policy, Scheduler, Turn},
    },
};

/// The controller picks pods at random, so it can take many syncs to ask for one that may go.
const POLICY: Policy = Policy {
    first_wait: Duration::from_millis(500),
    growth: 1.15,
    longest_wait: Duration::from_secs(60),
    in_flight: 10,
    in_flight_per_namespace: 2,
};
/// Each write makes the controller ask again, so a new reason alone is not worth one sooner.
const BETWEEN_REASONS: Duration = Duration::from_secs(10);

pub struct RolloutWaker {
    scheduler: Scheduler<ObjectRef>,
    /// By the DaemonSet's uid, as of the last round.
    stages: HashMap<String, Stage>,
}

/// Nothing is written while this changes from round to round, since the controller is then at work.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Over,
    Waiting,
    /// With how many pods are replaced.
    Free(i32),
}

pub struct Job {
    daemonset: ObjectRef,
    /// `None` removes it.
    condition: Option<Value>,
    stage: Stage,
}

impl Default for RolloutWaker {
    fn default() -> Self {
        Self {
            scheduler: Scheduler::new(POLICY),
            stages: HashMap::default(),
        }
    }
}

impl Planner for RolloutWaker {
    type Job = Job;
    type Done = ();

    const TICK: Duration = Duration::from_millis(500);

    fn revision(revisions: Revisions) -> u64 {
        revisions.guard
    }

    fn plan(&mut self, snapshot: Snapshot, now: Instant) -> Round<Job> {
        let mut round = Round::default();
        let earlier = std::mem::take(&mut self.stages);
        let may_be_held = |daemonset: &&DaemonSet| {
            (daemonset.is_rolling() || daemonset.condition(names::ROLLOUT_CONDITION).is_some())
                && snapshot
                    .install()
                    .scope
                    .contains(&daemonset.metadata.namespace)
        };
        let daemonsets = Vec::from_iter(snapshot.daemonsets().all().filter(may_be_held));
        // An uninstall must leave no condition.
        let guarded = if daemonsets.is_empty() || !snapshot.is_registered() {
            Vec::new()
        } else {
            snapshot.guarded()
        };
        for daemonset in daemonsets {
            if !guarded.is_empty() || daemonset.condition(names::ROLLOUT_CONDITION).is_some() {
                round.run_again_at(now);
            }
            let Some(job) = Job::of(
                daemonset,
                rollouts::of(daemonset, &guarded, snapshot.now()),
                snapshot.now(),
            ) else {
                continue;
            };
            let key = &job.daemonset;
            self.stages.insert(key.uid.clone(), job.stage);
            if earlier.get(&key.uid) != Some(&job.stage) {
                self.scheduler.restart(key, POLICY.first_wait);
            } else if self.is_due(&job, daemonset, now)
                && self
                    .scheduler
                    .try_to_start(key.clone(), &key.namespace, now)
                    == Turn::Now
            {
                round.jobs.push(job);
            }
        }
        self.scheduler.forget_the_past(now);
        round
    }

    async fn send(client: &Client, job: &Job) -> Result<(), ApiError> {
        set_condition(client, &job.daemonset, job.condition.clone()).await
    }

    fn record(&mut self, job: Job, result: Result<(), ApiError>, now: Instant) -> Option<Event> {
        let ObjectRef {
            namespace, name, ..
        } = &job.daemonset;
        if let Err(error) = &result {
            warn!(namespace, daemonset = name, %error, "cannot write a rollout's condition");
        }
        let outcome = if result.is_ok() {
            Outcome::Success
        } else {
            Outcome::Failure
        };
        self.scheduler.finish(&job.daemonset, outcome, None, now);
        None
    }
}

impl RolloutWaker {
    fn is_due(&self, job: &Job, daemonset: &DaemonSet, now: Instant) -> bool {
        let key = &job.daemonset;
        let said = daemonset
            .condition(names::ROLLOUT_CONDITION)
            .filter(|stored| stored.is_true());
        if let Some((said, new)) = said
            .zip(job.condition.as_ref())
            .filter(|_| job.stage == Stage::Waiting)
        {
            let is_recent = self
                .scheduler
                .attempts(key)
                .is_some_and(|last| now < last.next + BETWEEN_REASONS);
            if is_recent
                || new
                    .get("message")
                    .is_some_and(|message| *message == *said.message)
            {
                return false;
            }
        }
        true
    }
}

impl Job {
    /// `None` if there is nothing to say, and nothing to take back.
    fn of(daemonset: &DaemonSet, rollout: Option<Rollout>, now: Timestamp) -> Option<Self> {
        let condition = |status: &str, reason: &str, message: String| {
            Some(
                json!({"type": names::ROLLOUT_CONDITION, "status": status, "reason": reason, "message": message, "lastTransitionTime": Time(now)}),
            )
        };
        let (stage, condition) = match rollout {
            None => daemonset
                .condition(names::ROLLOUT_CONDITION)
                .map(|_| (Stage::Over, None))?,
            Some(Rollout::Waits(why)) => (Stage::Waiting, condition("True", "NoRoom", why)),
            // The time makes each write a change.
            Some(Rollout::HasRoom) => (
                Stage::Free(daemonset.status.updated_number_scheduled),
                condition(
                    "False",
                    "HasRoom",
                    format!("At {now:.3} its disruption budget had room."),
                ),
            ),
        };
        Some(Self {
            daemonset: (&daemonset.metadata).into(),
            condition,
            stage,
        })
    }
}

/// `None` removes ours.
pub async fn set_condition(
    client: &Client,
    daemonset: &ObjectRef,
    condition: Option<Value>,
) -> Result<(), ApiError> {
    let condition =
        condition.unwrap_or(json!({"type": names::ROLLOUT_CONDITION, "$patch": "delete"}));
    let patch = Patch::Strategic(
        json!({"metadata": {"uid": daemonset.uid}, "status": {"conditions": [condition]}}),
    );
    client
        .patch_status::<Partial<DaemonSet>>(&daemonset.namespace, &daemonset.name, &patch)
        .await
        .map(drop)
}

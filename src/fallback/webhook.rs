//! Puts the one count into the status that the disruption controller writes. That completes a write that failed on a
//! DaemonSet's scale, and corrects one for which the scale left nodes out.
//!
//! The controller stays the only writer. Its write says which version of the PDB it is about, and everything else
//! comes from our own caches.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};
use tracing::debug;

use super::{
    completion::failure,
    decision::{COUNT_DIFFERS, Declined, SCALE_UNREACHABLE, Step, UNLINKED_PODS, Write, next_step},
    patch::{completion, marking, rewording},
    patience::Patience,
};
use crate::{
    cache::{Caches, State, Wakeups, scales},
    k8s::{
        client::{Client, pace::Pace},
        objects::{DaemonSet, Meta, OwnerReference, Partial, Pdb, PdbStatus},
    },
    metrics::METRICS,
    pdb::{
        coverage::{Cluster, Workloads},
        sync_failure::{PROBE, PROBE_ANSWER, PROBE_STALE},
    },
    runtime::admission::{Response, Webhook},
    timings::FALLBACK_DEADLINE,
};

pub struct FallbackWebhook {
    client: Client,
    state: State,
    /// Of the requests to kube-apiserver that it causes.
    pace: Pace,
    patience: Patience,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    #[serde(default)]
    dry_run: bool,
    old_object: Pdb,
    object: Sent,
}

#[derive(Deserialize)]
struct Sent {
    metadata: ObjectMeta,
    status: PdbStatus,
}

/// A series that first appears at 1 shows no increase to Prometheus.
fn register_metrics() {
    for reason in [UNLINKED_PODS, SCALE_UNREACHABLE, COUNT_DIFFERS] {
        METRICS
            .fallback_completed
            .get_or_create(&[("reason", reason)])
            .inc_by(0);
    }
    for reason in Declined::ALL {
        METRICS
            .fallback_declined
            .get_or_create(&reason.label())
            .inc_by(0);
    }
}

impl Webhook for FallbackWebhook {
    type Request = Request;

    const TIME_LIMIT: Duration = FALLBACK_DEADLINE;

    async fn review(&self, request: Request, _deadline: Instant) -> Response {
        let Request {
            dry_run,
            old_object: stored,
            object: Sent {
                metadata,
                status: sent,
            },
        } = &request;
        if *dry_run && sent.sync_failure() == Some(PROBE) {
            let answer = if self.state.read(Caches::is_fresh) {
                PROBE_ANSWER
            } else {
                PROBE_STALE
            };
            return Response::Patch(rewording(sent, answer));
        }

        let Meta {
            namespace, name, ..
        } = &stored.metadata;
        let version = metadata.resource_version.as_deref().unwrap_or_default();
        let arrived = Instant::now();
        let patience = self.patience.left(namespace, arrived);
        let step = self
            .settle(
                &Write {
                    namespace,
                    name,
                    version,
                    sent,
                },
                arrived + patience,
            )
            .await;
        let is_completed = matches!(step, Step::Agree | Step::Complete { .. });
        self.patience.spend(
            namespace,
            arrived.elapsed().min(patience),
            is_completed,
            arrived,
        );

        let declined = match &step {
            Step::Agree => return Response::Patch(marking(metadata)),
            Step::Complete { status, reason } => {
                METRICS
                    .fallback_completed
                    .get_or_create(&[("reason", reason)])
                    .inc();
                return Response::Patch([completion(metadata, status), marking(metadata)].concat());
            }
            Step::Fail(_, declined) | Step::Decline(declined) => *declined,
            Step::ReadScales(_) => Declined::UnreadableScale,
            Step::FindDaemonSet(_) | Step::List | Step::Wait => Declined::Behind,
        };
        debug!(namespace, name, reason = ?declined, "a PDB's status does not get the count");
        METRICS
            .fallback_declined
            .get_or_create(&declined.label())
            .inc();

        let has_failed = sent.sync_failure().is_some();
        match step {
            Step::Fail(message, _) if has_failed => Response::Patch(rewording(sent, &message)),
            _ if has_failed || [Declined::NotCovered, Declined::Superseded].contains(&declined) => {
                Response::Admit
            }
            // The eviction check would refuse too, so the status must not promise room.
            _ => {
                let message = "daemonset-scale.io cannot count this PDB's nodes now";
                Response::Patch(completion(
                    metadata,
                    &failure(stored, message, self.state.now()),
                ))
            }
        }
    }
}

impl FallbackWebhook {
    pub fn new(client: &Client, state: &State) -> Self {
        register_metrics();
        Self {
            client: client.clone(),
            state: state.clone(),
            pace: Pace::after_burst_of(200),
            patience: Patience::default(),
        }
    }

    /// Returns the step at which it ended, or ran out of time.
    async fn settle(&self, write: &Write<'_>, deadline: Instant) -> Step {
        let mut wakeups = self.state.subscribe();
        let mut workloads = Workloads::default();
        loop {
            let step = self
                .state
                .decide(|snapshot| next_step(snapshot, write, &workloads, snapshot.now()));
            let step = step.unwrap_or(Step::Decline(Declined::StaleCache));
            if step.is_final() || Instant::now() >= deadline {
                return step;
            }
            match timeout_at(
                deadline,
                self.take(&step, write.namespace, &mut wakeups, deadline),
            )
            .await
            {
                Ok(Ok(read)) => workloads.extend(read),
                Ok(Err(declined)) => return Step::Decline(declined),
                Err(_) => return step,
            }
        }
    }

    /// Returns the scales that this step has read, if any.
    async fn take(
        &self,
        step: &Step,
        namespace: &str,
        wakeups: &mut Wakeups,
        deadline: Instant,
    ) -> Result<Workloads, Declined> {
        match step {
            Step::ReadScales(controllers) => {
                return self.read_scales(namespace, controllers, deadline).await;
            }
            Step::FindDaemonSet(owner) => self.await_daemonset(namespace, owner, deadline).await?,
            Step::List => {
                self.state.hurry_list(namespace);
                wakeups.changed().await;
            }
            _ => wakeups.changed().await,
        }
        Ok(Workloads::default())
    }

    /// Waits for the cache to show it. A deleted one is declined at once, since each of its pods causes a call.
    async fn await_daemonset(
        &self,
        namespace: &str,
        owner: &OwnerReference,
        deadline: Instant,
    ) -> Result<(), Declined> {
        if self.pace.admits(1, deadline).await
            && let Ok(live) = self
                .client
                .get::<Partial<DaemonSet>>(Some(namespace), &owner.name)
                .await
            && live.is_none_or(|live| live.metadata.uid != owner.uid)
        {
            return Err(Declined::OwnerWithoutScale);
        }
        self.state
            .until(|caches| {
                caches
                    .snapshot()
                    .is_some_and(|snapshot| snapshot.daemonset(namespace, owner).is_some())
            })
            .await;
        Ok(())
    }

    async fn read_scales(
        &self,
        namespace: &str,
        controllers: &[OwnerReference],
        deadline: Instant,
    ) -> Result<Workloads, Declined> {
        if !self
            .pace
            .admits(scales::requests(controllers), deadline)
            .await
        {
            return Err(Declined::UnreadableScale);
        }
        scales::read(&self.client, namespace, controllers.to_vec())
            .await
            .map_err(|error| {
                debug!(namespace, %error, "cannot read the scale of another owner");
                Declined::UnreadableScale
            })
    }
}

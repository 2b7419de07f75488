//! Takes this replica out of the Service while it cannot prove its cache and another one can.
//!
//! A replica that fails says so on its pod before it reads the others, so two that fail both stay.

use std::{convert::Infallible, time::Duration};

use http::StatusCode;
use serde::de::IgnoredAny;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use crate::{
    cache::{
        Caches, State,
        barrier::{Barrier, Unproven, says_unproven},
        replicas::Replica,
    },
    k8s::{
        client::{Client, Query},
        objects::Pod,
    },
    names,
};

const TICK: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(10);
/// A refusal proves nothing, so a restore of etcd that breaks no watch could otherwise freeze the cache for good.
const ROUTINE_PROOF: Duration = Duration::from_mins(5);

pub struct Readiness<'a> {
    pub client: &'a Client,
    pub state: &'a State,
    pub barrier: &'a Barrier,
    pub pod_name: &'a str,
}

impl Readiness<'_> {
    pub async fn keep(&self, mut set_ready: impl FnMut(bool)) -> Infallible {
        let (mut proven_at, mut is_ready) = (Instant::now(), true);
        let mut tried_at = Instant::now();
        loop {
            sleep(TICK).await;
            let outcome = if self.needs_proof() || tried_at.elapsed() >= ROUTINE_PROOF {
                tried_at = Instant::now();
                self.barrier.pass().await
            } else {
                Ok(())
            };
            let leaves = match &outcome {
                Ok(()) => {
                    proven_at = Instant::now();
                    false
                }
                Err(unproven) => {
                    proven_at.elapsed() >= PATIENCE && self.another_can(unproven).await
                }
            };
            if is_ready == leaves {
                is_ready = !leaves;
                set_ready(is_ready);
                match outcome {
                    Err(Unproven { cause, .. }) if leaves => {
                        warn!(cause, "leaving the Service to the other replicas")
                    }
                    _ => info!("back in the Service"),
                }
            }
        }
    }

    /// After a failure it takes two proofs: one ends the failure, and one says so.
    fn needs_proof(&self) -> bool {
        let is_doubtful = |caches: &Caches| {
            let mut replicas = caches.replicas().all();
            !caches.is_fresh()
                || replicas
                    .any(|replica| replica.pod.name == self.pod_name && says_unproven(&replica.pod))
        };
        self.barrier.is_due() || self.state.read(is_doubtful)
    }

    async fn another_can(&self, unproven: &Unproven) -> bool {
        let can = |replica: &Replica| {
            replica.pod.name != self.pod_name
                && replica.serves_from.is_some()
                && !says_unproven(&replica.pod)
        };
        let namespace = self.state.read(|caches| caches.install().namespace.clone());
        if unproven.is_announced {
            let query = Query::within(Some(&namespace)).labels(&format!(
                "{}={}",
                names::NAME_LABEL,
                names::APP
            ));
            let others = self
                .client
                .list(&query, |pod: &Pod| {
                    Replica::of(pod, &namespace).as_ref().is_some_and(can)
                })
                .await;
            return others.is_ok_and(|others| !others.is_empty());
        }
        // Nothing can be stored or read. If our kube-apiserver says that it is broken, the cause is not the cluster's.
        let health = self.client.read::<IgnoredAny>("/readyz").await;
        health.is_err_and(|error| error.is(StatusCode::INTERNAL_SERVER_ERROR))
            && self.state.read(|caches| caches.replicas().all().any(can))
    }
}

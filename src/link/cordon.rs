//! How a cordon and the linker avoid each other.
//!
//! `kubectl drain` cordons a node, lists its pods at once, and would evict a linked one. So no pod on a node may be
//! linked from the moment that its cordon is stored:
//!
//! 1. The cordon's webhook unlinks the node's pods before it admits the cordon: [`Unlinker`].
//! 2. A pod that has just lost its link, or is new, is not linked for a while, since the cordon behind that may not be
//!    stored yet. The cache keeps those holds.
//! 3. The linker reads the node live before each link, and its patch names the version of the pod that it saw:
//!    [`Link`].
//! 4. A link can still be in flight. So the webhook first links any pod that the linker is about to, which makes that
//!    patch conflict, and then unlinks it, which starts the hold of step 2.

use futures::future::join_all;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};
use tracing::warn;

use super::writes::{self, OwnerPatch};
use crate::{
    k8s::{
        client::{ApiError, Client, Query, Rewrite, pace::Pace, with_retries},
        objects::{Meta, Node, Partial, Pod},
    },
    metrics::METRICS,
    pdb::owner_references,
};

/// A cordon takes one request for its node and one for each linked pod.
const BURST: u32 = 1000;
/// Over all cordons.
const IN_FLIGHT: usize = 32;

/// What a link must still be true of when it is sent.
#[derive(Debug)]
pub struct Link {
    pub node: Option<String>,
    pub pod_version: String,
}

impl Link {
    pub async fn send(&self, client: &Client, patch: &OwnerPatch) -> Result<Rewrite, ApiError> {
        if let Some(node) = &self.node
            && client
                .get::<Node>(None, node)
                .await?
                .is_some_and(|node| node.spec.unschedulable)
        {
            return Ok(Rewrite::Outdated);
        }
        OwnerPatch {
            version: Some(self.pod_version.clone()),
            ..patch.clone()
        }
        .send(client)
        .await
    }
}

pub struct Unlinker {
    client: Client,
    pace: Pace,
    slots: Semaphore,
}

/// Counts and logs a cordon that goes ahead unfinished, also when kube-apiserver hangs up and its call is dropped.
struct Unfinished<'a> {
    node: &'a str,
    cause: Option<String>,
}

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        if let Some(cause) = &self.cause {
            METRICS.cordons_incomplete.inc();
            warn!(
                node = self.node,
                cause, "a cordon goes ahead with pods still linked, so a drain may evict them"
            );
        }
    }
}

impl Unlinker {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            pace: Pace::after_burst_of(BURST),
            slots: Semaphore::new(IN_FLIGHT),
        }
    }

    /// Returns whether every pod is unlinked. A cordon goes ahead either way.
    pub async fn unlink_node(
        &self,
        node: &str,
        is_about_to_be_linked: impl Fn(&Meta) -> bool,
        deadline: Instant,
    ) -> bool {
        let mut unfinished = Unfinished {
            node,
            cause: Some("it ran out of time".into()),
        };
        let work = async {
            let pods = with_retries(|| self.list(node, deadline)).await?;
            let due = pods.iter().filter(|pod| {
                owner_references::is_linked(&pod.owner_references) || is_about_to_be_linked(pod)
            });
            join_all(due.map(|pod| self.unlink_pod(pod, deadline)))
                .await
                .into_iter()
                .collect::<Result<(), _>>()
        };
        if let Ok(outcome) = timeout_at(deadline, work).await {
            unfinished.cause = outcome.err().map(|error| error.to_string());
        }
        unfinished.cause.is_none()
    }

    async fn list(&self, node: &str, deadline: Instant) -> Result<Vec<Meta>, ApiError> {
        let _slot = self.wait_for_room(1, deadline).await?;
        let mut pods = Vec::new();
        let keep = |Partial { metadata, .. }: Partial<Pod>| {
            if owner_references::daemonset(&metadata.owner_references).is_some() {
                pods.push(metadata);
            }
        };
        self.client.page(&Query::pods_on(node), keep).await?;
        Ok(pods)
    }

    async fn unlink_pod(&self, pod: &Meta, deadline: Instant) -> Result<(), ApiError> {
        if owner_references::is_linked(&pod.owner_references) {
            let _slot = self.wait_for_room(1, deadline).await?;
            return writes::unlink(&self.client, pod).await;
        }

        let _slot = self.wait_for_room(2, deadline).await?;
        let patch = OwnerPatch::linking(pod);
        match with_retries(|| patch.send(&self.client)).await {
            // Admission then refuses the linker's patch as well.
            Err(error) if error.is_refusal() => return Ok(()),
            outcome => outcome?,
        };
        writes::unlink(
            &self.client,
            &Meta {
                owner_references: patch.new,
                ..pod.clone()
            },
        )
        .await
    }

    async fn wait_for_room(
        &self,
        requests: usize,
        deadline: Instant,
    ) -> Result<impl Sized, ApiError> {
        if !self.pace.admits(requests, deadline).await {
            return Err(ApiError::without_answer(
                "too many nodes are being cordoned at once",
            ));
        }
        Ok(self.slots.acquire().await)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        k8s::client::fake::{self, Answer},
        timings::CORDON_DEADLINE,
    };

    /// How many of that many simultaneous cordons finish, with five linked pods on each node.
    async fn finished(nodes: usize) -> usize {
        let link = json!({"apiVersion": "daemonset-scale.io/v1", "kind": "DaemonSet", "name": "a", "uid": "a", "controller": true});
        let pod = json!({"metadata": {"name": "a", "ownerReferences": [link]}});
        let answer = json!({"metadata": {}, "items": vec![pod; 5]});
        let unlinker = Unlinker::new(fake::client(move |_| {
            Answer::stream([(50, Some(answer.clone()))])
        }));
        let deadline = Instant::now() + CORDON_DEADLINE;
        let cordons = (0..nodes).map(|_| unlinker.unlink_node("node", |_| false, deadline));
        join_all(cordons)
            .await
            .into_iter()
            .filter(|is_finished| *is_finished)
            .count()
    }

    #[tokio::test(start_paused = true)]
    async fn two_hundred_cordons_at_once_finish_and_each_beyond_the_limit_is_counted() {
        assert_eq!(
            (finished(200).await, METRICS.cordons_incomplete.get()),
            (200, 0)
        );
        let given_up = 1000 - finished(1000).await;
        assert!(given_up > 0);
        assert_eq!(METRICS.cordons_incomplete.get(), given_up as u64);
    }
}

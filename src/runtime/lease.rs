//! Leader election on a Lease.
//!
//! Every write names the version that it read, and expiry is timed on our own clock from when the Lease
//! last changed, so clock skew does no harm. kube-lease-manager does neither.

use std::time::Duration;

use http::StatusCode;
use k8s_openapi::{
    api::{authentication::v1::SelfSubjectReview, coordination::v1::Lease},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::core::params::Patch;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{debug, info, warn};

use crate::{
    k8s::{
        client::{ApiError, Client},
        objects::{Kind, Resource},
    },
    names,
    timings::{LEASE_DURATION, LEASE_GIVE_UP, LEASE_RENEW},
};

const POLL: Duration = Duration::from_secs(2);

impl Kind for Lease {
    const RESOURCE: Resource = Resource::LEASES;
}

#[derive(Debug, PartialEq)]
enum Holder {
    Us,
    Another,
}

pub struct Candidate<'a> {
    client: &'a Client,
    namespace: &'a str,
    identity: String,
    seen: Lease,
    seen_at: Instant,
    /// The uid of the last Lease that got its owner, or was refused one.
    adopted: Option<String>,
}

impl<'a> Candidate<'a> {
    /// Under its pod's name, a restarted container takes its own Lease back at once.
    pub fn new(client: &'a Client, namespace: &'a str, identity: &str) -> Self {
        Self {
            client,
            namespace,
            identity: identity.into(),
            seen: Lease::default(),
            seen_at: Instant::now(),
            adopted: None,
        }
    }

    pub async fn acquire(&mut self) {
        loop {
            match self.contend().await {
                Ok(Holder::Us) => {
                    self.ensure_owner().await;
                    return info!(identity = self.identity, "leading");
                }
                Ok(Holder::Another) => {}
                Err(error) => debug!(%error, "cannot take the Lease"),
            }
            sleep(POLL).await;
        }
    }

    /// Returns when the Lease is lost.
    pub async fn hold(&mut self) {
        let mut deadline = self.seen_at + LEASE_GIVE_UP;
        let mut pause = LEASE_RENEW;
        while Instant::now() + pause < deadline {
            sleep(pause).await;
            match timeout_at(deadline, self.renew()).await {
                Ok(Ok(Holder::Us)) => {
                    deadline = self.seen_at + LEASE_GIVE_UP;
                    pause = LEASE_RENEW;
                    self.ensure_owner().await;
                }
                Ok(Err(_)) => pause = POLL / 2,
                Ok(Ok(Holder::Another)) | Err(_) => break,
            }
        }
        warn!("lost the Lease; no longer leading");
    }

    /// Lets another replica take over without waiting for expiry.
    pub async fn release(&mut self) {
        let handover = async {
            let Some(lease) = self.client.get(Some(self.namespace), names::APP).await? else {
                return Ok(());
            };
            self.seen = lease;
            if self.is_holder() {
                self.write(json!({"spec": {"holderIdentity": null}})).await
            } else {
                Ok(())
            }
        };
        if !matches!(timeout(POLL, handover).await, Ok(Ok(()))) {
            debug!("cannot release the Lease; it will expire");
        }
    }

    fn holder(&self) -> Option<&str> {
        self.seen
            .spec
            .as_ref()?
            .holder_identity
            .as_deref()
            .filter(|holder| !holder.is_empty())
    }

    fn is_holder(&self) -> bool {
        self.holder() == Some(&self.identity)
    }

    async fn renew(&mut self) -> Result<Holder, ApiError> {
        match self.claim().await {
            Err(error) if error.is(StatusCode::CONFLICT) || error.is(StatusCode::NOT_FOUND) => {
                self.contend().await
            }
            outcome => outcome,
        }
    }

    async fn contend(&mut self) -> Result<Holder, ApiError> {
        let lease: Lease = self
            .client
            .get_or_create(self.namespace, names::APP)
            .await?;
        if lease.metadata.resource_version != self.seen.metadata.resource_version {
            self.seen = lease;
            self.seen_at = Instant::now();
        }
        if self.holder().is_some() && !self.is_holder() && self.seen_at.elapsed() < LEASE_DURATION {
            return Ok(Holder::Another);
        }
        self.claim().await
    }

    /// A failed call is repeated after the next renewal, and a refusal is not.
    async fn ensure_owner(&mut self) {
        if self.seen.metadata.owner_references.is_some() || self.adopted == self.seen.metadata.uid {
            return;
        }
        match timeout(POLL / 2, self.adopt()).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) if error.is_refusal() => {
                debug!(%error, "cannot give the Lease an owner")
            }
            _ => return,
        }
        self.adopted.clone_from(&self.seen.metadata.uid);
    }

    /// Argo CD neither creates nor removes a Lease. With our ServiceAccount as its owner, an uninstall collects it.
    async fn adopt(&mut self) -> Result<(), ApiError> {
        let question = SelfSubjectReview::default();
        let review: SelfSubjectReview = self
            .client
            .create(Resource::SELF_REVIEWS, None, &question)
            .await?;
        let user = review
            .status
            .and_then(|status| status.user_info)
            .unwrap_or_default();
        let prefix = format!("system:serviceaccount:{}:", self.namespace);
        let Some(account) = user
            .username
            .as_deref()
            .and_then(|name| name.strip_prefix(&prefix))
        else {
            return Ok(());
        };
        let owner =
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "name": account, "uid": user.uid});
        self.write(json!({"metadata": {"labels": {"app.kubernetes.io/name": names::APP}, "ownerReferences": [owner]}}))
            .await
    }

    async fn claim(&mut self) -> Result<Holder, ApiError> {
        let transitions = self
            .seen
            .spec
            .as_ref()
            .and_then(|spec| spec.lease_transitions)
            .unwrap_or(0);
        let spec = json!({
            "holderIdentity": self.identity,
            "leaseDurationSeconds": LEASE_DURATION.as_secs(),
            "leaseTransitions": transitions.saturating_add((!self.is_holder()).into()),
            "renewTime": MicroTime(Timestamp::now()),
        });
        self.write(json!({"spec": spec})).await.map(|()| Holder::Us)
    }

    async fn write(&mut self, mut patch: Value) -> Result<(), ApiError> {
        let sent = Instant::now();
        let version = json!({"metadata": {"resourceVersion": self.seen.metadata.resource_version}});
        k8s_openapi::DeepMerge::merge_from(&mut patch, version);
        self.seen = self
            .client
            .patch(Some(self.namespace), names::APP, &Patch::Merge(patch))
            .await?;
        self.seen_at = sent;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use k8s_openapi::DeepMerge;

    use super::*;
    use crate::k8s::client::fake::{self, Answer};

    /// One Lease with optimistic concurrency. While it is null, every request fails.
    fn server() -> (Client, Arc<Mutex<Value>>) {
        let stored = Arc::new(Mutex::new(json!({"metadata": {"resourceVersion": "0"}})));
        let lease = stored.clone();
        let client = fake::client(move |request| {
            let mut lease = lease.lock().unwrap();
            let version = lease["metadata"]["resourceVersion"].clone();
            if lease.is_null() || request.method() == "POST" {
                return Answer::json(500, json!({}));
            } else if request.method() == "PATCH"
                && request.body()["metadata"]["resourceVersion"] != version
            {
                return Answer::json(409, json!({}));
            } else if request.method() == "PATCH" {
                lease.merge_from(request.into_body());
                lease["metadata"]["resourceVersion"] =
                    json!(format!("{}1", version.as_str().unwrap()));
            }
            Answer::json(200, lease.clone())
        });
        (client, stored)
    }

    #[tokio::test(start_paused = true)]
    async fn another_takes_over_only_after_the_holder_has_stopped_renewing() {
        let (client, _) = server();
        let [mut first, mut second] =
            ["a", "b"].map(|identity| Candidate::new(&client, "n", identity));
        first.acquire().await;
        tokio::select! {
            () = first.hold() => panic!("the Lease was lost"),
            () = second.acquire() => panic!("two leaders"),
            () = sleep(10 * LEASE_DURATION) => {}
        }
        second.acquire().await;
        assert!((LEASE_DURATION..LEASE_DURATION + 3 * POLL).contains(&first.seen_at.elapsed()));
        assert_eq!(first.renew().await.unwrap(), Holder::Another);

        second.release().await;
        assert_eq!(first.contend().await.unwrap(), Holder::Us);
    }

    #[tokio::test(start_paused = true)]
    async fn a_leader_that_cannot_renew_stops_before_another_may_start() {
        let (client, lease) = server();
        let mut leader = Candidate::new(&client, "n", "a");
        leader.acquire().await;
        lease.lock().unwrap().take();
        leader.hold().await;
        assert!((LEASE_GIVE_UP - POLL..=LEASE_GIVE_UP).contains(&leader.seen_at.elapsed()));
    }
}

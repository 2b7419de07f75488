//! Keeps the certificate Secret, and the `caBundle` of our APIService and webhooks.
//!
//! Every replica does this. A write to the Secret names the version that it read, so all agree on one CA.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use http::StatusCode;
use k8s_openapi::{ByteString, api::core::v1::Secret, jiff::Timestamp};
use kube::core::params::Patch;
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};
use tracing::{info, warn};

use super::{
    serving::Serving,
    store::{Policy, Store},
};
use crate::{
    k8s::{
        client::{
            ApiError, Client, Query,
            watcher::{self, Event},
        },
        objects::{
            ApiService, Kind, MutatingWebhooks, Partial, Resource, ValidatingWebhooks,
            WebhookConfiguration,
        },
    },
    names,
    pdb::install::Install,
    tasks::Tasks,
};

const RETRY: Duration = Duration::from_secs(2);
/// Keeps a fight with another writer of `caBundle` slow.
const PACE: Duration = Duration::from_millis(200);
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

impl Kind for Secret {
    const RESOURCE: Resource = Resource::SECRETS;
}

struct Keeper {
    client: Client,
    install: Install,
    policy: Policy,
    serving: Serving,
    /// The bundle that kube-apiserver was last seen to have, and since when.
    published: Option<(Vec<u8>, Instant)>,
}

pub async fn start(
    client: &Client,
    install: &Install,
    lifetime: Duration,
    serving: Serving,
    tasks: &mut Tasks,
) -> Result<()> {
    let changed = Arc::new(Notify::new());
    notify_of::<Secret>(
        client,
        Query::named(Some(&install.namespace), names::TLS_SECRET),
        &changed,
        tasks,
    );
    if install.has_api_service {
        notify_of::<ApiService>(
            client,
            Query::named(None, names::API_SERVICE),
            &changed,
            tasks,
        );
    }
    notify_of::<MutatingWebhooks>(client, Query::named(None, names::APP), &changed, tasks);
    for name in install.validating_webhooks() {
        notify_of::<ValidatingWebhooks>(client, Query::named(None, name), &changed, tasks);
    }
    let policy = Policy {
        host: format!("{}.{}.svc", names::APP, install.namespace),
        lifetime,
    };
    let mut keeper = Keeper {
        client: client.clone(),
        install: install.clone(),
        policy,
        serving,
        published: None,
    };
    keeper.reconcile().await?;
    tasks.spawn("certificate keeper", async move {
        let mut pause = Duration::ZERO;
        let mut was_good = true;
        loop {
            tokio::select! {
                () = changed.notified() => {}
                () = sleep(pause) => {}
            }
            let outcome = keeper.reconcile().await;
            if let (Err(error), true) = (&outcome, was_good) {
                warn!(
                    error = format!("{error:#}"),
                    "cannot keep the certificate; trying on"
                );
            }
            was_good = outcome.is_ok();
            pause = outcome.unwrap_or(RETRY);
            sleep(PACE).await;
        }
    });
    Ok(())
}

fn notify_of<K: Kind>(client: &Client, query: Query, changed: &Arc<Notify>, tasks: &mut Tasks) {
    let changed = changed.clone();
    let deliver = move |event: Event<Partial<K>>| {
        if matches!(event, Event::Init | Event::Apply(_) | Event::Delete(_)) {
            changed.notify_one();
        }
    };
    tasks.spawn(
        K::RESOURCE.plural,
        watcher::watch(client.clone(), query, deliver),
    );
}

/// Whether kube-apiserver had the bundle already.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Publication {
    Current,
    Written,
}

impl Keeper {
    /// Returns how long nothing more is due.
    async fn reconcile(&mut self) -> Result<Duration> {
        let stored = self.advance_secret().await;
        let store = stored.with_context(|| {
            format!(
                "cannot keep the Secret {}/{}",
                self.install.namespace,
                names::TLS_SECRET
            )
        })?;
        let identity = store
            .current(&self.policy, Timestamp::now())
            .context("the Secret holds no valid certificate")?;
        let renewal = self.policy.time_to_renewal(&identity, Timestamp::now());
        let publication = self.publish(store.bundle()).await;
        self.serving.set(identity);

        let bundle = store.bundle().to_vec();
        self.published.take_if(|(known, _)| {
            *known != bundle || !matches!(publication, Ok(Publication::Current))
        });
        publication.context("cannot set the caBundle")?;
        let (_, since) = self.published.get_or_insert((bundle, Instant::now()));
        let switch = self.policy.settling_time().saturating_sub(since.elapsed());
        Ok(if store.has_successor() && renewal.is_zero() {
            switch
        } else {
            renewal
        }
        .min(LONGEST_SLEEP))
    }

    async fn advance_secret(&self) -> Result<Store> {
        let (client, namespace) = (&self.client, &self.install.namespace);
        loop {
            let Secret { metadata, data, .. } =
                client.get_or_create(namespace, names::TLS_SECRET).await?;
            let data: Store = serde_json::from_value(json!(data.unwrap_or_default()))?;
            let published = self
                .published
                .as_ref()
                .filter(|(bundle, _)| bundle == data.bundle());
            let is_settled =
                published.is_some_and(|(_, since)| since.elapsed() >= self.policy.settling_time());
            let wanted = data.advance(&self.policy, Timestamp::now(), is_settled)?;
            if wanted == data {
                return Ok(data);
            }
            let patch =
                json!({"metadata": {"resourceVersion": metadata.resource_version}, "data": wanted});
            match client
                .patch::<Partial<Secret>>(Some(namespace), names::TLS_SECRET, &Patch::Merge(patch))
                .await
            {
                Err(error) if error.is(StatusCode::CONFLICT) => sleep(PACE).await,
                outcome => return Ok(outcome.map(|_| wanted)?),
            }
        }
    }

    async fn publish(&self, bundle: &[u8]) -> Result<Publication, ApiError> {
        let wanted = ByteString(bundle.to_vec());
        let mut publication = Publication::Current;
        if self.install.has_api_service
            && let Some(api_service) = self
                .client
                .get::<ApiService>(None, names::API_SERVICE)
                .await?
            && api_service.spec.ca_bundle != wanted
        {
            let patch = Patch::Merge(json!({"spec": {"caBundle": wanted}}));
            publication = self.set::<ApiService>(names::API_SERVICE, patch).await?;
        }
        publication = publication.max(
            self.publish_to_webhooks::<true>(names::APP, &wanted)
                .await?,
        );
        for name in self.install.validating_webhooks() {
            publication = publication.max(self.publish_to_webhooks::<false>(name, &wanted).await?);
        }
        Ok(publication)
    }

    async fn publish_to_webhooks<const IS_MUTATING: bool>(
        &self,
        name: &str,
        wanted: &ByteString,
    ) -> Result<Publication, ApiError> {
        let found = self
            .client
            .get::<WebhookConfiguration<IS_MUTATING>>(None, name)
            .await?
            .unwrap_or_default();
        let ours = || {
            found
                .webhooks
                .iter()
                .filter(|webhook| webhook.name.ends_with(names::GROUP))
        };
        if ours().all(|webhook| webhook.client_config.ca_bundle == *wanted) {
            return Ok(Publication::Current);
        }
        let webhooks: Vec<_> = ours()
            .map(|webhook| json!({"name": webhook.name, "clientConfig": {"caBundle": wanted}}))
            .collect();
        self.set::<WebhookConfiguration<IS_MUTATING>>(
            name,
            Patch::Strategic(json!({"webhooks": webhooks})),
        )
        .await
    }

    async fn set<K: Kind>(&self, name: &str, patch: Patch<Value>) -> Result<Publication, ApiError> {
        self.client.patch::<Partial<K>>(None, name, &patch).await?;
        info!(kind = K::RESOURCE.kind, name, "set the caBundle");
        Ok(Publication::Written)
    }
}

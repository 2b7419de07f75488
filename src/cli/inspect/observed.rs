//! How daemonset-scale is installed, as far as the caller can see.

use http::StatusCode;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::Value;

use super::unseen::Unseen;
use crate::{
    cache::replicas::Replica,
    cli::arguments,
    k8s::{
        client::{Client, Query},
        objects::{
            ApiService, Endpoint, Kind, MutatingWebhooks, Pdb, Pod, Resource, ValidatingWebhooks,
            WebhookConfiguration,
        },
    },
    names,
    runtime::tls::pem,
    server::flags::Flags,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub enum Health {
    Healthy,
    Broken,
    Absent,
    #[default]
    Unknown,
}

#[derive(Default)]
pub struct Observed {
    pub api_service: Health,
    pub is_webhook_only: bool,
    /// Why the APIService is broken.
    pub cause: Option<String>,
    pub namespace: Option<String>,
    pub eviction_webhook: Health,
    pub fallback_webhook: Health,
    pub cordon_webhook: Health,
    pub guard_webhook: Health,
    pub guard_webhooks: Option<ValidatingWebhooks>,
    /// Why a dry run found the fallback, the eviction check or the guard broken.
    pub webhook_cause: Option<String>,
    pub eviction_cause: Option<String>,
    pub guard_cause: Option<String>,
    /// Our Deployment has no ready replica.
    pub is_down: bool,
    /// The node of each replica that is Ready.
    pub replica_nodes: Vec<String>,
    /// Whether the server's own PDB keeps a replica up.
    pub keeps_a_replica: bool,
    /// Of the last CA in the APIService's bundle to expire. A self-managed certificate expires with it.
    pub expiry: Option<Timestamp>,
    /// `None` if we are not installed, or the caller may not read our Deployment.
    pub flags: Option<Flags>,
}

#[derive(Deserialize)]
struct Deployment {
    spec: Value,
    status: DeploymentStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DeploymentStatus {
    ready_replicas: i32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    args: Vec<String>,
}

impl Kind for Deployment {
    const RESOURCE: Resource = Resource::DEPLOYMENTS;
}

impl Observed {
    pub async fn read(client: &Client, unseen: &mut Unseen) -> Self {
        let mut observed = Self::default();
        let answer = client.get::<ApiService>(None, names::API_SERVICE).await;
        match &answer {
            Ok(Some(found)) => observed.learn_from(found),
            Ok(None) => observed.api_service = Health::Absent,
            Err(_) => {}
        }
        let is_unreadable = unseen.optional("our APIService", answer).is_none();
        // The APIService's condition can be 30 s old, and any user may ask this.
        if matches!(observed.api_service, Health::Healthy | Health::Unknown) {
            match client
                .read::<IgnoredAny>(&Resource::path(names::API_VERSION, None, &[]))
                .await
            {
                Ok(_) => observed.api_service = Health::Healthy,
                Err(error) if error.is(StatusCode::FORBIDDEN) => {}
                Err(error) if error.is(StatusCode::NOT_FOUND) && is_unreadable => {
                    observed.api_service = Health::Absent
                }
                Err(error) => observed.note_failure(&error),
            }
        }
        if let Some(found) = unseen.optional(
            "our webhooks",
            client.get::<MutatingWebhooks>(None, names::APP).await,
        ) {
            if observed.api_service == Health::Absent {
                observed.is_webhook_only = observed.learn_from_fallback(found.as_ref());
            }
            observed.fallback_webhook = health_of(found.as_ref(), names::FALLBACK_WEBHOOK);
            if let Some(found) = unseen.optional(
                "our webhooks",
                client.get::<ValidatingWebhooks>(None, names::APP).await,
            ) {
                observed.eviction_webhook = health_of(found.as_ref(), names::EVICTION_WEBHOOK);
                observed.cordon_webhook = health_of(found.as_ref(), names::CORDON_WEBHOOK);
            }
        }
        if let Some(namespace) = &observed.namespace {
            let ours = Query::within(Some(namespace)).labels(&format!(
                "{}={}",
                names::NAME_LABEL,
                names::APP
            ));
            let pods = client
                .list::<Pod>(&ours, |_| true)
                .await
                .unwrap_or_default();
            let replicas = pods.iter().filter_map(|pod| Replica::of(pod, namespace));
            observed.replica_nodes = replicas.filter_map(|replica| replica.serves_from).collect();
            let own_pdb = client
                .get::<Pdb>(Some(namespace), names::APP)
                .await
                .unwrap_or_default();
            observed.keeps_a_replica = own_pdb.is_some_and(|pdb| pdb.status.desired_healthy > 0);
            let deployment = client.get::<Deployment>(Some(namespace), names::APP).await;
            let deployment = unseen
                .optional("our Deployment's flags", deployment)
                .flatten();
            observed.is_down = deployment
                .as_ref()
                .is_some_and(|deployment| deployment.status.ready_replicas == 0);
            observed.flags = deployment.and_then(|deployment| flags_of(deployment, unseen));
        }
        // Otherwise only the APIService of another install is missing, and that server has stopped all its work.
        if observed.is_webhook_only
            && observed
                .flags
                .take_if(|flags| flags.complete(None).has_api_service)
                .is_some()
        {
            observed.is_webhook_only = false;
        }
        if observed
            .flags
            .as_ref()
            .is_some_and(|flags| flags.complete(None).guard_drains)
            && let Some(found) = unseen.optional(
                "the guard's webhook",
                client.get::<ValidatingWebhooks>(None, names::GUARD).await,
            )
        {
            observed.guard_webhook = health_of(found.as_ref(), names::GUARD_WEBHOOK);
            observed.guard_webhooks = found;
        }
        observed
    }

    pub fn note_failure(&mut self, cause: &impl ToString) {
        self.api_service = Health::Broken;
        self.cause = Some(cause.to_string());
    }

    pub fn is_present(&self) -> bool {
        matches!(self.api_service, Health::Healthy | Health::Broken) || self.is_webhook_only
    }

    fn learn_from(&mut self, found: &ApiService) {
        self.api_service = Health::Healthy;
        if !found.is_available() {
            self.note_failure(
                &found
                    .availability()
                    .map_or("it has no status yet", |condition| &condition.message),
            );
        }
        self.learn_from_endpoint(&found.spec);
    }

    /// Returns whether there is such a webhook.
    fn learn_from_fallback(&mut self, configuration: Option<&MutatingWebhooks>) -> bool {
        let fallback = configuration.and_then(|found| {
            found
                .webhooks
                .iter()
                .find(|webhook| webhook.name == names::FALLBACK_WEBHOOK)
        });
        fallback
            .inspect(|webhook| self.learn_from_endpoint(&webhook.client_config))
            .is_some()
    }

    fn learn_from_endpoint(&mut self, endpoint: &Endpoint) {
        let authorities = pem::certificates(&endpoint.ca_bundle.0).unwrap_or_default();
        self.expiry = authorities
            .iter()
            .filter_map(|ca| pem::expiry(ca).ok())
            .max();
        self.namespace = endpoint
            .service
            .as_ref()
            .map(|service| service.namespace.clone());
    }
}

fn health_of<const IS_MUTATING: bool>(
    configuration: Option<&WebhookConfiguration<IS_MUTATING>>,
    name: &str,
) -> Health {
    match configuration.and_then(|found| found.webhooks.iter().find(|webhook| webhook.name == name))
    {
        Some(webhook) if pem::roots(&webhook.client_config.ca_bundle.0).is_ok() => Health::Healthy,
        Some(_) => Health::Broken,
        None => Health::Absent,
    }
}

fn flags_of(deployment: Deployment, unseen: &mut Unseen) -> Option<Flags> {
    let containers = deployment.spec.pointer("/template/spec/containers")?;
    let containers = Vec::<Container>::deserialize(containers).ok()?;
    let mut containers = containers.into_iter().map(|container| container.args);
    let arguments =
        containers.find(|arguments| arguments.first().is_some_and(|first| first == "serve"))?;
    match arguments::flags_of(&arguments) {
        Ok(flags) => Some(flags),
        Err(mistake) => {
            unseen.notes.push(format!(
                "our Deployment's flags, which may be another release's: {mistake}"
            ));
            None
        }
    }
}

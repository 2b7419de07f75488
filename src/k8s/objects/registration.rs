//! The objects that tell kube-apiserver to call us.

use k8s_openapi::{ByteString, api::admissionregistration::v1::MatchCondition};
use serde::{Deserialize, de::IgnoredAny};

use super::{
    meta::{Condition, Kind, Meta, Object, object},
    resource::Resource,
};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ApiService {
    pub metadata: Meta,
    pub spec: Endpoint,
    status: Status,
}
object!(ApiService, API_SERVICES);

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
}

impl ApiService {
    pub fn availability(&self) -> Option<&Condition> {
        Condition::find(&self.status.conditions, "Available")
    }

    pub fn is_available(&self) -> bool {
        self.availability().is_some_and(Condition::is_true)
    }
}

/// The two kinds differ in nothing that we read.
#[derive(Debug, Default, Deserialize)]
pub struct WebhookConfiguration<const IS_MUTATING: bool> {
    #[serde(default)]
    pub metadata: Meta,
    #[serde(default)]
    pub webhooks: Vec<Webhook>,
}

pub type MutatingWebhooks = WebhookConfiguration<true>;
pub type ValidatingWebhooks = WebhookConfiguration<false>;

impl<const IS_MUTATING: bool> Kind for WebhookConfiguration<IS_MUTATING> {
    const RESOURCE: Resource = if IS_MUTATING {
        Resource::MUTATING_WEBHOOKS
    } else {
        Resource::VALIDATING_WEBHOOKS
    };
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Webhook {
    pub name: String,
    pub client_config: Endpoint,
    /// Without any, it is never called.
    pub rules: Option<Vec<IgnoredAny>>,
    pub match_conditions: Vec<MatchCondition>,
}

impl Object for ValidatingWebhooks {
    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Endpoint {
    pub service: Option<Service>,
    pub ca_bundle: ByteString,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Service {
    pub namespace: String,
}

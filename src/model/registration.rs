//! The two objects that tell kube-apiserver to call us.

use k8s_openapi::ByteString;
use serde::Deserialize;

use super::{Condition, Meta, object};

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
        self.availability().is_some_and(Condition::holds)
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct WebhookConfiguration {
    pub metadata: Meta,
    pub webhooks: Vec<Webhook>,
}
object!(WebhookConfiguration, WEBHOOKS);

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Webhook {
    pub name: String,
    pub client_config: Endpoint,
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

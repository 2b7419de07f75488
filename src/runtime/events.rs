//! Kubernetes Events. They are a courtesy: one that cannot be written is logged and dropped.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde::de::IgnoredAny;
use serde_json::json;
use tracing::{debug, info, warn};

use crate::{
    k8s::{
        client::{Client, with_retries},
        objects::{ObjectRef, Resource},
    },
    names,
};

const LONGEST_MESSAGE: usize = 1000;

#[derive(Debug)]
pub struct Event {
    pub resource: Resource,
    pub about: ObjectRef,
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
}

impl Event {
    pub fn normal(
        resource: Resource,
        about: ObjectRef,
        reason: &'static str,
        message: String,
    ) -> Self {
        Self {
            resource,
            about,
            is_warning: false,
            reason,
            message,
        }
    }

    pub fn warning(
        resource: Resource,
        about: ObjectRef,
        reason: &'static str,
        message: String,
    ) -> Self {
        Self {
            resource,
            about,
            is_warning: true,
            reason,
            message,
        }
    }

    pub async fn publish(self, client: Client) {
        let Self {
            resource,
            about:
                ObjectRef {
                    namespace,
                    name,
                    uid,
                },
            is_warning,
            reason,
            message,
        } = self;
        if is_warning {
            warn!(
                kind = resource.kind,
                namespace,
                name,
                reason,
                detail = message
            );
        } else {
            info!(
                kind = resource.kind,
                namespace,
                name,
                reason,
                detail = message
            );
        }
        let now = Time(Timestamp::now());
        let event = json!({
            "metadata": {"generateName": format!("{}-", names::APP)},
            "involvedObject": {
                "apiVersion": resource.api_version, "kind": resource.kind,
                "namespace": namespace, "name": name, "uid": uid,
            },
            "type": if is_warning { "Warning" } else { "Normal" },
            "reason": reason,
            "message": message.chars().take(LONGEST_MESSAGE).collect::<String>(),
            "source": {"component": names::APP},
            "firstTimestamp": now, "lastTimestamp": now, "count": 1,
        });
        // Kubernetes keeps the Events of nodes there.
        let namespace = if namespace.is_empty() {
            "default"
        } else {
            &namespace
        };
        if let Err(error) =
            with_retries(|| client.create::<IgnoredAny>(Resource::EVENTS, Some(namespace), &event))
                .await
        {
            debug!(%error, "cannot write the Event");
        }
    }
}

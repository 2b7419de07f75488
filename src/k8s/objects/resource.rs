//! The resources that we use, and their URLs.

use k8s_openapi::{
    api::{
        admissionregistration, apps, authentication, authorization, coordination, core, policy,
        scheduling,
    },
    apimachinery::pkg::apis::meta::v1::OwnerReference,
    kube_aggregator::pkg::apis::apiregistration,
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Resource {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
}

impl Resource {
    pub const ACCESS_REVIEWS: Self = Self::of::<authorization::v1::SubjectAccessReview>();
    pub const API_SERVICES: Self = Self::of::<apiregistration::v1::APIService>();
    pub const CONFIG_MAPS: Self = Self::of::<core::v1::ConfigMap>();
    pub const DAEMONSETS: Self = Self::of::<apps::v1::DaemonSet>();
    pub const DEPLOYMENTS: Self = Self::of::<apps::v1::Deployment>();
    pub const EVENTS: Self = Self::of::<core::v1::Event>();
    pub const LEASES: Self = Self::of::<coordination::v1::Lease>();
    pub const MUTATING_WEBHOOKS: Self =
        Self::of::<admissionregistration::v1::MutatingWebhookConfiguration>();
    pub const NAMESPACES: Self = Self::of::<core::v1::Namespace>();
    pub const NODES: Self = Self::of::<core::v1::Node>();
    pub const PDBS: Self = Self::of::<policy::v1::PodDisruptionBudget>();
    pub const PODS: Self = Self::of::<core::v1::Pod>();
    pub const PRIORITY_CLASSES: Self = Self::of::<scheduling::v1::PriorityClass>();
    pub const REPLICA_SETS: Self = Self::of::<apps::v1::ReplicaSet>();
    pub const SECRETS: Self = Self::of::<core::v1::Secret>();
    pub const SELF_ACCESS_REVIEWS: Self = Self::of::<authorization::v1::SelfSubjectAccessReview>();
    pub const SELF_REVIEWS: Self = Self::of::<authentication::v1::SelfSubjectReview>();
    pub const STATEFUL_SETS: Self = Self::of::<apps::v1::StatefulSet>();
    pub const VALIDATING_WEBHOOKS: Self =
        Self::of::<admissionregistration::v1::ValidatingWebhookConfiguration>();

    const fn of<K: k8s_openapi::Resource>() -> Self {
        Self {
            api_version: K::API_VERSION,
            kind: K::KIND,
            plural: K::URL_PATH_SEGMENT,
        }
    }

    /// Whether a stale copy of it could let an eviction through.
    pub fn decides_evictions(self) -> bool {
        [Self::DAEMONSETS, Self::NODES, Self::PDBS, Self::PODS].contains(&self)
    }

    pub fn is_kind_of(self, owner: &OwnerReference) -> bool {
        owner.api_version == self.api_version && owner.kind == self.kind
    }

    pub fn group(self) -> &'static str {
        self.api_version
            .split_once('/')
            .map_or("", |(group, _)| group)
    }

    /// No namespace means all of them, or that the resource has none.
    pub fn collection(self, namespace: Option<&str>) -> String {
        Self::path(self.api_version, namespace, &[self.plural])
    }

    /// kube's own `url_path` does not escape its parts, and ours can come from a request.
    pub fn path(api_version: &str, namespace: Option<&str>, rest: &[&str]) -> String {
        let mut segments = vec![if api_version.contains('/') {
            "apis"
        } else {
            "api"
        }];
        segments.extend(api_version.splitn(2, '/'));
        if let Some(namespace) = namespace {
            segments.extend(["namespaces", namespace]);
        }
        segments.extend(rest);
        segments
            .iter()
            .map(|segment| format!("/{}", utf8_percent_encode(segment, SEGMENT)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text() {
        assert_eq!(
            Resource::path("v1", Some("a/b"), &["pods", "c?d#e"]),
            "/api/v1/namespaces/a%2Fb/pods/c%3Fd%23e"
        );
        assert_eq!(
            Resource::DAEMONSETS.collection(None),
            "/apis/apps/v1/daemonsets"
        );
    }
}

//! Asks kube-apiserver what we may do, so that a missing permission stops us at once and by name.

use std::fmt;

use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};

use super::{ApiError, Client, with_retries};
use crate::k8s::objects::Resource;

#[derive(Clone, Copy)]
pub struct Permission<'a> {
    verbs: &'static [&'static str],
    resource: Resource,
    subresource: Option<&'static str>,
    namespace: Option<&'a str>,
    name: Option<&'a str>,
}

impl<'a> Permission<'a> {
    pub fn to(verbs: &'static [&'static str], resource: Resource) -> Self {
        Self {
            verbs,
            resource,
            subresource: None,
            namespace: None,
            name: None,
        }
    }

    pub fn subresource(self, subresource: &'static str) -> Self {
        Self {
            subresource: Some(subresource),
            ..self
        }
    }

    pub fn within(self, namespace: &'a str) -> Self {
        Self {
            namespace: Some(namespace),
            ..self
        }
    }

    pub fn named(self, name: &'a str) -> Self {
        Self {
            name: Some(name),
            ..self
        }
    }

    async fn is_granted(&self, client: &Client, verb: &str) -> Result<bool, ApiError> {
        let attributes = ResourceAttributes {
            verb: Some(verb.into()),
            group: Some(self.resource.group().into()),
            resource: Some(self.resource.plural.into()),
            subresource: self.subresource.map(Into::into),
            namespace: self.namespace.map(Into::into),
            name: self.name.map(Into::into),
            ..Default::default()
        };
        let spec = SelfSubjectAccessReviewSpec {
            resource_attributes: Some(attributes),
            ..Default::default()
        };
        let question = SelfSubjectAccessReview {
            spec,
            ..Default::default()
        };
        let review: SelfSubjectAccessReview =
            with_retries(|| client.create(Resource::SELF_ACCESS_REVIEWS, None, &question)).await?;
        Ok(review.status.is_some_and(|status| status.allowed))
    }
}

impl fmt::Display for Permission<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", self.resource.plural)?;
        if let Some(name) = self.name.or(self.subresource) {
            write!(out, "/{name}")?;
        }
        if let Some(namespace) = self.namespace {
            write!(out, " in namespace {namespace}")?;
        }
        Ok(())
    }
}

/// Each permission that we lack, in words: "patch pods".
pub async fn missing(
    client: &Client,
    permissions: &[Permission<'_>],
) -> Result<Vec<String>, ApiError> {
    let mut missing = Vec::new();
    for permission in permissions {
        let mut denied = Vec::new();
        for verb in permission.verbs {
            if !permission.is_granted(client, verb).await? {
                denied.push(*verb);
            }
        }
        if !denied.is_empty() {
            missing.push(format!("{} {permission}", denied.join("/")));
        }
    }
    Ok(missing)
}

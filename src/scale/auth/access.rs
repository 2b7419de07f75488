//! Authorization by SubjectAccessReview, with a small cache.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use aws_lc_rs::digest::{SHA256, digest};
use http::StatusCode;
use k8s_openapi::api::authorization::v1::{
    FieldSelectorAttributes, LabelSelectorAttributes, NonResourceAttributes, ResourceAttributes,
    SubjectAccessReview, SubjectAccessReviewSpec,
};
use moka::future::Cache;

use super::User;
use crate::{
    k8s::{
        client::{ApiError, Client, retry_on_429},
        objects::Resource,
    },
    names::{GROUP, VERSION},
    runtime::http::{RequestInfo, StatusError, Target},
};

const CAPACITY: u64 = 8192;
const LIFETIME: Duration = Duration::from_secs(10);
/// A decision that is used after this age is reviewed again in the background, so a steady caller never waits.
const REFRESH_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Authorizer {
    client: Client,
    /// By the digest of the question, which keeps an entry small whatever the caller sends.
    decisions: Cache<Vec<u8>, Arc<Decision>>,
}

struct Decision {
    allowed: bool,
    reason: String,
    given: Instant,
    is_refreshing: AtomicBool,
}

impl Authorizer {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            decisions: Cache::builder()
                .max_capacity(CAPACITY)
                .time_to_live(LIFETIME)
                .build(),
        }
    }

    pub async fn authorize(&self, user: &User, request: &RequestInfo) -> Result<(), StatusError> {
        // kube-apiserver allows this group everything without asking anyone, and probes us as a member.
        if user.is_in("system:masters") {
            return Ok(());
        }
        let question = question(user, request);
        let key = digest(&SHA256, &serde_json::to_vec(&question).map_err(failed)?)
            .as_ref()
            .to_vec();
        let decision = match self.decisions.get(&key).await {
            Some(decision) => decision,
            None => Box::pin(
                self.decisions
                    .try_get_with_by_ref(&key, self.review(&question)),
            )
            .await
            .map_err(failed)?,
        };
        let outcome = if decision.allowed {
            Ok(())
        } else {
            Err(denial(&user.name, request, &decision.reason))
        };
        if decision.given.elapsed() > REFRESH_AFTER
            && !decision.is_refreshing.swap(true, Ordering::Relaxed)
        {
            let this = self.clone();
            tokio::spawn(async move {
                if let Ok(newer) = this.review(&question).await {
                    this.decisions.insert(key, newer).await;
                }
            });
        }
        outcome
    }

    async fn review(&self, question: &SubjectAccessReviewSpec) -> Result<Arc<Decision>, ApiError> {
        let body = SubjectAccessReview {
            spec: question.clone(),
            ..Default::default()
        };
        let review: SubjectAccessReview =
            retry_on_429(|| self.client.create(Resource::ACCESS_REVIEWS, None, &body)).await?;
        let status = review.status.unwrap_or_default();
        let reason = status.reason.unwrap_or_default();
        Ok(Arc::new(Decision {
            allowed: status.allowed,
            reason,
            given: Instant::now(),
            is_refreshing: false.into(),
        }))
    }
}

fn failed(cause: impl std::fmt::Display) -> StatusError {
    StatusError::new(
        StatusCode::INTERNAL_SERVER_ERROR,
        format!("cannot check the caller's rights: {cause}"),
    )
}

fn question(user: &User, request: &RequestInfo) -> Box<SubjectAccessReviewSpec> {
    let stated = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let selector = |name| {
        if request.verb == "list" {
            stated(request.parameter(name))
        } else {
            None
        }
    };
    let mut spec = Box::new(SubjectAccessReviewSpec {
        user: stated(&user.name),
        uid: stated(&user.uid),
        groups: Some(user.groups.clone()),
        extra: Some(user.extra.clone()),
        ..Default::default()
    });
    match &request.target {
        Target::Path(path) => {
            spec.non_resource_attributes = Some(NonResourceAttributes {
                verb: stated(&request.verb),
                path: stated(path),
            });
        }
        Target::Resource {
            namespace,
            resource,
            subresource,
            ..
        } => {
            spec.resource_attributes = Some(ResourceAttributes {
                verb: stated(&request.verb),
                group: stated(GROUP),
                version: stated(VERSION),
                namespace: stated(namespace),
                resource: stated(resource),
                name: stated(name_of(request)),
                subresource: stated(subresource),
                field_selector: selector("fieldSelector").map(|raw| FieldSelectorAttributes {
                    raw_selector: Some(raw),
                    requirements: None,
                }),
                label_selector: selector("labelSelector").map(|raw| LabelSelectorAttributes {
                    raw_selector: Some(raw),
                    requirements: None,
                }),
            });
        }
    }
    spec
}

fn name_of(request: &RequestInfo) -> &str {
    match &request.target {
        Target::Resource { name, .. } if !name.is_empty() => name,
        _ => request.selected("metadata.name"),
    }
}

/// In kube-apiserver's wording, which scripts match on.
fn denial(user: &str, request: &RequestInfo, reason: &str) -> StatusError {
    let unless_empty =
        |part: &str, text: String| if part.is_empty() { String::new() } else { text };
    let reason = unless_empty(reason, format!(": {reason}"));
    let verb = &request.verb;
    match &request.target {
        Target::Path(path) => StatusError::new(
            StatusCode::FORBIDDEN,
            format!("forbidden: User {user:?} cannot {verb} path {path:?}{reason}"),
        ),
        Target::Resource {
            namespace,
            resource,
            subresource,
            ..
        } => {
            let name = name_of(request);
            let subject = format!(
                "{resource}.{GROUP}{}",
                unless_empty(name, format!(" {name:?}"))
            );
            let full = format!(
                "{resource}{}",
                unless_empty(subresource, format!("/{subresource}"))
            );
            let scope = match namespace.as_str() {
                "" => "at the cluster scope".into(),
                _ => format!("in the namespace {namespace:?}"),
            };
            let cause = format!(
                "User {user:?} cannot {verb} resource {full:?} in API group {GROUP:?} {scope}"
            );
            StatusError::new(
                StatusCode::FORBIDDEN,
                format!("{subject} is forbidden: {cause}{reason}"),
            )
            .about(resource, name)
        }
    }
}

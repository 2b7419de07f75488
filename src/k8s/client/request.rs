//! Requests to kube-apiserver. Each has a time limit, and none is retried behind the caller's back.

use std::time::Duration;

use http::{HeaderValue, StatusCode, header};
use http_body_util::BodyExt;
use kube::{
    client::Body,
    core::{
        Request,
        params::{DeleteParams, GetParams, Patch, PatchParams, PostParams, Preconditions},
    },
};
use serde::{Serialize, de::DeserializeOwned, de::IgnoredAny};
use serde_json::{Value, json};

use super::error::ApiError;
use crate::{
    k8s::objects::{Kind, ObjectRef, Resource},
    names,
};

const TIMEOUT: Duration = Duration::from_secs(10);

/// What kube's request builders return.
pub(super) type Built = Result<http::Request<Vec<u8>>, kube::core::request::Error>;

/// How a write that depends on an earlier read has ended.
#[derive(Debug, PartialEq)]
pub enum Rewrite {
    Done,
    /// The object is gone, or is no longer the one that the decision was made from.
    Outdated,
}

#[derive(Clone)]
pub struct Client {
    pub(super) transport: kube::Client,
    /// Replaces our own time limits.
    pub(super) timeout: Option<Duration>,
    pub(super) is_dry_run: bool,
}

impl Client {
    pub fn new(transport: kube::Client, timeout: Option<Duration>) -> Self {
        Self {
            transport,
            timeout,
            is_dry_run: false,
        }
    }

    /// The namespace of the kubeconfig's context, or of our pod.
    pub fn default_namespace(&self) -> &str {
        self.transport.default_namespace()
    }

    /// A client whose writes pass admission, and are not stored.
    pub fn dry_run(&self) -> Self {
        Self {
            is_dry_run: true,
            ..self.clone()
        }
    }

    pub async fn read<T: DeserializeOwned>(&self, path: &str) -> Result<T, ApiError> {
        self.exchange(Ok(http::Request::get(path)
            .body(Vec::new())
            .map_err(ApiError::other)?))
            .await
    }

    /// A consistent read. `None` only when kube-apiserver says that this very object does not exist.
    pub async fn get<T: Kind>(
        &self,
        namespace: Option<&str>,
        name: &str,
    ) -> Result<Option<T>, ApiError> {
        let build = if T::METADATA_ONLY {
            Request::get_metadata
        } else {
            Request::get
        };
        match self
            .exchange(build(
                &requests(T::RESOURCE, namespace),
                name,
                &GetParams::default(),
            ))
            .await
        {
            Err(error) if error.denies_existence_of(T::RESOURCE.plural, name) => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// Reads an object, making an empty one first if there is none.
    ///
    /// An apply names the object in its URL, so unlike a POST it can be granted by `resourceNames`.
    pub async fn get_or_create<T: Kind>(&self, namespace: &str, name: &str) -> Result<T, ApiError> {
        if let Some(found) = self.get(Some(namespace), name).await? {
            return Ok(found);
        }
        let empty = json!({"apiVersion": T::RESOURCE.api_version, "kind": T::RESOURCE.kind, "metadata": {"name": name}});
        match self
            .patch(Some(namespace), name, &Patch::Apply(empty))
            .await
        {
            // Another replica made it first.
            Err(error) if error.is(StatusCode::CONFLICT) => {
                self.get(Some(namespace), name).await?.ok_or(error)
            }
            outcome => outcome,
        }
    }

    pub async fn create<T: DeserializeOwned>(
        &self,
        resource: Resource,
        namespace: Option<&str>,
        object: &impl Serialize,
    ) -> Result<T, ApiError> {
        let params = PostParams {
            dry_run: self.is_dry_run,
            field_manager: Some(names::APP.into()),
        };
        let body = serde_json::to_vec(object).map_err(ApiError::other)?;
        self.exchange(requests(resource, namespace).create(&params, body))
            .await
    }

    pub async fn create_subresource<T: DeserializeOwned>(
        &self,
        resource: Resource,
        namespace: &str,
        name: &str,
        subresource: &str,
        object: &Value,
    ) -> Result<T, ApiError> {
        let params = PostParams {
            dry_run: self.is_dry_run,
            field_manager: None,
        };
        self.exchange(requests(resource, Some(namespace)).create_subresource(
            subresource,
            name,
            &params,
            object.to_string().into(),
        ))
        .await
    }

    pub async fn patch<T: Kind>(
        &self,
        namespace: Option<&str>,
        name: &str,
        patch: &Patch<Value>,
    ) -> Result<T, ApiError> {
        let params = PatchParams {
            dry_run: self.is_dry_run,
            ..PatchParams::apply(names::APP)
        };
        let build = if T::METADATA_ONLY {
            Request::patch_metadata
        } else {
            Request::patch
        };
        self.exchange(build(
            &requests(T::RESOURCE, namespace),
            name,
            &params,
            patch,
        ))
        .await
    }

    pub async fn patch_status<T: Kind>(
        &self,
        namespace: &str,
        name: &str,
        patch: &Patch<Value>,
    ) -> Result<T, ApiError> {
        let params = PatchParams {
            dry_run: self.is_dry_run,
            ..PatchParams::apply(names::APP)
        };
        let requests = requests(T::RESOURCE, Some(namespace));
        self.exchange(requests.patch_subresource("status", name, &params, patch))
            .await
    }

    /// Spares a later object of the same name. One that is gone already is no error.
    pub async fn delete_exactly(
        &self,
        resource: Resource,
        object: &ObjectRef,
    ) -> Result<(), ApiError> {
        let params = DeleteParams::default().preconditions(Preconditions {
            uid: Some(object.uid.clone()),
            resource_version: None,
        });
        let request = requests(resource, Some(&object.namespace)).delete(&object.name, &params);
        match self.exchange::<IgnoredAny>(request).await {
            Err(error) if !error.is(StatusCode::CONFLICT) && !error.is(StatusCode::NOT_FOUND) => {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// An object that is gone already is no error.
    pub async fn delete(
        &self,
        resource: Resource,
        namespace: Option<&str>,
        name: &str,
    ) -> Result<(), ApiError> {
        let params = DeleteParams {
            dry_run: self.is_dry_run,
            ..DeleteParams::default()
        };
        match self
            .exchange::<IgnoredAny>(requests(resource, namespace).delete(name, &params))
            .await
        {
            Err(error) if !error.denies_existence_of(resource.plural, name) => Err(error),
            _ => Ok(()),
        }
    }

    pub(super) async fn exchange<T: DeserializeOwned>(
        &self,
        request: Built,
    ) -> Result<T, ApiError> {
        self.within(TIMEOUT, async {
            parse(&bytes_of(self.send(request).await?).await?)
        })
        .await
    }

    pub(super) async fn within<T>(
        &self,
        usual: Duration,
        work: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        let limit = self.timeout.unwrap_or(usual);
        let late = |_| {
            ApiError::without_answer(&format!(
                "no answer within {}",
                humantime::format_duration(limit)
            ))
        };
        tokio::time::timeout(limit, work).await.map_err(late)?
    }

    pub(super) async fn send(&self, request: Built) -> Result<Body, ApiError> {
        let mut request = request.map_err(ApiError::other)?;
        let agent =
            HeaderValue::from_static(concat!("daemonset-scale/", env!("CARGO_PKG_VERSION")));
        request.headers_mut().insert(header::USER_AGENT, agent);
        let response = self
            .transport
            .send(request.map(Body::from))
            .await
            .map_err(ApiError::of_transport)?;
        let (head, body) = response.into_parts();
        if head.status.is_success() {
            Ok(body)
        } else {
            Err(ApiError::refused(&head, &bytes_of(body).await?))
        }
    }
}

/// Repeats a request a few times unless it is refused, so that one failed call decides nothing.
pub async fn with_retries<T, Answer: Future<Output = Result<T, ApiError>>>(
    mut request: impl FnMut() -> Answer,
) -> Result<T, ApiError> {
    let mut tries = 0;
    loop {
        match request().await {
            Err(error) => error.wait_unless_refused(&mut tries).await?,
            answer => return answer,
        }
    }
}

/// Repeats a request only while kube-apiserver asks for patience with a 429.
pub async fn retry_on_429<T, Answer: Future<Output = Result<T, ApiError>>>(
    mut request: impl FnMut() -> Answer,
) -> Result<T, ApiError> {
    let mut tries = 0;
    loop {
        match request().await {
            Err(error) => error.wait_if_throttled(&mut tries).await?,
            answer => return answer,
        }
    }
}

pub(super) fn requests(resource: Resource, namespace: Option<&str>) -> Request {
    Request::new(resource.collection(namespace))
}

pub(super) async fn bytes_of(body: Body) -> Result<bytes::Bytes, ApiError> {
    Ok(body.collect().await.map_err(ApiError::other)?.to_bytes())
}

/// The error gives the place but not serde's message, which can quote a Secret's content.
pub(super) fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, ApiError> {
    serde_json::from_slice(json).map_err(|error| {
        ApiError::without_answer(&format!(
            "the answer is not the expected JSON (column {})",
            error.column()
        ))
    })
}

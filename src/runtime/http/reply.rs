//! Responses, and errors in the form of a Kubernetes `Status`.

use std::fmt;

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::Full;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Status, StatusDetails};
use serde::Serialize;

use crate::{k8s::client::ApiError, names};

pub const JSON: &str = "application/json";

pub type Reply = Response<Full<Bytes>>;

pub fn reply(code: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(body.into()));
    *reply.status_mut() = code;
    reply
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}

pub fn json_reply(body: &impl Serialize) -> Reply {
    match serde_json::to_vec(body) {
        Ok(body) => reply(StatusCode::OK, JSON, body),
        Err(error) => reply(
            StatusCode::INTERNAL_SERVER_ERROR,
            "text/plain",
            error.to_string(),
        ),
    }
}

#[derive(Clone, Debug)]
pub struct StatusError(Box<Status>);

impl StatusError {
    pub fn new(code: StatusCode, message: impl Into<String>) -> Self {
        let reason = match code {
            StatusCode::BAD_REQUEST => "BadRequest",
            StatusCode::UNAUTHORIZED => "Unauthorized",
            StatusCode::FORBIDDEN => "Forbidden",
            StatusCode::NOT_FOUND => "NotFound",
            StatusCode::METHOD_NOT_ALLOWED => "MethodNotAllowed",
            StatusCode::NOT_ACCEPTABLE => "NotAcceptable",
            StatusCode::REQUEST_TIMEOUT | StatusCode::GATEWAY_TIMEOUT => "Timeout",
            StatusCode::PAYLOAD_TOO_LARGE => "RequestEntityTooLarge",
            StatusCode::UNPROCESSABLE_ENTITY => "Invalid",
            StatusCode::TOO_MANY_REQUESTS => "TooManyRequests",
            StatusCode::SERVICE_UNAVAILABLE => "ServiceUnavailable",
            _ => "InternalError",
        };
        Self(Box::new(Status {
            status: Some("Failure".into()),
            code: Some(code.as_u16().into()),
            reason: Some(reason.into()),
            message: Some(message.into()),
            ..Default::default()
        }))
    }

    pub fn not_found(name: &str) -> Self {
        Self::new(
            StatusCode::NOT_FOUND,
            format!("{}.{} {name:?} not found", names::RESOURCE, names::GROUP),
        )
        .about(names::RESOURCE, name)
    }

    pub fn no_such_path() -> Self {
        Self::new(
            StatusCode::NOT_FOUND,
            "the server could not find the requested resource",
        )
        .with(StatusDetails::default())
    }

    pub fn too_many_requests() -> Self {
        let details = StatusDetails {
            retry_after_seconds: Some(1),
            ..Default::default()
        };
        Self::new(
            StatusCode::TOO_MANY_REQUESTS,
            "too many requests are in progress; try again shortly",
        )
        .with(details)
    }

    /// kube-apiserver's own words, where the caller's parameters are the cause.
    pub fn passed_on(error: &ApiError) -> Option<Self> {
        let codes = [
            StatusCode::BAD_REQUEST,
            StatusCode::GONE,
            StatusCode::UNPROCESSABLE_ENTITY,
        ];
        if codes.into_iter().any(|code| error.is(code)) {
            error.status.clone().map(Self)
        } else {
            None
        }
    }

    /// client-go repeats a request up to ten times when it is told to wait. And the message becomes the PDB's, where
    /// only our name makes the failure reach the fallback.
    pub fn for_the_controller(mut self) -> Self {
        if self.code().is_server_error() || self.code() == StatusCode::TOO_MANY_REQUESTS {
            self.0.message = Some(format!("{}: {self}", names::GROUP));
        }
        if let Some(details) = &mut self.0.details {
            details.retry_after_seconds = None;
        }
        self
    }

    pub fn about(self, resource: &str, name: &str) -> Self {
        self.with(StatusDetails {
            group: Some(names::GROUP.into()),
            kind: Some(resource.into()),
            name: Some(name.to_owned()).filter(|name| !name.is_empty()),
            ..Default::default()
        })
    }

    fn with(mut self, details: StatusDetails) -> Self {
        self.0.details = Some(details);
        self
    }

    pub fn code(&self) -> StatusCode {
        let code = self
            .0
            .code
            .and_then(|code| StatusCode::from_u16(code.try_into().ok()?).ok());
        code.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    pub fn into_reply(self) -> Reply {
        let mut reply = json_reply(&self.0);
        *reply.status_mut() = self.code();
        if let Some(seconds) = self
            .0
            .details
            .and_then(|details| details.retry_after_seconds)
        {
            reply
                .headers_mut()
                .insert(header::RETRY_AFTER, seconds.into());
        }
        reply
    }
}

impl fmt::Display for StatusError {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.0.message.as_deref().unwrap_or_default())
    }
}

impl std::error::Error for StatusError {}

//! What our admission webhooks have in common: decoding, the deadline, and the response.
//!
//! kube-apiserver shows no credentials, so anyone can call.

use std::time::Duration;

use http::{Method, StatusCode};
use kube::core::{
    DynamicObject,
    admission::{AdmissionResponse, AdmissionReview, META_API_VERSION_V1},
};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};
use tracing::debug;

use super::http::{Reply, StatusError, json_reply, limits};
use crate::k8s::patches::Operation;

pub trait Webhook {
    /// The parts of the AdmissionRequest that it reads.
    type Request: DeserializeOwned;

    const TIME_LIMIT: Duration;
    /// Whether a request keeps its share of the allowance for bodies while it waits.
    const IS_BULKY: bool = true;

    async fn review(&self, request: Self::Request, deadline: Instant) -> Response;

    /// For a request that it cannot decode, or decide in time.
    fn in_doubt(&self, _cause: &str) -> Response {
        Response::Admit
    }
}

pub enum Response {
    Admit,
    /// Admits it with these JSON patch operations.
    Patch(Vec<Operation>),
    Refuse(String),
    /// Refuses it with a 429, as a PDB does.
    TryLater(String),
}

pub struct Admission {
    /// Apart from the API's, so that strangers cannot use those up.
    slots: Semaphore,
    bodies: limits::BodyReader,
}

#[derive(Deserialize)]
struct Envelope<Request> {
    request: Request,
}

#[derive(Deserialize)]
struct Identity {
    uid: String,
}

impl Admission {
    pub fn new() -> Self {
        Self {
            slots: Semaphore::new(limits::REQUESTS),
            bodies: limits::BodyReader::default(),
        }
    }

    pub async fn answer<W: Webhook>(
        &self,
        webhook: &W,
        call: http::Request<impl limits::RequestBody>,
    ) -> Result<Reply, StatusError> {
        if call.method() != Method::POST {
            return Err(StatusError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "this path takes an AdmissionReview by POST",
            ));
        }
        let _slot = self
            .slots
            .try_acquire()
            .map_err(|_| StatusError::too_many_requests())?;
        let body = self.bodies.read(call.into_body()).await?;
        let uid = uid_of(&body.bytes)?;
        let Some(request) = decode(&body.bytes) else {
            return encode(uid, webhook.in_doubt("it cannot decode the request"));
        };
        if !W::IS_BULKY {
            drop(body);
        }

        let deadline = Instant::now() + W::TIME_LIMIT;
        match timeout_at(deadline, webhook.review(request, deadline)).await {
            Ok(response) => encode(uid, response),
            Err(_) => encode(uid, webhook.in_doubt("it ran out of time")),
        }
    }
}

fn uid_of(body: &[u8]) -> Result<String, StatusError> {
    let not_a_review = |error| {
        StatusError::new(
            StatusCode::BAD_REQUEST,
            format!("not an AdmissionReview: {error}"),
        )
    };
    Ok(serde_json::from_slice::<Envelope<Identity>>(body)
        .map_err(not_a_review)?
        .request
        .uid)
}

fn decode<Request: DeserializeOwned>(body: &[u8]) -> Option<Request> {
    match serde_json::from_slice::<Envelope<Request>>(body) {
        Ok(envelope) => Some(envelope.request),
        Err(error) => {
            // serde's message can quote the object.
            debug!(column = error.column(), "cannot decode a review");
            None
        }
    }
}

fn encode(uid: String, response: Response) -> Result<Reply, StatusError> {
    // kube's other constructor takes its own request type, which holds whole objects.
    let mut encoded = AdmissionResponse::invalid("");
    encoded.types.api_version = META_API_VERSION_V1.into();
    encoded.uid = uid;
    encoded.result = Default::default();
    encoded.allowed = true;
    match response {
        Response::Admit => {}
        Response::Patch(operations) if operations.is_empty() => {}
        Response::Patch(operations) => {
            encoded = encoded
                .with_patch(json_patch::Patch(operations))
                .map_err(|error| {
                    StatusError::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
                })?;
        }
        Response::Refuse(message) => {
            encoded = encoded.deny(message);
            encoded.result.code = StatusCode::FORBIDDEN.as_u16();
        }
        Response::TryLater(message) => {
            encoded = encoded.deny(message);
            encoded.result.code = StatusCode::TOO_MANY_REQUESTS.as_u16();
            encoded.result.reason = "TooManyRequests".into();
        }
    }
    let review: AdmissionReview<DynamicObject> = encoded.into_review();
    Ok(json_reply(&review))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::tests::jumbles;

    #[test]
    fn any_body_is_a_review_or_a_400() {
        let pieces = [
            r#"{"request":{"uid":"u""#,
            r#","object":"#,
            r#"{"metadata":"#,
            "{}",
            "}",
            "}}",
            "[",
            "null",
        ];
        let mut reviews = 0;
        for body in jumbles(&pieces) {
            match uid_of(body.as_bytes()) {
                Ok(_) => reviews += 1,
                Err(error) => assert_eq!(error.code(), 400),
            }
        }
        assert!(reviews > 0);
    }

    #[test]
    fn deep_nesting_does_not_overflow_the_stack() {
        let body = format!(
            r#"{{"request":{{"uid":"u","object":{{"other":{}"#,
            "[".repeat(500_000)
        );
        assert_eq!(uid_of(body.as_bytes()).unwrap_err().code(), 400);
        assert!(decode::<serde_json::Value>(body.as_bytes()).is_none());
    }
}

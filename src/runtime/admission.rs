//! Our admission webhooks. Decoding, the deadline and dry runs are handled here, and each webhook has a file.
//!
//! kube-apiserver shows no credentials, so anyone can call. A webhook that runs out of time admits the write as it
//! is, unless its file says otherwise.

use std::time::Duration;

use http::{Method, StatusCode};
use hyper::body::Incoming;
use k8s_openapi::ByteString;
use kube::core::{Object, admission::AdmissionRequest};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::{
    sync::{Mutex, Semaphore},
    time::{Instant, timeout_at},
};
use tracing::debug;

use super::http::{Reply, StatusError, json_reply, limits};
use crate::{
    cache::State,
    k8s::{
        client::{Client, pace::Pace},
        patches::Operation,
    },
    link::cordon::Unlinker,
    timings,
};

/// An object under review, with a slim spec and status.
pub type Review<Spec, Status = kube::core::NotUsed> = AdmissionRequest<Object<Spec, Status>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Webhook {
    Eviction,
    Fallback,
    Cordon,
    Owners,
    Guard,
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
    pub client: Client,
    pub state: State,
    /// Apart from the API's, so that strangers cannot use those up.
    pub slots: Semaphore,
    pub bodies: limits::BodyReader,
    pub unlinker: Unlinker,
    /// Of the requests to kube-apiserver that each webhook causes.
    pub eviction_pace: Pace,
    pub fallback_pace: Pace,
    pub guard_pace: Pace,
    pub patience: crate::fallback::patience::Patience,
    /// Two reservations at once would only conflict.
    pub reserving: Mutex<()>,
}

#[derive(Deserialize)]
struct Envelope<Request> {
    request: Request,
}

#[derive(Deserialize)]
struct Identity {
    uid: String,
}

impl Webhook {
    pub fn at(path: &str) -> Option<Self> {
        match path {
            "/eviction" => Some(Self::Eviction),
            "/fallback" => Some(Self::Fallback),
            "/cordon" => Some(Self::Cordon),
            "/owners" => Some(Self::Owners),
            "/guard" => Some(Self::Guard),
            _ => None,
        }
    }

    /// For metrics.
    pub fn route(self) -> &'static str {
        match self {
            Self::Eviction => "eviction",
            Self::Fallback => "fallback",
            Self::Cordon => "cordon",
            Self::Owners => "owners",
            Self::Guard => "guard",
        }
    }

    fn time_limit(self) -> Duration {
        match self {
            Self::Eviction => timings::EVICTION_DEADLINE,
            Self::Fallback => timings::FALLBACK_DEADLINE,
            Self::Cordon => timings::CORDON_DEADLINE,
            Self::Owners => timings::OWNERS_DEADLINE,
            Self::Guard => timings::GUARD_DEADLINE,
        }
    }
}

impl Admission {
    pub fn new(client: Client, state: State) -> Self {
        crate::eviction::webhook::register_metrics();
        crate::fallback::webhook::register_metrics();
        crate::guard::webhook::register_metrics();
        Self {
            unlinker: Unlinker::new(client.clone()),
            client,
            state,
            slots: Semaphore::new(limits::REQUESTS),
            bodies: limits::BodyReader::default(),
            eviction_pace: Pace::after_burst_of(200),
            fallback_pace: Pace::after_burst_of(200),
            patience: crate::fallback::patience::Patience::default(),
            guard_pace: Pace::after_burst_of(500),
            reserving: Mutex::default(),
        }
    }

    pub async fn answer(&self, webhook: Webhook, request: http::Request<Incoming>) -> Result<Reply, StatusError> {
        if request.method() != Method::POST {
            return Err(StatusError::new(StatusCode::METHOD_NOT_ALLOWED, "this path takes an AdmissionReview by POST"));
        }
        let _slot = self.slots.try_acquire().map_err(|_| StatusError::too_many_requests())?;
        let body = self.bodies.read(request.into_body()).await?;
        let uid = uid_of(&body.bytes)?;
        let response = self.review(webhook, body).await;
        Ok(json_reply(&encode(&uid, response.unwrap_or(Response::Admit))))
    }

    /// `None` if the review is not what this webhook is registered for.
    async fn review(&self, webhook: Webhook, body: limits::Body<'_>) -> Option<Response> {
        let deadline = Instant::now() + webhook.time_limit();
        match webhook {
            Webhook::Eviction => Some(self.check_eviction(decode(&body.bytes), deadline).await),
            Webhook::Fallback => timeout_at(deadline, self.complete(decode(&body.bytes)?)).await.ok(),
            Webhook::Owners => Some(self.guard_owners(decode(&body.bytes)?, deadline).await),
            Webhook::Guard => Some(self.guard(decode(&body.bytes), deadline).await),
            Webhook::Cordon => {
                let node = crate::link::cordon_webhook::node_of(decode(&body.bytes)?)?;
                // Many cordons can wait at once, and must not use up the allowance for bodies.
                drop(body);
                Some(self.cordon(&node, deadline).await)
            }
        }
    }
}

fn uid_of(body: &[u8]) -> Result<String, StatusError> {
    let not_a_review = |error| StatusError::new(StatusCode::BAD_REQUEST, format!("not an AdmissionReview: {error}"));
    Ok(serde_json::from_slice::<Envelope<Identity>>(body).map_err(not_a_review)?.request.uid)
}

fn decode<Request: DeserializeOwned>(body: &[u8]) -> Option<Request> {
    let envelope = serde_json::from_slice::<Envelope<Request>>(body);
    // serde's message can quote the object.
    envelope.inspect_err(|error| debug!(column = error.column(), "cannot decode a review")).ok().map(|it| it.request)
}

/// kube's `AdmissionResponse` writes a patch as an array of numbers, and ours is released as base64.
fn encode(uid: &str, response: Response) -> Value {
    let response = match response {
        Response::Admit => json!({"uid": uid, "allowed": true}),
        Response::Patch(operations) if operations.is_empty() => json!({"uid": uid, "allowed": true}),
        Response::Patch(operations) => {
            let patch = ByteString(json!(operations).to_string().into());
            json!({"uid": uid, "allowed": true, "patchType": "JSONPatch", "patch": patch})
        }
        Response::Refuse(message) => json!({"uid": uid, "allowed": false, "status": {"code": 403, "message": message}}),
        Response::TryLater(message) => {
            json!({"uid": uid, "allowed": false, "status": {"code": 429, "reason": "TooManyRequests", "message": message}})
        }
    };
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{k8s::objects::PodSpec, text::tests::jumbles};

    #[test]
    fn any_body_is_a_review_or_a_400() {
        let pieces = [r#"{"request":{"uid":"u""#, r#","object":"#, r#"{"metadata":"#, "{}", "}", "}}", "[", "null"];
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
        let body = format!(r#"{{"request":{{"uid":"u","object":{{"other":{}"#, "[".repeat(500_000));
        assert_eq!(uid_of(body.as_bytes()).unwrap_err().code(), 400);
        assert!(decode::<Review<PodSpec>>(body.as_bytes()).is_none());
    }
}

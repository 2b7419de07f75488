//! A mutating webhook that changes each new guard pod, as a platform's does.

use std::sync::{Arc, Mutex};

use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use k8s_openapi::ByteString;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use crate::{Cluster, eventually, guard::PODS, objects::merged, tap};

pub struct Injector {
    /// `None` until its first call.
    patch: Arc<Mutex<Option<Value>>>,
    task: JoinHandle<()>,
}

impl Injector {
    /// It changes nothing at first. The cluster must be the scenario's own.
    pub fn start(cluster: &Cluster) -> Self {
        let (host, patch) = (
            cluster.admin.address.ip(),
            Arc::<Mutex<Option<Value>>>::default(),
        );
        let shared = patch.clone();
        let answer = move |request: Request<Incoming>| {
            let patch = shared.lock().unwrap().get_or_insert(json!([])).to_string();
            async move {
                let mut review: Value =
                    serde_json::from_slice(&request.into_body().collect().await?.to_bytes())?;
                let uid = review["request"].take()["uid"].take();
                review["response"] = json!({"uid": uid, "allowed": true, "patchType": "JSONPatch", "patch": ByteString(patch.into())});
                Ok(Response::builder()
                    .header("content-type", "application/json")
                    .body(tap::whole(review.to_string()))?)
            }
        };
        let task = tap::serve(
            (host, 9443).into(),
            &cluster.ca.server(&[&host.to_string()]),
            answer,
        );

        let labels = json!({"app.kubernetes.io/name": "daemonset-scale-guard"});
        let webhook = json!({
            "name": "injector.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "clientConfig": {"url": format!("https://{host}:9443"), "caBundle": ByteString(cluster.ca.pem().into())},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
            "objectSelector": {"matchLabels": labels},
        });
        cluster.admin.create(
            "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations",
            &json!({"metadata": {"name": "injector"}, "webhooks": [webhook]}),
        );
        let probe = merged(
            crate::objects::template("probe"),
            json!({"metadata": {"name": "probe", "labels": labels}}),
        );
        eventually("a call of the injector", true, || {
            cluster
                .admin
                .call("POST", &format!("{PODS}?dryRun=All"), &probe);
            patch.lock().unwrap().is_some()
        });
        Self { patch, task }
    }

    /// From now on, it answers with this JSON patch.
    pub fn apply(&self, patch: Value) {
        *self.patch.lock().unwrap() = Some(patch);
    }
}

impl Drop for Injector {
    fn drop(&mut self) {
        self.task.abort();
    }
}

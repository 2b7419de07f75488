//! The server's two processes, and the calls that kube-apiserver makes to their webhooks.

use std::{future::pending, sync::Arc, time::Duration};

use bytes::Bytes;
use daemonset_scale::{Flags, Mode, Replica};
use http_body_util::{BodyExt, Full};
use judge::json::Json;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{
    api_server,
    dice::{any, millis, roll, seconds},
    etcd::Kind,
    scenario::Install,
    world::{OURS, World},
};

pub enum Verdict {
    /// With the JSON patch of a mutating webhook.
    Admitted(json_patch::Patch),
    Refused(String),
    Unanswered,
}

/// Starts the replica again whenever it is killed.
pub async fn keep_running(world: World, index: usize) {
    let (scenario, kill) =
        world.with(|state| (state.scenario.clone(), state.replicas[index].kill.clone()));
    let name = format!("{OURS}-{index}");
    let flags = Flags {
        link: (scenario.install == Install::HandsOff).then_some(Mode::Off),
        api_service: Some(scenario.install != Install::WebhookOnly),
        ..Flags::default()
    };
    let pod = json!({
        "metadata": {"name": name, "namespace": OURS, "labels": {"app.kubernetes.io/name": OURS}},
        "spec": {"nodeName": format!("system-{index}")},
        "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
    });
    world.lock().create(Kind::Pod, pod);
    loop {
        // No two clocks agree to the nanosecond.
        let now = world.lock().time_of_day(scenario.replica_skew[index])
            + Duration::from_nanos(roll(|dice| dice.u64(..1_000_000)));
        let (replica, mut tasks) =
            Replica::over(api_server::client(&world, index), &flags, &name, now);
        let replica = Arc::new(replica);
        let life = async {
            replica.until_synced().await;
            world.lock().replicas[index].serving = Some(replica.clone());
            let set_ready = |is_ready: bool| {
                world.with(|state| {
                    state.note(format_args!(
                        "replica {index} {} the Service",
                        if is_ready { "is back in" } else { "leaves" }
                    ));
                    state.replicas[index].serving = is_ready.then(|| replica.clone());
                })
            };
            futures::future::join(replica.lead(pending()), replica.keep_readiness(set_ready)).await;
        };
        tokio::select! {
            biased;
            () = kill.notified() => {}
            death = tasks.failure() => panic!("{death}"),
            () = life => {}
        }
        drop(tasks);
        world.with(|state| {
            state.note(format_args!("replica {index} has crashed"));
            state.replicas[index].serving = None;
            state.replicas[index].starts += 1;
        });
        sleep(seconds(1..25)).await;
    }
}

impl World {
    /// Calls one replica of the Service.
    pub async fn call_webhook(&self, webhook: &str, mut request: Value) -> Verdict {
        let chosen = self.with(|state| {
            let in_service = state
                .replicas
                .iter()
                .filter_map(|process| Some((process.serving.clone()?, process.kill.clone())));
            any(Vec::from_iter(in_service))
        });
        let Some((replica, kill)) = chosen else {
            return Verdict::Unanswered;
        };
        request["uid"] = "review".into();
        let body = Full::new(Bytes::from(json!({"request": request}).to_string()));
        let call = async {
            sleep(millis(1..4)).await;
            let call = http::Request::post("/").body(body).expect("a request");
            let reply = replica.review(webhook, call).await.ok()?;
            serde_json::from_slice::<Value>(&reply.into_body().collect().await.ok()?.to_bytes())
                .ok()
        };
        let review = tokio::select! {
            biased;
            () = kill.notified() => None,
            review = timeout(Duration::from_secs(10), call) => review.ok().flatten(),
        };
        let Some(review) =
            review.filter(|_| self.with(|state| state.is_up() && !state.loses_this()))
        else {
            return Verdict::Unanswered;
        };
        let response = &review["response"];
        if response["allowed"] != true {
            return Verdict::Refused(response["status"]["message"].text().into());
        }
        let patch = match &response["patch"] {
            Value::Null => return Verdict::Admitted(json_patch::Patch::default()),
            Value::String(_) => {
                serde_json::from_value::<k8s_openapi::ByteString>(response["patch"].clone())
                    .expect("base64")
                    .0
            }
            bytes => serde_json::from_value(bytes.clone()).expect("bytes"),
        };
        Verdict::Admitted(serde_json::from_slice(&patch).expect("a JSON patch"))
    }
}

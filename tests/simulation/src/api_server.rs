//! kube-apiserver as a replica sees it: requests, and the faults on the way.

use std::{collections::BTreeMap, convert::Infallible, io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Method, Request, Response, header, request::Parts};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Frame;
use judge::json::Json;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    dice::millis,
    etcd::Kind,
    watch::{Filter, Watch},
    world::{APPS, State, UNLISTED, World},
};

type Answer = Response<UnsyncBoxBody<Bytes, io::Error>>;

/// What a request is about.
struct Target<'a> {
    namespace: Option<&'a str>,
    resource: &'a str,
    name: Option<&'a str>,
    subresource: Option<&'a str>,
    query: BTreeMap<String, String>,
}

pub fn client(world: &World, replica: usize) -> kube::Client {
    let (world, start) = (world.clone(), world.lock().replicas[replica].starts);
    let service = tower::service_fn(move |request| serve(world.clone(), replica, start, request));
    kube::Client::new(service, "default")
}

async fn serve(
    world: World,
    replica: usize,
    start: u32,
    request: Request<kube::client::Body>,
) -> io::Result<Answer> {
    let (head, body) = request.into_parts();
    let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
    let target = Target::of(&head);
    sleep(millis(1..4)).await;
    let (is_connected, has_etcd) = world.with(|state| {
        let process = &state.replicas[replica];
        (
            state.is_up() && process.starts == start,
            state.now() >= process.without_etcd_until,
        )
    });
    if !is_connected {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    if head.uri.path() == "/readyz" {
        return Ok(plain(if has_etcd { 200 } else { 500 }, &Value::Null));
    }
    let kind = Kind::of_resource(target.resource);
    if let Some(kind) = kind.filter(|_| target.query.contains_key("watch")) {
        let watch = Watch::new(&world, replica, kind, target.filter(), &target.query);
        let frames = stream::unfold(watch, async |mut watch| {
            Some((watch.next().await?.map(Frame::data), watch))
        });
        return Ok(Response::new(StreamBody::new(frames.fuse()).boxed_unsync()));
    }
    if !has_etcd && !target.is_from_cache() {
        sleep(Duration::from_secs(7)).await;
        return Ok(plain(504, &status(504, "etcdserver: request timed out")));
    }

    let ((code, answer), is_lost) = world.with(|state| {
        let answer = match kind {
            Some(kind) if head.method == Method::GET => state.read(replica, kind, &target),
            Some(kind) => state.change(replica, kind, &target, &head, &body),
            None if target.resource == "priorityclasses" => {
                (200, Arc::new(json!({"metadata": {"uid": "class"}})))
            }
            // Events, and the review that gives the Lease an owner.
            None => (201, Arc::new(json!({}))),
        };
        (answer, state.loses_this())
    });
    let is_slow = world.with(|state| state.now() < state.replicas[replica].slow_until);
    sleep(millis(if is_slow { 0..1200 } else { 0..3 })).await;
    if is_lost {
        Err(io::ErrorKind::ConnectionReset.into())
    } else {
        Ok(plain(code, &answer))
    }
}

fn plain(code: u16, body: &Value) -> Answer {
    let body = Full::from(serde_json::to_vec(body).expect("JSON"))
        .map_err(|never: Infallible| match never {});
    Response::builder()
        .status(code)
        .body(body.boxed_unsync())
        .expect("a response")
}

pub fn status(code: u16, message: &str) -> Value {
    json!({"kind": "Status", "apiVersion": "v1", "metadata": {}, "code": code, "message": message})
}

fn refusal(code: u16, message: &str) -> (u16, Arc<Value>) {
    (code, Arc::new(status(code, message)))
}

impl<'a> Target<'a> {
    fn of(head: &'a Parts) -> Self {
        let path = head
            .uri
            .path()
            .split_once("/v1/")
            .map_or("", |(_, path)| path);
        let (namespace, path) = match path
            .strip_prefix("namespaces/")
            .and_then(|path| path.split_once('/'))
        {
            Some((namespace, path)) => (Some(namespace), path),
            None => (None, path),
        };
        let mut segments = path.split('/');
        Self {
            namespace,
            resource: segments.next().unwrap_or_default(),
            name: segments.next(),
            subresource: segments.next(),
            query: form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect(),
        }
    }

    fn is_from_cache(&self) -> bool {
        self.query
            .get("resourceVersion")
            .is_some_and(|version| version == "0")
    }

    fn filter(&self) -> Filter {
        let selectors = [
            ("fieldSelector", "/"),
            ("labelSelector", "/metadata/labels/"),
        ];
        let by_selector = selectors.into_iter().filter_map(|(parameter, prefix)| {
            let (key, value) = self.query.get(parameter)?.split_once('=')?;
            let key = if prefix == "/" {
                key.replace('.', "/")
            } else {
                key.replace('/', "~1")
            };
            Some((format!("{prefix}{key}"), value.to_owned()))
        });
        let by_namespace = self
            .namespace
            .map(|namespace| ("/metadata/namespace".into(), namespace.into()));
        Filter(by_selector.chain(by_namespace).collect())
    }

    fn not_found(&self) -> (u16, Arc<Value>) {
        let mut answer = status(404, "not found");
        answer["details"] = json!({"kind": self.resource, "name": self.name});
        (404, Arc::new(answer))
    }
}

impl State {
    fn read(&mut self, replica: usize, kind: Kind, target: &Target) -> (u16, Arc<Value>) {
        match target.name {
            Some(node) if target.namespace == Some("kube-node-lease") => {
                let has_lease = |node: Arc<Value>| self.machines[node.uid()].has_lease;
                if self.etcd.get(Kind::Node, node).is_some_and(has_lease) {
                    (200, Arc::new(json!({})))
                } else {
                    target.not_found()
                }
            }
            Some(name) => self
                .etcd
                .get(kind, name)
                .map_or_else(|| target.not_found(), |object| (200, object)),
            None if kind == Kind::Pod
                && target.namespace.is_some_and(|namespace| {
                    namespace == UNLISTED
                        || namespace == APPS
                            && self.now() < self.replicas[replica].without_lists_until
                }) =>
            {
                refusal(500, "the pods of this namespace cannot be listed")
            }
            None => {
                let (mut items, version) = if target.is_from_cache() {
                    let cached = self.cached_revision(replica, kind);
                    let changes = self.etcd.changes[kind as usize]
                        .iter()
                        .map(|change| change.revision);
                    let last_change = changes
                        .rev()
                        .find(|revision| *revision <= cached)
                        .unwrap_or(0);
                    let is_marker = target
                        .query
                        .get("fieldSelector")
                        .is_some_and(|field| field.starts_with("metadata.name"));
                    (
                        if is_marker {
                            Vec::new()
                        } else {
                            self.etcd.all_at(kind, cached)
                        },
                        last_change.max(self.etcd.compacted),
                    )
                } else {
                    (self.etcd.all(kind), self.etcd.revision)
                };
                let filter = target.filter();
                items.retain(|item| filter.admits(item));
                let items = Vec::from_iter(items.iter().map(Arc::as_ref));
                (
                    200,
                    Arc::new(
                        json!({"metadata": {"resourceVersion": version.to_string()}, "items": items}),
                    ),
                )
            }
        }
    }

    fn change(
        &mut self,
        replica: usize,
        kind: Kind,
        target: &Target,
        head: &Parts,
        body: &[u8],
    ) -> (u16, Arc<Value>) {
        let mut body: Value = serde_json::from_slice(body).expect("JSON");
        if kind == Kind::Pod && target.name.is_none() && !self.admits(&body) {
            return refusal(403, "admission refuses this pod");
        }
        if target.query.contains_key("dryRun") {
            return (201, Arc::new(body));
        }
        let process = &mut self.replicas[replica];
        if kind != Kind::Lease
            && let Some(writes) = process.writes_until_crash
        {
            process.writes_until_crash = writes.checked_sub(1);
            if writes == 0 {
                process.kill.notify_waiters();
            }
        }

        let content_type = head
            .headers
            .get(header::CONTENT_TYPE)
            .and_then(|value| value.to_str().ok())
            .unwrap_or_default();
        let Some(stored) = self.etcd.get(kind, target.name.unwrap_or(body.name())) else {
            if target.name.is_some() && !content_type.contains("apply") {
                return target.not_found();
            }
            body["metadata"]["namespace"] = target.namespace.into();
            if kind == Kind::Pod {
                body["status"] = json!({"phase": "Pending"});
            }
            return (201, self.create(kind, body));
        };

        let mut object = (*stored).clone();
        match (&head.method, target.subresource) {
            (&Method::DELETE, _) if body["preconditions"]["uid"] == stored.uid() => {
                self.delete_pod(&stored);
                return (200, stored);
            }
            (&Method::POST, Some("binding"))
                if body.uid() == stored.uid() && stored["spec"]["schedulingGates"].is_null() =>
            {
                object["spec"]["nodeName"] = body["target"]["name"].take()
            }
            (&Method::PATCH, _) if content_type.contains("json-patch") => {
                let operations: json_patch::Patch =
                    serde_json::from_value(body).expect("a JSON patch");
                if json_patch::patch(&mut object, &operations).is_err() {
                    return refusal(422, "a test failed");
                }
            }
            (&Method::PATCH, _) => json_patch::merge(&mut object, &body),
            _ => return refusal(409, "it exists, or is another one"),
        }
        // That is all that a strategic patch does here beyond a merge.
        if object["status"]["conditions"][0]["$patch"] == "delete" {
            object["status"]["conditions"] = json!([]);
        }
        if ["uid", "resourceVersion"]
            .iter()
            .any(|field| object["metadata"][field] != stored["metadata"][field])
        {
            return refusal(409, "the object has been modified");
        }
        (200, self.update(kind, object))
    }
}

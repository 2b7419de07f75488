//! Proves that the cache has every change of a pod that was stored before now.
//!
//! It writes to this replica's own pod, and waits until the pod watch shows that write. One watch delivers in order.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use http::StatusCode;
use kube::core::params::Patch;
use serde_json::json;
use tokio::{
    sync::Mutex,
    time::{Instant, timeout_at},
};
use tracing::warn;

use super::{caches::Caches, state::State};
use crate::{
    k8s::{
        client::{Client, pace::Pace},
        objects::{Meta, Partial, Pod, compare_versions},
    },
    names,
    timings::BARRIER_TIME,
};

/// How the annotation begins after a failure, which tells the other replicas.
const UNPROVEN: &str = "unproven-";

#[derive(Clone)]
pub struct Barrier(Arc<Shared>);

struct Shared {
    client: Client,
    state: State,
    pod_name: String,
    pace: Pace,
    /// How many writes have begun.
    writes: AtomicU64,
    /// The number of the last write that has ended, and how.
    last: Mutex<(u64, Result<(), Unproven>)>,
    has_failed: AtomicBool,
    is_doubted: AtomicBool,
}

#[derive(Clone, Debug)]
pub struct Unproven {
    pub cause: String,
    /// Whether the other replicas can read that this one fails.
    pub is_announced: bool,
}

pub fn says_unproven(replica: &Meta) -> bool {
    replica
        .annotations
        .barrier
        .as_deref()
        .is_some_and(|token| token.starts_with(UNPROVEN))
}

impl Barrier {
    pub fn new(client: &Client, state: &State, pod_name: &str) -> Self {
        Self(Arc::new(Shared {
            client: client.clone(),
            state: state.clone(),
            pod_name: pod_name.into(),
            pace: Pace::after_burst_of(200),
            writes: AtomicU64::new(0),
            last: Mutex::new((0, Ok(()))),
            has_failed: AtomicBool::new(false),
            is_doubted: AtomicBool::new(false),
        }))
    }

    /// For a decision that has failed before it came to the barrier, as when kube-apiserver has lost etcd.
    pub fn doubt(&self) {
        self.0.is_doubted.store(true, Relaxed);
    }

    /// Whether the last write has failed, or there has been a doubt since.
    pub fn is_due(&self) -> bool {
        self.0.has_failed.load(Relaxed) || self.0.is_doubted.load(Relaxed)
    }

    /// Those who arrive during one write share the next.
    pub async fn pass(&self) -> Result<(), Unproven> {
        let shared = &*self.0;
        let begun_before = shared.writes.load(Relaxed);
        let mut last = shared.last.lock().await;
        if last.0 <= begun_before {
            let number = shared.writes.fetch_add(1, Relaxed) + 1;
            shared.is_doubted.store(false, Relaxed);
            *last = (number, shared.write_and_wait().await);
            shared.has_failed.store(last.1.is_err(), Relaxed);
        }
        last.1.clone()
    }
}

impl Shared {
    async fn write_and_wait(&self) -> Result<(), Unproven> {
        let deadline = Instant::now() + BARRIER_TIME;
        let has_failed = self.has_failed.load(Relaxed);
        let token = format!(
            "{}{:016x}",
            if has_failed { UNPROVEN } else { "" },
            fastrand::u64(..)
        );
        let unproven = |cause: &str, is_written: bool| Unproven {
            cause: format!("it cannot prove that its cache is current: {cause}"),
            is_announced: has_failed && is_written,
        };

        let (namespace, seen) = self.state.read(|caches| {
            (
                caches.install().namespace.clone(),
                caches.pods_version.clone(),
            )
        });
        let patch =
            Patch::Merge(json!({"metadata": {"annotations": {names::BARRIER_ANNOTATION: token}}}));
        self.pace.admits(1, deadline).await;
        let written = match timeout_at(
            deadline,
            self.client
                .patch_status::<Partial<Pod>>(&namespace, &self.pod_name, &patch),
        )
        .await
        {
            Ok(Ok(written)) => written.metadata,
            Ok(Err(error)) if error.is(StatusCode::NOT_FOUND) => {
                return Err(unproven(
                    &format!("POD_NAME names no pod in the namespace {namespace}"),
                    false,
                ));
            }
            Ok(Err(error)) => {
                return Err(unproven(
                    &format!("a write to its own pod failed: {error}"),
                    false,
                ));
            }
            Err(_) => return Err(unproven("a write to its own pod got no answer", false)),
        };
        if compare_versions(&written.resource_version, &seen).is_some_and(|order| order.is_le()) {
            warn!(
                "resource versions went backwards, as after a restore of etcd; listing everything again"
            );
            self.state.list_again();
            return Err(unproven("etcd has been restored", true));
        }

        let is_shown = |caches: &Caches| {
            caches.is_fresh() && caches.replicas.barrier_of(&self.pod_name) == Some(&token)
        };
        timeout_at(deadline, self.state.until(is_shown))
            .await
            .map_err(|_| unproven("its watch of pods lags", true))
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Mutex, time::Duration};

    use futures::future::join_all;
    use serde_json::Value;

    use super::*;
    use crate::{
        clock::Clock,
        k8s::client::fake::{self, Answer},
        pdb::install::Install,
        tasks::Tasks,
    };

    /// Each list has our pod at version 7, and no watch ever shows anything. Returns the paths of the requests.
    async fn on_a_silent_server(written_version: u64) -> (Barrier, Arc<Mutex<Vec<String>>>, Tasks) {
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let noted = requests.clone();
        let client = fake::client(move |request| {
            let path = request.uri().to_string();
            noted
                .lock()
                .unwrap()
                .push(format!("{} {path}", request.method()));
            let object = |version: u64| json!({"metadata": {"name": "own", "resourceVersion": version.to_string()}});
            match request.body() {
                Value::Null if path.contains("watch=true") => Answer::stream([(7000, None)]),
                Value::Null => Answer::json(
                    200,
                    json!({"metadata": {"resourceVersion": "7"}, "items": [object(7)]}),
                ),
                _ => Answer::json(200, object(written_version)),
            }
        });
        let mut tasks = Tasks::default();
        let state = State::start(&client, &Install::default(), Clock::default(), &mut tasks);
        state.until(Caches::is_fresh).await;
        requests.lock().unwrap().clear();
        (Barrier::new(&client, &state, "own"), requests, tasks)
    }

    #[tokio::test(start_paused = true)]
    async fn a_write_that_the_watch_does_not_show_proves_nothing_and_those_who_wait_share_the_next()
    {
        let (barrier, requests, _tasks) = on_a_silent_server(8).await;
        for outcome in join_all((0..50).map(|_| barrier.pass())).await {
            assert!(
                outcome
                    .unwrap_err()
                    .cause
                    .ends_with("its watch of pods lags")
            );
        }
        assert_eq!(
            requests
                .lock()
                .unwrap()
                .iter()
                .filter(|request| request.starts_with("PATCH"))
                .count(),
            2
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_version_that_went_backwards_lists_everything_again() {
        let (barrier, requests, _tasks) = on_a_silent_server(5).await;
        assert!(
            barrier
                .pass()
                .await
                .unwrap_err()
                .cause
                .ends_with("etcd has been restored")
        );
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert_eq!(
            requests
                .lock()
                .unwrap()
                .iter()
                .filter(|request| request.contains("limit=500"))
                .count(),
            7
        );
    }
}

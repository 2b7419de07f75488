//! Lists and watches a collection, and says when the result was last known to be current.
//!
//! A quiet watch looks just like a stalled one, so each is asked to end after a turn of some seconds. An ending on
//! time proves little by itself, since the timeout drops whatever is still queued. Three things prove a cache current:
//!
//! - A bookmark, which waits in the same queue as the events.
//! - A turn with no event at all. A collection that has not changed gets no bookmark.
//! - A marker: the version that kube-apiserver reports after any other turn, once the watch has reached it.
//!
//! A watch that was cut resumes. After an outage or a stall it lists again, since etcd may have been restored meanwhile.
//!
//! kube-runtime's watcher hides endings and bookmarks, which is why it is not used.

use std::{convert::Infallible, marker::PhantomData, time::Duration};

use http::StatusCode;
use http_body_util::BodyExt;
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Status, jiff::Timestamp};
use kube::core::{Request, params::WatchParams};
use serde::Deserialize;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::{
    ApiError, Client, Query,
    request::{parse, requests},
};
use crate::{
    k8s::objects::{Object, Partial, compare_versions},
    metrics::METRICS,
    names,
    timings::{BOOKMARK_LEAD, RELAXED_WATCH_TURN, WATCH_GRACE, WATCH_TURN},
};

/// After a break, turns double from this. That regains trust soon, and outlives a proxy with a short timeout.
const FIRST_TURN: Duration = Duration::from_secs(1);
const MARKER_TIME: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(200);
/// etcd cannot be restored, and kube-apiserver restarted, in less. After a restore, versions are used a second time.
const SHORTEST_RESTORE: Duration = Duration::from_secs(2);
const SLOWEST_RETRY: Duration = Duration::from_secs(4);

#[derive(Debug)]
pub enum Event<T> {
    /// Forget everything. A full list follows.
    Init,
    Apply(T),
    Delete(T),
    /// Every change up to this moment has been delivered.
    Confirmed(Instant),
    /// The watch broke. Nothing can be trusted until the next confirmation.
    Interrupted,
}

pub async fn watch<T: Object>(
    client: Client,
    query: Query,
    deliver: impl FnMut(Event<T>),
) -> Infallible {
    let turn = longest_turn::<T>();
    Watcher {
        client,
        query,
        deliver,
        version: None,
        marker: None,
        heard_at: Instant::now(),
        turn,
        kind: PhantomData,
    }
    .run()
    .await
}

fn longest_turn<T: Object>() -> Duration {
    if T::RESOURCE.decides_evictions() {
        WATCH_TURN
    } else {
        RELAXED_WATCH_TURN
    }
}

struct Watcher<T, Deliver> {
    client: Client,
    query: Query,
    deliver: Deliver,
    /// Where to resume. `None` calls for a list.
    version: Option<String>,
    marker: Option<Marker>,
    /// When kube-apiserver was last known to be up.
    heard_at: Instant,
    turn: Duration,
    kind: PhantomData<T>,
}

/// A version that kube-apiserver had at a moment.
struct Marker {
    version: String,
    at: Instant,
}

/// What one turn brought.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Seen {
    Nothing,
    Events,
    Bookmark,
}

#[derive(Deserialize)]
struct Line<T> {
    r#type: String,
    object: T,
}

impl<T: Object, Deliver: FnMut(Event<T>)> Watcher<T, Deliver> {
    async fn run(mut self) -> Infallible {
        let resource = T::RESOURCE.plural;
        let mut trouble: Option<String> = None;
        let mut pause = FIRST_RETRY;
        let mut list_time = Duration::ZERO;
        // The metric starts now, so that it also ages for a watch that never works.
        report(resource, Instant::now());

        loop {
            let started = Instant::now();
            let is_list = self.version.is_none();
            let outcome = if is_list {
                self.list().await
            } else {
                self.take_turn().await
            };
            if is_list {
                list_time = started.elapsed();
            }
            let error = match outcome {
                Err(error) => error,
                Ok(()) if is_list => continue,
                Ok(()) => {
                    if trouble.take().is_some() {
                        info!(resource, "the watch works again");
                    }
                    pause = FIRST_RETRY;
                    self.turn = longest_turn::<T>().min(self.turn * 2);
                    continue;
                }
            };

            (self.deliver)(Event::Interrupted);
            self.turn = FIRST_TURN;
            self.marker = None;
            let jittered = pause.mul_f32(1.0 + fastrand::f32() / 4.0);
            // kube-apiserver may be down until the next try, unless it has just refused us.
            let silence = if error.code.is_some_and(|code| code.is_client_error()) {
                self.heard_at = Instant::now();
                Duration::ZERO
            } else {
                self.heard_at.elapsed() + jittered
            };
            // A long turn could hide a whole restore, and its collection is small.
            let may_be_restored = silence >= SHORTEST_RESTORE || !T::RESOURCE.decides_evictions();
            if error.is(StatusCode::GONE) || may_be_restored {
                self.version = None;
            }
            let earlier = trouble.replace(error.to_string());
            if earlier != trouble {
                warn!(resource, %error, "the watch broke; this cache is not used until it has caught up");
            }

            // However large the collection, lists that keep failing take at most a third of the time.
            let rest = if earlier.is_some() && self.version.is_none() {
                list_time * 2
            } else {
                Duration::ZERO
            };
            sleep(
                jittered
                    .max(rest)
                    .max(error.retry_after.unwrap_or_default()),
            )
            .await;
            pause = SLOWEST_RETRY.min(pause * 2);
        }
    }

    async fn list(&mut self) -> Result<(), ApiError> {
        let at = Instant::now();
        METRICS
            .lists
            .get_or_create(&[("resource", T::RESOURCE.plural)])
            .inc();
        (self.deliver)(Event::Init);
        let page = self
            .client
            .for_each(&self.query, |object| (self.deliver)(Event::Apply(object)))
            .await?;

        // The list counts once a watch has taken over from it.
        let version = page.resource_version.unwrap_or_default();
        self.version = Some(version.clone());
        self.heard_at = Instant::now();
        self.marker = Some(Marker { version, at });
        Ok(())
    }

    async fn take_turn(&mut self) -> Result<(), ApiError> {
        let started = Instant::now();
        let limit = self.turn + WATCH_GRACE;
        let proven = started + self.turn.saturating_sub(BOOKMARK_LEAD);
        let stalled = || ApiError::without_answer("the watch stalled");
        let seen = timeout(limit, self.stream(proven))
            .await
            .map_err(|_| stalled())??;

        // After a freeze of this process, the stream can be ready although the deadline has passed.
        if started.elapsed() > limit {
            return Err(stalled());
        }
        self.heard_at = Instant::now();
        if started.elapsed() < self.turn.mul_f32(0.9) {
            return Err(ApiError::without_answer("the watch ended early"));
        }
        match seen {
            Seen::Nothing => self.confirm(proven),
            Seen::Events => self.take_marker().await,
            Seen::Bookmark => {}
        }
        Ok(())
    }

    /// A bookmark confirms the cache as of `proven`.
    async fn stream(&mut self, proven: Instant) -> Result<Seen, ApiError> {
        let field_selector = self.query.params.field_selector.clone();
        let params = WatchParams {
            field_selector,
            timeout: self.turn.as_secs().try_into().ok(),
            ..Default::default()
        };
        let build = if T::METADATA_ONLY {
            Request::watch_metadata
        } else {
            Request::watch
        };
        let requests = requests(T::RESOURCE, self.query.namespace.as_deref());
        let mut body = self
            .client
            .send(build(
                &requests,
                &params,
                self.version.as_deref().unwrap_or_default(),
            ))
            .await?;
        self.confirm_marker();

        let mut seen = Seen::Nothing;
        let mut line = Vec::new();
        while let Some(frame) = body.frame().await {
            self.heard_at = Instant::now();
            let data = frame
                .map_err(ApiError::other)?
                .into_data()
                .unwrap_or_default();
            for piece in data.split_inclusive(|byte| *byte == b'\n') {
                line.extend_from_slice(piece);
                if !piece.ends_with(b"\n") {
                    continue;
                }
                if let Some(event) = self.decode(&line)? {
                    (self.deliver)(event);
                    self.confirm_marker();
                    seen = seen.max(Seen::Events);
                } else {
                    self.confirm(proven.min(Instant::now()));
                    seen = Seen::Bookmark;
                }
                line.clear();
            }
        }
        if line.is_empty() {
            Ok(seen)
        } else {
            Err(ApiError::without_answer("the watch ended inside an event"))
        }
    }

    /// `None` for a bookmark.
    fn decode(&mut self, line: &[u8]) -> Result<Option<Event<T>>, ApiError> {
        let (event, object): (fn(T) -> Event<T>, T) = match parse::<Line<T>>(line) {
            Ok(Line { r#type, object }) if r#type == "ADDED" || r#type == "MODIFIED" => {
                (Event::Apply, object)
            }
            Ok(Line { r#type, object }) if r#type == "DELETED" => (Event::Delete, object),
            // A bookmark is an empty object, with nulls where a real one never has them.
            undecoded => {
                let Line { r#type, object } = parse::<Line<Partial<T>>>(line)?;
                return match r#type.as_str() {
                    "ERROR" => Err(ApiError::in_stream(parse::<Line<Status>>(line)?.object)),
                    "BOOKMARK" => {
                        self.version = Some(object.metadata.resource_version);
                        Ok(None)
                    }
                    _ => undecoded.map(|_| None),
                };
            }
        };
        self.version = Some(object.meta().resource_version.clone());
        Ok(Some(event(object)))
    }

    /// A list from kube-apiserver's cache, for one name, is little more than that cache's version.
    async fn take_marker(&mut self) {
        let at = Instant::now();
        let mut query = self.query.clone();
        query
            .params
            .field_selector
            .get_or_insert_with(|| format!("metadata.name={}", names::APP));
        query.params = query.params.match_any();
        if let Ok(Ok(page)) =
            timeout(MARKER_TIME, self.client.page::<Partial<T>>(&query, drop)).await
        {
            self.marker = page.resource_version.map(|version| Marker { version, at });
            self.confirm_marker();
        }
    }

    fn confirm_marker(&mut self) {
        let (Some(marker), Some(version)) = (&self.marker, &self.version) else {
            return;
        };
        if compare_versions(version, &marker.version).is_some_and(|order| order.is_ge()) {
            self.confirm(marker.at);
        }
    }

    fn confirm(&mut self, at: Instant) {
        self.marker = None;
        (self.deliver)(Event::Confirmed(at));
        report(T::RESOURCE.plural, at);
    }
}

fn report(resource: &'static str, confirmed_at: Instant) {
    let seconds = Timestamp::now()
        .as_second()
        .saturating_sub_unsigned(confirmed_at.elapsed().as_secs());
    METRICS
        .cache_confirmed
        .get_or_create(&[("resource", resource)])
        .set(seconds);
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::k8s::{
        client::fake::{self, Answer},
        objects::Pod,
    };

    fn line(kind: &str, version: u64) -> Value {
        let containers = if kind == "BOOKMARK" {
            json!(null)
        } else {
            json!([])
        };
        let metadata = json!({"resourceVersion": version.to_string()});
        json!({"type": kind, "object": {"metadata": metadata, "spec": {"containers": containers}}})
    }

    /// What is delivered apart from objects, and what is asked for. Each marker has the version 7.
    async fn story(watches: Vec<Answer>) -> Vec<String> {
        let start = Instant::now();
        let story = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
        let tell = {
            let story = story.clone();
            move |what: String| story.lock().unwrap().push(what)
        };
        let mut watches = watches.into_iter();
        let asked = tell.clone();
        let client = fake::client(move |request| {
            match request.uri().to_string().split_once("resourceVersion=") {
                Some(_) if !request.uri().to_string().contains("watch=true") => Answer::json(
                    200,
                    json!({"metadata": {"resourceVersion": "7"}, "items": []}),
                ),
                Some((_, version)) => {
                    asked(format!("watch from {version}"));
                    watches
                        .next()
                        .unwrap_or_else(|| Answer::stream([(1_000_000, None)]))
                }
                None => Answer::json(
                    200,
                    json!({"metadata": {"resourceVersion": "0"}, "items": []}),
                ),
            }
        });
        let watching = watch::<Pod>(client, Query::default(), |event| match event {
            Event::Confirmed(at) => tell(format!("confirmed {}", (at - start).as_secs())),
            Event::Init | Event::Interrupted => tell(format!("{event:?}")),
            _ => {}
        });
        let _ = timeout(Duration::from_secs(9), watching).await;
        story.lock().unwrap().drain(..).skip(3).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_bookmark_an_empty_turn_or_a_reached_marker_confirms() {
        let turn =
            |kind, version| Answer::stream([(5000, Some(line(kind, version))), (2000, None)]);
        assert_eq!(
            story(vec![turn("BOOKMARK", 5)]).await,
            ["confirmed 4", "watch from 5"]
        );
        assert_eq!(
            story(vec![Answer::stream([(7000, None)])]).await,
            ["confirmed 4", "watch from 0"]
        );
        assert_eq!(
            story(vec![turn("ADDED", 7)]).await,
            ["confirmed 7", "watch from 7"]
        );

        // The stream pauses, and ends on time without version 7.
        assert_eq!(story(vec![turn("ADDED", 6)]).await, ["watch from 6"]);
        let rest = Answer::stream([(0, Some(line("ADDED", 7))), (7000, None)]);
        assert_eq!(
            story(vec![turn("ADDED", 6), rest]).await,
            ["watch from 6", "confirmed 7"]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_cut_watch_resumes_and_is_distrusted_until_it_has_caught_up() {
        let cut = Answer::stream([(100, Some(line("ADDED", 7))), (2000, None)]);
        let told = story(vec![
            cut,
            Answer::json(429, json!({})),
            Answer::stream([(1000, None)]),
        ])
        .await;
        assert_eq!(
            told[..5],
            [
                "Interrupted",
                "watch from 7",
                "Interrupted",
                "watch from 7",
                "confirmed 3"
            ]
        );
        assert!(!told.contains(&"Init".into()));
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_that_could_hide_a_restore_lists_again() {
        let told = story(Vec::from_iter((0..9).map(|_| Answer::json(503, json!({}))))).await;
        // The fourth pause ends more than two seconds after the last answer.
        assert_eq!(
            told.iter().position(|what| what == "Init"),
            Some(6),
            "{told:?}"
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_410_lists_again() {
        let expired = json!({"type": "ERROR", "object": {"kind": "Status", "metadata": {}, "code": 410, "message": "too old"}});
        assert_eq!(
            story(vec![Answer::stream([(0, Some(expired))])]).await[..2],
            ["Interrupted", "Init"]
        );
    }
}

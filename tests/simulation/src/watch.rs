//! One watch, as kube-apiserver's cache serves it.

use std::{collections::BTreeMap, io, time::Duration};

use bytes::Bytes;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{
    api_server::status,
    dice::millis,
    etcd::Kind,
    world::{State, World},
};

const BOOKMARK_LEAD: Duration = Duration::from_secs(2);

/// JSON pointers, each with the value that it must have.
pub struct Filter(pub Vec<(String, String)>);

pub struct Watch {
    world: World,
    replica: usize,
    kind: Kind,
    filter: Filter,
    revision: u64,
    began_at: Duration,
    ends_at: Duration,
    has_sent_bookmark: bool,
}

enum Step {
    Send(io::Result<Bytes>),
    Wait(Duration),
    End,
}

impl Filter {
    pub fn admits(&self, object: &Value) -> bool {
        self.0
            .iter()
            .all(|(pointer, wanted)| object.pointer(pointer).is_some_and(|value| value == wanted))
    }
}

impl State {
    /// How far the cache of this replica's kube-apiserver has come.
    pub fn cached_revision(&self, replica: usize, kind: Kind) -> u64 {
        match self.replicas[replica].lag[kind as usize] {
            (revision, until) if self.now() < until => revision,
            _ => self.etcd.revision,
        }
    }
}

impl Watch {
    pub fn new(
        world: &World,
        replica: usize,
        kind: Kind,
        filter: Filter,
        query: &BTreeMap<String, String>,
    ) -> Self {
        let number = |parameter: &str| query[parameter].parse().expect("a number");
        let now = world.lock().now();
        Self {
            world: world.clone(),
            replica,
            kind,
            filter,
            revision: number("resourceVersion"),
            began_at: now,
            ends_at: now + Duration::from_secs(number("timeoutSeconds")),
            has_sent_bookmark: false,
        }
    }

    pub async fn next(&mut self) -> Option<io::Result<Bytes>> {
        let world = self.world.clone();
        let (changes, delay) = world.with(|state| {
            (
                state.watches[self.kind as usize].clone(),
                state.scenario.watch_delay[self.replica],
            )
        });
        loop {
            match world.with(|state| self.step(state)) {
                Step::Send(line) => return Some(line),
                Step::End => return None,
                Step::Wait(time) => {
                    if timeout(time, changes.notified()).await.is_ok() {
                        sleep(millis(0..delay)).await;
                    }
                }
            }
        }
    }

    fn step(&mut self, state: &State) -> Step {
        let (now, process) = (state.now(), &state.replicas[self.replica]);
        let stalled_until = process.stalled_until[self.kind as usize];
        if now < stalled_until {
            return Step::Wait(stalled_until - now);
        }
        if now >= self.ends_at {
            return Step::End;
        }
        if self.began_at < state.outage_until {
            return Step::Send(Err(io::ErrorKind::ConnectionReset.into()));
        }
        let line = |event, object| {
            Step::Send(Ok(format!(
                "{}\n",
                json!({"type": event, "object": object})
            )
            .into()))
        };
        if self.revision < state.etcd.compacted {
            return line("ERROR", status(410, "too old resource version"));
        }

        // A version from the future is accepted, and nothing is sent until etcd has passed it.
        let cached = state.cached_revision(self.replica, self.kind);
        let changes = &state.etcd.changes[self.kind as usize];
        let unseen = &changes[changes.partition_point(|change| change.revision <= self.revision)..];
        if let Some(change) = unseen
            .iter()
            .find(|change| change.revision <= cached && self.filter.admits(&change.object))
        {
            self.revision = change.revision;
            return Step::Send(Ok(change.line()));
        }
        let bookmark_at = self.ends_at.saturating_sub(BOOKMARK_LEAD);
        if now >= bookmark_at
            && !std::mem::replace(&mut self.has_sent_bookmark, true)
            && cached > self.revision
        {
            self.revision = cached;
            return line(
                "BOOKMARK",
                json!({"metadata": {"resourceVersion": cached.to_string()}}),
            );
        }
        let moments = [bookmark_at, self.ends_at, process.lag[self.kind as usize].1];
        Step::Wait(
            moments
                .into_iter()
                .filter(|moment| *moment > now)
                .min()
                .unwrap_or(now)
                - now,
        )
    }
}

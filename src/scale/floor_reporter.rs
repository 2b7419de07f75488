//! One Event on each DaemonSet whose `min-replicas` annotation is ignored.

use std::{convert::Infallible, time::Duration};

use tokio::time::Instant;

use crate::{
    cache::{Revisions, Snapshot},
    collections::HashMap,
    k8s::{
        client::{ApiError, Client},
        objects::Resource,
    },
    pdb::{coverage::Cluster, scale},
    runtime::{
        driver::{Planner, Round},
        events::Event,
    },
};

const EVENTS_PER_ROUND: usize = 10;

/// What was reported, by DaemonSet uid.
#[derive(Default)]
pub struct FloorReporter(HashMap<String, String>);

impl Planner for FloorReporter {
    type Job = Infallible;
    type Done = ();

    const TICK: Duration = Duration::from_secs(1);

    fn revision(revisions: Revisions) -> u64 {
        revisions.floors
    }

    fn plan(&mut self, snapshot: Snapshot, now: Instant) -> Round<Infallible> {
        let mut round = Round::default();
        let earlier = std::mem::take(&mut self.0);
        for daemonset in snapshot.daemonsets().all().filter(|daemonset| {
            snapshot
                .install()
                .scope
                .contains(&daemonset.metadata.namespace)
        }) {
            let Some(mistake) = scale::floor_mistake(daemonset) else {
                continue;
            };
            if earlier.get(&daemonset.metadata.uid) != Some(&mistake) {
                if round.events.len() == EVENTS_PER_ROUND {
                    round.alarm = Some(now);
                    continue;
                }
                let about = (&daemonset.metadata).into();
                round.events.push(Event::warning(
                    Resource::DAEMONSETS,
                    about,
                    "InvalidMinReplicas",
                    mistake.clone(),
                ));
            }
            self.0.insert(daemonset.metadata.uid.clone(), mistake);
        }
        round
    }

    async fn send(_: &Client, job: &Infallible) -> Result<(), ApiError> {
        match *job {}
    }

    fn record(&mut self, job: Infallible, _: Result<(), ApiError>, _: Instant) -> Option<Event> {
        match job {}
    }
}

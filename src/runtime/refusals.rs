//! Answers the drains that wait from one count for each change, however many of them ask.
//!
//! A refusal is safe on old news. Nothing is admitted from here.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    cache::Snapshot,
    k8s::objects::Node,
    pdb::{
        admit::{Disruption, Reason, goes_without_waiting},
        coverage::{Cluster, Workloads},
        waiting::{self, Waiting},
    },
};

/// Time alone can make room, and other workloads' scales are not watched.
const LIFETIME: Duration = Duration::from_secs(1);
/// For each node that it refuses, a count outlasts a change by this much. That bounds the time spent on counting.
const GRACE: Duration = Duration::from_micros(100);

#[derive(Default)]
pub struct Refusals(Mutex<Known>);

#[derive(Default)]
struct Known {
    counted: Option<Counted>,
    /// With when the first of them was read.
    scales: Option<(Instant, Workloads)>,
}

struct Counted {
    at: Instant,
    revision: u64,
    waiting: Waiting,
}

impl Refusals {
    /// `None` if the drain must be decided in full.
    pub fn of(&self, snapshot: Snapshot, node: &Node) -> Option<Vec<Reason>> {
        if goes_without_waiting(node, snapshot.reservations())
            || Disruption::Drain(node).doubt(&snapshot).is_some()
        {
            return None;
        }
        let name = node.metadata.name.as_str();
        let revision = snapshot.revisions().pdbs + snapshot.revisions().guard;
        let Known { counted, scales } = &mut *self.lock();
        counted.take_if(|counted| {
            let grace = GRACE * counted.waiting.len().try_into().unwrap_or(0);
            let is_in_grace = counted.waiting.contains_key(name) && counted.at.elapsed() < grace;
            counted.at.elapsed() >= LIFETIME || counted.revision != revision && !is_in_grace
        });
        let counted = counted.get_or_insert_with(|| {
            scales.take_if(|(at, _)| at.elapsed() >= LIFETIME);
            let none = Workloads::default();
            let workloads = scales.as_ref().map_or(&none, |(_, workloads)| workloads);
            Counted {
                at: Instant::now(),
                revision,
                waiting: waiting::drains(&snapshot, workloads, snapshot.now()),
            }
        });
        Some(
            counted
                .waiting
                .get(name)?
                .iter()
                .map(|reason| Reason::clone(reason))
                .collect(),
        )
    }

    /// Of scales that one drain has read, so that the next ones need not.
    pub fn note_scales(&self, read: &Workloads) {
        let Known { counted, scales } = &mut *self.lock();
        scales.take_if(|(at, _)| at.elapsed() >= LIFETIME);
        let (_, known) = scales.get_or_insert_with(|| (Instant::now(), Workloads::default()));
        if read.keys().any(|uid| !known.contains_key(uid)) {
            *counted = None;
        }
        known.extend(read.clone());
    }

    fn lock(&self) -> MutexGuard<'_, Known> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

//! Records the drains that are refused beside the reservations, so that every replica, and every user, can see them.
//!
//! A refusal itself costs no request. Refusals are gathered, and written when there is news or a record grows old.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::time::{Instant, sleep};
use tracing::debug;

use crate::{
    cache::{ReservationStore, Snapshot, State},
    collections::HashMap,
    k8s::objects::Node,
    pdb::{
        admit::Reason,
        coverage::Cluster,
        reservations::{Reservations, Wait},
        stored::Claim,
    },
    timings::{GATHERING, GUARD_DEADLINE, WAIT_RENEW},
};

/// Each wait makes the write larger, and so the next one later.
const GATHERING_FOR_EACH: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub struct WaitRecorder {
    state: State,
    store: ReservationStore,
    gathered: Arc<Mutex<Gathered>>,
}

#[derive(Default)]
struct Gathered {
    /// The latest refusal of each node, by name.
    waits: HashMap<String, Wait>,
    is_write_planned: bool,
}

impl WaitRecorder {
    pub fn new(state: &State, store: &ReservationStore) -> Self {
        Self {
            state: state.clone(),
            store: store.clone(),
            gathered: Arc::default(),
        }
    }

    pub fn note(&self, node: &Node, reason: &Reason) {
        let wait = Wait {
            is_for_turn: reason.is_for_turn,
            ..self.new_wait(node, &reason.pdb)
        };
        self.gather(node, wait);
    }

    /// `pdb` guards the node.
    pub fn note_wait_for_pod(&self, node: &Node, pdb: &str, pod: String) {
        self.gather(
            node,
            Wait {
                for_pod: Some(pod),
                ..self.new_wait(node, pdb)
            },
        );
    }

    fn new_wait(&self, node: &Node, pdb: &str) -> Wait {
        let now = self.state.now();
        Wait {
            since: now,
            asked_at: now,
            pdb: pdb.into(),
            is_for_turn: false,
            for_pod: None,
            is_in_service: node.is_in_service(),
        }
    }

    fn gather(&self, node: &Node, wait: Wait) {
        let now = wait.asked_at;
        let is_recorded = |snapshot: Snapshot| {
            snapshot.reservations().wait_of(node).is_some_and(|stored| {
                (&stored.pdb, stored.is_for_turn, &stored.for_pod)
                    == (&wait.pdb, wait.is_for_turn, &wait.for_pod)
                    && !(stored.is_in_service || wait.is_in_service)
                    && snapshot.age(stored.asked_at, now).unsigned_abs() < WAIT_RENEW
            })
        };
        let is_news = self.state.decide(is_recorded) == Some(false);
        let mut gathered = self.lock();
        gathered.waits.insert(node.metadata.name.clone(), wait);
        if is_news && !gathered.is_write_planned {
            gathered.is_write_planned = true;
            tokio::spawn(self.clone().write_soon());
        }
    }

    async fn write_soon(self) {
        let stored = self
            .state
            .decide(|snapshot| snapshot.reservations().waits.len().try_into().ok());
        sleep((GATHERING_FOR_EACH * stored.flatten().unwrap_or(0)).clamp(GATHERING.0, GATHERING.1))
            .await;
        let mut waits = std::mem::take(&mut *self.lock()).waits;
        let now = self.state.now();
        waits.retain(|_, wait| now.duration_since(wait.asked_at).unsigned_abs() < WAIT_RENEW);
        // With one time for all, the ConfigMap holds little more than their names.
        for wait in waits.values_mut() {
            (wait.since, wait.asked_at) = (now, now);
        }
        let add = |snapshot: Snapshot, stored: &Reservations| {
            let mut stored = stored.clone();
            for (node, wait) in &waits {
                if let Some(node) = snapshot.node(node) {
                    stored.note_wait(node, wait.clone());
                }
            }
            (Some((stored, Claim::Wait)), ())
        };
        if let Err(cause) = self
            .store
            .transact(Instant::now() + GUARD_DEADLINE, add)
            .await
        {
            // The next refusal tries again.
            debug!(cause, "cannot record the drains that wait");
        }
    }

    fn lock(&self) -> MutexGuard<'_, Gathered> {
        self.gathered.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

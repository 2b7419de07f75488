//! Records the drains that are refused beside the reservations, so that every replica, and every user, can see them.
//!
//! A refusal itself costs no request. Refusals are gathered, and written when there is news or a record grows old.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::decision::Refusal;
use crate::{
    cache::ReservationStore,
    k8s::client::Rewrite,
    pdb::reservations::{MOST_WAITS, Place, Reservations, Wait},
    timings::{GUARD_DEADLINE, WAIT_RENEW},
};

/// Between two writes.
const GATHERING: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct WaitRecorder {
    store: ReservationStore,
    gathered: Arc<Mutex<Gathered>>,
}

#[derive(Default)]
struct Gathered {
    /// By node.
    waits: HashMap<String, Wait>,
    is_write_planned: bool,
}

impl WaitRecorder {
    pub fn new(store: &ReservationStore) -> Self {
        Self {
            store: store.clone(),
            gathered: Arc::default(),
        }
    }

    pub fn note(&self, node: &str, refusal: &Refusal, place: Place, cached: &Reservations) {
        let now = Timestamp::now();
        let mut gathered = self.lock();
        let earlier = gathered.waits.get(node).filter(|wait| is_recent(wait, now));
        let wait = Wait {
            since: earlier.map_or(now, |earlier| earlier.since),
            asked_at: now,
            pdb: refusal.pdb.clone(),
            is_for_turn: refusal.is_for_turn,
            counts: earlier.map_or(place.counts, |earlier| earlier.counts.clone()),
        };
        let is_news = match cached.waits.get(node) {
            Some(stored) => {
                !is_recent(stored, now)
                    || (&stored.pdb, stored.is_for_turn) != (&wait.pdb, wait.is_for_turn)
            }
            None => cached.waits.len() < MOST_WAITS,
        };
        gathered.waits.insert(node.into(), wait);
        if is_news && !gathered.is_write_planned {
            gathered.is_write_planned = true;
            tokio::spawn(self.clone().write_soon());
        }
    }

    async fn write_soon(self) {
        sleep(GATHERING).await;
        let waits = std::mem::take(&mut *self.lock()).waits;
        if let Err(cause) = self.write(&waits).await {
            // The next refusal tries again.
            debug!(cause, "cannot record the drains that wait");
        }
    }

    async fn write(&self, waits: &HashMap<String, Wait>) -> Result<(), String> {
        let deadline = Instant::now() + GUARD_DEADLINE;
        while Instant::now() < deadline {
            let mut draft = self.store.open(deadline).await?;
            for (node, wait) in waits
                .iter()
                .filter(|(_, wait)| is_recent(wait, Timestamp::now()))
            {
                add(&mut draft.reservations, node, wait);
            }
            if draft.commit().await? == Rewrite::Done {
                return Ok(());
            }
        }
        Err("other writes keep coming first".into())
    }

    fn lock(&self) -> MutexGuard<'_, Gathered> {
        self.gathered.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn is_recent(wait: &Wait, now: Timestamp) -> bool {
    now.duration_since(wait.asked_at).unsigned_abs() < WAIT_RENEW
}

fn add(reservations: &mut Reservations, node: &str, wait: &Wait) {
    if reservations.nodes.contains_key(node) {
        return;
    }
    let first = match reservations.waits.get(node) {
        Some(stored) if stored.asked_at > wait.asked_at => return,
        Some(stored) => stored,
        None if reservations.waits.len() >= MOST_WAITS => return,
        None => wait,
    };
    let wait = Wait {
        since: first.since,
        counts: first.counts.clone(),
        ..wait.clone()
    };
    reservations.waits.insert(node.into(), wait);
}

//! Records the drains that are refused beside the reservations, so that every replica, and every user, can see them.
//!
//! A refusal itself costs no request. Refusals are gathered, and written when there is news or a record grows old.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::decision::Refusal;
use crate::{
    cache::ReservationStore,
    collections::HashMap,
    k8s::{client::Rewrite, objects::Node},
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
    /// The latest refusal of each node.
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

    pub fn note(&self, node: &Node, refusal: &Refusal, place: Place, cached: &Reservations) {
        let now = self.store.clock.now();
        let name = &node.metadata.name;
        let wait = Wait {
            uid: node.metadata.uid.clone(),
            since: now,
            asked_at: now,
            pdb: refusal.pdb.clone(),
            is_for_turn: refusal.is_for_turn,
            counts: place.counts,
        };
        let is_news = match cached.waits.get(name) {
            Some(stored) => {
                !is_recent(stored, now)
                    || stored.uid != wait.uid
                    || stored.pdb != wait.pdb
                    || stored.is_for_turn != wait.is_for_turn
            }
            None => cached.waits.len() < MOST_WAITS,
        };
        let mut gathered = self.lock();
        gathered.waits.insert(name.clone(), wait);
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
                .filter(|(_, wait)| is_recent(wait, self.store.clock.now()))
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
    let reservation = reservations.nodes.get(node);
    if reservation.is_some_and(|reservation| reservation.uid == wait.uid) {
        return;
    }
    let mut wait = wait.clone();
    match reservations.waits.get(node) {
        Some(stored) if stored.asked_at > wait.asked_at => return,
        Some(stored) if stored.uid == wait.uid => {
            wait.since = stored.since;
            wait.counts.extend(stored.counts.clone());
        }
        None if reservations.waits.len() >= MOST_WAITS => return,
        _ => {}
    }
    reservations.waits.insert(node.into(), wait);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait(uid: &str, second: i64, counts: &[(&str, i64)]) -> Wait {
        let at = Timestamp::from_second(second).unwrap();
        Wait {
            uid: uid.into(),
            since: at,
            asked_at: at,
            pdb: "n/a".into(),
            is_for_turn: false,
            counts: counts
                .iter()
                .map(|(daemonset, size)| (daemonset.to_string(), *size))
                .collect(),
        }
    }

    fn after(waits: &[Wait]) -> Reservations {
        let mut reservations = Reservations::default();
        for wait in waits {
            add(&mut reservations, "node", wait);
        }
        reservations
    }

    #[test]
    fn a_wait_keeps_its_beginning_and_each_daemonsets_first_count() {
        let stored = after(&[
            wait("u", 1, &[("n/a", 4)]),
            wait("u", 9, &[("n/a", 6), ("n/b", 6)]),
        ]);
        let expected = Wait {
            since: Timestamp::from_second(1).unwrap(),
            ..wait("u", 9, &[("n/a", 4), ("n/b", 6)])
        };
        assert_eq!(stored.waits["node"], expected);
    }

    #[test]
    fn a_new_node_takes_nothing_from_an_earlier_one_of_its_name() {
        let (old, new) = (wait("old", 1, &[("n/a", 3)]), wait("new", 9, &[("n/a", 5)]));
        assert_eq!(after(&[old.clone(), new.clone()]).waits["node"], new);

        let mut node = Node::default();
        node.metadata.name = "node".into();
        node.metadata.uid = "new".into();
        let place = Place {
            counts: new.counts,
            ..Place::default()
        };
        let mut stored = after(&[old]);
        stored.reserve(&node, place.clone(), new.since);
        assert_eq!(stored.nodes["node"].place, place);
    }
}

//! One change that the releaser makes to the reservations.

use futures::future::try_join_all;
use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use crate::{
    cache::ReservationStore,
    k8s::{
        client::{ApiError, Client},
        objects::Node,
    },
    pdb::reservations::{Reservation, Reservations},
    timings::{GUARD_DEADLINE, POD_ENTRY_LIFETIME, WAIT_LIFETIME},
};

#[derive(Default)]
pub struct Update {
    /// Each with the reservation that it was planned for.
    pub nodes: Vec<(String, Reservation, Fate)>,
    pub ended_waits: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Fate {
    /// On this boot.
    Back(String),
    Deleted,
    Replaced,
}

pub fn can_serve(node: &Node) -> bool {
    node.is_in_service() && !node.is_dead()
}

impl Update {
    /// Checks each fate by a live read: an eviction can arrive before our watch shows the node, or its cordon.
    pub async fn send(&self, client: &Client, store: &ReservationStore) -> Result<(), ApiError> {
        let live = try_join_all(
            self.nodes
                .iter()
                .map(|(name, ..)| client.get::<Node>(None, name)),
        )
        .await?;
        let mut confirmed = Self {
            nodes: Vec::new(),
            ended_waits: self.ended_waits.clone(),
        };
        for ((name, reservation, fate), node) in self.nodes.iter().zip(live) {
            let holds = match (
                fate,
                node.filter(|node| node.metadata.uid == reservation.uid),
            ) {
                (Fate::Back(boot_id), Some(node)) => can_serve(&node) && node.boot_id() == boot_id,
                (Fate::Deleted | Fate::Replaced, None) => true,
                _ => false,
            };
            if holds {
                confirmed
                    .nodes
                    .push((name.clone(), reservation.clone(), fate.clone()));
            }
        }

        let failure = |cause: String| ApiError::without_answer(&cause);
        let mut draft = store
            .open(Instant::now() + GUARD_DEADLINE)
            .await
            .map_err(failure)?;
        let before = draft.reservations.clone();
        confirmed.apply(&mut draft.reservations, store.clock.now());
        if draft.reservations != before {
            // After a conflict, the next round plans it again.
            draft.commit().await.map_err(failure)?;
        }
        Ok(())
    }

    /// It also drops the entries that have grown old.
    pub fn apply(&self, stored: &mut Reservations, now: Timestamp) {
        for (name, planned_for, fate) in &self.nodes {
            let Some(reservation) = stored
                .nodes
                .get_mut(name)
                .filter(|stored| *stored == planned_for)
            else {
                continue;
            };
            if *fate == Fate::Deleted {
                reservation.deleted_at = Some(now);
            } else {
                stored.nodes.remove(name);
            }
        }
        let age = |moment: Timestamp| now.duration_since(moment).unsigned_abs();
        stored
            .pods
            .retain(|_, let_go| age(*let_go) < POD_ENTRY_LIFETIME);
        stored.waits.retain(|node, wait| {
            age(wait.asked_at) < WAIT_LIFETIME && !self.ended_waits.contains(node)
        });
    }
}

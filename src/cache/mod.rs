//! The caches that every replica holds. A stale one cannot be read.

pub mod barrier;
mod caches;
mod changes;
mod cordons;
mod departures;
#[cfg(test)]
pub mod fixture;
pub mod guard_pods;
mod lost_nodes;
mod namespace;
mod pods;
mod recovery;
pub mod replicas;
mod reservation_store;
pub mod scales;
mod sightings;
mod snapshot;
mod state;
mod store;
mod updates;

pub use self::{
    caches::Caches,
    changes::{ChangedPdbs, PdbKey, Revisions},
    pods::Unknown,
    reservation_store::{ReservationStore, failed_call},
    snapshot::Snapshot,
    state::{State, Wakeups},
    store::{Cache, Store},
};

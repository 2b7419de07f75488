//! What a PDB covers, the one count of its room, and the one rule that admits a disruption.
//! Nothing here does I/O, reads a clock or counts a metric.

pub mod admit;
pub mod count;
mod counter;
pub mod coverage;
pub mod eviction_api;
pub mod guard_settings;
pub mod install;
pub mod loss;
pub mod lost;
pub mod mark;
pub mod missing;
pub mod node_state;
pub mod numbers;
pub mod owner_references;
pub mod placement;
pub mod plan;
pub mod pod_group;
mod pools;
pub mod reservations;
pub mod rollouts;
pub mod room;
pub mod scale;
pub mod shortage;
pub mod stored;
pub mod sync_failure;
pub mod turns;
pub mod waiting;
pub mod zones;

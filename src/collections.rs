//! Hash maps whose order is random in a server, and follows the seed in the simulation.
//!
//! The standard library takes its keys from the operating system, so no history could be repeated.

use std::hash::{BuildHasher, DefaultHasher, Hasher};

pub type HashMap<Key, Value> = std::collections::HashMap<Key, Value, Seeded>;
pub type HashSet<Key> = std::collections::HashSet<Key, Seeded>;

#[derive(Clone)]
pub struct Seeded(u64);

impl Default for Seeded {
    fn default() -> Self {
        Self(fastrand::u64(..))
    }
}

impl BuildHasher for Seeded {
    type Hasher = DefaultHasher;

    fn build_hasher(&self) -> DefaultHasher {
        let mut hasher = DefaultHasher::new();
        hasher.write_u64(self.0);
        hasher
    }
}

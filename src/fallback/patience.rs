//! Bounds the time for which the fallback holds the disruption controller's only worker.
//!
//! Waiting is paid from allowances that refill with time: small ones for writes that stay failures, and larger ones for
//! those that are completed. A namespace's is smaller than the one that all share, so one tenant cannot use that up.
//! When one runs low, a write is only completed if that needs no wait and no read.

use std::{
    sync::{Mutex, PoisonError},
    time::Duration,
};

use tokio::time::Instant;

use crate::{collections::HashMap, timings::FALLBACK_PATIENCE};

/// At most `burst` at once, and one part in `one_in` of the time over a long run.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
struct Allowance {
    burst: Duration,
    one_in: u32,
}

const fn allowance(seconds: u64, one_in: u32) -> Allowance {
    Allowance {
        burst: Duration::from_secs(seconds),
        one_in,
    }
}

/// Each has a namespace's, and the shared one.
const IN_VAIN: [Allowance; 2] = [allowance(3, 5), allowance(6, 3)];
const COMPLETED: [Allowance; 2] = [allowance(8, 3), allowance(16, 2)];
/// A completed write may take this long for free. By default the controller pauses as long between two writes.
const FREE: Duration = Duration::from_millis(50);

type Key = (Option<String>, Allowance);

/// The moment at which each allowance is full again.
#[derive(Default)]
pub struct Patience(Mutex<HashMap<Key, Instant>>);

fn keys(namespace: &str, [own, shared]: [Allowance; 2]) -> [Key; 2] {
    [(Some(namespace.into()), own), (None, shared)]
}

impl Patience {
    /// How long a write in this namespace may wait. It is all or nothing, since a read that is cut short is wasted.
    pub fn left(&self, namespace: &str, now: Instant) -> Duration {
        let full_at = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let has_enough = |key: Key| {
            let spent = full_at.get(&key).map_or(Duration::ZERO, |at| {
                at.saturating_duration_since(now) / key.1.one_in
            });
            spent + FALLBACK_PATIENCE <= key.1.burst
        };
        let mut all = keys(namespace, IN_VAIN)
            .into_iter()
            .chain(keys(namespace, COMPLETED));
        if all.all(has_enough) {
            FALLBACK_PATIENCE
        } else {
            Duration::ZERO
        }
    }

    pub fn spend(&self, namespace: &str, waited: Duration, is_completed: bool, now: Instant) {
        let (cost, allowances) = if is_completed {
            (waited.saturating_sub(FREE), COMPLETED)
        } else {
            (waited, IN_VAIN)
        };
        let mut full_at = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        full_at.retain(|_, at| *at > now);
        for key @ (_, Allowance { burst, one_in }) in keys(namespace, allowances) {
            let at = full_at.entry(key).or_insert(now);
            *at = (*at + cost * one_in).min(now + burst * one_in);
        }
    }
}

#[test]
fn one_tenant_gets_a_bounded_share_and_leaves_the_others_theirs() {
    for (is_completed, [own, _]) in [(false, IN_VAIN), (true, COMPLETED)] {
        let (patience, start) = (Patience::default(), Instant::now());
        let (mut now, mut waits) = (start, 0);
        for _ in 0..1000 {
            let wait = patience.left("greedy", now);
            patience.spend("greedy", wait, is_completed, now);
            waits += u32::from(!wait.is_zero());
            now += wait + Duration::from_millis(50);
            assert_eq!(patience.left("other", now), FALLBACK_PATIENCE);
        }
        assert!(
            waits > 10
                && (FALLBACK_PATIENCE - FREE) * waits <= own.burst + (now - start) / own.one_in,
            "{waits}"
        );
    }
}

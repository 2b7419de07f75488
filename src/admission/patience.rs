//! Bounds the time for which the fallback holds the disruption controller's only worker.
//!
//! Waiting is paid from two allowances that refill with time. A namespace's is the smaller, so that one tenant cannot
//! use up the one that all share. With nothing left, a write is only completed if that needs no wait and no read.

use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use tokio::time::Instant;

use crate::timings::FALLBACK_PATIENCE;

/// At most `burst` at once, and one part in `one_in` of the time over a long run.
#[derive(Clone, Copy)]
struct Allowance {
    burst: Duration,
    one_in: u32,
}

const PER_NAMESPACE: Allowance = Allowance { burst: Duration::from_secs(2), one_in: 5 };
const SHARED: Allowance = Allowance { burst: Duration::from_secs(4), one_in: 3 };
/// A completed write may take this long for free. By default the controller pauses as long between two writes.
const FREE: Duration = Duration::from_millis(50);

/// The moment at which each allowance is full again.
#[derive(Default)]
pub struct Patience(Mutex<HashMap<Option<String>, Instant>>);

fn allowances(namespace: &str) -> [(Option<String>, Allowance); 2] {
    [(Some(namespace.into()), PER_NAMESPACE), (None, SHARED)]
}

impl Patience {
    /// How long a write in this namespace may wait.
    pub fn left(&self, namespace: &str, now: Instant) -> Duration {
        let full_at = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let left = |(key, allowance): (_, Allowance)| {
            let spent =
                full_at.get(&key).map_or(Duration::ZERO, |at| at.saturating_duration_since(now) / allowance.one_in);
            allowance.burst.saturating_sub(spent)
        };
        allowances(namespace).into_iter().map(left).fold(FALLBACK_PATIENCE, Duration::min)
    }

    pub fn spend(&self, namespace: &str, waited: Duration, is_completed: bool, now: Instant) {
        let cost = if is_completed { waited.saturating_sub(FREE) } else { waited };
        let mut full_at = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        full_at.retain(|_, at| *at > now);
        for (key, allowance) in allowances(namespace) {
            let at = full_at.entry(key).or_insert(now);
            *at = (*at + cost * allowance.one_in).min(now + allowance.burst * allowance.one_in);
        }
    }
}

#[test]
fn one_tenant_gets_a_bounded_share_and_leaves_the_others_theirs() {
    let (patience, start) = (Patience::default(), Instant::now());
    let (mut now, mut held) = (start, Duration::ZERO);
    for _ in 0..1000 {
        let wait = patience.left("greedy", now);
        patience.spend("greedy", wait, false, now);
        held += wait;
        now += wait + Duration::from_millis(50);
        assert_eq!(patience.left("other", now), FALLBACK_PATIENCE);
    }
    assert!(held <= PER_NAMESPACE.burst + (now - start) / PER_NAMESPACE.one_in, "{held:?}");
}

//! When each object may next be written to: a back-off for each, and a share of the writes in flight for each namespace.

use std::{hash::Hash, time::Duration};

use http::StatusCode;
use tokio::time::Instant;

use crate::{
    collections::HashMap,
    k8s::client::{ApiError, Rewrite},
};

/// An object that has needed no write for this long after its back-off is forgotten.
const MEMORY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct Policy {
    pub first_wait: Duration,
    pub growth: f64,
    pub longest_wait: Duration,
    pub in_flight: usize,
    /// It keeps a namespace whose admission hangs from holding up the others.
    pub in_flight_per_namespace: usize,
}

pub struct Scheduler<Key> {
    policy: Policy,
    attempts: HashMap<Key, Attempts>,
    /// The namespace of each write.
    in_flight: HashMap<Key, String>,
    /// The namespaces for which kube-apiserver has sent a `Retry-After`.
    paused: HashMap<String, Instant>,
}

/// An object's recent writes. Successes count too: that is how a write that keeps being undone slows down.
#[derive(Clone, Copy)]
pub struct Attempts {
    pub successes: u32,
    pub failures: u32,
    last: Instant,
    pub next: Instant,
}

/// When a write may start. A later variant is a longer wait.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Turn {
    Now,
    At(Instant),
    /// A write in flight must end first, which starts a new round by itself.
    AfterAnother,
}

impl Turn {
    pub fn at(moment: Option<Instant>, now: Instant) -> Self {
        match moment {
            Some(moment) if moment > now => Self::At(moment),
            _ => Self::Now,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Outcome {
    Success,
    Failure,
    /// It says nothing about this object: it acted on old news, or was told to slow down.
    Void,
}

impl Outcome {
    pub fn of(result: &Result<Rewrite, ApiError>) -> Self {
        match result {
            Ok(Rewrite::Done) => Self::Success,
            Err(error) if !error.is(StatusCode::TOO_MANY_REQUESTS) => Self::Failure,
            _ => Self::Void,
        }
    }
}

impl Policy {
    fn wait_after(self, attempts: u32) -> Duration {
        let factor = self.growth.powf(attempts.saturating_sub(1).into());
        Duration::from_secs_f64(
            self.longest_wait
                .as_secs_f64()
                .min(self.first_wait.as_secs_f64() * factor),
        )
    }
}

impl Attempts {
    pub fn count(self) -> u32 {
        self.successes + self.failures
    }
}

impl<Key: Clone + Eq + Hash> Scheduler<Key> {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            attempts: HashMap::default(),
            in_flight: HashMap::default(),
            paused: HashMap::default(),
        }
    }

    pub fn attempts(&self, key: &Key) -> Option<Attempts> {
        self.attempts.get(key).copied()
    }

    pub fn is_in_flight(&self, key: &Key) -> bool {
        self.in_flight.contains_key(key)
    }

    pub fn turn_of(&self, key: &Key, now: Instant) -> Turn {
        if self.is_in_flight(key) {
            return Turn::AfterAnother;
        }
        Turn::at(self.attempts(key).map(|attempts| attempts.next), now)
    }

    pub fn turn_in(&self, namespace: &str, now: Instant) -> Turn {
        let neighbours = self
            .in_flight
            .values()
            .filter(|other| *other == namespace)
            .count();
        if self.in_flight.len() >= self.policy.in_flight
            || neighbours >= self.policy.in_flight_per_namespace
        {
            return Turn::AfterAnother;
        }
        Turn::at(self.paused.get(namespace).copied(), now)
    }

    /// Starts the write if its turn has come, and returns that turn.
    pub fn try_to_start(&mut self, key: Key, namespace: &str, now: Instant) -> Turn {
        let turn = self.turn_of(&key, now).max(self.turn_in(namespace, now));
        if turn == Turn::Now {
            self.start(key, namespace);
        }
        turn
    }

    pub fn start(&mut self, key: Key, namespace: &str) {
        self.in_flight.insert(key, namespace.into());
    }

    pub fn finish(
        &mut self,
        key: &Key,
        outcome: Outcome,
        retry_after: Option<Duration>,
        now: Instant,
    ) -> Attempts {
        if let Some((namespace, wait)) = self.in_flight.remove(key).zip(retry_after) {
            self.paused.insert(namespace, now + wait);
        }

        let first = Attempts {
            successes: 0,
            failures: 0,
            last: now,
            next: now,
        };
        let attempts = self.attempts.entry(key.clone()).or_insert(first);
        match outcome {
            Outcome::Success => attempts.successes += 1,
            Outcome::Failure => attempts.failures += 1,
            Outcome::Void => {}
        }
        attempts.last = now;
        attempts.next = now + self.policy.wait_after(attempts.count());
        *attempts
    }

    /// Starts the back-off over. The next write comes no later than `gap` after the last one.
    pub fn restart(&mut self, key: &Key, gap: Duration) {
        if let Some(old) = self.attempts.get_mut(key) {
            *old = Attempts {
                successes: 0,
                failures: 0,
                last: old.last,
                next: old.next.min(old.last + gap),
            };
        }
    }

    pub fn forget(&mut self, key: &Key) {
        self.attempts.remove(key);
    }

    pub fn forget_the_past(&mut self, now: Instant) {
        self.paused.retain(|_, until| *until > now);
        self.attempts
            .retain(|_, attempts| now < attempts.next + (attempts.next - attempts.last) + MEMORY);
        if self.attempts.is_empty() {
            self.attempts.shrink_to_fit();
        }
    }
}

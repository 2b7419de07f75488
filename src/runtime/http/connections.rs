//! The open connections of one port. At the limit a new one displaces an old one, so idle clients crowd out nobody.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::{
    sync::watch,
    task::{AbortHandle, Id},
    time::Instant,
};

use crate::collections::HashMap;

/// How a connection is being used.
#[derive(Clone, Copy)]
struct Use {
    is_protected: bool,
    requests: usize,
    last_active: Instant,
}

/// One connection's place. The listener waits at shutdown until every one of these is dropped.
#[derive(Clone)]
pub struct Slot {
    used: Arc<Mutex<Use>>,
    pub(super) closing: watch::Receiver<()>,
}

/// Counts a request as in progress until it is dropped.
pub(super) struct InProgress(Arc<Mutex<Use>>);

#[derive(Default)]
pub(super) struct Connections(HashMap<Id, (AbortHandle, Arc<Mutex<Use>>)>);

fn lock(used: &Mutex<Use>) -> MutexGuard<'_, Use> {
    used.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Slot {
    pub(super) fn new(closing: watch::Receiver<()>) -> Self {
        let used = Use {
            is_protected: false,
            requests: 0,
            last_active: Instant::now(),
        };
        Self {
            used: Arc::new(Mutex::new(used)),
            closing,
        }
    }

    /// For a peer that has proved to be kube-apiserver. It is never displaced.
    pub fn protect(&self) {
        lock(&self.used).is_protected = true;
    }

    pub(super) fn last_active(&self) -> Instant {
        lock(&self.used).last_active
    }

    pub(super) fn begin_request(&self) -> InProgress {
        let mut used = lock(&self.used);
        used.requests += 1;
        used.last_active = Instant::now();
        InProgress(self.used.clone())
    }
}

impl Drop for InProgress {
    fn drop(&mut self) {
        lock(&self.0).requests -= 1;
    }
}

impl Connections {
    pub fn add(&mut self, task: AbortHandle, slot: &Slot) {
        self.0.insert(task.id(), (task, slot.used.clone()));
    }

    pub fn is_full(&mut self, most: usize) -> bool {
        self.0.retain(|_, (task, _)| !task.is_finished());
        self.0.len() >= most
    }

    /// Closes the connection that has idled longest, or else a busy one. Returns false if all are protected.
    pub fn displace_one(&mut self) -> bool {
        let uses = self.0.iter().map(|(id, (_, used))| (*lock(used), *id));
        let victim = uses
            .filter(|(used, _)| !used.is_protected)
            .min_by_key(|(used, _)| (used.requests > 0, used.last_active));
        victim
            .and_then(|(_, id)| self.0.remove(&id))
            .inspect(|(task, _)| task.abort())
            .is_some()
    }
}

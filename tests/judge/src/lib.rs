//! Reads the history of a cluster, and says whether an admission broke a limit or a zone, and what work never ended.
//!
//! It shares no code with the product, and follows the manual. Where the history leaves open what the server could
//! have known, it decides for the server.

mod history;
pub mod json;
mod limits;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use serde_json::Value;

use self::{
    history::{Asked, History},
    json::{Json, reserved_uids},
    limits::Disruption,
};

/// The judge has no time of day, so only this value of `ignore-until` sets a node aside.
pub const FAR_FUTURE: &str = "2099-01-01T00:00:00Z";

/// Nodes and pods are named by their uid. Each object has its `kind`.
#[derive(Clone, Debug)]
pub enum Fact {
    Stored(Arc<Value>),
    Deleted(Arc<Value>),
    /// A request to disrupt this node or pod begins. The server's view of all but pods may be that much older.
    Asked(String, Duration),
    /// Nothing holds this node's drain any more.
    Drained(String),
    /// The node is about to be deleted with no drain, and the server cannot miss that.
    Lost(String),
    /// The node has no guard pod that its drain would wait for.
    Open(String),
    /// No replica may be left that remembers the reservations whose ConfigMap is deleted next.
    MayForget,
    /// The node is uncordoned and running, and its maintenance is over.
    Back(String),
    /// These two come just before the pod's deletion is stored.
    Evicted(String),
    Rolled(String),
    /// etcd has these objects again, from a backup of that time.
    Restored(Duration, Vec<Arc<Value>>),
    /// Work that must end, by a name of its own.
    Began(String),
    Ended(String),
}

#[derive(Default)]
pub struct Judge {
    history: History,
    unfinished: BTreeSet<String>,
    /// Whether the next reservations that are stored stand in for lost ones.
    is_recovering: bool,
    /// How many admissions were held to a limit.
    pub judged: usize,
}

impl Judge {
    /// Takes the facts in the order in which they happened. The `Err` says which limit this one broke.
    pub fn observe(&mut self, at: Duration, fact: &Fact) -> Result<(), String> {
        let history = &mut self.history;
        history.now = at.max(history.now + Duration::from_nanos(1));
        match fact {
            Fact::Stored(object) if object["kind"] == "ConfigMap" => {
                return self.note_reserved(object);
            }
            Fact::Deleted(object) if object["kind"] == "ConfigMap" => self.is_recovering = true,
            Fact::Lost(node) => history.lose(node),
            Fact::MayForget => history.may_forget = true,
            Fact::Open(node) => {
                history.guarded_since.remove(node);
            }
            Fact::Stored(object) => history.store(object),
            Fact::Deleted(object) => history.delete(object),
            // Its node counts as down already, although that may end before the deletion is stored.
            Fact::Asked(uid, _)
                if history
                    .pods
                    .get(uid)
                    .is_some_and(|pod| history.reserved.contains(&pod.node)) =>
            {
                history.asked.remove(uid);
            }
            Fact::Asked(uid, lag) => {
                let at = history.now;
                history.asked.insert(
                    uid.clone(),
                    Asked {
                        at,
                        view_from: at.saturating_sub(*lag),
                    },
                );
            }
            Fact::Drained(node) => {
                let is_reserved = history.reserved.contains(node);
                let was_guarded = history.was_guarded(node);
                history.guarded_since.remove(node);
                // A node that has yet to get a guard pod is lost like one that dies.
                if was_guarded || is_reserved {
                    let verdict = if is_reserved {
                        Ok(())
                    } else {
                        self.check(Disruption::Drain, node)
                    };
                    self.history.leave(node).is_drained |= was_guarded;
                    return verdict;
                }
            }
            Fact::Back(node) => {
                history.away.remove(node);
            }
            Fact::Evicted(pod) => return self.check(Disruption::Eviction, pod),
            Fact::Rolled(pod) => return self.check(Disruption::Rollout, pod),
            Fact::Restored(backup_time, objects) => {
                history.restore(*backup_time, objects);
                self.is_recovering = objects
                    .iter()
                    .all(|object| object["data"]["reservations"].is_null());
            }
            Fact::Began(work) => {
                self.unfinished.insert(work.clone());
            }
            Fact::Ended(work) => {
                self.unfinished.remove(work);
            }
        }
        Ok(())
    }

    pub fn unfinished(&self) -> Vec<String> {
        let reservations = self
            .history
            .reserved
            .iter()
            .map(|uid| format!("the reservation of {}", self.history.name_of(uid)));
        self.unfinished
            .iter()
            .cloned()
            .chain(reservations)
            .collect()
    }

    /// A reservation is an admission, also if its answer is lost. From then on its node goes without waiting.
    fn note_reserved(&mut self, config_map: &Value) -> Result<(), String> {
        if config_map.name() != "daemonset-scale-guard"
            || config_map["data"]["reservations"].is_null()
        {
            return Ok(());
        }
        let listed = BTreeSet::from_iter(reserved_uids(config_map));
        if std::mem::take(&mut self.is_recovering) {
            if self.history.may_forget {
                self.history.forget_what_left_no_trace(&listed);
            }
            self.history.reserved = listed.clone();
        }
        self.history
            .away
            .retain(|node, away| away.is_drained || listed.contains(node));
        let earlier = std::mem::replace(&mut self.history.reserved, listed.clone());
        for node in listed.difference(&earlier) {
            if self
                .history
                .lives
                .get(node)
                .is_some_and(|life| life.deleted_at.is_some())
            {
                continue;
            }
            self.check(Disruption::Drain, node)?;
            self.history.leave(node);
        }
        Ok(())
    }

    fn check(&mut self, disruption: Disruption, uid: &str) -> Result<(), String> {
        if limits::check(&self.history, disruption, uid)? {
            self.judged += 1;
            self.history.paced.insert(uid.into());
        }
        Ok(())
    }
}

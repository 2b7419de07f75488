//! The guard pod goes last. A node that held a place while one of its pods waited for another PDB could deadlock with
//! the node that has used up that PDB.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tokio::time::Instant;

use crate::{
    collections::HashMap,
    k8s::objects::{Node, Pdb, Pod, Taint},
    names,
    pdb::{
        eviction_api::{self, Answer},
        owner_references, placement,
    },
};

/// A pod that could have gone for so long is one that the drainer skips, or evicts only after the guard pod.
const PATIENCE: Duration = Duration::from_secs(10);
/// Longer than the pause between a drainer's attempts.
const MEMORY: Duration = Duration::from_secs(900);

/// A pod under a PDB that a drain has yet to evict.
pub struct Remaining<'a> {
    pod: &'a Pod,
    pub answer: Answer,
    /// Its PDB's last transition. While that stays the same, so has the answer.
    transition: Option<Timestamp>,
}

impl Remaining<'_> {
    pub fn message(&self, node: &str) -> String {
        format!(
            "Node {node} must wait until {}, which has a disruption budget of its own, has been evicted from it: {}.",
            self.pod.metadata.key(),
            self.answer.reason
        )
    }
}

/// `pods` are those on the node.
pub fn remaining<'a, 'b>(
    node: &Node,
    pods: &'a [Pod],
    pdbs_of: impl Fn(&Pod) -> Vec<&'b Pdb>,
) -> Vec<Remaining<'a>> {
    let is_evicted_by_drains = |pod: &&Pod| {
        let karpenter_skips_it = node.is_tainted_by_karpenter()
            && placement::tolerates(&pod.spec, &Taint::of_karpenter());
        owner_references::daemonset(&pod.metadata.owner_references).is_none()
            && !pod.is_static()
            && !pod.name().starts_with(names::GUARD)
            && !karpenter_skips_it
    };
    let mut remaining = Vec::new();
    for pod in pods.iter().filter(is_evicted_by_drains) {
        let pdbs = pdbs_of(pod);
        if !pdbs.is_empty() && !pod.is_terminating() && !pod.is_finished() && !node.is_dead() {
            remaining.push(Remaining {
                pod,
                answer: eviction_api::answer(pod, &pdbs, None),
                transition: pdbs.first().and_then(|pdb| pdb.status.last_transition()),
            });
        }
    }
    remaining
}

/// The pods that their PDBs would let go, by uid.
#[derive(Default)]
pub struct Evictable(HashMap<String, Seen>);

struct Seen {
    at: Instant,
    transition: Option<Timestamp>,
}

impl Evictable {
    /// Notes what is seen now, and drops the pods that the drainer evidently skips.
    pub fn drop_skipped(&mut self, remaining: &mut Vec<Remaining>, now: Instant) {
        self.0.retain(|_, seen| now < seen.at + MEMORY);
        for Remaining {
            pod,
            answer,
            transition,
        } in remaining.iter()
        {
            let uid = &pod.metadata.uid;
            if !answer.allowed {
                self.0.remove(uid);
            } else if self
                .0
                .get(uid)
                .is_none_or(|seen| seen.transition != *transition)
            {
                self.0.insert(
                    uid.clone(),
                    Seen {
                        at: now,
                        transition: *transition,
                    },
                );
            }
        }
        remaining.retain(|Remaining { pod, .. }| {
            self.0
                .get(&pod.metadata.uid)
                .is_none_or(|seen| now < seen.at + PATIENCE)
        });
    }
}

#[test]
fn a_pod_is_waited_for_until_it_could_have_gone_for_a_while() {
    let (pod, start) = (Pod::default(), Instant::now());
    let mut evictable = Evictable::default();
    for (second, allowed, transition, waits) in [
        (0, true, 0, true),
        (9, true, 0, true),
        (10, true, 0, false),
        (11, false, 11, true),
        (25, true, 20, true),
        (60, true, 55, true),
        (360, true, 55, false),
    ] {
        let answer = Answer {
            allowed,
            reason: String::new(),
        };
        let transition = Timestamp::from_second(transition).ok();
        let mut remaining = vec![Remaining {
            pod: &pod,
            answer,
            transition,
        }];
        evictable.drop_skipped(&mut remaining, start + Duration::from_secs(second));
        assert_eq!(!remaining.is_empty(), waits, "{second}");
    }
}

//! Hands what happened on a real control plane to the simulation's judge, in etcd's order.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use judge::{Fact, Judge, json::is_terminating};
use testbed::{
    Json, Scene,
    client::{Recording, version_of},
    guard::{CONFIG_MAPS, PODS},
};

/// Of a replica's view of nodes, PDBs and DaemonSets.
const LAG: Duration = Duration::from_secs(2);

pub struct History {
    began: Instant,
    recordings: [Recording; 6],
    /// What no object shows, each with the revision that it follows.
    facts: Vec<(u64, Instant, Fact)>,
    /// By uid. Any other pod that is deleted is rolled.
    pub evicted: BTreeSet<String>,
}

impl History {
    pub fn begin(scene: &Scene) -> Self {
        let [pods, pdbs, daemonsets] =
            ["pods", "poddisruptionbudgets", "daemonsets"].map(|resource| scene.path(resource));
        Self {
            began: Instant::now(),
            recordings: [
                &pods,
                &pdbs,
                &daemonsets,
                "/api/v1/nodes",
                PODS,
                CONFIG_MAPS,
            ]
            .map(|path| scene.admin.record(path)),
            facts: Vec::new(),
            evicted: BTreeSet::new(),
        }
    }

    pub fn note(&mut self, scene: &Scene, fact: Fact) {
        self.facts
            .push((version_of(&scene.get("pods?limit=1")), Instant::now(), fact));
    }

    /// Fails at the first admission that broke a limit.
    pub fn judge(&self) -> Judge {
        let (mut facts, mut nodes, mut leaving) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        let mut changes = Vec::from_iter(self.recordings.iter().flat_map(Recording::changes));
        changes.sort_by_key(|change| version_of(&change.state));
        for change in changes {
            let (object, uid) = (
                Arc::new(change.state.clone()),
                change.state.uid().to_owned(),
            );
            let mut tell = |fact| facts.push((version_of(&object), change.seen, fact));
            // The soak breaks no pod during a request, so each may count as asked for just before it is stored.
            match object["kind"].text() {
                "Node" => drop(nodes.insert(uid)),
                "ConfigMap" => nodes
                    .iter()
                    .for_each(|node| tell(Fact::Asked(node.clone(), LAG))),
                "Pod"
                    if (change.is_deletion || is_terminating(&object))
                        && leaving.insert(uid.clone()) =>
                {
                    tell(Fact::Asked(uid.clone(), LAG));
                    tell(if self.evicted.contains(&uid) {
                        Fact::Evicted(uid)
                    } else {
                        Fact::Rolled(uid)
                    });
                }
                _ => {}
            }
            tell(if change.is_deletion {
                Fact::Deleted
            } else {
                Fact::Stored
            }(object.clone()));
        }
        facts.extend(self.facts.clone());
        facts.sort_by_key(|(revision, ..)| *revision);

        let mut judge = Judge::default();
        for (revision, at, fact) in facts {
            if let Err(breach) = judge.observe(at - self.began, &fact) {
                panic!("at revision {revision}: {breach}");
            }
        }
        judge
    }
}

//! One Event on a PDB when a DaemonSet's pods are linked for it, and one when they are unlinked.

use crate::{
    cache::Snapshot,
    collections::{HashMap, HashSet},
    k8s::objects::{ObjectRef, OwnerReference, Resource},
    pdb::coverage::Cluster,
    runtime::events::Event,
    text::counted,
};

#[derive(Default)]
pub struct Announcer {
    /// By PDB and DaemonSet uid.
    linked: HashMap<(ObjectRef, String), OwnerReference>,
    /// Uids of the DaemonSets that have had a pod unlinked since the last Event, other than for a cordon.
    unlinking: HashSet<String>,
    /// What is already linked when a term begins is no news.
    has_baseline: bool,
}

impl Announcer {
    pub fn note_unlinking(&mut self, daemonset_uid: &str) {
        self.unlinking.insert(daemonset_uid.to_owned());
    }

    /// `unsettled` has the uids of the DaemonSets with pods that still wait for a patch.
    pub fn news(&mut self, snapshot: Snapshot, unsettled: &HashSet<&str>) -> Vec<Event> {
        let event = |about: &ObjectRef, reason, message| {
            Event::normal(Resource::PDBS, about.clone(), reason, message)
        };
        let mut news = Vec::new();
        let mut current = HashSet::default();
        for pdb in snapshot.pdbs().all() {
            let Ok(coverage) = snapshot.coverage(pdb) else {
                continue;
            };
            for pods in coverage.daemonsets.iter().filter(|pods| pods.linked() > 0) {
                let Some(owner) = pods.groups.first().and_then(|group| group.daemonset()) else {
                    continue;
                };
                let pair = (ObjectRef::from(&pdb.metadata), owner.uid.clone());
                let is_settled = !unsettled.contains(owner.uid.as_str());
                if (is_settled || !self.has_baseline && !pods.has_unlinked())
                    && !self.linked.contains_key(&pair)
                {
                    self.linked.insert(pair.clone(), owner.clone());
                    if self.has_baseline {
                        let linked = counted(pods.linked(), "pod");
                        let name = &owner.name;
                        let message = format!(
                            "Linked {linked} of DaemonSet {name}, so that this PDB can read its scale"
                        );
                        news.push(event(&pair.0, "Linked", message));
                    }
                }
                current.insert(pair);
            }
        }
        self.linked.retain(|pair, owner| {
            let (pdb, uid) = pair;
            if current.contains(pair) || unsettled.contains(uid.as_str()) {
                return true;
            }
            if self.unlinking.contains(uid) {
                news.push(event(
                    pdb,
                    "Unlinked",
                    format!("Unlinked the pods of DaemonSet {}", owner.name),
                ));
                return false;
            }
            // No pod just now. If both objects remain, the next pod is no news either.
            let still_there = snapshot.pdbs().get(&pdb.namespace, &pdb.name);
            still_there.is_some_and(|found| found.metadata.uid == pdb.uid)
                && snapshot.daemonset(&pdb.namespace, owner).is_some()
        });
        self.unlinking
            .retain(|uid| unsettled.contains(uid.as_str()));
        self.has_baseline = true;
        news
    }
}

//! What the leader's loops have yet to look at, so that their work follows the changes and not the cluster's size.

use crate::collections::HashSet;

/// Nobody takes the changes on a replica that does not lead, so they must not pile up.
const MOST_PDBS: usize = 4096;

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct PdbKey {
    pub namespace: String,
    pub name: String,
}

#[derive(Debug, Default)]
pub struct ChangedPdbs {
    pub all: bool,
    pub keys: HashSet<PdbKey>,
}

/// Each grows whenever one of the leader's loops may have work.
#[derive(Clone, Copy, Debug, Default)]
pub struct Revisions {
    pub pdbs: u64,
    pub links: u64,
    pub guard: u64,
    pub floors: u64,
}

#[derive(Debug, Default)]
pub struct Changes {
    pub pdbs: ChangedPdbs,
    pub revisions: Revisions,
    /// Whether anything was noted since waiters were last woken.
    pub has_news: bool,
    /// How often they were woken.
    pub wakeups: u64,
}

impl Changes {
    pub fn pdb(&mut self, namespace: &str, name: &str) {
        self.has_news = true;
        self.revisions.pdbs += 1;
        if self.pdbs.keys.len() >= MOST_PDBS {
            self.all_pdbs();
        } else if !self.pdbs.all {
            self.pdbs.keys.insert(PdbKey {
                namespace: namespace.into(),
                name: name.into(),
            });
        }
    }

    pub fn all_pdbs(&mut self) {
        self.has_news = true;
        self.revisions.pdbs += 1;
        self.pdbs = ChangedPdbs {
            all: true,
            keys: HashSet::default(),
        };
    }

    pub fn links(&mut self) {
        self.has_news = true;
        self.revisions.links += 1;
    }

    pub fn guard(&mut self) {
        self.has_news = true;
        self.revisions.guard += 1;
    }

    pub fn floors(&mut self) {
        self.has_news = true;
        self.revisions.floors += 1;
    }

    pub fn everything(&mut self) {
        self.floors();
        self.guard();
        self.all_pdbs();
        self.links();
    }
}

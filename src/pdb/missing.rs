//! A guarded PDB or DaemonSet that is deleted may be about to be made again, so it holds its nodes for a while.
//!
//! The guarded PDBs are stored beside the reservations. A replica that has just started, or whose watch lags, then knows
//! what it lacks.

use k8s_openapi::jiff::Timestamp;

use super::{
    coverage::{Cluster, Coverage},
    placement,
    reservations::{GuardedPdb, Reservations},
};
use crate::{
    k8s::objects::{DaemonSet, Node},
    timings::TIME_TO_REPLACE_A_PDB,
};

/// It only adds to what is stored. [`update`] takes away.
pub fn remember(coverage: &Coverage, reservations: &mut Reservations) {
    let key = coverage.pdb.metadata.key();
    let mut entry = reservations.pdbs.get(&key).cloned().unwrap_or_default();
    entry.daemon_sets.extend(
        coverage
            .known_daemonsets()
            .map(|daemonset| daemonset.metadata.name.clone()),
    );
    reservations.remember(key, entry);
}

/// The stored PDBs that may concern this node, and that the view does not show whole.
pub fn awaited_on<'a>(
    view: &'a dyn Cluster,
    reservations: &'a Reservations,
    node: &'a Node,
) -> impl Iterator<Item = &'a str> {
    let awaited = reservations.pdbs.iter().filter(move |(key, entry)| {
        // While a DaemonSet is missing, nobody knows which nodes it had.
        daemonsets_of(view, key, entry).any(|daemonset| {
            daemonset.is_none_or(|daemonset| {
                placement::is_selected(daemonset.pod_spec(), node) && !is_guarded(view, key)
            })
        })
    });
    awaited.map(|(key, _)| key.as_str())
}

/// Whether the view does not show some stored PDB whole.
pub fn is_any_awaited(view: &dyn Cluster, reservations: &Reservations) -> bool {
    reservations.pdbs.iter().any(|(key, entry)| {
        !is_guarded(view, key)
            || daemonsets_of(view, key, entry).any(|daemonset| daemonset.is_none())
    })
}

/// Whether this DaemonSet, given by namespace and name, or a PDB of it is missing.
pub fn awaits(view: &dyn Cluster, reservations: &Reservations, daemonset: &str) -> bool {
    let exists = daemonset
        .split_once('/')
        .is_some_and(|(namespace, name)| view.daemonset_named(namespace, name).is_some());
    reservations
        .pdbs
        .iter()
        .any(|(key, entry)| has(key, entry, daemonset) && !(exists && is_guarded(view, key)))
}

/// The stored PDBs of this DaemonSet that the view does not show as guarded.
pub fn awaited_by<'a>(
    view: &dyn Cluster,
    reservations: &'a Reservations,
    daemonset: &DaemonSet,
) -> Vec<&'a str> {
    let daemonset = daemonset.metadata.key();
    let awaited = reservations
        .pdbs
        .iter()
        .filter(|(key, entry)| has(key, entry, &daemonset) && !is_guarded(view, key));
    awaited.map(|(key, _)| key.as_str()).collect()
}

/// The DaemonSets of the stored PDBs, each as its namespace and name.
pub fn daemonsets(reservations: &Reservations) -> impl Iterator<Item = (&str, &str)> {
    let pdbs = reservations.pdbs.iter();
    pdbs.flat_map(|(key, entry)| {
        entry
            .daemon_sets
            .iter()
            .map(|name| (namespace_of(key), name.as_str()))
    })
}

/// Brings the stored PDBs up to date. The view has every PDB and DaemonSet that was made up to `known_until`.
pub fn update(
    view: &dyn Cluster,
    guarded: &[Coverage],
    reservations: &mut Reservations,
    known_until: Timestamp,
    now: Timestamp,
) {
    reservations.pdbs.retain(|key, entry| {
        let exists = key
            .split_once('/')
            .is_some_and(|(namespace, name)| view.pdb(namespace, name).is_some());
        let is_whole =
            exists && daemonsets_of(view, key, entry).all(|daemonset| daemonset.is_some());
        if is_whole {
            entry.missing_since = None;
            return is_guarded(view, key);
        }
        view.age(*entry.missing_since.get_or_insert(now), known_until) < TIME_TO_REPLACE_A_PDB
    });
    for coverage in guarded {
        remember(coverage, reservations);
    }
}

fn is_guarded(view: &dyn Cluster, key: &str) -> bool {
    let pdb = key
        .split_once('/')
        .and_then(|(namespace, name)| view.pdb(namespace, name));
    pdb.is_some_and(|pdb| Coverage::of(view, pdb).is_guarded())
}

fn namespace_of(key: &str) -> &str {
    key.split('/').next().unwrap_or_default()
}

/// Whether the PDB of this key has the DaemonSet of that key.
pub fn has(key: &str, entry: &GuardedPdb, daemonset: &str) -> bool {
    daemonset.split_once('/').is_some_and(|(namespace, name)| {
        namespace == namespace_of(key) && entry.daemon_sets.contains(name)
    })
}

/// `None` for each that is gone.
fn daemonsets_of<'a>(
    view: &'a dyn Cluster,
    key: &str,
    entry: &GuardedPdb,
) -> impl Iterator<Item = Option<&'a DaemonSet>> {
    entry
        .daemon_sets
        .iter()
        .map(move |name| view.daemonset_named(namespace_of(key), name))
}

//! A pod's owner references with and without the link.

use crate::{k8s::objects::OwnerReference, names};

const APPS: &str = "apps/v1";

fn is_ours(owner: &OwnerReference) -> bool {
    owner.api_version == names::API_VERSION && owner.kind == names::KIND
}

fn is_real(owner: &OwnerReference) -> bool {
    owner.api_version == APPS && owner.kind == names::KIND
}

fn controls(owner: &OwnerReference) -> bool {
    owner.controller == Some(true)
}

pub fn controller(owners: &[OwnerReference]) -> Option<&OwnerReference> {
    owners.iter().find(|owner| controls(owner))
}

/// Our own reference.
pub fn link(owners: &[OwnerReference]) -> Option<&OwnerReference> {
    owners.iter().find(|owner| is_ours(owner))
}

pub fn is_linked(owners: &[OwnerReference]) -> bool {
    link(owners).is_some()
}

/// Whether the link is whole. A strategic merge can collapse the pair into ours alone.
pub fn has_both(owners: &[OwnerReference]) -> bool {
    link(owners).is_some_and(|ours| {
        owners
            .iter()
            .any(|owner| is_real(owner) && owner.uid == ours.uid)
    })
}

/// The DaemonSet that controls the pod, directly or through the link.
pub fn daemonset(owners: &[OwnerReference]) -> Option<&OwnerReference> {
    controller(owners).filter(|owner| is_real(owner) || is_ours(owner))
}

/// Ours goes right before the real one. That keeps the garbage collector quiet, and lets
/// [`unlinked`] restore the list exactly.
pub fn linked(owners: &[OwnerReference]) -> Vec<OwnerReference> {
    let mut result = Vec::new();
    for mut owner in unlinked(owners) {
        if is_real(&owner) && controls(&owner) {
            let api_version = names::API_VERSION.to_owned();
            result.push(OwnerReference {
                api_version,
                block_owner_deletion: Some(false),
                ..owner.clone()
            });
            // Explicit, because the VPA updater dereferences it unchecked.
            owner.controller = Some(false);
        }
        result.push(owner);
    }
    result
}

pub fn unlinked(owners: &[OwnerReference]) -> Vec<OwnerReference> {
    let twin = |of: &OwnerReference, wanted: fn(&OwnerReference) -> bool| {
        owners
            .iter()
            .find(|owner| wanted(owner) && owner.uid == of.uid)
    };
    let restore = |owner: &OwnerReference| {
        if is_ours(owner) {
            // The pod must not be left without an owner.
            let real = OwnerReference {
                api_version: APPS.to_owned(),
                block_owner_deletion: Some(true),
                ..owner.clone()
            };
            twin(owner, is_real).is_none().then_some(real)
        } else if is_real(owner) && twin(owner, is_ours).is_some_and(controls) {
            Some(OwnerReference {
                controller: Some(true),
                ..owner.clone()
            })
        } else {
            Some(owner.clone())
        }
    };
    owners.iter().filter_map(restore).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn owner(
        api_version: &str,
        uid: &str,
        controller: Option<bool>,
        block: Option<bool>,
    ) -> OwnerReference {
        OwnerReference {
            api_version: api_version.into(),
            kind: "DaemonSet".into(),
            name: "agent".into(),
            uid: uid.into(),
            controller,
            block_owner_deletion: block,
        }
    }

    /// This is what clusters store. Every later release must read it.
    #[test]
    fn the_stored_form() {
        let stored: Vec<OwnerReference> = from_value(json!([
            {"apiVersion": "daemonset-scale.io/v1", "kind": "DaemonSet", "name": "agent", "uid": "u",
             "controller": true, "blockOwnerDeletion": false},
            {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "agent", "uid": "u",
             "controller": false, "blockOwnerDeletion": true},
        ]))
        .unwrap();
        let original = [owner(APPS, "u", Some(true), Some(true))];
        assert_eq!(linked(&original), stored);
        assert_eq!(unlinked(&stored), original);
        assert_eq!(linked(&stored[..1]), stored, "a collapsed pair is mended");
        assert_eq!(unlinked(&stored[..1]), original);
    }

    #[test]
    fn unlinking_restores_any_list_exactly() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (count, controller) = (rng.usize(0..5), rng.usize(0..5));
            let generate = |at: usize| {
                let controls = if at == controller {
                    Some(true)
                } else {
                    [None, Some(false)][rng.usize(..2)]
                };
                let api_version = [APPS, "apps.kruise.io/v1alpha1"][rng.usize(..2)];
                owner(
                    api_version,
                    &at.to_string(),
                    controls,
                    [None, Some(true), Some(false)][rng.usize(..3)],
                )
            };
            let original: Vec<OwnerReference> = (0..count).map(generate).collect();
            let with_link = linked(&original);
            assert_eq!(is_linked(&with_link), daemonset(&original).is_some());
            assert_eq!(linked(&with_link), with_link);
            assert_eq!(unlinked(&with_link), original);
        }
    }
}

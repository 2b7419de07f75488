//! The disruption controller's messages for a PDB that is `SyncFailed`.

use crate::{
    k8s::objects::{OwnerReference, Resource},
    names,
};

/// The kinds of controller that can be listed together, and that need no discovery.
pub const BUILT_IN: [Resource; 3] = [
    Resource::REPLICA_SETS,
    Resource::DEPLOYMENTS,
    Resource::STATEFUL_SETS,
];
/// How many other controllers a PDB may select beside a DaemonSet. Their scales are read at each sync.
const MOST_OWNERS: usize = 500;
/// Each of these takes a request of its own.
const MOST_CUSTOM_OWNERS: usize = 32;
const TOO_MANY: &str = "daemonset-scale reads the scales of at most";

/// `check` sends this failure in a dry run. A webhook that is probed answers with one of the other two.
pub const PROBE: &str = "daemonsets.apps: is the fallback of daemonset-scale there?";
pub const PROBE_ANSWER: &str = "it is there";
pub const PROBE_STALE: &str = "its cache is stale";

pub fn built_in(owner: &OwnerReference) -> Option<Resource> {
    BUILT_IN
        .into_iter()
        .find(|resource| resource.is_kind_of(owner))
}

/// The failure of a PDB that is past a limit.
pub fn too_many_owners(controllers: &[OwnerReference]) -> Option<String> {
    let custom = controllers
        .iter()
        .filter(|controller| built_in(controller).is_none())
        .count();
    (controllers.len() > MOST_OWNERS || custom > MOST_CUSTOM_OWNERS).then(|| {
        format!(
            "{TOO_MANY} {MOST_OWNERS} other controllers for one PDB, of which \
             {MOST_CUSTOM_OWNERS} may be custom resources"
        )
    })
}

/// The chart's `matchConditions` make the same test.
pub fn names_us(failure: &str) -> bool {
    failure.contains(names::GROUP) || failure.contains("daemonsets.apps")
}

/// Why a pod's controller has no scale.
#[derive(Clone, Debug, PartialEq)]
pub enum NoScale {
    /// Holds the resource with its group, as in "jobs.batch".
    NoSubresource(String),
    UnknownKind,
    Gone,
}

impl NoScale {
    /// In the disruption controller's words.
    pub fn message(&self, controller: &OwnerReference, pod: &str) -> String {
        match self {
            Self::NoSubresource(resource) => {
                format!("{resource} does not implement the scale subresource")
            }
            Self::UnknownKind => {
                format!(
                    "no matches for kind {:?} in version {:?}",
                    controller.kind, controller.api_version
                )
            }
            Self::Gone => format!("found no controllers for pod {pod:?}"),
        }
    }
}

/// Whether the failure is about a controller that is no DaemonSet. A message that names nothing could be ours.
pub fn blames_another_owner(failure: &str) -> bool {
    const ABOUT_AN_OWNER: [&str; 6] = [
        TOO_MANY,
        "does not implement the scale subresource",
        "no matches for",
        "found no controllers",
        " is forbidden",
        "(get ",
    ];
    !names_us(failure) && ABOUT_AN_OWNER.iter().any(|phrase| failure.contains(phrase))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_failures_of_other_owners_are_theirs() {
        for (failure, is_theirs) in [
            ("jobs.batch does not implement the scale subresource", true),
            (
                r#"no matches for kind "Widget" in version "example.com/v1""#,
                true,
            ),
            (r#"found no controllers for pod "web-1""#, true),
            (
                "the server is currently unable to handle the request (get widgets.example.com w)",
                true,
            ),
            (
                "the server is currently unable to handle the request (get daemonsets.daemonset-scale.io a)",
                false,
            ),
            (
                "daemonsets.apps does not implement the scale subresource",
                false,
            ),
            (
                r#"no matches for kind "DaemonSet" in group "daemonset-scale.io""#,
                false,
            ),
            ("error trying to reach service: EOF", false),
        ] {
            assert_eq!(blames_another_owner(failure), is_theirs, "{failure}");
        }
    }
}

//! An install, and so which pods are linked, and which PDBs are served or guarded.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

use super::guard_settings;
use crate::{
    k8s::objects::{DaemonSet, Meta, Pdb},
    names,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// Link the pods of every budget that needs it, unless opted out
    #[default]
    All,
    /// Link only where the budget or the DaemonSet has the annotation daemonset-scale.io/link: "true"
    OptIn,
    /// Link nothing
    Off,
}

impl fmt::Display for Mode {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.to_possible_value()
            .map_or(Ok(()), |value| out.write_str(value.get_name()))
    }
}

/// What an object's `daemonset-scale.io/link` annotation says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    Unstated,
    In,
    Out,
}

impl Choice {
    /// A value that we do not understand opts out: in doubt, pods are left alone.
    pub fn of(object: &Meta) -> Self {
        match object.annotations.link.as_deref() {
            None => Self::Unstated,
            Some("true") => Self::In,
            Some(_) => Self::Out,
        }
    }
}

pub fn asks_for_guard(object: &Meta) -> bool {
    object.annotations.guard_drains.as_deref() == Some("true")
}

/// By the PDB or one of its DaemonSets. Zones hold only under the guard, so they ask for it too.
pub fn is_guard_asked_for<'a>(
    pdb: &Pdb,
    daemonsets: impl IntoIterator<Item = &'a DaemonSet>,
) -> bool {
    asks_for_guard(&pdb.metadata)
        || guard_settings::zone_labels(pdb).next().is_some()
        || daemonsets
            .into_iter()
            .any(|daemonset| asks_for_guard(&daemonset.metadata))
}

/// The namespaces in which we act.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scope {
    /// `None` for all.
    pub include: Option<Vec<String>>,
    pub exclude: Vec<String>,
}

impl Scope {
    pub fn contains(&self, namespace: &str) -> bool {
        let is_in = |names: &[String]| names.iter().any(|name| name == namespace);
        self.include.as_deref().is_none_or(is_in) && !is_in(&self.exclude)
    }
}

/// What an install is. The server completes it from its flags as it starts, and the command line from the same flags.
#[derive(Clone, Debug, PartialEq)]
pub struct Install {
    /// The server's own.
    pub namespace: String,
    pub link: Mode,
    pub guard_drains: bool,
    /// Without it no API is served, and nothing is linked. That is the webhook-only install.
    pub has_api_service: bool,
    pub scope: Scope,
    /// An uninstall first deletes the APIService, or without one the fallback's webhook.
    pub is_registered: bool,
}

impl Default for Install {
    fn default() -> Self {
        Self {
            namespace: names::APP.into(),
            link: Mode::All,
            guard_drains: true,
            has_api_service: true,
            scope: Scope::default(),
            is_registered: true,
        }
    }
}

impl Install {
    /// It links and serves nothing, and what it guards waits.
    pub fn unregistered(&self) -> Self {
        Self {
            link: Mode::Off,
            is_registered: false,
            ..self.clone()
        }
    }

    /// Whether a DaemonSet's pod gets the link on a node that is not cordoned. `selecting` are the PDBs that select it.
    pub fn wants_link<'a>(
        &self,
        daemonset: Choice,
        selecting: impl IntoIterator<Item = &'a Pdb>,
    ) -> bool {
        let mut is_needed = false;
        let mut is_asked_for = daemonset == Choice::In;
        for pdb in selecting.into_iter().filter(|pdb| self.serves(pdb)) {
            is_needed = true;
            match Choice::of(&pdb.metadata) {
                Choice::Out => return false,
                Choice::In => is_asked_for = true,
                Choice::Unstated => {}
            }
        }
        let is_permitted = match self.link {
            Mode::All => true,
            Mode::OptIn => is_asked_for,
            Mode::Off => false,
        };
        is_needed && is_permitted && daemonset != Choice::Out
    }

    /// Whether we serve this PDB if it selects a DaemonSet's pod.
    pub fn serves(&self, pdb: &Pdb) -> bool {
        self.is_registered && pdb.needs_scale() && self.scope.contains(&pdb.metadata.namespace)
    }

    /// Whether a PDB in this namespace can be guarded.
    pub fn guards(&self, namespace: &str) -> bool {
        self.guard_drains && self.scope.contains(namespace)
    }

    /// Whether it is guarded if it selects pods of these DaemonSets.
    pub fn guards_pdb<'a>(
        &self,
        pdb: &Pdb,
        daemonsets: impl IntoIterator<Item = &'a DaemonSet>,
    ) -> bool {
        self.guards(&pdb.metadata.namespace) && is_guard_asked_for(pdb, daemonsets)
    }

    /// The names of its ValidatingWebhookConfigurations.
    pub fn validating_webhooks(&self) -> &'static [&'static str] {
        if self.guard_drains {
            &[names::APP, names::GUARD]
        } else {
            &[names::APP]
        }
    }

    pub fn links(&self) -> bool {
        self.link != Mode::Off
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn budget(spec: Value, link: Option<&str>) -> Pdb {
        from_value(
            json!({"metadata": {"annotations": {"daemonset-scale.io/link": link}}, "spec": spec}),
        )
        .unwrap()
    }

    fn wants_link(link: Mode, daemonset: Choice, pdbs: &[Pdb]) -> bool {
        let labels = from_value(json!({"app": "a"})).unwrap();
        Install {
            link,
            ..Install::default()
        }
        .wants_link(daemonset, pdbs.iter().filter(|pdb| pdb.selects(&labels)))
    }

    #[test]
    fn the_scope_binds_the_link_and_the_fallback() {
        let names = |text: &str| text.split_whitespace().map(String::from).collect();
        let mut pdb = budget(json!({"maxUnavailable": 1, "selector": {}}), Some("true"));
        pdb.metadata.namespace = "a".into();
        for (include, exclude, is_in) in [
            ("", "", true),
            ("a b", "b", true),
            ("b", "", false),
            ("a", "a", false),
        ] {
            let scope = Scope {
                include: (!include.is_empty()).then(|| names(include)),
                exclude: names(exclude),
            };
            let install = Install {
                scope,
                ..Install::default()
            };
            assert_eq!(
                [install.wants_link(Choice::In, [&pdb]), install.serves(&pdb)],
                [is_in; 2],
                "{install:?}"
            );
        }
    }

    #[test]
    fn only_a_selecting_budget_that_needs_a_scale_links() {
        let (ours, other) = (
            json!({"matchLabels": {"app": "a"}}),
            json!({"matchLabels": {"app": "b"}}),
        );
        for (spec, linked) in [
            (json!({"maxUnavailable": 0, "selector": ours}), true),
            (json!({"maxUnavailable": "10%", "selector": {}}), true),
            (json!({"minAvailable": "50%", "selector": ours}), true),
            (json!({"minAvailable": 1, "selector": ours}), false),
            (json!({"selector": ours}), false),
            (json!({"maxUnavailable": 1, "selector": other}), false),
            (json!({"maxUnavailable": 1}), false),
        ] {
            let budgets = [budget(spec.clone(), None)];
            assert_eq!(
                wants_link(Mode::All, Choice::Unstated, &budgets),
                linked,
                "{spec}"
            );
        }
    }

    #[test]
    fn false_wins() {
        use {Choice::*, Mode::*};
        let cases: [(Mode, Choice, &[Option<&str>], bool); 10] = [
            (All, Out, &[Some("true")], false),
            (All, In, &[Some("false")], false),
            (All, In, &[Some("False")], false),
            (All, Unstated, &[None, Some("false")], false),
            (All, In, &[], false),
            (OptIn, Unstated, &[None], false),
            (OptIn, In, &[None], true),
            (OptIn, Unstated, &[Some("true")], true),
            (OptIn, Out, &[Some("true")], false),
            (Off, In, &[Some("true")], false),
        ];
        for (mode, daemonset, links, linked) in cases {
            let spec = json!({"maxUnavailable": 1, "selector": {}});
            let budgets: Vec<_> = links
                .iter()
                .map(|link| budget(spec.clone(), *link))
                .collect();
            assert_eq!(
                wants_link(mode, daemonset, &budgets),
                linked,
                "{mode:?} {daemonset:?} {links:?}"
            );
        }
    }
}

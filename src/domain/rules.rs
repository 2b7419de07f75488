//! Which pods are linked, and which PDBs the fallback completes. The webhooks, the leader and `check` all ask here.

use std::fmt;

use clap::ValueEnum;
use k8s_openapi::apimachinery::pkg::version::Info;
use serde::Serialize;

use crate::model::{Meta, Pdb};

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
        self.to_possible_value().map_or(Ok(()), |value| out.write_str(value.get_name()))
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

/// Which PDBs get their failed status writes completed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Fallback {
    /// Complete none
    #[default]
    Off,
    /// Complete those whose pods get the link on a node that is not cordoned
    Linked,
    /// Complete every one that selects DaemonSet pods, opted out or not
    All,
}

impl fmt::Display for Fallback {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| out.write_str(value.get_name()))
    }
}

/// The namespaces in which we link, nudge and complete.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scope {
    /// Empty for all.
    pub include: Vec<String>,
    pub exclude: Vec<String>,
}

impl Scope {
    pub fn contains(&self, namespace: &str) -> bool {
        let is_in = |names: &[String]| names.iter().any(|name| name == namespace);
        (self.include.is_empty() || is_in(&self.include)) && !is_in(&self.exclude)
    }
}

/// What the server's flags ask for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    pub link: Mode,
    pub fallback: Fallback,
    pub unlink_cordoned: bool,
    pub count_misscheduled: bool,
    pub guard_drains: bool,
    /// There is no APIService, and no API is served.
    pub is_webhook_only: bool,
    pub scope: Scope,
}

/// In force while we are not registered with kube-apiserver.
pub static DO_NOTHING: Rules = Rules {
    link: Mode::Off,
    fallback: Fallback::Off,
    unlink_cordoned: false,
    count_misscheduled: false,
    guard_drains: false,
    is_webhook_only: false,
    scope: Scope { include: Vec::new(), exclude: Vec::new() },
};

impl Rules {
    /// Whether a DaemonSet's pod gets the link on a node that is not cordoned. `selecting` are the PDBs that select it.
    pub fn wants_link<'a>(&self, daemonset: Choice, selecting: impl IntoIterator<Item = &'a Pdb>) -> bool {
        let mut is_needed = false;
        let mut is_asked_for = daemonset == Choice::In;
        for pdb in selecting.into_iter().filter(|pdb| self.concerns(pdb)) {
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

    /// Whether this PDB needs us if it selects a DaemonSet's pod.
    pub fn concerns(&self, pdb: &Pdb) -> bool {
        pdb.needs_scale() && self.scope.contains(&pdb.metadata.namespace)
    }

    /// Whether a PDB in this namespace can be guarded.
    pub fn guards(&self, namespace: &str) -> bool {
        self.guard_drains && self.scope.contains(namespace)
    }

    /// Whether the fallback completes this PDB. `wants_links` is [`Self::wants_link`] for all its DaemonSet pods.
    pub fn completes(&self, pdb: &Pdb, wants_links: bool) -> bool {
        self.concerns(pdb) && (self.fallback == Fallback::All || self.fallback == Fallback::Linked && wants_links)
    }

    /// Whether this PDB can be computed: by itself, through links, or by the fallback.
    pub fn serves(&self, pdb: &Pdb, wants_links: bool) -> bool {
        !pdb.needs_scale() || wants_links || self.completes(pdb, wants_links)
    }

    /// Whether any PDB can be made to work. Otherwise this is the read-only install.
    pub fn is_active(&self) -> bool {
        self.link != Mode::Off || self.fallback == Fallback::All
    }

    pub fn has_fallback(&self) -> bool {
        self.is_active() && self.fallback != Fallback::Off
    }

    pub fn unlinks_cordoned(&self) -> bool {
        self.unlink_cordoned && self.link != Mode::Off
    }
}

/// Why pods must not be linked on this cluster, if so.
pub fn version_obstacle(version: &Info) -> Option<String> {
    // Managed clusters report minors such as "30+".
    let number = |text: &str| text.trim_end_matches(|last: char| !last.is_ascii_digit()).parse::<u32>().ok();
    let supported = number(&version.major).zip(number(&version.minor)).is_some_and(|found| found >= (1, 30));
    (!supported).then(|| {
        format!(
            "linking needs Kubernetes 1.30 or later and this cluster runs {}, \
             where server-side apply can fail on a linked pod",
            version.git_version
        )
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn budget(spec: Value, link: Option<&str>) -> Pdb {
        from_value(json!({"metadata": {"annotations": {"daemonset-scale.io/link": link}}, "spec": spec})).unwrap()
    }

    fn wants_link(link: Mode, daemonset: Choice, pdbs: &[Pdb]) -> bool {
        let labels = from_value(json!({"app": "a"})).unwrap();
        Rules { link, ..Rules::default() }.wants_link(daemonset, pdbs.iter().filter(|pdb| pdb.selects(&labels)))
    }

    #[test]
    fn the_scope_binds_the_link_and_the_fallback() {
        let names = |text: &str| text.split_whitespace().map(String::from).collect();
        let mut pdb = budget(json!({"maxUnavailable": 1, "selector": {}}), Some("true"));
        pdb.metadata.namespace = "a".into();
        for (include, exclude, is_in) in [("", "", true), ("a b", "b", true), ("b", "", false), ("a", "a", false)] {
            let scope = Scope { include: names(include), exclude: names(exclude) };
            let rules = Rules { scope, fallback: Fallback::All, ..Rules::default() };
            assert_eq!([rules.wants_link(Choice::In, [&pdb]), rules.completes(&pdb, true)], [is_in; 2], "{rules:?}");
        }
    }

    #[test]
    fn only_a_selecting_budget_that_needs_a_scale_links() {
        let (ours, other) = (json!({"matchLabels": {"app": "a"}}), json!({"matchLabels": {"app": "b"}}));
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
            assert_eq!(wants_link(Mode::All, Choice::Unstated, &budgets), linked, "{spec}");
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
            let budgets: Vec<_> = links.iter().map(|link| budget(spec.clone(), *link)).collect();
            assert_eq!(wants_link(mode, daemonset, &budgets), linked, "{mode:?} {daemonset:?} {links:?}");
        }
    }

    #[test]
    fn old_and_unknown_versions_do_not_link() {
        for (minor, links) in [("29", false), ("30", true), ("30+", true), ("9", false), ("", false)] {
            let version = Info { major: "1".into(), minor: minor.into(), ..Default::default() };
            assert_eq!(version_obstacle(&version).is_none(), links, "1.{minor}");
        }
    }
}

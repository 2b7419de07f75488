//! The flags that decide what the server does. `check` and `explain` take the same ones to preview them.

use clap::ValueEnum;

use crate::{
    domain::rules::{Fallback, Mode, Rules, Scope},
    text::object_name,
};

/// Each is `None` if it was not given.
#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Behaviour")]
pub struct Flags {
    /// Which pods to link [server's default: all]
    #[arg(long, value_enum, value_name = "MODE")]
    pub link: Option<Mode>,
    /// Which PDBs get a failed status write completed [server's default: off]
    #[arg(long, value_enum, value_name = "MODE")]
    pub fallback: Option<Fallback>,
    /// Keep pods on cordoned nodes unlinked, so that drains skip them; needs --fallback
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub unlink_cordoned: Option<bool>,
    /// Count pods on tainted, dead and deleted nodes in the scale, so that they do not widen a PDB
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub count_misscheduled: Option<bool>,
    /// Make drains and node removal wait for the PDBs that are annotated daemonset-scale.io/guard-drains: "true"
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub guard_drains: Option<bool>,

    /// Serve the API behind our APIService; false needs --link off --fallback all [server's default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub api_service: Option<bool>,

    /// Link, nudge and complete only in these namespaces, separated by commas
    #[arg(long, value_name = "NAMES", value_parser = Names::parse)]
    pub include_namespaces: Option<Names>,
    /// Link, nudge and complete nothing in these namespaces; wins over --include-namespaces
    #[arg(long, value_name = "NAMES", value_parser = Names::parse)]
    pub exclude_namespaces: Option<Names>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Names(Vec<String>);

impl Names {
    fn parse(text: &str) -> Result<Self, &'static str> {
        text.split(',')
            .map(str::trim)
            .filter(|name| !name.is_empty())
            .map(object_name)
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

impl Flags {
    /// What the manifests and the chart pass by default.
    pub fn of_default_install() -> Self {
        Self { fallback: Some(Fallback::Linked), unlink_cordoned: Some(true), ..Self::default() }
    }

    /// From a container's arguments, which can be another version's and hold flags that we do not know.
    pub fn from_arguments(arguments: &[String]) -> Self {
        let value = |flag: &str| {
            let at = arguments.iter().rposition(|it| it.split('=').next() == Some(flag))?;
            let inline = arguments.get(at)?.split_once('=').map(|(_, value)| value);
            Some(inline.or(arguments.get(at + 1).map(String::as_str)).unwrap_or_default())
        };
        let switch = |flag| value(flag).map(|value| value != "false");
        Self {
            link: value("--link").and_then(|it| Mode::from_str(it, false).ok()),
            fallback: value("--fallback").and_then(|it| Fallback::from_str(it, false).ok()),
            unlink_cordoned: switch("--unlink-cordoned"),
            count_misscheduled: switch("--count-misscheduled"),
            guard_drains: switch("--guard-drains"),
            api_service: switch("--api-service"),
            include_namespaces: value("--include-namespaces").and_then(|it| Names::parse(it).ok()),
            exclude_namespaces: value("--exclude-namespaces").and_then(|it| Names::parse(it).ok()),
        }
    }

    pub fn or(self, other: Self) -> Self {
        Self {
            link: self.link.or(other.link),
            fallback: self.fallback.or(other.fallback),
            unlink_cordoned: self.unlink_cordoned.or(other.unlink_cordoned),
            count_misscheduled: self.count_misscheduled.or(other.count_misscheduled),
            guard_drains: self.guard_drains.or(other.guard_drains),
            api_service: self.api_service.or(other.api_service),
            include_namespaces: self.include_namespaces.or(other.include_namespaces),
            exclude_namespaces: self.exclude_namespaces.or(other.exclude_namespaces),
        }
    }

    /// Why these flags do not go together, if so.
    pub fn conflict(&self) -> Option<&'static str> {
        let rules = self.rules();
        if rules.is_webhook_only && (rules.link, rules.fallback) != (Mode::Off, Fallback::All) {
            return Some(
                "--api-service=false needs --link=off and --fallback=all, because a link points to the APIService",
            );
        }
        (self.unlink_cordoned == Some(true) && !rules.unlink_cordoned)
            .then_some("--unlink-cordoned needs --fallback linked or all, or each cordon would make a PDB fail")
    }

    pub fn rules(&self) -> Rules {
        let names = |names: &Option<Names>| names.clone().unwrap_or_default().0;
        let fallback = self.fallback.unwrap_or_default();
        Rules {
            link: self.link.unwrap_or_default(),
            fallback,
            unlink_cordoned: self.unlink_cordoned == Some(true) && fallback != Fallback::Off,
            count_misscheduled: self.count_misscheduled == Some(true),
            guard_drains: self.guard_drains == Some(true),
            is_webhook_only: self.api_service == Some(false),
            scope: Scope { include: names(&self.include_namespaces), exclude: names(&self.exclude_namespaces) },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_install_is_what_the_manifests_pass() {
        let server =
            std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/manifests/base/server.yaml")).unwrap();
        let arguments =
            Vec::from_iter(server.lines().filter_map(|line| line.trim().strip_prefix("- ")).map(String::from));
        assert_eq!(Flags::from_arguments(&arguments).rules(), Flags::of_default_install().rules());
    }

    #[test]
    fn a_containers_arguments_are_read_in_either_form() {
        let arguments =
            "serve --link opt-in --later=1 --unlink-cordoned --count-misscheduled=false --exclude-namespaces=a,b";
        let flags = Flags::from_arguments(&arguments.split(' ').map(String::from).collect::<Vec<_>>());
        let expected = Flags {
            link: Some(Mode::OptIn),
            unlink_cordoned: Some(true),
            count_misscheduled: Some(false),
            exclude_namespaces: Some(Names(vec!["a".into(), "b".into()])),
            ..Flags::default()
        };
        assert_eq!(flags, expected);
    }
}

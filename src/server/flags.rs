//! The flags that decide what the server does. `check` and `explain` take the same ones to preview them.

use crate::{
    pdb::install::{Install, Mode, Scope},
    text::object_name,
};

/// Each is `None` if it was not given.
#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Behaviour")]
pub struct Flags {
    /// Which pods to link [server's default: all, and off without the APIService]
    #[arg(long, value_enum, value_name = "MODE")]
    pub link: Option<Mode>,
    /// Make drains and node removal wait for the PDBs that are annotated daemonset-scale.io/guard-drains: "true" [server's default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub guard_drains: Option<bool>,

    /// Serve the API behind our APIService; false is the webhook-only install [server's default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub api_service: Option<bool>,

    /// Act only in these namespaces, separated by commas
    #[arg(long, value_name = "NAMES", value_parser = Names::parse)]
    pub include_namespaces: Option<Names>,
    /// Do nothing in these namespaces; wins over --include-namespaces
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
    pub fn or(self, other: Self) -> Self {
        Self {
            link: self.link.or(other.link),
            guard_drains: self.guard_drains.or(other.guard_drains),
            api_service: self.api_service.or(other.api_service),
            include_namespaces: self.include_namespaces.or(other.include_namespaces),
            exclude_namespaces: self.exclude_namespaces.or(other.exclude_namespaces),
        }
    }

    /// Why these flags do not go together, if so.
    pub fn conflict(&self) -> Option<&'static str> {
        let asks_for_links = self.link.is_some_and(|mode| mode != Mode::Off);
        (asks_for_links && self.api_service == Some(false))
            .then_some("--api-service=false links nothing, because a link points to the APIService; leave --link out")
    }

    /// `namespace` is the server's own.
    pub fn complete(&self, namespace: Option<&str>) -> Install {
        let defaults = Install::default();
        let has_api_service = self.api_service.unwrap_or(defaults.has_api_service);
        let include = self
            .include_namespaces
            .clone()
            .map(|Names(names)| names)
            .filter(|names| !names.is_empty());
        Install {
            namespace: namespace.map_or(defaults.namespace, String::from),
            link: if has_api_service {
                self.link.unwrap_or(defaults.link)
            } else {
                Mode::Off
            },
            guard_drains: self.guard_drains.unwrap_or(defaults.guard_drains),
            has_api_service,
            is_registered: true,
            scope: Scope {
                include,
                exclude: self.exclude_namespaces.clone().unwrap_or_default().0,
            },
        }
    }
}

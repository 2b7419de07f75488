//! Where an inventory comes from, and so under which flags it is judged.

use std::sync::LazyLock;

use super::install::Install;
use crate::{pdb::rules::Rules, server::flags::Flags};

pub enum Source {
    /// A cluster as it is, with daemonset-scale installed.
    Live(Install),
    /// A cluster as it would be under these flags, over the installed ones or else those of the default install.
    Preview(Install, Flags),
    /// Manifests. Each workload has one pod that stands for its template, and nothing has a status.
    Files(Flags),
}

impl Source {
    pub fn of_cluster(install: Install, supposed: Flags) -> Self {
        if install.is_present() && supposed == Flags::default() {
            Self::Live(install)
        } else {
            Self::Preview(install, supposed)
        }
    }

    pub fn is_files(&self) -> bool {
        matches!(self, Self::Files(_))
    }

    /// Files say nothing about it.
    pub fn install(&self) -> &Install {
        static UNKNOWN: LazyLock<Install> = LazyLock::new(Install::default);
        match self {
            Self::Live(install) | Self::Preview(install, _) => install,
            Self::Files(_) => &UNKNOWN,
        }
    }

    pub fn install_mut(&mut self) -> Option<&mut Install> {
        match self {
            Self::Live(install) | Self::Preview(install, _) => Some(install),
            Self::Files(_) => None,
        }
    }

    pub fn supposed(&self) -> Flags {
        match self {
            Self::Live(_) => Flags::default(),
            Self::Preview(_, supposed) | Self::Files(supposed) => supposed.clone(),
        }
    }

    pub fn rules(&self) -> Rules {
        self.supposed().or(self.install().flags.clone().unwrap_or_default()).rules()
    }

    /// `None` if daemonset-scale is not installed, or its flags cannot be read.
    pub fn installed_rules(&self) -> Option<Rules> {
        self.install().flags.as_ref().map(Flags::rules)
    }

    /// Whether a server runs whose flags the caller cannot read.
    pub fn are_flags_unknown(&self) -> bool {
        matches!(self, Self::Live(Install { flags: None, .. }))
    }
}

//! Where an inventory comes from, and so under which flags it is judged.

use std::sync::LazyLock;

use super::observed::Observed;
use crate::{pdb::install::Install, server::flags::Flags};

pub enum Source {
    /// A cluster as it is, with daemonset-scale installed.
    Live(Observed),
    /// A cluster as it would be under these flags, over the installed ones or else those of the default install.
    Preview(Observed, Flags),
    /// Manifests. Each workload has one pod that stands for its template, and nothing has a status.
    Files(Flags),
}

impl Source {
    pub fn of_cluster(observed: Observed, supposed: Flags) -> Self {
        if observed.is_present() && supposed == Flags::default() {
            Self::Live(observed)
        } else {
            Self::Preview(observed, supposed)
        }
    }

    pub fn is_files(&self) -> bool {
        matches!(self, Self::Files(_))
    }

    /// Files say nothing about it.
    pub fn observed(&self) -> &Observed {
        static UNKNOWN: LazyLock<Observed> = LazyLock::new(Observed::default);
        match self {
            Self::Live(observed) | Self::Preview(observed, _) => observed,
            Self::Files(_) => &UNKNOWN,
        }
    }

    pub fn observed_mut(&mut self) -> Option<&mut Observed> {
        match self {
            Self::Live(observed) | Self::Preview(observed, _) => Some(observed),
            Self::Files(_) => None,
        }
    }

    pub fn supposed(&self) -> Flags {
        match self {
            Self::Live(_) => Flags::default(),
            Self::Preview(_, supposed) | Self::Files(supposed) => supposed.clone(),
        }
    }

    pub fn install(&self) -> Install {
        self.supposed()
            .or(self.observed().flags.clone().unwrap_or_default())
            .complete(self.observed().namespace.as_deref())
    }

    /// `None` if daemonset-scale is not installed, or its flags cannot be read.
    pub fn installed(&self) -> Option<Install> {
        let observed = self.observed();
        Some(
            observed
                .flags
                .as_ref()?
                .complete(observed.namespace.as_deref()),
        )
    }

    /// Whether a server runs whose flags the caller cannot read.
    pub fn are_flags_unknown(&self) -> bool {
        matches!(self, Self::Live(Observed { flags: None, .. }))
    }
}

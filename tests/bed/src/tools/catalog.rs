//! The programs that the bed uses, and where each comes from.

use anyhow::{Result, bail};

/// The newest patch release on conda-forge, for each tested minor version.
const KUBERNETES: [&str; 5] = ["1.30.3", "1.31.4", "1.32.3", "1.33.4", "1.34.3"];
pub const DEFAULT_KUBERNETES: &str = "1.34";

#[derive(Clone)]
pub struct Tool {
    pub name: &'static str,
    /// Names its folder in the cache.
    pub version: String,
    /// What `--version` must print, for a program whose version matters.
    pub minor: Option<String>,
    pub conda: Option<String>,
    pub debian: Option<&'static str>,
    /// `None` if its makers publish no single program.
    pub release: Option<Release>,
}

#[derive(Clone)]
pub struct Release {
    pub url: String,
    pub checksums: String,
    /// The program's path, if the download is an archive.
    pub member: Option<String>,
}

fn architecture() -> &'static str {
    if cfg!(target_arch = "aarch64") {
        "arm64"
    } else {
        "amd64"
    }
}

impl Tool {
    /// `version` is a minor version from the list above, or any full version.
    pub fn kubernetes(name: &'static str, version: &str) -> Result<Self> {
        let version = version.trim_start_matches('v');
        let known = KUBERNETES.into_iter().find(|known| {
            known
                .strip_prefix(version)
                .is_some_and(|rest| rest.starts_with('.'))
        });
        let full = match version
            .split('.')
            .map(str::parse)
            .collect::<Result<Vec<u32>, _>>()
            .as_deref()
        {
            Ok([_, _, _]) => version,
            Ok([_, _]) if let Some(known) = known => known,
            _ => {
                bail!(
                    "unknown Kubernetes version {version:?}; give a full one, or the minor of one of {KUBERNETES:?}"
                )
            }
        };
        let url = format!(
            "https://dl.k8s.io/release/v{full}/bin/linux/{}/{name}",
            architecture()
        );
        let package = match name {
            "kubectl" => "kubernetes-client",
            "kubelet" => "kubernetes-node",
            _ => "kubernetes-server",
        };
        Ok(Self {
            minor: Some(format!("v{version}")),
            conda: Some(format!("{package}={full}")),
            ..Self::new(
                name,
                full,
                Release {
                    checksums: format!("{url}.sha256"),
                    url,
                    member: None,
                },
            )
        })
    }

    pub fn etcd() -> Self {
        let folder = format!("etcd-v3.5.21-linux-{}", architecture());
        let release = github(
            "etcd-io/etcd",
            "v3.5.21",
            &format!("{folder}.tar.gz"),
            "SHA256SUMS",
        );
        let release = Release {
            member: Some(format!("{folder}/etcd")),
            ..release
        };
        Self {
            conda: Some("etcd".into()),
            ..Self::new("etcd", "3", release)
        }
    }

    pub fn helm() -> Self {
        let url = format!(
            "https://get.helm.sh/helm-v4.2.0-linux-{}.tar.gz",
            architecture()
        );
        let member = Some(format!("linux-{}/helm", architecture()));
        let release = Release {
            checksums: format!("{url}.sha256sum"),
            url,
            member,
        };
        Self {
            conda: Some("kubernetes-helm=4".into()),
            ..Self::new("helm", "4", release)
        }
    }

    pub fn jq() -> Self {
        let release = github(
            "jqlang/jq",
            "jq-1.7.1",
            &format!("jq-linux-{}", architecture()),
            "sha256sum.txt",
        );
        Self {
            conda: Some("jq".into()),
            ..Self::new("jq", "1", release)
        }
    }

    pub fn ansible() -> Self {
        Self {
            name: "ansible-playbook",
            version: "2".into(),
            minor: None,
            conda: Some("ansible-core".into()),
            debian: None,
            release: None,
        }
    }

    /// conda-forge's Prometheus comes without it.
    pub fn promtool() -> Self {
        let folder = format!("prometheus-2.53.0.linux-{}", architecture());
        let release = github(
            "prometheus/prometheus",
            "v2.53.0",
            &format!("{folder}.tar.gz"),
            "sha256sums.txt",
        );
        let release = Release {
            member: Some(format!("{folder}/promtool")),
            ..release
        };
        Self {
            debian: Some("prometheus"),
            ..Self::new("promtool", "2", release)
        }
    }

    pub fn new(name: &'static str, version: &str, release: Release) -> Self {
        Self {
            name,
            version: version.into(),
            minor: None,
            conda: None,
            debian: None,
            release: Some(release),
        }
    }
}

fn github(repository: &str, tag: &str, file: &str, checksums: &str) -> Release {
    let base = format!("https://github.com/{repository}/releases/download/{tag}");
    Release {
        url: format!("{base}/{file}"),
        checksums: format!("{base}/{checksums}"),
        member: None,
    }
}

//! A running cluster, and the commands that can be aimed at it.

use std::{
    env,
    ops::Deref,
    path::PathBuf,
    process::Command,
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};
use tokio::task::JoinHandle;

use crate::{
    Audited, Json, RUNTIME,
    client::Client,
    kubelet::Kubelets,
    leases, objects,
    plane::Plane,
    process::{Outcome, run},
    tools::{DEFAULT_KUBERNETES, Tool},
    wait_for,
};

#[derive(Clone)]
pub struct Options {
    /// Our binary.
    pub binary: PathBuf,
    pub kubernetes: String,
    /// Without their dashes, and apart by spaces.
    pub api_server_flags: &'static str,
    /// Files for those flags to name, each with its content.
    pub files: &'static [(&'static str, &'static str)],
    /// Whether the controller manager keeps its own limit of 20 requests a second, which opens races that 500 hides.
    pub has_default_qps: bool,
    /// Whether taps, the balancer and the audit log stand in the path of requests. Without them, run one replica.
    pub is_observed: bool,
    /// Whether it is on a bridge, runs every controller, and simulates no kubelet.
    pub has_real_nodes: bool,
    /// With a controller manager of its own, and every other replica on it.
    pub has_second_api_server: bool,
    /// What an image with the tag `previous` runs.
    pub previous_binary: Option<PathBuf>,
}

impl Options {
    /// `TESTBED_BINARY` and `TESTBED_KUBERNETES` override the defaults.
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        Self {
            binary: env::var_os("TESTBED_BINARY").map_or_else(|| binary.into(), Into::into),
            kubernetes: env::var("TESTBED_KUBERNETES")
                .unwrap_or_else(|_| DEFAULT_KUBERNETES.into()),
            api_server_flags: "",
            files: &[],
            has_default_qps: false,
            is_observed: true,
            has_real_nodes: false,
            has_second_api_server: false,
            previous_binary: None,
        }
    }

    /// For the demo and the benchmark, which cargo builds into the same folder as the product.
    pub fn beside_this_program() -> Self {
        Self::new(
            env::current_exe()
                .expect("our own path")
                .with_file_name("daemonset-scale"),
        )
    }
}

pub struct Cluster {
    pub(crate) kubelets: Arc<Kubelets>,
    /// The kubelets' watch of pods, and their Leases.
    tasks: [JoinHandle<()>; 2],
    kubectl: PathBuf,
    /// How many bytes of the audit log have been read, and what they held.
    pub(crate) audited: Mutex<(u64, Vec<Audited>)>,
}

impl Deref for Cluster {
    type Target = Plane;

    fn deref(&self) -> &Plane {
        &self.kubelets.plane
    }
}

impl Cluster {
    /// With nothing of ours installed. A simulated one has two nodes for our own pods.
    pub fn start(options: Options) -> Self {
        let kubectl = Tool::kubernetes("kubectl", &options.kubernetes)
            .unwrap_or_else(|error| panic!("{error}"))
            .path();
        let (kubelets, watch) = Kubelets::start(Arc::new(Plane::start(options)));
        let cluster = Self {
            tasks: [
                watch,
                RUNTIME.spawn(leases::keep(Arc::downgrade(&kubelets))),
            ],
            kubelets,
            kubectl,
            audited: Mutex::default(),
        };
        if cluster.options.has_real_nodes {
            cluster.tasks.iter().for_each(JoinHandle::abort);
            return cluster;
        }
        for name in ["system-0", "system-1"] {
            cluster.register(&objects::node(name, "system"));
        }
        cluster
    }

    /// As a kubelet does: the node, and then its Lease.
    pub fn register(&self, node: &Value) {
        let node = self.admin.create("/api/v1/nodes", node);
        RUNTIME.block_on(leases::renew(&self.admin, &node));
    }

    /// The command finds the cluster, as its administrator, through `KUBECONFIG`.
    pub fn command(&self, program: impl Into<PathBuf>) -> Command {
        let mut command = self.sandbox.command(program.into());
        command
            .env("KUBECONFIG", &self.kubeconfig)
            .envs(self.go_settings());
        command
    }

    /// The arguments are split at spaces, here and below.
    pub fn kubectl(&self, arguments: &str) -> Outcome {
        run(self
            .command(&self.kubectl)
            .args(arguments.split_whitespace()))
    }

    pub fn helm(&self, arguments: &str) -> Outcome {
        run(self
            .command(Tool::helm().path())
            .args(arguments.split_whitespace()))
    }

    /// Our own command line.
    pub fn cli(&self, arguments: &str) -> Outcome {
        run(self
            .command(&self.options.binary)
            .args(arguments.split_whitespace()))
    }

    /// Runs a script with kubectl, helm, jq and our binary on its PATH.
    pub fn shell(&self, script: &str) -> Outcome {
        let bin = self.sandbox.folder.join("bin");
        if std::fs::create_dir(&bin).is_ok() {
            let ours = [
                ("kubectl", self.kubectl.clone()),
                ("daemonset-scale", self.options.binary.clone()),
            ];
            for (name, path) in ours
                .into_iter()
                .chain([Tool::jq(), Tool::helm()].map(|tool| (tool.name, tool.path())))
            {
                std::os::unix::fs::symlink(path, bin.join(name)).expect("a link");
            }
        }
        let path = format!("{}:{}", bin.display(), env::var("PATH").unwrap_or_default());
        run(self.command("sh").env("PATH", path).args(["-euc", script]))
    }

    pub fn token(&self, namespace: &str, account: &str) -> String {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        wait_for(&path, || {
            let answer = self.admin.call(
                "POST",
                &path,
                &json!({"spec": {"expirationSeconds": 86400}}),
            );
            answer.body["status"]["token"]
                .as_str()
                .map(Into::into)
                .ok_or(answer)
        })
    }

    pub fn client_as(&self, namespace: &str, account: &str) -> Client {
        let anonymous = Client::new(
            self.admin.address,
            &self.admin.address.ip().to_string(),
            &self.ca.pem(),
            None,
        );
        anonymous.with_header(
            "authorization",
            &format!("Bearer {}", self.token(namespace, account)),
        )
    }

    pub fn kubeconfig_as(&self, namespace: &str, account: &str) -> String {
        let user = json!({"token": self.token(namespace, account)});
        self.write_kubeconfig(&format!("{namespace}-{account}"), self.admin.address, &user)
    }

    /// Defines a custom resource with a scale, if need be, and waits until it is served.
    pub fn define(&self, kind: &str) {
        let answer = self.admin.call(
            "POST",
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
            &objects::definition(kind),
        );
        assert!([201, 409].contains(&answer.code), "{answer:?}");
        let is_listed = |served: Value| {
            served["resources"]
                .items()
                .iter()
                .any(|resource| resource["kind"].text() == kind)
        };
        crate::eventually(kind, true, || {
            is_listed(self.admin.fetch("/apis/example.com/v1").body)
        });
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.tasks.iter().for_each(JoinHandle::abort);
        self.kubelets
            .outage
            .store(true, std::sync::atomic::Ordering::Relaxed);
        if std::thread::panicking() {
            let metrics: String = self
                .replicas()
                .iter()
                .map(|replica| replica.metrics())
                .collect();
            let declined = metrics
                .lines()
                .filter(|line| line.contains("fallback_declined_total") && !line.ends_with(" 0"));
            for line in declined {
                eprintln!("{line}");
            }
        }
        for replica in self.replicas().iter() {
            replica.reap();
        }
        if std::thread::panicking() {
            let log = self.log("kube-apiserver");
            log.lines()
                .filter(|line| line.contains("Failed calling webhook"))
                .take(5)
                .for_each(|line| eprintln!("{line}"));
            for replica in self.replicas() {
                let log = self.log(replica.name());
                let lines: Vec<_> = log.lines().collect();
                eprintln!(
                    "--- {}\n{}",
                    replica.name(),
                    lines[lines.len().saturating_sub(25)..].join("\n")
                );
            }
            eprintln!(
                "TESTBED_KEEP=1 keeps all logs, in {}",
                self.sandbox.folder.display()
            );
        }
    }
}

//! One of our pods, run as a process with the pod's own arguments, environment, files and ServiceAccount.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use k8s_openapi::ByteString;
use serde_json::{Value, json};

use crate::{
    Json, RUNTIME,
    client::{Client, plain_get},
    kubelet::{Kubelets, finish, report},
    plane::Plane,
    process::Process,
    tap::Tap,
};

const RESTART_DELAY: Duration = Duration::from_secs(1);

pub struct Replica {
    pub pod: Value,
    ip: Ipv4Addr,
    pub(crate) tap: OnceLock<Tap>,
    /// Set when it listens on the Service's address, with no balancer between.
    cluster_ip: OnceLock<Ipv4Addr>,
    process: Mutex<Option<Process>>,
    is_ready: AtomicBool,
    starts: AtomicUsize,
    /// Its next start follows at once, and counts as its first.
    is_renewing: AtomicBool,
    /// The kube-apiserver that it talks to.
    pub api_server: SocketAddr,
    pub(crate) is_ending: AtomicBool,
}

/// What the pod's thread remembers between its rounds.
#[derive(Default)]
struct Life {
    exited: Option<Instant>,
    reported: Option<bool>,
    is_told_to_end: bool,
}

impl Replica {
    pub(crate) fn start(pod: Value, ip: Ipv4Addr, kubelets: &Arc<Kubelets>) -> Arc<Self> {
        let (tap, cluster_ip, process, is_ready, starts, is_ending) = Default::default();
        let api_servers = kubelets.plane.api_servers();
        let replica = Arc::new(Self {
            is_renewing: AtomicBool::new(false),
            api_server: api_servers[usize::from(ip.octets()[3]) % api_servers.len()],
            pod,
            ip,
            tap,
            cluster_ip,
            process,
            is_ready,
            starts,
            is_ending,
        });
        let (probed, prober) = (replica.clone(), Arc::downgrade(kubelets));
        thread::spawn(move || crate::liveness::enforce(&probed, &prober));
        let (running, kubelets): (_, Weak<Kubelets>) = (replica.clone(), Arc::downgrade(kubelets));
        thread::spawn(move || {
            let mut life = Life::default();
            while kubelets
                .upgrade()
                .is_some_and(|kubelets| running.tend(&kubelets, &mut life))
            {
                thread::sleep(Duration::from_millis(if running.is_ready() {
                    200
                } else {
                    20
                }));
            }
        });
        replica
    }

    pub fn name(&self) -> &str {
        self.pod.name()
    }

    pub fn address(&self) -> SocketAddr {
        (*self.cluster_ip.get().unwrap_or(&self.ip), self.port("api")).into()
    }

    pub fn health_address(&self) -> SocketAddr {
        (self.address().ip(), self.port("health")).into()
    }

    pub fn tap(&self) -> &Tap {
        self.tap
            .get()
            .expect("a started pod in an observed cluster")
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Relaxed)
    }

    pub fn starts(&self) -> usize {
        self.starts.load(Relaxed)
    }

    pub fn process_id(&self) -> Option<u32> {
        self.process.lock().unwrap().as_ref().map(Process::id)
    }

    pub fn signal(&self, name: &str) {
        for process in self.process.lock().unwrap().iter_mut() {
            process.signal(name);
        }
    }

    /// Replaces its process by one that remembers nothing, and has an empty log.
    pub(crate) fn renew(&self, plane: &Plane) {
        let mut process = self.process.lock().unwrap();
        self.is_ready.store(false, Relaxed);
        self.is_renewing.store(true, Relaxed);
        *process = None;
        std::fs::write(plane.log_path(self.name()), "").expect("its log");
        self.starts.store(0, Relaxed);
        self.tap().forget();
        drop(process);
        crate::eventually("a new process that is ready", true, || {
            !self.is_renewing.load(Relaxed) && self.is_ready()
        });
    }

    pub(crate) fn reap(&self) {
        self.process.lock().unwrap().take();
    }

    pub fn metrics(&self) -> String {
        plain_get(self.health_address(), "/metrics")
            .unwrap_or_default()
            .1
    }

    /// The sum of the series whose name and labels start so, after our prefix. There must be one.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        self.try_metric(series)
            .unwrap_or_else(|| panic!("{} has no series {series}", self.name()))
    }

    /// `None` if the replica does not answer, or has no such series yet.
    pub fn try_metric(&self, series: &str) -> Option<f64> {
        let (metrics, series) = (self.metrics(), format!("daemonset_scale_{series}"));
        let lines = metrics.lines().filter(|line| line.starts_with(&series));
        lines
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
            .reduce(|sum, value| sum + value)
    }

    pub(crate) fn container(&self) -> &Value {
        &self.pod["spec"]["containers"][0]
    }

    fn port(&self, name: &str) -> u16 {
        let port = self.container()["ports"]
            .items()
            .iter()
            .find(|port| port["name"] == name);
        port.map_or(0, |port| {
            port["containerPort"].int().try_into().unwrap_or(0)
        })
    }

    /// One round of a kubelet's care. Returns whether the pod needs more.
    fn tend(&self, kubelets: &Arc<Kubelets>, life: &mut Life) -> bool {
        let (api, is_ending) = (&kubelets.plane.admin, self.is_ending.load(Relaxed));
        let mut process = self.process.lock().unwrap();
        let exit_code = process.as_mut().and_then(Process::exit_code);
        if exit_code.is_some() {
            (*process, life.exited) = (None, Some(Instant::now()));
        }
        let (is_running, is_renewing) = (process.is_some(), self.is_renewing.load(Relaxed));
        drop(process);
        let is_finished = exit_code.is_some() && self.pod["spec"]["restartPolicy"] == "Never";
        if is_finished || is_ending && !is_running {
            kubelets.replicas.lock().unwrap().remove(self.pod.uid());
            let phase = if exit_code == Some(0) {
                "Succeeded"
            } else {
                "Failed"
            };
            RUNTIME.block_on(report(api, &self.pod, phase, false));
            is_ending.then(|| RUNTIME.block_on(finish(api, &self.pod)));
            return false;
        }
        if is_ending && !std::mem::replace(&mut life.is_told_to_end, true) {
            self.signal("TERM");
        }
        let are_mounted = self.mount_secrets(&kubelets.plane);
        let may_start = !kubelets.outage.load(Relaxed)
            && life.exited.is_none_or(|at| at.elapsed() > RESTART_DELAY);
        if !is_running && may_start && are_mounted {
            self.launch(kubelets);
        }
        let probe = self.container()["readinessProbe"]["httpGet"]["path"].text();
        // A ready replica is probed about as often as a kubelet would.
        let is_spared = is_running && !is_ending && self.is_ready() && fastrand::u8(..10) > 0;
        let is_ready = !is_ending
            && (is_spared
                || plain_get(self.health_address(), probe).is_some_and(|(code, _)| code == 200));
        self.is_ready.store(is_ready, Relaxed);
        // Kubernetes hears nothing of a renewal.
        if is_renewing && !is_ready {
            return true;
        }
        self.is_renewing.fetch_and(!is_renewing, Relaxed);
        if life.reported.replace(is_ready) != Some(is_ready) {
            RUNTIME.block_on(report(api, &self.pod, "Running", is_ready));
        }
        true
    }

    /// Each mounted Secret's name and path.
    fn mounts(&self) -> impl Iterator<Item = (&str, &str)> {
        self.container()["volumeMounts"]
            .items()
            .iter()
            .filter_map(|mount| {
                let volume = self.pod["spec"]["volumes"]
                    .items()
                    .iter()
                    .find(|volume| volume["name"] == mount["name"])?;
                Some((
                    volume["secret"]["secretName"].as_str()?,
                    mount["mountPath"].text(),
                ))
            })
    }

    fn namespaced(&self, rest: &str) -> String {
        format!(
            "/api/v1/namespaces/{}/{rest}",
            self.pod["metadata"]["namespace"].text()
        )
    }

    fn mount_secrets(&self, plane: &Plane) -> bool {
        self.mounts().all(|(secret, path)| {
            let secret = plane
                .admin
                .fetch(&self.namespaced(&format!("secrets/{secret}")));
            for (key, value) in secret.body["data"].as_object().into_iter().flatten() {
                let ByteString(content) = serde_json::from_value(value.clone()).expect("base64");
                plane
                    .sandbox
                    .write(&format!("{}{path}/{key}", self.name()), content);
            }
            secret.code == 200
        })
    }

    fn launch(&self, kubelets: &Arc<Kubelets>) {
        let plane = &kubelets.plane;
        let account = self.namespaced(&format!(
            "serviceaccounts/{}/token",
            self.pod["spec"]["serviceAccountName"].text()
        ));
        let granted = plane.admin.call(
            "POST",
            &account,
            &json!({"spec": {"expirationSeconds": 7 * 86400}}),
        );
        let Some(token) = granted.body["status"]["token"].as_str() else {
            return;
        };
        let service = plane
            .admin
            .fetch(&self.namespaced("services/daemonset-scale"))
            .body;
        let cluster_ip: Option<Ipv4Addr> = service["spec"]["clusterIP"].text().parse().ok();
        let mut server = self.api_server;
        if plane.options.is_observed {
            let port = service["spec"]["ports"][0]["port"]
                .int()
                .try_into()
                .unwrap_or(0);
            cluster_ip
                .into_iter()
                .for_each(|ip| kubelets.route((ip, port).into()));
            let upstream = Client::new(server, &server.ip().to_string(), &plane.ca.pem(), None);
            let tap = || {
                Tap::start(
                    (self.ip, 6443).into(),
                    &plane.ca.server(&[&self.ip.to_string()]),
                    upstream,
                )
            };
            server = self.tap.get_or_init(tap).address;
        } else if let Some(ip) = cluster_ip {
            self.cluster_ip.get_or_init(|| ip);
        }
        let previous = plane
            .options
            .previous_binary
            .as_ref()
            .filter(|_| self.container()["image"].text().ends_with(":previous"));
        let mut command = plane
            .sandbox
            .command(previous.unwrap_or(&plane.options.binary));
        command.env(
            "KUBECONFIG",
            plane.write_kubeconfig(self.name(), server, &json!({"token": token})),
        );
        let own_files = plane.sandbox.folder.join(self.name());
        command.args(self.container()["args"].items().iter().map(|argument| {
            let argument = argument
                .text()
                .replace("0.0.0.0", &self.address().ip().to_string());
            self.mounts().fold(argument, |text, (_, path)| {
                text.replace(
                    &format!("={path}"),
                    &format!("={}{path}", own_files.display()),
                )
            })
        }));
        for variable in self.container()["env"].items() {
            let field = format!(
                "/{}",
                variable["valueFrom"]["fieldRef"]["fieldPath"]
                    .text()
                    .replace('.', "/")
            );
            command.env(
                variable["name"].text(),
                self.pod
                    .pointer(&field)
                    .unwrap_or(&variable["value"])
                    .text(),
            );
        }
        *self.process.lock().unwrap() =
            Some(Process::spawn(&mut command, &plane.log_path(self.name())));
        self.starts.fetch_add(1, Relaxed);
    }
}

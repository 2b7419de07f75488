//! The processes of the control plane.
//!
//! Each plane has a block of loopback addresses to itself, so ports never clash. The lower half is the
//! Service network, which lets kube-apiserver reach a ClusterIP with no kube-proxy.

use std::{
    collections::HashMap,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::PathBuf,
    sync::Mutex,
};

use k8s_openapi::ByteString;
use serde_json::{Value, json};

use crate::{
    Json, Options, audit,
    client::Client,
    etcd_link::EtcdLink,
    eventually,
    nodes::bridge,
    pki::{Authority, Credential, new_key},
    process::{Process, Sandbox, run},
    tools::Tool,
    wait_for,
};

const CONTROL_PLANE_HOST: u8 = 128;
const SECOND_HOST: u8 = 129;
const CONTROLLER_MANAGER_LEASE: &str =
    "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/kube-controller-manager";
/// The controllers that the scenarios need. The node lifecycle controller would evict from our silent nodes.
const CONTROLLERS: &str = "clusterrole-aggregation,daemonset,deployment,disruption,endpoint,endpointslice,\
    garbagecollector,job,namespace,podgc,replicaset,resourcequota,serviceaccount,statefulset";

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Component {
    Etcd,
    ApiServer,
    ControllerManager,
    Scheduler,
    /// These two run only with `has_second_api_server`.
    SecondApiServer,
    SecondControllerManager,
}

impl Component {
    fn tool(self, version: &str) -> Tool {
        let name = match self {
            Self::Etcd => return Tool::etcd(),
            Self::ApiServer | Self::SecondApiServer => "kube-apiserver",
            Self::ControllerManager | Self::SecondControllerManager => "kube-controller-manager",
            Self::Scheduler => "kube-scheduler",
        };
        Tool::kubernetes(name, version).unwrap_or_else(|error| panic!("{error}"))
    }
}

pub struct Plane {
    pub options: Options,
    pub ca: Authority,
    pub front_proxy_ca: Authority,
    pub admin: Client,
    pub kubeconfig: String,
    second: Option<Second>,
    /// Of its /24.
    prefix: [u8; 3],
    running: Mutex<HashMap<Component, Process>>,
    pub sandbox: Sandbox,
    _claim: TcpListener,
}

/// The second kube-apiserver.
pub struct Second {
    pub admin: Client,
    pub etcd: EtcdLink,
}

impl Plane {
    pub fn start(options: Options) -> Self {
        let (block, claim) = wait_for("a free block of loopback addresses", || {
            let block = [fastrand::u8(1..), fastrand::u8(..)];
            TcpListener::bind((
                Ipv4Addr::new(127, block[0], block[1], CONTROL_PLANE_HOST),
                6444,
            ))
            .map(|claim| (block, claim))
        });
        let (ca, front_proxy_ca) = (Authority::new("cluster"), Authority::new("front-proxy"));
        let (prefix, api) = if options.has_real_nodes {
            // There is no kube-proxy, so kube-apiserver itself has the address of its Service.
            let prefix = [10, bridge::create(), 0];
            (prefix, SocketAddr::from(([10, prefix[1], 0, 1], 443)))
        } else {
            (
                [127, block[0], block[1]],
                SocketAddr::from(([127, block[0], block[1], CONTROL_PLANE_HOST], 6443)),
            )
        };
        let root = ca.client("admin", Some("system:masters"));
        let admin = Client::new(api, &api.ip().to_string(), &ca.pem(), Some(&root));
        let second = options.has_second_api_server.then(|| {
            let host = Ipv4Addr::new(prefix[0], prefix[1], prefix[2], SECOND_HOST);
            Second {
                admin: Client::new(
                    (host, api.port()).into(),
                    &host.to_string(),
                    &ca.pem(),
                    Some(&root),
                ),
                etcd: EtcdLink::start((host, 2379).into(), (api.ip(), 2379).into()),
            }
        });
        let (sandbox, running, kubeconfig) = Default::default();
        let mut plane = Self {
            options,
            ca,
            front_proxy_ca,
            admin,
            kubeconfig,
            second,
            prefix,
            running,
            sandbox,
            _claim: claim,
        };
        plane.kubeconfig = plane.write_kubeconfig("admin", plane.admin.address, &certified(&root));
        plane.launch_all();
        plane
    }

    fn launch_all(&self) {
        self.launch(Component::Etcd);
        self.launch(Component::ApiServer);
        if self.second.is_some() {
            self.launch(Component::SecondApiServer);
        }
        self.launch(Component::Scheduler);
        self.launch_controller_managers();
    }

    /// Where there are two, the second one leads.
    pub fn launch_controller_managers(&self) {
        if self.second.is_some() {
            self.kill(Component::ControllerManager);
            self.kill(Component::SecondControllerManager);
            self.admin
                .call("DELETE", CONTROLLER_MANAGER_LEASE, &Value::Null);
            self.launch(Component::SecondControllerManager);
            eventually("a leader among the controller managers", false, || {
                self.leading_controller_manager().is_empty()
            });
        }
        self.launch(Component::ControllerManager);
    }

    /// Its identity, which is new with each start.
    pub fn leading_controller_manager(&self) -> String {
        self.admin.fetch(CONTROLLER_MANAGER_LEASE).body["spec"]["holderIdentity"]
            .text()
            .into()
    }

    pub fn second(&self) -> &Second {
        self.second.as_ref().expect("a second kube-apiserver")
    }

    /// Each of them, the administrator's first.
    pub fn api_servers(&self) -> Vec<SocketAddr> {
        [self.admin.address]
            .into_iter()
            .chain(self.second.as_ref().map(|second| second.admin.address))
            .collect()
    }

    pub fn back_up_etcd(&self) {
        let signal = |name| {
            self.running
                .lock()
                .unwrap()
                .get_mut(&Component::Etcd)
                .expect("etcd")
                .signal(name)
        };
        signal("STOP");
        self.copy("etcd", "etcd-backup");
        signal("CONT");
    }

    /// As Kubernetes' manual has it, with every component restarted. The versions after the backup are used again.
    pub fn restore_etcd(&self) {
        self.running.lock().unwrap().clear();
        self.copy("etcd-backup", "etcd");
        self.launch_all();
    }

    fn copy(&self, from: &str, to: &str) {
        let script = r#"rm -rf "$1" && cp -R "$0" "$1""#;
        run(self
            .sandbox
            .command("sh")
            .current_dir(&self.sandbox.folder)
            .args(["-c", script, from, to]))
        .success();
    }

    pub fn ip(&self, host: u8) -> Ipv4Addr {
        let [a, b, c] = self.prefix;
        Ipv4Addr::new(a, b, c, host)
    }

    pub fn write_kubeconfig(&self, name: &str, server: SocketAddr, user: &Value) -> String {
        let cluster = json!({"server": format!("https://{server}"), "certificate-authority-data": base64(&self.ca.pem())});
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "bed",
            "clusters": [{"name": "bed", "cluster": cluster}],
            "users": [{"name": "user", "user": user}],
            "contexts": [{"name": "bed", "context": {"cluster": "bed", "user": "user"}}],
        });
        self.sandbox
            .write(&format!("{name}.kubeconfig"), format!("{kubeconfig:#}"))
    }

    pub fn log_path(&self, name: &str) -> PathBuf {
        self.sandbox.folder.join(format!("{name}.log"))
    }

    pub fn log(&self, name: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log_path(name)).unwrap_or_default())
            .into_owned()
    }

    pub fn process_id(&self, component: Component) -> u32 {
        self.running.lock().unwrap()[&component].id()
    }

    pub fn kill(&self, component: Component) {
        self.running.lock().unwrap().remove(&component);
    }

    /// Starts the component, killing it first if it runs.
    pub fn launch(&self, component: Component) {
        self.kill(component);
        let tool = component.tool(&self.options.kubernetes);
        let mut command = self.sandbox.command(tool.path());
        command
            .current_dir(&self.sandbox.folder)
            .args(self.flags(component).iter().map(|flag| format!("--{flag}")));
        command.envs(self.go_settings());
        command.envs(cfg!(target_arch = "aarch64").then_some(("ETCD_UNSUPPORTED_ARCH", "arm64")));
        let is_second = matches!(
            component,
            Component::SecondApiServer | Component::SecondControllerManager
        );
        let name = format!("{}{}", if is_second { "second-" } else { "" }, tool.name);
        let mut process = Process::spawn(&mut command, &self.log_path(&name));
        wait_for(tool.name, || {
            assert!(
                process.exit_code().is_none(),
                "{} ended:\n{}",
                name,
                self.log(&name)
            );
            match component {
                Component::Etcd => std::net::TcpStream::connect((self.admin.address.ip(), 2379))
                    .map(drop)
                    .map_err(|_| 0),
                Component::ApiServer | Component::SecondApiServer => {
                    Some(self.admin_of(component).fetch("/readyz").code)
                        .filter(|code| *code != 200)
                        .map_or(Ok(()), Err)
                }
                _ => Ok(()),
            }
        });
        self.running.lock().unwrap().insert(component, process);
    }

    /// Many clusters share the cores, so fewer threads and collections make tests much cheaper. A benchmark keeps both.
    pub(crate) fn go_settings(&self) -> impl Iterator<Item = (&str, &str)> {
        [("GOGC", "500"), ("GOMAXPROCS", "1")]
            .into_iter()
            .filter(|_| self.options.is_observed)
    }

    /// On the kube-apiserver that this component is, or talks to.
    fn admin_of(&self, component: Component) -> &Client {
        match component {
            Component::SecondApiServer | Component::SecondControllerManager => &self.second().admin,
            _ => &self.admin,
        }
    }

    fn flags(&self, component: Component) -> Vec<String> {
        let address = self.admin_of(component).address;
        let (host, port) = (address.ip(), address.port());
        let (api_server_flags, controllers) = if self.options.has_real_nodes {
            (
                "authorization-mode=Node,RBAC enable-aggregator-routing",
                "* root-ca-file=ca.crt",
            )
        } else {
            (
                "authorization-mode=RBAC disable-admission-plugins=TaintNodesByCondition",
                CONTROLLERS,
            )
        };
        let as_user = |name: &str| {
            let kubeconfig = self.write_kubeconfig(
                &format!("{component:?}"),
                address,
                &certified(&self.ca.client(name, None)),
            );
            let has_rival = self.second.is_some() && component != Component::Scheduler;
            let qps = if self.options.has_default_qps {
                ""
            } else {
                "kube-api-qps=500 kube-api-burst=500"
            };
            format!("kubeconfig={kubeconfig} leader-elect={has_rival} secure-port=0 {qps}")
        };
        let flags = match component {
            Component::Etcd => format!(
                "data-dir=etcd unsafe-no-fsync listen-client-urls=http://{host}:2379 advertise-client-urls=http://{host}:2379 \
                 listen-peer-urls=http://{host}:2380 initial-advertise-peer-urls=http://{host}:2380 \
                 initial-cluster=default=http://{host}:2380"
            ),
            Component::ApiServer | Component::SecondApiServer => {
                self.write_secrets();
                format!(
                    "etcd-servers=http://{host}:2379 bind-address={host} advertise-address={host} \
                     endpoint-reconciler-type=none service-cluster-ip-range={}/25 secure-port={port} allow-privileged \
                     {api_server_flags} client-ca-file=ca.crt \
                     tls-cert-file=serving.crt tls-private-key-file=serving.key \
                     service-account-issuer=https://bed.invalid service-account-key-file=accounts.key \
                     service-account-signing-key-file=accounts.key requestheader-client-ca-file=front-proxy-ca.crt \
                     requestheader-allowed-names=front-proxy requestheader-username-headers=X-Remote-User \
                     requestheader-group-headers=X-Remote-Group requestheader-extra-headers-prefix=X-Remote-Extra- \
                     proxy-client-cert-file=front-proxy.crt proxy-client-key-file=front-proxy.key \
                     audit-policy-file=audit.json audit-log-path=audit.log audit-log-maxsize=0 \
                     enable-priority-and-fairness={} {}",
                    self.ip(0),
                    // It costs CPU that tests can do without. A benchmark keeps it.
                    !self.options.is_observed,
                    self.options.api_server_flags,
                )
            }
            Component::ControllerManager | Component::SecondControllerManager => {
                format!(
                    "{} use-service-account-credentials controllers={controllers}",
                    as_user("system:kube-controller-manager")
                )
            }
            Component::Scheduler => as_user("system:kube-scheduler"),
        };
        flags.split_whitespace().map(Into::into).collect()
    }

    fn write_secrets(&self) {
        if self.sandbox.folder.join("ca.crt").exists() {
            return;
        }
        let serving = self.ca.server(&[
            &self.admin.address.ip().to_string(),
            &self.ip(SECOND_HOST).to_string(),
        ]);
        let front_proxy = self.front_proxy_ca.client("front-proxy", None);
        for (name, content) in [
            ("ca.crt", self.ca.pem()),
            ("front-proxy-ca.crt", self.front_proxy_ca.pem()),
            ("serving.crt", serving.certificate),
            ("serving.key", serving.key),
            ("front-proxy.crt", front_proxy.certificate),
            ("front-proxy.key", front_proxy.key),
            (
                "audit.json",
                audit::policy(self.options.is_observed).to_string(),
            ),
        ] {
            self.sandbox.write(name, content);
        }
        for (name, content) in self.options.files {
            self.sandbox.write(name, content);
        }
        let accounts = new_key();
        self.sandbox.write(
            "accounts.key",
            accounts.serialize_pem() + &accounts.public_key_pem(),
        );
    }
}

pub fn base64(text: &str) -> ByteString {
    ByteString(text.into())
}

pub fn certified(credential: &Credential) -> Value {
    json!({"client-certificate-data": base64(&credential.certificate), "client-key-data": base64(&credential.key)})
}

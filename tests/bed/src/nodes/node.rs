//! One node with the real kubelet, containerd and runc.

use std::{env, net::Ipv4Addr, path::PathBuf, sync::Mutex};

use serde_json::json;

use super::bridge::ip;
use crate::{Cluster, plane::certified, process::Process, root, tools::Tool};

const FIRST_HOST: u8 = 130;

pub struct Node {
    pub name: String,
    address: Ipv4Addr,
    labels: String,
    folder: PathBuf,
    kubeconfig: String,
    /// `None` while it is off.
    running: Mutex<Option<Process>>,
}

impl Node {
    /// It is off at first.
    pub(super) fn new(cluster: &Cluster, number: u8, labels: &str, max_pods: u8) -> Self {
        let name = format!("worker-{number}");
        let credential = cluster
            .ca
            .client(&format!("system:node:{name}"), Some("system:nodes"));
        let node = Self {
            address: cluster.ip(FIRST_HOST + number),
            labels: format!("pool=worker,{labels}").trim_end_matches(',').into(),
            folder: cluster.sandbox.folder.join(&name),
            kubeconfig: cluster.write_kubeconfig(
                &name,
                cluster.admin.address,
                &certified(&credential),
            ),
            running: Mutex::default(),
            name,
        };
        node.configure(cluster, max_pods);
        node
    }

    /// Names its network namespace, its cgroup and its end of the bridge.
    fn id(&self) -> String {
        let [_, bridge, _, host] = self.address.octets();
        format!("n{bridge}-{host}")
    }

    fn pod_network(&self) -> String {
        let [a, b, _, host] = self.address.octets();
        format!("{a}.{b}.{host}.0/24")
    }

    fn configure(&self, cluster: &Cluster, max_pods: u8) {
        let write = |file: &str, content: String| {
            cluster
                .sandbox
                .write(&format!("{}/{file}", self.name), content)
        };
        let kubelet = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "enableServer": false, "healthzPort": 0,
            "cgroupDriver": "cgroupfs", "failCgroupV1": false, "oomScoreAdj": 0, "failSwapOn": false,
            "resolvConf": "", "makeIPTablesUtilChains": false, "volumePluginDir": "/var/lib/volume-plugins",
            "evictionHard": {"memory.available": "1Mi"}, "imageGCHighThresholdPercent": 100,
            "maxPods": max_pods,
        });
        write("kubelet.json", kubelet.to_string());

        let addresses = json!({"type": "host-local", "subnet": self.pod_network(), "routes": [{"dst": "0.0.0.0/0"}], "dataDir": "/run/cni"});
        let network = json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]});
        write("cni/pods.conflist", network.to_string());

        let containerd = format!(
            r#"version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "test.invalid/sandbox:1"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{}/usr/lib/cni"
conf_dir = "{}/cni"
"#,
            variable("TESTBED_NODE_TOOLS"),
            self.folder.display()
        );
        write("containerd.toml", containerd);
    }

    pub(super) fn power_on(&self, cluster: &Cluster) {
        let (id, address, gateway) = (self.id(), self.address, cluster.admin.address.ip());
        let [_, bridge, _, host] = address.octets();
        for command in [
            format!("netns add {id}"),
            format!(
                "link add {id} master b{bridge} up type veth peer name eth0 address 02:00:00:01:{bridge:02x}:{host:02x} netns {id}"
            ),
            format!("-n {id} address add {address}/24 dev eth0"),
            format!("-n {id} link set lo up"),
            format!("-n {id} link set eth0 up"),
            format!("-n {id} route add default via {gateway}"),
            format!("route replace {} via {address}", self.pod_network()),
        ] {
            ip(&command);
        }

        let tools = variable("TESTBED_NODE_TOOLS");
        let kubelet = Tool::kubernetes("kubelet", &cluster.options.kubernetes).expect("a version");
        let mut command = cluster.command(root().join("tests/bed/src/nodes/boot.sh"));
        command.arg(&self.folder).args([&self.name, &id]);
        command.env(
            "PATH",
            format!("{tools}/usr/bin:{tools}/usr/sbin:{}", variable("PATH")),
        );
        command
            .env("TESTBED_NODES", variable("TESTBED_NODES"))
            .env("KUBELET", kubelet.path());
        command
            .env("KUBECONFIG", &self.kubeconfig)
            .env("NODE_IP", address.to_string())
            .env("NODE_LABELS", &self.labels);
        *self.running.lock().unwrap() =
            Some(Process::spawn(&mut command, &cluster.log_path(&self.name)));
    }

    /// The link goes first, so that no connection is closed in an orderly way.
    pub fn power_off(&self) {
        let Some(process) = self.running.lock().unwrap().take() else {
            return;
        };
        ip(&format!("link delete {}", self.id()));
        drop(process);
        ip(&format!("netns delete {}", self.id()));
    }
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run scripts/test-nodes"))
}

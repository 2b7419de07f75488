//! A cluster with real nodes, which can be cut off and started again. It runs only under `scripts/test-nodes`.

pub(crate) mod bridge;
mod node;

use std::{net::IpAddr, ops::Deref, time::Duration};

pub use node::Node;
use serde_json::{Value, json};

use crate::{
    API, Json, Lease, Options, Scene,
    client::plain_get_within,
    eventually,
    guard::NODE_LEASES,
    objects::{is_healthy, merged, workload},
    wait_for,
};

/// The nodes have it with the tags 0.1.0 and next.
pub const IMAGE: &str = "registry.example.com/daemonset-scale";
const REPLICAS: &str =
    "/api/v1/namespaces/daemonset-scale/pods?labelSelector=app.kubernetes.io/name=daemonset-scale";

pub struct RealCluster {
    pub nodes: Vec<Node>,
    scene: Scene,
}

impl Deref for RealCluster {
    type Target = Scene;

    fn deref(&self) -> &Scene {
        &self.scene
    }
}

/// A workload whose pods answer HTTP on port 8080.
pub fn serving(name: &str, extra: Value) -> Value {
    let probe = json!({"httpGet": {"port": 8080}, "periodSeconds": 1});
    let container =
        json!({"name": "main", "image": "test.invalid/httpd:1", "readinessProbe": probe});
    let spec = json!({"terminationGracePeriodSeconds": 1, "automountServiceAccountToken": false, "containers": [container]});
    merged(
        merged(
            workload(name),
            json!({"spec": {"template": {"spec": spec}}}),
        ),
        extra,
    )
}

impl RealCluster {
    /// One node for each list of labels, named worker-0 and so on.
    pub fn start(labels: &[&str], max_pods: u8) -> Self {
        let options = Options {
            has_real_nodes: true,
            ..Options::new("")
        };
        let options = Options {
            binary: std::env::var_os("TESTBED_CLI")
                .expect("scripts/test-nodes")
                .into(),
            ..options
        };
        let scene = Scene::new(Lease::bare(options), 0);
        let nodes = Vec::from_iter(
            (0..)
                .zip(labels)
                .map(|(number, labels)| Node::new(&scene, number, labels, max_pods)),
        );
        let cluster = Self { nodes, scene };
        for node in &cluster.nodes {
            node.power_on(&cluster);
        }
        eventually("nodes without a taint", labels.len(), || {
            let nodes = cluster.admin.list("/api/v1/nodes");
            nodes
                .iter()
                .filter(|node| {
                    node.condition("Ready")["status"] == "True" && node["spec"]["taints"].is_null()
                })
                .count()
        });
        cluster
    }

    pub fn node(&self, name: &str) -> &Node {
        self.nodes
            .iter()
            .find(|node| node.name == name)
            .expect("a node of this cluster")
    }

    pub fn power_on(&self, name: &str) {
        self.node(name).power_on(self);
    }

    pub fn boot_id(&self, name: &str) -> String {
        self.admin.get(&format!("/api/v1/nodes/{name}"))["status"]["nodeInfo"]["bootID"]
            .text()
            .into()
    }

    /// With the README's own command, and these further arguments.
    pub fn install_as_the_readme_says(&self, arguments: &str) {
        let readme = std::fs::read_to_string(crate::root().join("README.md"))
            .expect("the README")
            .replace("\\\n", "");
        let command = readme
            .lines()
            .find_map(|line| line.strip_prefix("$ helm install "))
            .expect("its helm command");
        self.helm(&format!("install {command} {arguments}"))
            .success();
        self.await_rollout();
        // A kubelet makes its Lease only ten seconds after it has registered.
        eventually("the nodes' Leases", self.nodes.len(), || {
            self.admin.list(NODE_LEASES).len()
        });
    }

    pub fn await_rollout(&self) {
        self.kubectl("rollout status deployment/daemonset-scale -n daemonset-scale --timeout=170s")
            .success();
        wait_for("our API, if there is one", || {
            match self.admin.fetch(API).code {
                200 | 404 => Ok(()),
                code => Err(code),
            }
        });
    }

    /// The nodes of our replicas that are Ready.
    pub fn replica_nodes(&self) -> Vec<String> {
        let pods = self.admin.list(REPLICAS);
        let mut nodes = Vec::from_iter(
            pods.iter()
                .filter(|pod| is_healthy(pod))
                .map(|pod| pod["spec"]["nodeName"].text().to_owned()),
        );
        nodes.sort();
        nodes
    }

    /// The nodes on which a pod of this workload answers. A pod on a node that is off still looks Ready for a while.
    pub fn serving_nodes(&self, app: &str) -> Vec<String> {
        let answers = |pod: &Value| {
            let address = pod["status"]["podIP"].text().parse::<IpAddr>();
            address.is_ok_and(|ip| {
                plain_get_within((ip, 8080).into(), "/", Duration::from_secs(2)).is_some()
            })
        };
        // All at once, so that the answers are of one moment.
        let pods = self.pods(app);
        let mut nodes = std::thread::scope(|scope| {
            let asks = Vec::from_iter(
                pods.iter()
                    .map(|pod| scope.spawn(move || answers(pod).then_some(pod))),
            );
            let serving = asks
                .into_iter()
                .filter_map(|ask| ask.join().expect("an answer"));
            Vec::from_iter(serving.map(|pod| pod["spec"]["nodeName"].text().to_owned()))
        });
        nodes.sort();
        nodes.dedup();
        nodes
    }
}

impl Drop for RealCluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.kubectl("get nodes,pods,pdb -A -o wide").stdout);
            eprintln!(
                "{}",
                self.kubectl("get events -A --field-selector type=Warning")
                    .stdout
            );
            for node in &self.nodes {
                let log = self.log(&node.name);
                let last = Vec::from_iter(log.lines().rev().take(5));
                eprintln!("--- {}, last line first\n{}", node.name, last.join("\n"));
            }
        }
        for node in &self.nodes {
            node.power_off();
        }
    }
}

//! A real control plane on loopback: etcd, kube-apiserver, the controller manager and the scheduler.
//!
//! Kubelets and the Service network are simulated, unless a scenario asks for real [`nodes`].
//! Calls block, and panic when the bed itself fails.

mod audit;
mod balancer;
pub mod client;
mod cluster;
mod etcd_link;
pub mod guard;
pub mod injector;
mod install;
mod kubelet;
mod leases;
mod liveness;
pub mod nodes;
pub mod objects;
pub mod pki;
mod plane;
mod pool;
pub mod process;
mod replica;
mod scene;
pub mod tap;
pub mod tools;
mod wait;

use std::{path::Path, sync::LazyLock};

pub use audit::Audited;
pub use cluster::{Cluster, Options};
pub use etcd_link::EtcdFault;
pub use judge::json::Json;
pub use plane::Component;
pub use pool::Lease;
pub use replica::Replica;
pub use scene::Scene;
pub use wait::{decided, eventually, holds_for, wait_for};

pub const NAMESPACE: &str = "daemonset-scale";
pub const API: &str = "/apis/daemonset-scale.io/v1";
pub const API_SERVICE: &str = "/apis/apiregistration.k8s.io/v1/apiservices/v1.daemonset-scale.io";
pub const WEBHOOK: &str =
    "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/daemonset-scale";
pub const VALIDATING_WEBHOOK: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/daemonset-scale";
pub const GUARD_WEBHOOK: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/daemonset-scale-guard";
pub const OUR_ACCOUNT: &str = "system:serviceaccount:daemonset-scale:daemonset-scale";
pub const DISRUPTION_CONTROLLER: &str = "system:serviceaccount:kube-system:disruption-controller";

pub static RUNTIME: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Runtime::new().expect("a runtime"));

/// The root of the repository.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .expect("tests/bed is two folders deep")
}

/// Runs when it is dropped, also on a panic, so that a failing scenario stops its threads.
pub struct Finally<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

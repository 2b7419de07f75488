//! Machines: the scheduler that binds pods to them, their kubelets, and the controller that notices when they are off.

use std::{sync::Arc, time::Duration};

use judge::json::{Json, has_taint, is_guard_pod, is_healthy, is_terminating};
use serde_json::{Value, json};

use crate::{
    daemonset_controller::node_of,
    dice::{any, one_in, seconds},
    etcd::Kind,
    guard_pods::is_finished,
    world::{Machine, State},
};

pub const ZONE: &str = "zone";
const UNREACHABLE: &str = "node.kubernetes.io/unreachable";
const MONITOR_GRACE: Duration = Duration::from_secs(45);
const HEARTBEAT: Duration = Duration::from_secs(300);

impl State {
    /// Returns its uid.
    pub fn add_node(&mut self, name: Option<String>, zone: usize) -> String {
        // The pods of an earlier node of its name keep their status until its kubelet has started.
        let reports_from = if name.is_some() {
            self.now() + seconds(0..5)
        } else {
            Duration::ZERO
        };
        self.wake_controllers_at(reports_from);
        let name = name.unwrap_or_else(|| format!("{}{}", zone_name(zone), self.machines.len()));
        let mut labels = json!({ZONE: zone_name(zone)});
        if self.scenario.has_karpenter {
            labels["karpenter.sh/nodepool"] = "default".into();
        }
        self.note(format_args!("{name} joins"));
        let node = self.create(
            Kind::Node,
            json!({"metadata": {"name": name, "labels": labels}, "spec": {}}),
        );
        let machine = Machine {
            name,
            zone,
            clock_skew: any(self.scenario.kubelet_skews.clone()).unwrap_or(0),
            reports_from,
            has_lease: !self.scenario.has_virtual_nodes,
            is_full: self.scenario.has_full_nodes && one_in(2),
            ..Machine::default()
        };
        self.machines.insert(node.uid().into(), machine);
        node.uid().into()
    }

    pub fn set_taint(&mut self, uid: &str, key: &str, is_set: bool) {
        let Some(node) = self.node(uid) else { return };
        let mut taints = node["spec"]["taints"].items().to_vec();
        taints.retain(|taint| taint["key"] != key);
        taints.extend(is_set.then(|| json!({"key": key, "effect": "NoSchedule"})));
        self.merge(Kind::Node, node.name(), json!({"spec": {"taints": taints}}));
    }

    pub fn power_off(&mut self, uid: &str) {
        let now = self.now();
        let machine = self.machine(uid);
        machine.off_since = Some(now);
        machine.pods.clear();
        let name = machine.name.clone();
        self.note(format_args!("{name} is off"));
        self.wake_controllers_at(now + MONITOR_GRACE);
    }

    /// A kubelet reports its node some seconds before it reports any pod.
    pub fn power_on(&mut self, uid: &str) {
        let (now, reports_from) = (self.now(), self.now() + seconds(0..8));
        let machine = self.machine(uid);
        (
            machine.off_since,
            machine.reports_from,
            machine.next_heartbeat,
        ) = (None, reports_from, now);
        machine.boots += 1;
        let name = machine.name.clone();
        self.note(format_args!("{name} boots"));
        self.wake_controllers_at(now);
        self.wake_controllers_at(reports_from);
    }

    pub fn run_nodes(&mut self) {
        for node in self.etcd.all(Kind::Node) {
            match self.machines[node.uid()].off_since {
                None => self.report_node(&node),
                Some(since)
                    if self.now() >= since + MONITOR_GRACE && !has_taint(&node, &[UNREACHABLE]) =>
                {
                    self.set_taint(node.uid(), UNREACHABLE, true);
                    for pod in self
                        .pods_on(node.name())
                        .iter()
                        .filter(|pod| is_healthy(pod))
                    {
                        self.report_pod(pod, false, 0);
                    }
                }
                Some(_) => {}
            }
        }
        for pod in self.etcd.all(Kind::Pod) {
            match self.etcd.get(Kind::Node, pod["spec"]["nodeName"].text()) {
                Some(node) => self.run_pod(&pod, node.uid()),
                None if pod["spec"]["nodeName"].is_null() => self.schedule(&pod),
                None => {}
            }
        }
    }

    fn report_node(&mut self, node: &Value) {
        if has_taint(node, &[UNREACHABLE]) {
            self.set_taint(node.uid(), UNREACHABLE, false);
        }
        let now = self.now();
        let machine = self.machine(node.uid());
        if now >= machine.next_heartbeat {
            machine.next_heartbeat = now + HEARTBEAT;
            let (boot, skew) = (format!("boot-{}", machine.boots), machine.clock_skew);
            let ready =
                json!({"type": "Ready", "status": "True", "lastHeartbeatTime": self.stamp(skew)});
            self.merge(
                Kind::Node,
                node.name(),
                json!({"status": {"nodeInfo": {"bootID": boot}, "conditions": [ready]}}),
            );
        }
    }

    fn schedule(&mut self, pod: &Arc<Value>) {
        if !pod["spec"]["schedulingGates"].is_null() || is_finished(pod) {
            return;
        }
        let Some(node) = self.etcd.get(
            Kind::Node,
            pod["status"]["nominatedNodeName"]
                .as_str()
                .unwrap_or(node_of(pod)),
        ) else {
            return;
        };
        let is_tolerated = |taint: &Value| {
            let mut tolerations = pod["spec"]["tolerations"].items().iter();
            tolerations
                .any(|toleration| toleration["key"].is_null() || toleration["key"] == taint["key"])
        };
        let fits = |node: &Arc<Value>| {
            let has_no_place =
                self.machines[node.uid()].is_full || node["spec"]["unschedulable"] == true;
            node["spec"]["taints"].items().iter().all(is_tolerated)
                && !(is_guard_pod(pod) && has_no_place)
        };
        // Nothing pins a guard pod to its node.
        let others = self
            .etcd
            .all(Kind::Node)
            .into_iter()
            .filter(|_| is_guard_pod(pod));
        let patch = if let Some(node) = [node].into_iter().chain(others).find(fits) {
            json!({"spec": {"nodeName": node.name()}})
        } else {
            json!({"status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}})
        };
        self.merge(Kind::Pod, pod.name(), patch);
    }

    fn run_pod(&mut self, pod: &Value, node: &str) {
        let now = self.now();
        let (is_stuck, broken_until) = (
            self.stuck_pods.contains(pod.uid()),
            self.broken_pods.get(pod.uid()).copied(),
        );
        let starts_guard_pods = !self.scenario.guard_pods_stay_pending;
        let machine = self.machine(node);
        if machine.off_since.is_some()
            || now < machine.reports_from
            || is_finished(pod)
            || is_guard_pod(pod) && !starts_guard_pods
        {
            return;
        }

        if is_guard_pod(pod) && machine.is_full {
            if pod["metadata"]["labels"]["daemonset-scale.io/holds-removal"].is_null() {
                let status = json!({"phase": "Failed", "startTime": self.stamp(0)});
                self.merge(Kind::Pod, pod.name(), json!({"status": status}));
            }
            return;
        }

        // It takes a pod a few seconds to start, and to stop.
        let key = if is_terminating(pod) {
            format!("{} stops", pod.uid())
        } else {
            pod.uid().into()
        };
        let done_at = (*machine
            .pods
            .entry(key)
            .or_insert_with(|| now + seconds(1..5)))
        .max(broken_until.unwrap_or_default());
        let (is_done, skew) = (now >= done_at, machine.clock_skew);
        if !is_done {
            self.wake_controllers_at(done_at);
        }
        if is_terminating(pod) {
            if is_done && !is_stuck {
                self.remove(Kind::Pod, pod.name());
            }
        } else if pod["status"]["phase"] == "Pending" || is_healthy(pod) != is_done {
            self.report_pod(pod, is_done, skew);
        }
    }

    fn report_pod(&mut self, pod: &Value, is_ready: bool, skew: i64) {
        let now = self.stamp(skew);
        if !is_guard_pod(pod) && (is_ready || is_healthy(pod)) {
            self.note(format_args!(
                "{} on {} is {}",
                pod.name(),
                node_of(pod),
                if is_ready { "Ready" } else { "not Ready" }
            ));
        }
        let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }, "lastTransitionTime": now});
        self.merge(
            Kind::Pod,
            pod.name(),
            json!({"status": {"phase": "Running", "startTime": now, "conditions": [ready]}}),
        );
    }
}

pub fn zone_name(zone: usize) -> &'static str {
    ["a", "b", "c"][zone]
}

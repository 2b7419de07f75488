//! A kubelet's liveness probe, with the timing that the pod asks for.

use std::{
    sync::{Weak, atomic::Ordering::Relaxed},
    thread::sleep,
    time::{Duration, Instant},
};

use crate::{Json, Replica, client::plain_get_within, kubelet::Kubelets};

/// The kubelet grants at least this between SIGTERM and SIGKILL.
const SHORTEST_GRACE: Duration = Duration::from_secs(2);

/// Returns when the pod is being deleted, or the cluster is gone.
pub fn enforce(replica: &Replica, kubelets: &Weak<Kubelets>) {
    let probe = &replica.container()["livenessProbe"];
    let seconds =
        |field: &str, default| Duration::from_secs(probe[field].as_u64().unwrap_or(default));
    let mut failures = 0;
    // Stands in for the startup probe: a process is judged once it has answered.
    let mut started = None;
    while let Some(is_spared) = kubelets
        .upgrade()
        .map(|kubelets| kubelets.spares_frozen.load(Relaxed))
    {
        if probe.is_null() || replica.is_ending.load(Relaxed) {
            return;
        }
        let (began, process) = (Instant::now(), replica.process_id());
        let answer = plain_get_within(
            replica.health_address(),
            probe["httpGet"]["path"].text(),
            seconds("timeoutSeconds", 1),
        );
        if answer.is_some_and(|(code, _)| code == 200) {
            (started, failures) = (process, 0);
        } else if process.is_some() && process == started && !is_spared {
            failures += 1;
        }
        if failures >= probe["failureThreshold"].int() {
            replica.signal("TERM");
            sleep(seconds("terminationGracePeriodSeconds", 30).max(SHORTEST_GRACE));
            if replica.process_id() == process {
                replica.signal("KILL");
            }
            failures = 0;
        }
        sleep(seconds("periodSeconds", 10).saturating_sub(began.elapsed()));
    }
}

//! Steady requests in the background, for scenarios that must fail none.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use serde_json::json;
use testbed::{
    Scene,
    objects::{is_linked, merged},
};

/// Reads the scale of "agent" and has the webhook link a dry-run pod, over and over, while `work` runs.
pub fn assert_unbroken_during(scene: &Scene, work: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let daemonset = scene.get("daemonsets/agent");
    let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "agent", "uid": daemonset["metadata"]["uid"], "controller": true});
    let pod = merged(
        daemonset["spec"]["template"].clone(),
        json!({"metadata": {"name": "probe", "ownerReferences": [owner]}}),
    );
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(&is_over);
        scope.spawn(|| {
            let mut rounds = 0;
            while !is_over.load(Ordering::Relaxed) {
                scene.admin.get(&scene.view("daemonsets/agent/scale"));
                assert!(is_linked(&scene.create("pods?dryRun=All", &pod)), "the webhook was not reached");
                rounds += 1;
                thread::sleep(Duration::from_millis(30));
            }
            assert!(rounds > 0);
        });
        work();
    });
}

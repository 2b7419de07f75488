//! Steady requests in the background, for scenarios that must fail none.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use testbed::{
    Scene,
    objects::{failed_sync, is_failed},
};

/// Reads the scale of "agent" and has the fallback complete a dry run of a failed status, over and over, while `work` runs.
pub fn assert_unbroken_during(scene: &Scene, work: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(&is_over);
        scope.spawn(|| {
            let mut rounds = 0;
            while !is_over.load(Ordering::Relaxed) {
                scene.admin.get(&scene.view("daemonsets/agent/scale"));
                let failed = failed_sync(scene.get("poddisruptionbudgets/agent"));
                let answer = scene.admin.call(
                    "PUT",
                    &scene.path("poddisruptionbudgets/agent/status?dryRun=All"),
                    &failed,
                );
                if answer.code != 409 {
                    assert!(!is_failed(&answer.ok()), "the webhook was not reached");
                    rounds += 1;
                }
                thread::sleep(Duration::from_millis(30));
            }
            assert!(rounds > 0);
        });
        work();
    });
}

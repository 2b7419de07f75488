//! The fallback webhook, called directly for a PDB with a pod on every node.

use std::{fs, io, os::unix::fs::symlink, path::Path};

use testbed::{
    Scene,
    objects::{failed_sync, review},
};

use crate::{
    figures::{median_and_p99, print_table, row},
    load::Load,
    progress,
    workloads::{await_idle_controller_manager, restart},
};

/// The scene's binary is a link. It leads to `ours` before and after.
pub fn measure(scene: &Scene, ours: &Path, beside: Option<&Path>) -> io::Result<()> {
    progress("reaction: the fallback");
    // Another release can need other rights.
    let binding = "clusterrolebinding either-release";
    scene
        .kubectl(&format!(
            "create {binding} --clusterrole=cluster-admin --serviceaccount=daemonset-scale:daemonset-scale"
        ))
        .success();
    let mut candidates = Vec::from_iter(beside.map(|binary| ("The other binary", binary, Vec::new())));
    candidates.push(("This binary", ours, Vec::new()));

    for _ in 0..2 {
        for (_, binary, latencies) in &mut candidates {
            fs::remove_file(&scene.options.binary)
                .and_then(|()| symlink(fs::canonicalize(binary)?, &scene.options.binary))?;
            let replica = scene.leader();
            restart(scene, &replica);
            await_idle_controller_manager(scene);
            let budget = scene.get("poddisruptionbudgets/agent");
            let review = review("PodDisruptionBudget", &budget, &failed_sync(budget.clone()));
            latencies.extend(Load::new().webhook(scene.direct(&replica, None), "/fallback", &review));
        }
    }
    scene.kubectl(&format!("delete {binding}")).success();

    let mut rows = vec![row("The fallback webhook", ["Median / p99, ms".into()])];
    rows.extend(candidates.iter().map(|(name, _, latencies)| row(name, [median_and_p99(latencies, 2)])));
    print_table(&rows);
    Ok(())
}

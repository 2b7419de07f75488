//! Shows the problem and the fix on a real control plane.

use std::{
    io::{Write, stdout},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use clap::Parser;
use serde_json::{Value, json};
use testbed::{
    Json, Lease, Options, Scene,
    guard::{ZONE, in_zone},
};

/// Shows a budget on a DaemonSet failing without daemonset-scale, and working with it.
#[derive(Parser)]
#[command(name = "scripts/demo")]
struct Arguments {
    /// Leave the cluster up at the end, and print its kubeconfig
    #[arg(long)]
    stay: bool,
    /// Use the hands-off install, which changes no pod
    #[arg(long)]
    hands_off: bool,
    /// Show drains instead: without the drain guard, with it, and a planned patch of a zone at a time
    #[arg(long, conflicts_with = "hands_off")]
    drains: bool,
}

fn main() {
    let arguments = Arguments::parse();
    std::panic::set_hook(Box::new(|failure| {
        eprintln!(
            "\nerror: {}",
            failure.payload_as_str().unwrap_or("the demo failed")
        )
    }));
    let scene = if arguments.drains {
        show_drains()
    } else {
        show_evictions(&arguments)
    };

    if arguments.stay {
        heading("The cluster stays up until Ctrl-C. In another terminal:");
        println!("export KUBECONFIG={}", scene.kubeconfig);
        println!(
            "export PATH={}:$PATH",
            scene
                .shell(r#"dirname "$(command -v kubectl)""#)
                .success()
                .trim()
        );
        loop {
            thread::park();
        }
    }
}

fn show_drains() -> Scene {
    heading("A stock cluster with 4 worker nodes, a DaemonSet, and a PDB with maxUnavailable: 1");
    let scene = waiting("starting the control plane", || {
        Scene::named(Lease::bare(Options::beside_this_program()), "demo", 4)
    });
    scene.daemonset("agent", 4, testbed::guard::tolerant());
    scene.budget("agent", json!({"maxUnavailable": 1}));
    let drain = |count: usize, refusals: &dyn Fn() -> f64| {
        let names = Vec::from_iter((0..count).map(|at| format!("worker-{at}")));
        let nodes = Vec::from_iter(names.iter().map(String::as_str));
        let (waves, printed) = waiting("running kubectl drain on all nodes at once", || {
            scene.drain_together(&nodes, refusals)
        });
        printed
            .lines()
            .filter(|line| line.contains("must wait"))
            .take(1)
            .for_each(|line| println!("A waiting drain prints: {line}"));
        for wave in waves.iter() {
            println!(
                "Drained together, and then rebooted and uncordoned: {}",
                wave.join(" ")
            );
        }
        waves.len()
    };
    assert!(
        drain(4, &|| 0.0) == 1,
        "without the guard, no drain should have waited"
    );

    heading("Installing daemonset-scale, and asking for the drain guard");
    println!("$ kubectl apply -k manifests");
    waiting("starting its pods", || scene.install("manifests"));
    kubectl(
        &scene,
        "annotate pdb agent -n demo daemonset-scale.io/guard-drains=true",
    );
    waiting("waiting for the guard pods", || scene.await_guard_pods(4));
    assert!(
        drain(4, &|| scene.guard_refusals()) == 4,
        "with the guard, one node should have gone at a time"
    );

    heading("Four more nodes, so that there are two in each of four zones, and one zone at a time");
    for (at, zone) in ["a", "b", "c", "d", "a", "b", "c", "d"]
        .into_iter()
        .enumerate()
    {
        if at >= 4 {
            scene.add_node(json!({}));
        }
        scene.merge_node(&format!("worker-{at}"), in_zone(zone));
    }
    kubectl(
        &scene,
        &format!(
            "get nodes -l pool=worker -o custom-columns=NAME:.metadata.name,ZONE:.metadata.labels.{}",
            ZONE.replace('.', r"\.")
        ),
    );
    kubectl(
        &scene,
        &format!("annotate pdb agent -n demo daemonset-scale.io/one-at-a-time={ZONE}"),
    );
    kubectl(
        &scene,
        r#"patch pdb agent -n demo -p {"spec":{"maxUnavailable":"100%"}}"#,
    );
    waiting("waiting for the guard pods", || {
        scene.await_guard_pods(8);
        scene.await_numbers("agent", [8, 8, 0, 8]);
    });
    println!(
        "$ daemonset-scale plan -l pool=worker\n{}",
        scene.cli("plan -l pool=worker").success()
    );
    assert!(patch(&scene, 8) == 4, "one zone should have gone at a time");
    scene
}

/// Returns how many waves it took.
fn patch(scene: &Scene, nodes: usize) -> usize {
    heading(
        "A patch: daemonset-scale reserve on every node at once, then a drain, a reboot and an uncordon",
    );
    let names = (0..nodes).map(|at| format!("worker-{at}"));
    let mut callers = Vec::from_iter(names.map(|node| (scene.start_to_reserve(&node, ""), node)));
    let mut waves = 0;
    while !callers.is_empty() {
        let mut wave = Vec::new();
        waiting("waiting for a zone's turn", || {
            testbed::eventually("nodes with their turn", 2, || {
                wave.extend(
                    callers
                        .extract_if(.., |(caller, _)| caller.exit_code() == Some(0))
                        .map(|(_, node)| node),
                );
                wave.len()
            })
        });
        if let Some((_, node)) = callers.first().filter(|_| waves == 0) {
            let reason = testbed::wait_for("a reason", || {
                scene
                    .log(&format!("reserve-{node}"))
                    .lines()
                    .last()
                    .map(String::from)
                    .ok_or(())
            });
            println!("A waiting node is still schedulable, and its command prints: {reason}");
            assert!(
                !scene.is_cordoned(node),
                "a waiting node should not be cordoned"
            );
        }
        for node in &wave {
            scene.drain(node, 170).success();
            scene.reboot_and_uncordon(node);
        }
        println!("Patched together: {}", wave.join(" "));
        waves += 1;
    }
    waves
}

fn show_evictions(arguments: &Arguments) -> Scene {
    heading(
        "A stock cluster with 5 worker nodes, a DaemonSet, and a budget with maxUnavailable: 1",
    );
    let scene = waiting("starting the control plane", || {
        Scene::named(Lease::bare(Options::beside_this_program()), "demo", 5)
    });
    let failure = waiting("creating the DaemonSet and its budget", || {
        scene.daemonset("agent", 5, json!({}));
        scene.budget("agent", json!({"maxUnavailable": 1}));
        scene.await_failure("agent")
    });
    kubectl(&scene, "get daemonsets,poddisruptionbudgets -n demo");
    println!("The budget is SyncFailed: {failure}");
    let pods = scene.pods("agent");
    evict(&scene, &pods[0], 429);

    heading("Installing daemonset-scale");
    let apply = format!(
        "apply -k manifests{}",
        if arguments.hands_off {
            "/overlays/hands-off"
        } else {
            ""
        }
    );
    println!("$ kubectl {apply}");
    let await_budget = || {
        testbed::eventually(
            "linked pods",
            if arguments.hands_off { 0 } else { 5 },
            || scene.linked("agent"),
        );
        scene.await_numbers("agent", [5, 5, 4, 1]);
    };
    waiting("starting its pods", || {
        scene.kubectl(&apply).success();
        scene.await_install();
    });
    kubectl(
        &scene,
        &format!("get --raw {}", scene.view("daemonsets/agent/scale")),
    );
    waiting("waiting for the budget", await_budget);
    kubectl(&scene, "get poddisruptionbudgets -n demo");
    kubectl(&scene, "get dsscale -n demo");

    heading("One pod at a time");
    scene.hold_new_pods();
    evict(&scene, &pods[0], 201);
    evict(&scene, &pods[1], 429);
    waiting("waiting for the replacement to be Ready", || {
        testbed::eventually("running pods", 5, || {
            scene
                .pods("agent")
                .iter()
                .filter(|pod| pod["status"]["phase"] == "Running" && pod.uid() != pods[0].uid())
                .count()
        });
        scene.release_pods();
        await_budget();
    });

    heading("Three nodes are tainted, as Karpenter does before it removes them");
    for node in ["worker-0", "worker-1", "worker-2"] {
        scene.set_tainted(node, true, "agent");
    }
    kubectl(&scene, "get daemonsets,poddisruptionbudgets -n demo");
    scene.hold_new_pods();
    evict(&scene, &scene.pods_on("worker-3")[0], 201);
    evict(&scene, &scene.pods_on("worker-4")[0], 429);
    scene
}

fn heading(text: &str) {
    println!("\n== {text}");
}

fn kubectl(scene: &Scene, arguments: &str) {
    println!(
        "$ kubectl {arguments}\n{}\n",
        scene.kubectl(arguments).success().trim_end()
    );
}

fn evict(scene: &Scene, pod: &Value, expected: u16) {
    let answer = scene.eviction(pod, "");
    let verdict = if answer.code == 201 {
        "allowed".into()
    } else {
        format!("refused: {}", answer.message())
    };
    println!("Evicting {} gives {}, {verdict}", pod.name(), answer.code);
    assert!(
        answer.code == expected,
        "the eviction should have given {expected}"
    );
}

/// Prints a dot each second.
fn waiting<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let (started, (running, done)) = (Instant::now(), mpsc::channel::<()>());
    print!("{what} ");
    let result = thread::scope(|scope| {
        scope.spawn(move || {
            while stdout().flush().is_ok()
                && done.recv_timeout(Duration::from_secs(1)) == Err(mpsc::RecvTimeoutError::Timeout)
            {
                print!(".");
            }
        });
        let _running = running;
        work()
    });
    println!(" {} s", started.elapsed().as_secs());
    result
}

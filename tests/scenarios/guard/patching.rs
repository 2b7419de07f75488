//! The manual's page on patching, with both of its examples at once.

use std::{collections::BTreeSet, fs, thread};

use serde_json::json;
use testbed::{
    Json, Scene, eventually,
    guard::{CONFIG_MAPS, reserved_in},
    process::Outcome,
    tools::Tool,
};

use super::zones::{apply_example, zoned};
use crate::{assert_has, snippet};

/// With that many nodes in each of three zones. Only one zone may be down, and one of its nodes must stay.
fn with_both_examples(each: usize) -> (Scene, Vec<String>) {
    let (scene, nodes) = zoned(each, "storage");
    scene.daemonset("ingress", nodes.len(), json!({}));
    for example in ["storage", "ingress"] {
        apply_example(&scene, example);
    }
    scene.merge(
        "daemonsets/storage",
        json!({"spec": {"minReadySeconds": 0}}),
    );
    scene.await_guard_pods(nodes.len());
    scene.await_caches();
    (scene, nodes)
}

/// Runs the script, and reboots each node that leaves a file of its name in the folder `$REBOOTS`. Returns the nodes
/// that were reserved at each moment.
fn patch(scene: &Scene, nodes: &[String], script: &str) -> Vec<Vec<String>> {
    let (folder, stored) = (
        tempfile::tempdir().unwrap(),
        scene.admin.record(CONFIG_MAPS),
    );
    let script = format!("export REBOOTS={}\n{script}", folder.path().display());
    thread::scope(|scope| {
        let running = scope.spawn(|| scene.shell(&script));
        eventually("nodes that wait or are reserved", true, || {
            running.is_finished()
                || scene.leader().metric("waiting_drains") as usize + scene.reserved().len()
                    == nodes.len()
        });
        let cordoned = Vec::from_iter(nodes.iter().filter(|node| scene.is_cordoned(node)).cloned());
        let reserved = scene.reserved();
        assert!(
            cordoned.iter().all(|node| reserved.contains(node)),
            "{cordoned:?} are cordoned, and {reserved:?} reserved"
        );

        let mut left = BTreeSet::from_iter(nodes);
        while !left.is_empty() {
            let asks = || {
                left.iter()
                    .copied()
                    .find(|node| folder.path().join(node).exists())
            };
            eventually("the next reboot", true, || {
                running.is_finished() || asks().is_some()
            });
            let Some(node) = asks() else { break };
            assert!(
                scene.is_cordoned(node) && scene.reserved().contains(node),
                "{node} reboots out of turn"
            );
            scene.reboot(node);
            fs::remove_file(folder.path().join(node)).unwrap();
            left.remove(node);
        }
        Outcome::success(running.join().unwrap());
        assert_eq!(left, BTreeSet::new());
    });
    assert!(nodes.iter().all(|node| !scene.is_cordoned(node)));
    stored.states().iter().map(reserved_in).collect()
}

/// The zone of each turn, which must be the only one that is down, and must keep a node.
fn turns(nodes: &[String], reserved: &[Vec<String>]) -> Vec<usize> {
    let each = nodes.len() / 3;
    let zone_of = |down: &Vec<String>| {
        let zone = nodes
            .chunks(each)
            .position(|zone| down.iter().all(|node| zone.contains(node)));
        assert!(
            zone.is_some() && down.len() < each,
            "{down:?} were down together"
        );
        zone.filter(|_| !down.is_empty())
    };
    let mut turns = Vec::from_iter(reserved.iter().filter_map(zone_of));
    turns.dedup();
    turns
}

#[test]
fn the_shell_loop_patches_each_zone_in_one_turn() {
    let (scene, nodes) = with_both_examples(3);
    let plan = scene.cli("plan -l pool=worker -o json").json();
    let mut sizes = Vec::from_iter(
        plan["waves"]
            .items()
            .iter()
            .map(|wave| wave["nodes"].items().len()),
    );
    sizes.sort();
    assert_eq!(
        (sizes, &plan["blocked"]),
        (vec![1, 1, 1, 2, 2, 2], &json!([]))
    );

    let stub = r#"ssh() { touch "$REBOOTS/$2"; }"#;
    let reserved = patch(
        &scene,
        &nodes,
        &format!("{stub}\n{}", snippet("docs/patching.md", "shell")),
    );
    assert_eq!(turns(&nodes, &reserved).len(), 3, "{reserved:?}");
}

#[test]
fn the_play_patches_every_node_with_real_ansible() {
    let ansible = Tool::ansible().path();
    let (scene, nodes) = with_both_examples(2);
    let write = |name: &str, content: &str| scene.sandbox.write(&format!("play/{name}"), content);
    let inventory = format!(
        "[workers]\n{}\n[workers:vars]\nansible_connection=local\n",
        nodes.join("\n")
    );
    let reboot = r#"- ansible.builtin.raw: f="$REBOOTS/{{ inventory_hostname }}"; touch "$f"; while [ -e "$f" ]; do sleep 0.2; done"#;
    write("patch-and-reboot.yaml", reboot);
    let play = format!(
        "LC_ALL=C.UTF-8 {} -i {} {}",
        ansible.display(),
        write("hosts", &inventory),
        write("play.yaml", &snippet("docs/patching.md", "ansible"))
    );

    let too_few = scene.shell(&format!("{play} --forks 5"));
    assert_has(&too_few.stdout, "Raise --forks");
    assert!(too_few.code != 0 && scene.reserved().is_empty());
    let reserved = patch(&scene, &nodes, &format!("{play} --forks 6"));
    assert_eq!(BTreeSet::from_iter(turns(&nodes, &reserved)).len(), 3);
}

//! Seeded clusters, on which `plan` and the count of all waiting drains must agree with `admit`.

use fastrand::Rng;
use serde_json::json;

use super::*;
use crate::{
    cache::fixture::Fixture,
    names,
    pdb::{
        admit::{Verdict, admit},
        reservations::Reservations,
        waiting,
    },
};

/// Up to seven nodes, and up to three guarded PDBs that each have most of them.
fn cluster(seed: u64, has_faults: bool) -> Fixture {
    let rng = &mut Rng::with_seed(seed);
    let (mut cluster, nodes) = (Fixture::new(Default::default()), rng.usize(3..8));
    for name in &["a", "b", "c"][..rng.usize(1..4)] {
        let pods = nodes - rng.usize(..2) * rng.usize(..3);
        cluster.add(name, pods, 0);
        let on_its_nodes =
            json!({"spec": {"template": {"spec": {"nodeSelector": {"none": "else"}}}}});
        cluster.put_custom_daemonset(name, on_its_nodes);
        let limits = [
            json!({"maxUnavailable": rng.u8(1..4)}),
            json!({"maxUnavailable": "50%"}),
            json!({"maxUnavailable": "100%"}),
            json!({"minAvailable": 1}),
        ];
        cluster.put_pdb(name, rng.choice(limits).unwrap(), json!({}));
        let mut annotations = json!({names::GUARD_ANNOTATION: "true"});
        for annotation in [names::ONE_AT_A_TIME_ANNOTATION, names::LIMIT_PER_ANNOTATION] {
            annotations[annotation] = rng
                .choice([None, None, Some("zone"), Some("rack")])
                .unwrap()
                .into();
        }
        cluster.annotate_pdb(name, annotations);
        if has_faults && rng.u8(..3) == 0 {
            cluster.put_pod(name, rng.usize(..pods), false, false);
        }
    }
    for node in 0..nodes {
        let labels = json!({"zone": rng.u8(..3).to_string(), "rack": rng.u8(..2).to_string()});
        cluster.label_node(&format!("node-{node}"), labels);
    }
    if has_faults && rng.bool() {
        cluster.reserve(&["node-0"]);
    }
    cluster
}

fn nodes(cluster: &Fixture) -> Vec<&Node> {
    (0..)
        .map_while(|at| cluster.snapshot().node(&format!("node-{at}")))
        .collect()
}

fn plan(cluster: &Fixture) -> Plan {
    Plan::of(
        &cluster.snapshot(),
        &Workloads::default(),
        &nodes(cluster),
        Timestamp::now(),
    )
}

fn verdict(cluster: &Fixture, stored: &Reservations, node: &Node) -> Verdict {
    admit(
        &cluster.snapshot(),
        &Workloads::default(),
        stored,
        Disruption::Drain(node),
        Timestamp::now(),
    )
}

fn is_admitted<'a>(
    cluster: &Fixture,
    stored: &Reservations,
    wave: impl IntoIterator<Item = &'a Node>,
) -> bool {
    let take = |stored: Reservations, node| match verdict(cluster, &stored, node) {
        Verdict::Go(Some((taken, _))) => Some(taken),
        _ => None,
    };
    wave.into_iter().try_fold(stored.clone(), take).is_some()
}

#[test]
fn each_wave_is_admitted_in_any_order_and_a_blocked_node_is_refused_even_alone() {
    let mut blocked = 0;
    for seed in 0..500 {
        let cluster = cluster(seed, true);
        let (snapshot, plan) = (cluster.snapshot(), plan(&cluster));
        assert_eq!(
            plan.waves.concat().len() + plan.blocked.len(),
            nodes(&cluster).len()
        );
        // The reserved node is in the first wave, and is taken to come back healthy.
        let comes_back = snapshot
            .guarded()
            .iter()
            .flat_map(|pdb| pdb.pods_on("node-0"))
            .all(|pod| pod.is_healthy());
        if !comes_back && !snapshot.reservations().nodes.is_empty() {
            continue;
        }
        for (at, wave) in plan.waves.iter().enumerate() {
            let stored = if at == 0 {
                snapshot.reservations()
            } else {
                Reservations::NONE
            };
            let mut wave = Vec::from_iter(wave.iter().map(|name| snapshot.node(name).unwrap()));
            Rng::with_seed(seed).shuffle(&mut wave);
            assert!(is_admitted(&cluster, stored, wave), "seed {seed}: {plan:?}");
        }
        for (name, reason) in &plan.blocked {
            assert!(
                !is_admitted(&cluster, Reservations::NONE, snapshot.node(name)),
                "seed {seed}: {plan:?}"
            );
            assert!(
                reason.starts_with(&format!("Node {name} must wait for PodDisruptionBudget n/")),
                "seed {seed}: {reason}"
            );
            blocked += 1;
        }
    }
    assert!(blocked > 100);
}

/// By trying every subset of the nodes that can go at all.
fn fewest_waves(cluster: &Fixture) -> usize {
    let mut nodes = nodes(cluster);
    nodes.retain(|node| is_admitted(cluster, Reservations::NONE, [*node]));
    let members = |set: usize| {
        nodes
            .iter()
            .enumerate()
            .filter(move |(at, _)| set >> at & 1 == 1)
            .map(|(_, node)| *node)
    };
    let sets = 1 << nodes.len();
    let fits =
        Vec::from_iter((0..sets).map(|set| is_admitted(cluster, Reservations::NONE, members(set))));
    let mut fewest = vec![0];
    for set in 1..sets {
        let firsts = (1..=set).filter(|first| first & set == *first && fits[*first]);
        fewest.push(firsts.map(|first| fewest[set ^ first] + 1).min().unwrap());
    }
    fewest[sets - 1]
}

#[test]
fn it_nearly_always_finds_the_fewest_waves() {
    let extra = |seed| {
        let cluster = cluster(seed, false);
        plan(&cluster).waves.len() - fewest_waves(&cluster)
    };
    let misses = Vec::from_iter((0..300).map(extra).filter(|waves| *waves > 0));
    assert!(matches!(misses[..], [] | [1]), "{misses:?}");
}

#[test]
fn a_node_that_goes_without_waiting_and_fits_nowhere_goes_alone_and_last() {
    let mut cluster = Fixture::guarded(3, None);
    cluster.put_pod("a", 2, false, false);
    cluster.put_custom_node(
        "node-0",
        json!({"metadata": {"annotations": {names::GUARD_ANNOTATION: "false"}}}),
    );
    let plan = plan(&cluster);
    assert_eq!(plan.waves, [["node-2"], ["node-0"]]);
    assert!(
        plan.blocked["node-1"].contains("Not healthy: a-2 on node-2."),
        "{plan:?}"
    );
}

#[test]
fn one_count_gives_every_node_the_reasons_that_its_own_would() {
    let mut refused = 0;
    for seed in 0..500 {
        let mut cluster = cluster(seed, true);
        let mut stored = cluster.snapshot().reservations().clone();
        if seed % 5 == 0 {
            missing::remember(&cluster.snapshot().guarded()[0], &mut stored);
            cluster.store(&stored);
            cluster.delete_pdb("a");
        }
        let waiting = waiting::drains(&cluster.snapshot(), &Workloads::default(), Timestamp::now());
        for node in nodes(&cluster)
            .into_iter()
            .filter(|node| stored.of(node).is_none())
        {
            let known = waiting.get(node.metadata.name.as_str());
            match (verdict(&cluster, &stored, node), known) {
                (Verdict::Wait(reasons), Some(known))
                    if known.iter().map(AsRef::as_ref).eq(&reasons) =>
                {
                    refused += 1
                }
                (Verdict::Go(_), None) => {}
                differing => panic!("seed {seed}: {differing:?}"),
            }
        }
    }
    assert!(refused > 500);
}

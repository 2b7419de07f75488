//! Request rates and latencies, beside the alternatives.

use std::time::Duration;

use serde_json::json;
use testbed::{
    DISRUPTION_CONTROLLER, Scene,
    client::Client,
    objects::{merged, workload},
};

use crate::{
    ceiling,
    figures::{cpu_time, mebibytes, median, millis, print_table, quantile, spread},
    load::{Load, get},
    progress,
};

/// Short, so that a slow spell of the machine falls on all the candidates alike.
const SLICE: Duration = Duration::from_secs(1);
/// Spans the expiry of a cached authorization twice.
const STEADY: Duration = Duration::from_secs(25);
const NAMES: [&str; 4] = ["daemonset-scale", "ceiling", "built-in", "custom resource"];

pub struct Series {
    pub name: &'static str,
    pub connections: usize,
    /// One for each round.
    pub rates: Vec<f64>,
    latencies: Vec<f64>,
}

fn connections(client: &Client, count: usize) -> Vec<Client> {
    (0..count).map(|_| client.on_new_connection()).collect()
}

pub fn measure(scene: &Scene, rounds: u8) -> Vec<Series> {
    let load = Load::new();
    let ours = scene.view("daemonsets/agent/scale");
    let _ceiling = ceiling::start(scene, &scene.admin.get(&ours));
    scene.define("Widget");
    scene.create(
        "widgets",
        &json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "w"}, "spec": {"replicas": 5}}),
    );
    scene.create("deployments", &workload("web"));
    let calls = [
        ours,
        ceiling::PATH.into(),
        scene.path("deployments/web/scale"),
        scene.path("widgets/w/scale"),
    ]
    .map(get);
    let clients = connections(&scene.client_as("kube-system", "disruption-controller"), 16);
    load.run(&clients, &calls, SLICE * 6);

    let new = |connections| {
        NAMES.map(|name| Series {
            name,
            connections,
            rates: Vec::new(),
            latencies: Vec::new(),
        })
    };
    let mut groups = [new(1), new(16)];
    for round in 0..usize::from(rounds) {
        progress(&format!("speed: round {} of {rounds}", round + 1));
        for group in &mut groups {
            // Each takes a turn at going first.
            for at in (0..4).map(|turn| (turn + round) % 4) {
                let latencies = load
                    .run(&clients[..group[at].connections], &calls[at..=at], SLICE)
                    .remove(0);
                group[at]
                    .rates
                    .push(latencies.len() as f64 / SLICE.as_secs_f64());
                group[at].latencies.extend(latencies);
            }
        }
    }
    print_rates(&groups);

    progress("speed: across the expiry of an authorization, with none cached, and directly");
    let row = |what: &str, latencies: &[f64]| {
        vec![
            what.into(),
            format!("{:.2}", median(latencies)),
            format!("{:.2}", quantile(latencies, 0.99)),
        ]
    };
    let steady = load.run(&clients[..1], &[calls[0].clone(), calls[2].clone()], STEADY);
    let idle = json!({"spec": {"template": {"spec": {"nodeSelector": {"pool": "none"}}}}});
    let names: Vec<_> = (0..200).map(|at| format!("cold-{at}")).collect();
    for name in names.iter() {
        scene.create("daemonsets", &merged(workload(name), idle.clone()));
    }
    std::thread::sleep(SLICE);
    let pairs = names.iter().flat_map(|name| {
        [
            get(scene.view(&format!("daemonsets/{name}/scale"))),
            calls[2].clone(),
        ]
    });
    let cold = load
        .run(&clients[..1], &pairs.collect::<Vec<_>>(), Duration::ZERO)
        .concat();
    let every_other = |first| {
        cold.iter()
            .copied()
            .skip(first)
            .step_by(2)
            .collect::<Vec<_>>()
    };

    let replica = scene.leader();
    print_table(&[
        vec![
            "One connection".into(),
            "Median, ms".into(),
            "p99, ms".into(),
        ],
        row("daemonset-scale, 25 s across expiries", &steady[0]),
        row("built-in, in turn with it", &steady[1]),
        row("daemonset-scale, no cached authorization", &every_other(0)),
        row("built-in, in turn with it", &every_other(1)),
    ]);

    let mut rows = vec![
        ["Directly", "Requests/s", "CPU a request, us"]
            .map(String::from)
            .to_vec(),
    ];
    for count in [1, 16] {
        let clients = connections(&scene.proxied(&replica, DISRUPTION_CONTROLLER), count);
        let sample = |_| {
            let before = cpu_time(&replica);
            let requests = load.run(&clients, &calls[..1], SLICE)[0].len() as f64;
            (
                requests / SLICE.as_secs_f64(),
                millis(cpu_time(&replica) - before) * 1000.0 / requests,
            )
        };
        let (rates, costs): (Vec<_>, Vec<_>) = (0..5).map(sample).unzip();
        rows.push(vec![
            format!("connections: {count}"),
            spread(&rates, 0),
            spread(&costs, 1),
        ]);
    }
    print_table(&rows);
    println!(
        "\nPeak memory under all this load: {:.1} MiB",
        mebibytes(&replica, "VmHWM")
    );
    groups.into_iter().flatten().collect()
}

fn print_rates(groups: &[[Series; 4]]) {
    let mut rows = vec![
        [
            "Connections",
            "Scale of",
            "Requests/s",
            "p99, ms",
            "Ours over it",
        ]
        .map(String::from)
        .to_vec(),
    ];
    for group in groups {
        for Series {
            name,
            connections,
            rates,
            latencies,
        } in group
        {
            let ratios: Vec<f64> = group[0]
                .rates
                .iter()
                .zip(rates)
                .map(|(ours, theirs)| ours / theirs)
                .collect();
            let ratio = if *name == NAMES[0] {
                String::new()
            } else {
                spread(&ratios, 2)
            };
            rows.push(vec![
                connections.to_string(),
                (*name).into(),
                spread(rates, 0),
                format!("{:.2}", quantile(latencies, 0.99)),
                ratio,
            ]);
        }
    }
    print_table(&rows);
}

//! Statistics, tables, and what /proc says of a process.

use std::{fs, time::Duration};

use testbed::Replica;

pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() as f64 * share).ceil() as usize).saturating_sub(1)]
}

pub fn median(samples: &[f64]) -> f64 {
    quantile(samples, 0.5)
}

/// The median, then the least and the most.
pub fn spread(samples: &[f64], digits: usize) -> String {
    format!(
        "{:.digits$} ({:.digits$}-{:.digits$})",
        median(samples),
        quantile(samples, 0.0),
        quantile(samples, 1.0)
    )
}

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

/// In Markdown, and aligned.
pub fn print_table(rows: &[Vec<String>]) {
    let widths: Vec<usize> = (0..rows[0].len())
        .map(|at| rows.iter().map(|row| row[at].len()).max().unwrap_or(0))
        .collect();
    let rule: Vec<String> = widths.iter().map(|width| "-".repeat(*width)).collect();
    println!();
    for row in [&rows[0], &rule].into_iter().chain(&rows[1..]) {
        println!(
            "| {} |",
            row.iter()
                .zip(&widths)
                .map(|(cell, width)| format!("{cell:width$}"))
                .collect::<Vec<_>>()
                .join(" | ")
        );
    }
}

fn proc(replica: &Replica, file: &str) -> String {
    fs::read_to_string(format!(
        "/proc/{}/{file}",
        replica.process_id().expect("a running replica")
    ))
    .expect("/proc")
}

/// `VmRSS` for now, or `VmHWM` for the peak since the process began.
pub fn mebibytes(replica: &Replica, field: &str) -> f64 {
    mebibytes_of(replica.process_id().expect("a running replica"), field)
}

pub fn mebibytes_of(process: u32, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).expect("/proc");
    let kibibytes = status.lines().find_map(|line| {
        line.strip_prefix(field)?
            .split_whitespace()
            .nth(1)?
            .parse::<f64>()
            .ok()
    });
    kibibytes.expect("a known field") / 1024.0
}

/// Of the main thread, which is the only one that works.
pub fn cpu_time(replica: &Replica) -> Duration {
    Duration::from_nanos(
        proc(replica, "schedstat")
            .split(' ')
            .next()
            .and_then(|number| number.parse().ok())
            .expect("schedstat"),
    )
}

/// Of all threads of a process, in steps of 10 ms.
pub fn process_cpu_time(id: u32) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{id}/stat")).expect("/proc");
    let user_and_system = stat
        .rsplit(") ")
        .next()
        .expect("stat")
        .split(' ')
        .skip(11)
        .take(2);
    Duration::from_millis(
        10 * user_and_system
            .map(|ticks| ticks.parse::<u64>().expect("stat"))
            .sum::<u64>(),
    )
}

pub fn row(what: &str, cells: impl IntoIterator<Item = String>) -> Vec<String> {
    [what.to_owned()].into_iter().chain(cells).collect()
}

/// "median / p99".
pub fn median_and_p99(samples: &[f64], digits: usize) -> String {
    format!(
        "{:.digits$} / {:.digits$}",
        median(samples),
        quantile(samples, 0.99)
    )
}

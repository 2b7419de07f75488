//! Reads the arguments of the server's container, with the parser that the server itself uses.

use clap::Parser;

use super::global::Global;
use crate::server::{self, flags::Flags};

#[derive(Parser)]
struct Serve {
    #[command(flatten)]
    options: server::Options,
    #[command(flatten)]
    global: Global,
}

/// The first of them is `serve`.
pub fn flags_of(arguments: &[String]) -> Result<Flags, String> {
    match Serve::try_parse_from(arguments) {
        Ok(serve) => Ok(serve.options.flags),
        Err(mistake) => Err(one_line(&mistake)),
    }
}

/// Clap's message and tip without the usage, so that it reads well as a container's last log line.
pub fn one_line(mistake: &clap::Error) -> String {
    let rendered = mistake.to_string();
    let lines = rendered
        .trim_start_matches("error: ")
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty());
    let kept: Vec<_> = lines
        .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"))
        .collect();
    format!("{} (see --help)", kept.join(" "))
}

#[test]
fn the_binarys_defaults_are_the_charts() {
    let server = std::fs::read_to_string(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/manifests/base/server.yaml"
    ))
    .unwrap();
    let items = server
        .lines()
        .filter_map(|line| line.trim().strip_prefix("- "));
    let arguments = Vec::from_iter(
        items
            .filter(|item| *item == "serve" || item.starts_with("--"))
            .map(String::from),
    );
    let stated = flags_of(&arguments).unwrap();
    assert!(stated.link.is_some() && stated.guard_drains.is_some() && stated.api_service.is_some());
    assert_eq!(stated.complete(None), Flags::default().complete(None));
}

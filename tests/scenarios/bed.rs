//! The test bed's own promises: verified downloads, and no process left behind.

use std::{
    collections::HashMap,
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    process::Command,
    thread,
};

use testbed::{
    eventually,
    process::{Process, Sandbox, run},
    tools::{Finder, Release, Tool, sha256},
};

use crate::assert_has;

fn serve(files: HashMap<&'static str, Vec<u8>>) -> String {
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in socket.incoming().flatten() {
            let head: Vec<_> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let file = files.get(head[0].split(' ').nth(1).unwrap());
            let status = if file.is_some() {
                "200 OK"
            } else {
                "404 Not Found"
            };
            stream
                .write_all(
                    &[
                        format!("HTTP/1.0 {status}\r\n\r\n").as_bytes(),
                        file.map_or(&[], Vec::as_slice),
                    ]
                    .concat(),
                )
                .unwrap();
        }
    });
    url
}

#[test]
fn downloads_are_verified_and_cached() {
    let (sandbox, program) = (Sandbox::default(), b"#!/bin/sh\necho works\n".to_vec());
    sandbox.write("release/packed", &program);
    run(Command::new("tar")
        .args(["-czf", "packed.tar.gz", "release"])
        .current_dir(&sandbox.folder))
    .success();
    let archive = fs::read(sandbox.folder.join("packed.tar.gz")).unwrap();
    let sums = format!(
        "{}  other.zip\n{}  packed.tar.gz\n{}  tampered\n",
        sha256(b""),
        sha256(&archive),
        sha256(&program)
    );
    let url = serve(HashMap::from([
        ("/plain.sha256", sha256(&program).into()),
        ("/plain", program),
        ("/packed.tar.gz", archive),
        ("/tampered", b"something else".to_vec()),
        ("/SUMS", sums.into()),
    ]));
    let tool = |name, file: &str, checksums: &str, member: Option<&str>| {
        Tool::new(
            name,
            "1",
            Release {
                url: format!("{url}/{file}"),
                checksums: format!("{url}/{checksums}"),
                member: member.map(Into::into),
            },
        )
    };
    let finder = Finder {
        folders: vec![sandbox.folder.join("bin")],
        cache: sandbox.folder.join("cache"),
    };
    for tool in [
        tool("plain", "plain", "plain.sha256", None),
        tool("packed", "packed.tar.gz", "SUMS", Some("release/packed")),
    ] {
        assert_eq!(
            run(Command::new("sh").arg(finder.find(&tool).unwrap())).success(),
            "works\n"
        );
    }
    assert!(
        finder.find(&tool("plain", "gone", "gone", None)).is_ok(),
        "the cache answers"
    );
    for _ in 0..2 {
        assert_has(
            &format!(
                "{:#}",
                finder
                    .find(&tool("tampered", "tampered", "SUMS", None))
                    .unwrap_err()
            ),
            "and not the published",
        );
    }
    assert_has(
        &format!(
            "{:#}",
            finder
                .find(&tool("unlisted", "plain", "SUMS", None))
                .unwrap_err()
        ),
        "has no checksum for plain",
    );
    let own = sandbox.write("bin/plain", "");
    assert_eq!(
        finder.find(&tool("plain", "gone", "gone", None)).unwrap(),
        own,
        "a named folder comes first"
    );
}

#[test]
fn a_killed_demo_leaves_nothing_behind() {
    for signal in ["INT", "KILL"] {
        let sandbox = Sandbox::default();
        let scratch = sandbox.folder.join("scratch");
        fs::create_dir(&scratch).unwrap();
        let mut demo = Command::new(
            std::path::Path::new(env!("CARGO_BIN_EXE_daemonset-scale")).with_file_name("demo"),
        );
        let mut demo = Process::spawn(
            demo.env("TMPDIR", &scratch).env_remove("TESTBED_KEEP"),
            &sandbox.folder.join("log"),
        );
        let children = || {
            let processes = fs::read_dir("/proc").unwrap().flatten();
            processes
                .filter(|process| {
                    fs::read_link(process.path().join("cwd"))
                        .is_ok_and(|cwd| cwd.starts_with(&scratch))
                })
                .count()
        };
        eventually("processes of the control plane", true, || children() >= 2);
        demo.signal(signal);
        eventually("processes and files left", (0, 0), || {
            (children(), fs::read_dir(&scratch).unwrap().count())
        });
    }
}

//! Imports point only down, no mechanism imports another, and no two files import each other.

use std::{collections::BTreeMap, fs, path::Path};

/// From the bottom. The files beside `lib.rs` are below all of them.
const FLOORS: [&[&str]; 6] = [
    &["k8s"],
    &["pdb"],
    &["cache"],
    &["runtime"],
    &["scale", "link", "fallback", "eviction", "guard"],
    &["server"],
];

/// Each module's path, with its source up to its tests.
fn modules(folder: &Path, prefix: &str, found: &mut BTreeMap<String, String>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = format!("{prefix}::{}", path.file_stem().unwrap().display());
        if path.is_dir() {
            modules(&path, &name, found);
        } else if !name.ends_with("::tests") {
            let source = fs::read_to_string(path).unwrap();
            let source = source.split("#[cfg(test)]\nmod tests").next().unwrap();
            found.insert(name.trim_end_matches("::mod").into(), source.into());
        }
    }
}

/// The whole paths in a tree such as `a::{b, c::d}`.
fn paths(tree: &str) -> Vec<String> {
    let mut prefixes = vec![String::new()];
    let mut paths = Vec::new();
    for piece in tree
        .split_whitespace()
        .collect::<String>()
        .split_inclusive(['{', '}', ','])
    {
        let path = prefixes.last().unwrap().clone() + piece.trim_end_matches(['{', '}', ',']);
        if piece.ends_with('{') {
            prefixes.push(path);
            continue;
        }
        if !path.ends_with("::") {
            paths.push(path);
        }
        if piece.ends_with('}') {
            prefixes.pop();
        }
    }
    paths
}

/// Which module imports which.
fn imports() -> Vec<(String, String)> {
    let mut sources = BTreeMap::new();
    modules(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("src"),
        "crate",
        &mut sources,
    );
    let mut imports = Vec::new();
    for (module, source) in &sources {
        let parent = module.rsplit_once("::").unwrap().0;
        for statement in source.split("\nuse ").skip(1) {
            for path in paths(statement.split(';').next().unwrap()) {
                let path = format!("^{path}::")
                    .replace("^super", parent)
                    .replace("^self", module)
                    .replace('^', "");
                let target = sources
                    .keys()
                    .rfind(|target| path.starts_with(&format!("{target}::")));
                imports.extend(target.map(|target| (module.clone(), target.clone())));
            }
        }
    }
    assert!(imports.len() > 300);
    imports
}

#[test]
fn imports_point_down_or_stay_in_their_folder() {
    let folder = |module: &str| module.split("::").nth(1).unwrap().to_owned();
    let floor = |folder: &str| match folder {
        "cli" => Some(FLOORS.len()),
        _ => FLOORS.iter().position(|floor| floor.contains(&folder)),
    };
    for (from, to) in imports() {
        let (source, target) = (folder(&from), folder(&to));
        assert!(
            source == target || floor(&target).is_none() || floor(&target) < floor(&source),
            "{from} imports {to}"
        );
    }
}

#[test]
fn no_two_files_import_each_other() {
    let imports = imports();
    for (from, to) in &imports {
        assert!(
            from == to || !imports.contains(&(to.clone(), from.clone())),
            "{from} and {to}"
        );
    }
}

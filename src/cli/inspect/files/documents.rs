//! Finds the files that `kubectl apply -f` would, and reads their documents with the meaning that it gives them.

use std::{
    fs::{self, File},
    io::{Read, stdin},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use serde_saphyr::options::{DuplicateKeyPolicy, NonFiniteFloatPolicy};

const MOST_BYTES: u64 = 64 << 20;
const DEEPEST: usize = 100;
/// Keys and values in one file, with every alias expanded.
const MOST_NODES: usize = 10_000_000;

/// The path itself, or the manifests in it if it is a folder.
pub fn files_at(path: &Path, is_recursive: bool) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut entries = fs::read_dir(path)?.collect::<Result<Vec<_>, _>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);

    let mut files = Vec::new();
    for entry in entries {
        // A link to a folder is no folder here, so links cannot make a loop.
        if entry.file_type()?.is_dir() {
            files.extend(if is_recursive {
                files_at(&entry.path(), true)?
            } else {
                Vec::new()
            });
        } else if [".json", ".yaml", ".yml"].iter().any(|end| {
            entry
                .file_name()
                .as_encoded_bytes()
                .ends_with(end.as_bytes())
        }) {
            files.push(entry.path());
        }
    }
    Ok(files)
}

pub fn read(path: &Path) -> Result<Vec<Value>> {
    let source: Box<dyn Read> = if path == "-" {
        Box::new(stdin())
    } else {
        Box::new(File::open(path)?)
    };
    let mut bytes = Vec::new();
    source
        .take(MOST_BYTES + 1)
        .read_to_end(&mut bytes)
        .context("it cannot be read")?;
    ensure!(
        bytes.len() as u64 <= MOST_BYTES,
        "it is larger than {} MiB",
        MOST_BYTES >> 20
    );

    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    // kubectl also takes JSON objects one after another, which is no YAML.
    let json = serde_json::Deserializer::from_str(&text)
        .into_iter()
        .collect::<Result<Vec<Value>, _>>();
    let mut documents = json.or_else(|_| yaml(&text))?;
    documents.retain(|document| !document.is_null());
    documents.iter_mut().for_each(normalize);
    Ok(documents)
}

fn yaml(text: &str) -> Result<Vec<Value>> {
    let options = serde_saphyr::options! {
        // Charts repeat labels, and kubectl takes the last.
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        // kubectl reads YAML 1.1, and takes a commit hash such as 12e4567 for a string.
        legacy_octal_numbers: true,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        emit_comments: false,
        // A snippet could quote a Secret.
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_nodes: MOST_NODES,
            max_events: 2 * MOST_NODES,
            max_depth: DEEPEST,
            max_documents: MOST_NODES,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_str_multiple_with_options(text, options)
        .map_err(|error| anyhow!("it is not valid YAML or JSON: {error}"))
}

/// Templates leave keys without a value. Kubernetes reads such a field as absent, and such a label as empty.
fn normalize(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            for key in ["labels", "matchLabels", "annotations", "nodeSelector"] {
                let entries = fields
                    .get_mut(key)
                    .and_then(Value::as_object_mut)
                    .into_iter()
                    .flat_map(|map| map.values_mut());
                for value in entries.filter(|value| value.is_null()) {
                    *value = "".into();
                }
            }
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(normalize);
        }
        Value::Array(items) => items.iter_mut().for_each(normalize),
        // kubectl sends 1.0 as 1.
        Value::Number(number) => {
            let whole = number
                .as_f64()
                .filter(|float| number.is_f64() && float.fract() == 0.0 && float.abs() < 1e15);
            if let Some(float) = whole {
                *number = (float as i64).into();
            }
        }
        _ => {}
    }
}

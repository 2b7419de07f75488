//! JSON patch operations, from the unescaped parts of a path.

pub use json_patch::PatchOperation as Operation;
use json_patch::{
    AddOperation, RemoveOperation, ReplaceOperation, TestOperation, jsonptr::PointerBuf,
};
use serde::Serialize;
use serde_json::json;

fn pointer(path: &[&str]) -> PointerBuf {
    PointerBuf::from_tokens(path.iter().copied())
}

pub fn add(path: &[&str], value: impl Serialize) -> Operation {
    Operation::Add(AddOperation {
        path: pointer(path),
        value: json!(value),
    })
}

pub fn replace(path: &[&str], value: impl Serialize) -> Operation {
    Operation::Replace(ReplaceOperation {
        path: pointer(path),
        value: json!(value),
    })
}

pub fn test(path: &[&str], value: impl Serialize) -> Operation {
    Operation::Test(TestOperation {
        path: pointer(path),
        value: json!(value),
    })
}

pub fn remove(path: &[&str]) -> Operation {
    Operation::Remove(RemoveOperation {
        path: pointer(path),
    })
}

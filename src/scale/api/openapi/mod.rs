//! The OpenAPI documents. Version 3 is the source, and version 2 is derived from it.

mod schemas;

use openapiv3::{
    Components, Info, MediaType, OpenAPI, Operation, Parameter, ParameterData,
    ParameterSchemaOrContent, PathItem, Paths, ReferenceOr, Response, Responses, Schema,
    StatusCode,
};
use serde_json::{Map, Value, json};

use self::schemas::{GVK, integer, reference, string};
use crate::{
    names::{API_VERSION, APP, GROUP, KIND, RESOURCE, VERSION},
    runtime::http::JSON,
};

pub fn v3() -> OpenAPI {
    let ours = json!({"group": GROUP, "version": VERSION, "kind": KIND});
    let scale = json!({"group": "autoscaling", "version": "v1", "kind": "Scale"});
    let namespaced = format!("namespaces/{{namespace}}/{RESOURCE}");
    let (one, its_scale) = (
        format!("{namespaced}/{{name}}"),
        format!("{namespaced}/{{name}}/scale"),
    );
    let paths = [
        read(
            RESOURCE,
            "list",
            "DaemonSetForAllNamespaces",
            "DaemonSetList",
            &ours,
        ),
        read(
            &namespaced,
            "list",
            "NamespacedDaemonSet",
            "DaemonSetList",
            &ours,
        ),
        read(&one, "get", "NamespacedDaemonSet", KIND, &ours),
        read(
            &its_scale,
            "get",
            "NamespacedDaemonSetScale",
            "Scale",
            &scale,
        ),
    ];
    OpenAPI {
        openapi: "3.0.0".into(),
        info: Info {
            title: APP.into(),
            version: VERSION.into(),
            ..Default::default()
        },
        paths: Paths {
            paths: paths.into_iter().collect(),
            ..Default::default()
        },
        components: Some(Components {
            schemas: schemas::all().collect(),
            ..Default::default()
        }),
        ..Default::default()
    }
}

fn read(
    path: &str,
    action: &str,
    subject: &str,
    answer: &str,
    kind: &Value,
) -> (String, ReferenceOr<PathItem>) {
    let segments = ["namespace", "name"]
        .into_iter()
        .filter(|name| path.contains(&format!("{{{name}}}")));
    let segments = segments.map(|name| Parameter::Path {
        parameter_data: parameter(name, true, string(&format!("The {name} of the DaemonSet."))),
        style: Default::default(),
    });
    let filters = [
        (
            "labelSelector",
            string("Only DaemonSets with these labels."),
        ),
        (
            "fieldSelector",
            string("Only DaemonSets with this metadata.name or metadata.namespace."),
        ),
        (
            "limit",
            integer("int64", "The most items to return at once."),
        ),
        ("continue", string("The token from the page before.")),
    ];
    let filters = if action == "list" {
        Vec::from(filters)
    } else {
        Vec::new()
    };
    let filters = filters.into_iter().map(|(name, schema)| Parameter::Query {
        parameter_data: parameter(name, false, schema),
        allow_reserved: false,
        style: Default::default(),
        allow_empty_value: None,
    });
    let content = [(
        JSON.to_owned(),
        MediaType {
            schema: Some(reference(answer)),
            ..Default::default()
        },
    )]
    .into();
    let success = ReferenceOr::Item(Response {
        description: "OK".into(),
        content,
        ..Default::default()
    });
    let operation = Operation {
        operation_id: Some(format!(
            "{}DaemonsetScaleIoV1{subject}",
            if action == "get" { "read" } else { action }
        )),
        parameters: segments.chain(filters).map(ReferenceOr::Item).collect(),
        responses: Responses {
            responses: [(StatusCode::Code(200), success)].into(),
            ..Default::default()
        },
        extensions: [
            ("x-kubernetes-action".into(), json!(action)),
            (GVK.into(), kind.clone()),
        ]
        .into(),
        ..Default::default()
    };
    (
        format!("/apis/{API_VERSION}/{path}"),
        ReferenceOr::Item(PathItem {
            get: Some(operation),
            ..Default::default()
        }),
    )
}

fn parameter(name: &str, required: bool, mut schema: Schema) -> ParameterData {
    ParameterData {
        name: name.into(),
        description: schema.schema_data.description.take(),
        required,
        deprecated: None,
        format: ParameterSchemaOrContent::Schema(ReferenceOr::Item(schema)),
        example: None,
        examples: Default::default(),
        explode: None,
        extensions: Default::default(),
    }
}

pub fn v2() -> Value {
    let OpenAPI {
        info,
        paths,
        components,
        ..
    } = v3();
    let definitions = components.unwrap_or_default().schemas;
    downgrade(json!({"swagger": "2.0", "info": info, "paths": paths, "definitions": definitions}))
}

/// Rewrites the few constructs of ours that the two versions spell differently.
fn downgrade(value: Value) -> Value {
    let fields = match value {
        Value::Array(items) => return items.into_iter().map(downgrade).collect(),
        Value::String(text) => {
            return text
                .replace("#/components/schemas/", "#/definitions/")
                .into();
        }
        Value::Object(fields) => fields,
        scalar => return scalar,
    };
    let is_parameter = fields.contains_key("in");
    let mut older = Map::new();
    for (key, value) in fields {
        match (key.as_str(), downgrade(value)) {
            ("style", _) if is_parameter => {}
            ("schema", Value::Object(schema)) if is_parameter => older.extend(schema),
            ("content", content) => older.extend(
                content
                    .get(JSON)
                    .and_then(Value::as_object)
                    .cloned()
                    .unwrap_or_default(),
            ),
            ("responses", responses) => {
                older.extend([("produces".into(), json!([JSON])), (key, responses)])
            }
            (_, value) => older.extend([(key, value)]),
        }
    }
    older.into()
}

#[cfg(test)]
mod tests {
    use std::{env, fs};

    #[test]
    fn the_committed_document_is_current() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/apiservice/openapi.json");
        let current = serde_json::to_string_pretty(&super::v3()).unwrap() + "\n";
        if env::var_os("REGENERATE").is_some() {
            fs::write(path, &current).unwrap();
        }
        assert!(
            fs::read_to_string(path).unwrap() == current,
            "run scripts/generate"
        );
    }
}

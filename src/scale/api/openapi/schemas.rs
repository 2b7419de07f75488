//! The schemas of what we send.
//!
//! All have names of our own, and only our own kinds are claimed. A copy of a built-in definition that
//! differed in one word would be renamed in the cluster's merged document.

use openapiv3::{
    AdditionalProperties, ArrayType, IntegerType, ObjectType, ReferenceOr, Schema, SchemaData,
    SchemaKind, StringFormat, StringType, Type, VariantOrUnknownOrEmpty,
};
use serde_json::json;

use crate::names::{GROUP, KIND, VERSION};

pub const GVK: &str = "x-kubernetes-group-version-kind";
const PREFIX: &str = "io.daemonset-scale.v1";

pub fn all() -> impl Iterator<Item = (String, ReferenceOr<Schema>)> {
    let schemas = [
        (KIND, claiming(KIND, daemonset())),
        ("DaemonSetList", claiming("DaemonSetList", list())),
        ("Scale", scale()),
    ];
    schemas
        .into_iter()
        .map(|(name, schema)| (format!("{PREFIX}.{name}"), ReferenceOr::Item(schema)))
}

pub fn reference<T>(name: &str) -> ReferenceOr<T> {
    ReferenceOr::ref_(&format!("#/components/schemas/{PREFIX}.{name}"))
}

fn daemonset() -> Schema {
    let requirement = [
        ("key", string("The label to look at.")),
        ("operator", string("In, NotIn, Exists or DoesNotExist.")),
        (
            "values",
            array(
                "The values for In and NotIn.",
                inline(string("A label value.")),
            ),
        ),
    ];
    let selector = [
        ("matchLabels", labels("Labels that a pod must have.")),
        (
            "matchExpressions",
            array(
                "Conditions that a pod must meet.",
                inline(object("A condition.", requirement)),
            ),
        ),
    ];
    let status = [
        (
            "desiredNumberScheduled",
            integer(
                "int32",
                "Nodes that should run the pod. This is the scale's replicas.",
            ),
        ),
        (
            "currentNumberScheduled",
            integer("int32", "Nodes that should run the pod, and do."),
        ),
        (
            "numberReady",
            integer("int32", "Nodes that should run the pod, and have it Ready."),
        ),
        (
            "numberMisscheduled",
            integer(
                "int32",
                "Nodes that run the pod, and would not get a new one.",
            ),
        ),
        (
            "observedGeneration",
            integer(
                "int64",
                "The generation that these numbers were computed from.",
            ),
        ),
        (
            "room",
            integer(
                "int64",
                "How many pods its PodDisruptionBudgets would let go now. Absent without one, or if that is not known.",
            ),
        ),
        (
            "zone",
            string("Under one-at-a-time, the zone whose turn it is."),
        ),
        (
            "reservedNodes",
            array(
                "The nodes that count as down, because their drain was admitted.",
                inline(string("A node's name.")),
            ),
        ),
        (
            "rolloutWaiting",
            string("Why a guarded PodDisruptionBudget holds its rollout."),
        ),
        (
            "waitingNodes",
            array(
                "The nodes whose drain its PodDisruptionBudgets are refusing.",
                inline(string("A node's name.")),
            ),
        ),
    ];
    typed(
        "A read-only view of the apps/v1 DaemonSet of the same name. It exists to carry the scale subresource, \
         which a PodDisruptionBudget with maxUnavailable or a percentage needs.",
        [
            ("metadata", metadata()),
            (
                "spec",
                object(
                    "What the DaemonSet asks for.",
                    [("selector", object("Selects its pods.", selector))],
                ),
            ),
            (
                "status",
                object(
                    "The counts of the DaemonSet controller, and what its PodDisruptionBudgets allow.",
                    status,
                ),
            ),
        ],
    )
}

fn list() -> Schema {
    let page = [
        (
            "resourceVersion",
            string("The version at which the list was read."),
        ),
        (
            "continue",
            string("The token for the next page, if there is one."),
        ),
        (
            "remainingItemCount",
            integer("int64", "How many items follow this page, if known."),
        ),
    ];
    let items = array("The DaemonSets.", reference(KIND));
    typed(
        "A list of DaemonSet views.",
        [
            ("metadata", object("Where this page stands.", page)),
            ("items", items),
        ],
    )
}

fn scale() -> Schema {
    let wanted = integer(
        "int32",
        "desiredNumberScheduled, or the min-replicas annotation if that is higher.",
    );
    let status = [
        ("replicas", integer("int32", "currentNumberScheduled.")),
        (
            "selector",
            string("The DaemonSet's selector, as a query string."),
        ),
    ];
    typed(
        "The autoscaling/v1 Scale of a DaemonSet. It cannot be written.",
        [
            ("metadata", metadata()),
            (
                "spec",
                object("The size that is wanted.", [("replicas", wanted)]),
            ),
            ("status", object("The size that it has.", status)),
        ],
    )
}

fn metadata() -> Schema {
    let fields = [
        ("name", string("The name of the DaemonSet.")),
        ("namespace", string("Its namespace.")),
        ("uid", string("Its uid.")),
        ("resourceVersion", string("Its resource version.")),
        (
            "generation",
            integer("int64", "The generation of its spec."),
        ),
        ("creationTimestamp", time("When it was created.")),
        ("deletionTimestamp", time("When its deletion began.")),
        (
            "finalizers",
            array(
                "What its deletion waits for.",
                inline(string("A finalizer.")),
            ),
        ),
        ("labels", labels("Its labels.")),
    ];
    object(
        "The DaemonSet's metadata, without annotations, owners or managed fields.",
        fields,
    )
}

fn claiming(kind: &str, mut schema: Schema) -> Schema {
    schema.schema_data.extensions.insert(
        GVK.into(),
        json!([{"group": GROUP, "version": VERSION, "kind": kind}]),
    );
    schema
}

fn typed(about: &str, fields: impl IntoIterator<Item = (&'static str, Schema)>) -> Schema {
    let identity = [
        (
            "apiVersion",
            string("The group and version of this object."),
        ),
        ("kind", string("Its kind.")),
    ];
    object(about, identity.into_iter().chain(fields))
}

fn object(about: &str, fields: impl IntoIterator<Item = (&'static str, Schema)>) -> Schema {
    let properties = fields
        .into_iter()
        .map(|(name, schema)| (name.to_owned(), inline(schema)))
        .collect();
    described(
        about,
        Type::Object(ObjectType {
            properties,
            ..Default::default()
        }),
    )
}

fn labels(about: &str) -> Schema {
    let values =
        AdditionalProperties::Schema(Box::new(ReferenceOr::Item(string("A label value."))));
    described(
        about,
        Type::Object(ObjectType {
            additional_properties: Some(values),
            ..Default::default()
        }),
    )
}

fn array(about: &str, item: ReferenceOr<Box<Schema>>) -> Schema {
    described(
        about,
        Type::Array(ArrayType {
            items: Some(item),
            min_items: None,
            max_items: None,
            unique_items: false,
        }),
    )
}

pub fn string(about: &str) -> Schema {
    described(about, Type::String(StringType::default()))
}

fn time(about: &str) -> Schema {
    let format = VariantOrUnknownOrEmpty::Item(StringFormat::DateTime);
    described(
        about,
        Type::String(StringType {
            format,
            ..Default::default()
        }),
    )
}

pub fn integer(format: &str, about: &str) -> Schema {
    described(
        about,
        Type::Integer(IntegerType {
            format: Some(format.to_owned()).into(),
            ..Default::default()
        }),
    )
}

fn inline(schema: Schema) -> ReferenceOr<Box<Schema>> {
    ReferenceOr::boxed_item(schema)
}

fn described(about: &str, kind: Type) -> Schema {
    let schema_data = SchemaData {
        description: Some(about.into()),
        ..Default::default()
    };
    Schema {
        schema_data,
        schema_kind: SchemaKind::Type(kind),
    }
}

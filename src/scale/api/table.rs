//! The tables that `kubectl get` prints.

use http::StatusCode;
use k8s_openapi::{
    api::autoscaling::v1::Scale,
    apimachinery::pkg::apis::meta::v1::{ListMeta, ObjectMeta},
    jiff::Timestamp,
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{disruptions::Disruptions, view};
use crate::{
    cache::{State, Store},
    k8s::objects::{DaemonSet, Pdb},
    runtime::http::{RequestInfo, StatusError},
};

/// Name, type and description.
type Column = (&'static str, &'static str, &'static str);

const NAME: Column = ("Name", "string", "The name of the DaemonSet.");
const SELECTOR: Column = ("Selector", "string", "The labels of its pods.");
const ROOM: Column = (
    "Room",
    "string",
    "How many of its pods its PodDisruptionBudgets would let go now.",
);
const RESERVED: Column = (
    "Reserved",
    "string",
    "The nodes that count as down, because their drain was admitted.",
);
const DAEMONSET_COLUMNS: &[Column] = &[
    NAME,
    ("Desired", "integer", "Nodes that should run its pod."),
    (
        "Current",
        "integer",
        "Nodes that should run its pod, and do.",
    ),
    (
        "Ready",
        "integer",
        "Nodes that should run its pod, and have it Ready.",
    ),
    (
        "Misscheduled",
        "integer",
        "Nodes that run its pod, and would not get a new one.",
    ),
    (
        "Budgets",
        "string",
        "The PodDisruptionBudgets that select the labels of its pod template.",
    ),
    ("Age", "string", "The time since it was created."),
    SELECTOR,
    ROOM,
    RESERVED,
];
const WIDE_COLUMNS: [Column; 3] = [SELECTOR, ROOM, RESERVED];
/// Of the reserved nodes, as many as a cell names.
const MOST_NODES: usize = 5;
const SCALE_COLUMNS: &[Column] = &[
    NAME,
    ("Desired", "integer", "The scale's spec.replicas."),
    ("Available", "integer", "Its status.replicas."),
];

#[derive(Serialize)]
#[serde(
    rename_all = "camelCase",
    bound = "Rows: Iterator<Item: Serialize> + Clone"
)]
struct Content<Rows> {
    column_definitions: Vec<Value>,
    #[serde(serialize_with = "view::one_by_one")]
    rows: Rows,
}

/// How a caller wants its table.
#[derive(Clone, Copy)]
pub struct Table {
    api_version: &'static str,
    include: Include,
}

#[derive(Clone, Copy)]
enum Include {
    Nothing,
    Metadata,
    Object,
}

impl Table {
    pub fn new(api_version: &'static str, request: &RequestInfo) -> Result<Self, StatusError> {
        let include = match request.parameter("includeObject") {
            "None" => Include::Nothing,
            "" | "Metadata" => Include::Metadata,
            "Object" => Include::Object,
            other => {
                return Err(StatusError::new(
                    StatusCode::BAD_REQUEST,
                    format!("includeObject must be None, Metadata or Object, not {other:?}"),
                ));
            }
        };
        Ok(Self {
            api_version,
            include,
        })
    }

    pub fn of_daemonsets(
        self,
        page: ListMeta,
        daemonsets: &[DaemonSet],
        state: &State,
    ) -> impl Serialize {
        let row = move |daemonset: &DaemonSet| {
            let DaemonSet {
                metadata, status, ..
            } = daemonset;
            let created = metadata.creation_timestamp.as_ref();
            let disruptions = Disruptions::of(daemonset, state);
            let [room, reserved] = disruptions
                .as_ref()
                .map_or(["<unknown>"; 2].map(String::from), room_and_reserved);
            let cells = json!([
                metadata.name,
                status.desired_number_scheduled,
                status.current_number_scheduled,
                status.number_ready,
                status.number_misscheduled,
                state.read(|caches| caches
                    .pdbs()
                    .map_or_else(|| "<unknown>".into(), |pdbs| selecting(pdbs, daemonset))),
                created.map_or_else(
                    || "<unknown>".into(),
                    |at| age(Timestamp::now().duration_since(at.0).as_secs())
                ),
                daemonset.selector_text(),
                room,
                reserved,
            ]);
            self.row(
                cells,
                &view::metadata(daemonset),
                view::parent(daemonset, disruptions),
            )
        };
        self.with_rows(DAEMONSET_COLUMNS, page, daemonsets.iter().map(row))
    }

    pub fn of_scale(self, scale: &Scale) -> impl Serialize {
        let Scale {
            metadata,
            spec,
            status,
        } = scale;
        let cells = json!([
            metadata.name,
            spec.as_ref().map(|spec| spec.replicas),
            status.as_ref().map(|status| status.replicas)
        ]);
        let page = view::list_meta(metadata.resource_version.as_deref().unwrap_or_default());
        self.with_rows(
            SCALE_COLUMNS,
            page,
            std::iter::once(self.row(cells, metadata, scale)),
        )
    }

    fn row(self, cells: Value, metadata: &ObjectMeta, whole: impl Serialize) -> Value {
        let object = match self.include {
            Include::Nothing => Value::Null,
            Include::Metadata => json!(view::partial(self.api_version, metadata)),
            Include::Object => json!(whole),
        };
        json!({"cells": cells, "object": object})
    }

    fn with_rows<Rows>(
        self,
        columns: &[Column],
        page: ListMeta,
        rows: Rows,
    ) -> view::Typed<ListMeta, Content<Rows>> {
        let define = |column: &Column| {
            let (name, kind, description) = column;
            let (format, priority) = (
                if *column == NAME { "name" } else { "" },
                u8::from(WIDE_COLUMNS.contains(column)),
            );
            json!({"name": name, "type": kind, "format": format, "description": description, "priority": priority})
        };
        let content = Content {
            column_definitions: columns.iter().map(define).collect(),
            rows,
        };
        view::typed("Table", self.api_version, page, content)
    }
}

fn room_and_reserved(
    Disruptions {
        room,
        reserved_nodes,
        ..
    }: &Disruptions,
) -> [String; 2] {
    let named =
        Vec::from_iter(reserved_nodes.iter().take(MOST_NODES).map(String::as_str)).join(",");
    let reserved = match reserved_nodes.len() {
        0 => "<none>".into(),
        1..=MOST_NODES => named,
        all => format!("{named},+{}", all - MOST_NODES),
    };
    [
        room.map_or("<none>".into(), |room| room.to_string()),
        reserved,
    ]
}

fn selecting(pdbs: &Store<Pdb>, daemonset: &DaemonSet) -> String {
    let selecting = pdbs
        .within(&daemonset.metadata.namespace)
        .filter(|pdb| pdb.selects(daemonset.pod_labels()));
    let names: Vec<&str> = selecting.map(|pdb| pdb.metadata.name.as_str()).collect();
    if names.is_empty() {
        "<none>".into()
    } else {
        names.join(",")
    }
}

/// With the precision that kubectl shows for built-in kinds.
fn age(seconds: i64) -> String {
    const MINUTE: (i64, char) = (60, 'm');
    const HOUR: (i64, char) = (3600, 'h');
    const DAY: (i64, char) = (24 * HOUR.0, 'd');
    const YEAR: (i64, char) = (365 * DAY.0, 'y');
    let seconds = seconds.max(0);
    let ((size, unit), finer) = match seconds {
        _ if seconds < 2 * MINUTE.0 => ((1, 's'), None),
        _ if seconds < 10 * MINUTE.0 => (MINUTE, Some((1, 's'))),
        _ if seconds < 3 * HOUR.0 => (MINUTE, None),
        _ if seconds < 8 * HOUR.0 => (HOUR, Some(MINUTE)),
        _ if seconds < 2 * DAY.0 => (HOUR, None),
        _ if seconds < 8 * DAY.0 => (DAY, Some(HOUR)),
        _ if seconds < 2 * YEAR.0 => (DAY, None),
        _ if seconds < 8 * YEAR.0 => (YEAR, Some(DAY)),
        _ => (YEAR, None),
    };
    let rest = finer
        .map(|(finer, unit)| (seconds % size / finer, unit))
        .filter(|(count, _)| *count > 0);
    format!(
        "{}{unit}{}",
        seconds / size,
        rest.map(|(count, unit)| format!("{count}{unit}"))
            .unwrap_or_default()
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn ages_read_as_in_kubectl() {
        let ages = [
            -1,
            119,
            120,
            125,
            601,
            3 * 3600 + 60,
            47 * 3600,
            49 * 3600,
            400 * 86400,
            731 * 86400,
        ];
        assert_eq!(
            ages.map(super::age),
            [
                "0s", "119s", "2m", "2m5s", "10m", "3h1m", "47h", "2d1h", "400d", "2y1d"
            ]
        );
    }
}

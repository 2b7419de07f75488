//! What the drain guard adds to the picture of a PDB: its room, reservations, waits and zones.

use serde::Serialize;

use crate::{
    cli::{inspect::guard::NodeSince, output::Page},
    pdb::{room::Room, zones::Zones},
    text::counted,
};

/// Rows of one table of zones. `-o wide` has them all.
const MOST_ZONES: usize = 10;

/// The JSON form of these types is a public contract.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RoomReport {
    room: i64,
    /// The one whose turn it is.
    zone: Option<String>,
    reservations: Vec<NodeSince>,
    waits: Vec<NodeSince>,
    one_at_a_time: Option<ZonesReport>,
    limit_per: Option<ZonesReport>,
}

#[derive(Serialize)]
struct ZonesReport {
    label: String,
    zones: Vec<ZoneReport>,
}

#[derive(Serialize)]
struct ZoneReport {
    name: String,
    up: i64,
    down: i64,
}

impl RoomReport {
    pub fn of(room: &Room) -> Self {
        Self {
            room: room.size(),
            zone: room.current_zone().map(|zone| zone.to_string()),
            reservations: room
                .count
                .reserved_nodes()
                .iter()
                .map(|node| NodeSince::new(&node.name, node.since))
                .collect(),
            waits: room
                .count
                .waits()
                .iter()
                .map(|(node, wait)| NodeSince::new(node, wait.since))
                .collect(),
            one_at_a_time: room.turns.as_ref().map(ZonesReport::of),
            limit_per: room.shares.as_ref().map(ZonesReport::of),
        }
    }

    pub fn write(&self, page: &mut Page) {
        page.line(&format!(
            "  With its reservations and zones, it has room for {} now.",
            counted(self.room, "pod")
        ));
        NodeSince::write_all(&self.reservations, "reserved", page);
        NodeSince::write_all(&self.waits, "waiting", page);
        if let Some(zones) = &self.one_at_a_time {
            let turn = self
                .zone
                .as_ref()
                .map(|zone| format!(" It is the turn of {zone}."))
                .unwrap_or_default();
            page.line(&format!(
                "  Nodes may be down in one {} at a time.{turn}",
                zones.label
            ));
            zones.write(page);
        }
        if let Some(zones) = &self.limit_per {
            page.line(&format!(
                "  Its limit also applies in each {}.",
                zones.label
            ));
            zones.write(page);
        }
    }
}

impl ZonesReport {
    fn of(zones: &Zones) -> Self {
        let mut all = Vec::from_iter(zones.all().map(|(zone, tally)| ZoneReport {
            name: zone.to_string(),
            up: tally.up,
            down: tally.down,
        }));
        all.sort_by_key(|zone| zone.down == 0);
        Self {
            label: zones.label.into(),
            zones: all,
        }
    }

    fn write(&self, page: &mut Page) {
        let most = if page.is_wide {
            self.zones.len()
        } else {
            MOST_ZONES
        };
        let mut rows = vec![["ZONE", "UP", "DOWN"].map(String::from).to_vec()];
        for ZoneReport { name, up, down } in self.zones.iter().take(most) {
            rows.push(vec![name.clone(), up.to_string(), down.to_string()]);
        }
        page.table("    ", &rows);
        if self.zones.len() > most {
            page.line(&format!(
                "    and {} more; -o wide lists all",
                self.zones.len() - most
            ));
        }
    }
}

//! Text for people, in the manner of kubectl, or JSON and YAML for programs.

use std::{
    env,
    io::{IsTerminal, stdout},
};

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use serde::Serialize;

use crate::text::{print, printable};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
    /// More columns, and every name
    Wide,
}

#[derive(Clone, Copy)]
pub enum Colour {
    Bold,
    Red,
    Green,
    Yellow,
}

/// Everything written here is escaped, since most of it quotes cluster objects.
pub struct Page {
    text: String,
    is_coloured: bool,
    pub is_wide: bool,
}

pub fn show<Report: Serialize>(
    report: &Report,
    format: Option<Format>,
    write: fn(&Report, &mut Page),
) -> Result<()> {
    let is_coloured =
        stdout().is_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let mut page = Page {
        text: String::new(),
        is_coloured,
        is_wide: format == Some(Format::Wide),
    };
    match format {
        Some(Format::Json) => page.text = serde_json::to_string_pretty(report)? + "\n",
        Some(Format::Yaml) => page.text = serde_saphyr::to_string(&serde_json::to_value(report)?)?,
        Some(Format::Wide) | None => write(report, &mut page),
    }
    Ok(print(&page.text)?)
}

impl Page {
    pub fn line(&mut self, line: &str) {
        self.text += printable(line).trim_end();
        self.text.push('\n');
    }

    /// A line that begins with a coloured label.
    pub fn labelled(&mut self, colour: Colour, label: &str, rest: &str) {
        let label = printable(label);
        let style = match colour {
            _ if !self.is_coloured => Style::new(),
            Colour::Bold => Style::new().bold(),
            Colour::Red => AnsiColor::Red.on_default(),
            Colour::Green => AnsiColor::Green.on_default(),
            Colour::Yellow => AnsiColor::Yellow.on_default(),
        };
        self.text += &format!("{style}{label}{style:#}");
        self.line(rest);
    }

    pub fn gap(&mut self) {
        if !self.text.is_empty() {
            self.line("");
        }
    }

    pub fn heading(&mut self, heading: &str) {
        self.gap();
        self.labelled(Colour::Bold, heading, "");
    }

    pub fn table(&mut self, indent: &str, rows: &[Vec<String>]) {
        let rows: Vec<Vec<String>> = rows
            .iter()
            .map(|row| row.iter().map(|cell| printable(cell)).collect())
            .collect();
        let width = |column: usize| {
            rows.iter()
                .filter_map(|row| Some(row.get(column)?.chars().count()))
                .max()
        };
        let widths: Vec<usize> = (0..).map_while(width).collect();
        for row in &rows {
            let cells: Vec<_> = row
                .iter()
                .zip(&widths)
                .map(|(cell, width)| format!("{cell:width$}"))
                .collect();
            self.line(&format!("{indent}{}", cells.join("   ")));
        }
    }

    pub fn unseen(&mut self, unseen: &[String]) {
        if !unseen.is_empty() {
            self.heading("Could not see");
            for what in unseen.iter() {
                self.line(&format!("  {what}"));
            }
        }
    }
}

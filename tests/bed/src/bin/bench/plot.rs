//! Request rates as bars, and memory under churn as a line, in one SVG.

use crate::{
    figures::{median, quantile},
    size::SAMPLE_EVERY,
    speed::Series,
};

const OURS: &str = "#1f6feb";
const OTHERS: &str = "#9aa4af";

pub fn draw(rates: &[Series], memory: &[f64]) -> String {
    let shapes = [bars(rates), line(memory)].concat().join("\n");
    let frame = r#"xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 320" font-family="sans-serif" font-size="12""#;
    format!(
        "<svg {frame}>\n<rect width=\"900\" height=\"320\" fill=\"white\"/>\n{shapes}\n</svg>\n"
    )
}

fn text(x: f64, y: f64, style: &str, content: impl std::fmt::Display) -> String {
    format!(r#"<text x="{x:.0}" y="{y:.0}" {style}>{content}</text>"#)
}

fn bars(all: &[Series]) -> Vec<String> {
    let Some(most) = all
        .iter()
        .map(|series| quantile(&series.rates, 1.0))
        .max_by(f64::total_cmp)
    else {
        return Vec::new();
    };
    let x = |rate: f64| 130.0 + rate / most * 280.0;
    let mut shapes = vec![text(
        20.0,
        24.0,
        r#"font-weight="bold""#,
        "Scale requests a second through kube-apiserver (median, range)",
    )];
    for (
        at,
        Series {
            name,
            connections,
            rates,
            ..
        },
    ) in all.iter().enumerate()
    {
        let (y, is_ours) = (
            66.0 + 24.0 * at as f64 + 34.0 * (at / 4) as f64,
            at % 4 == 0,
        );
        let (least, middle, most) = (
            x(quantile(rates, 0.0)),
            x(median(rates)),
            x(quantile(rates, 1.0)),
        );
        shapes.extend(
            is_ours.then(|| text(130.0, y - 8.0, "", format!("Connections: {connections}"))),
        );
        shapes.extend([
            text(122.0, y + 13.0, r#"text-anchor="end""#, name),
            format!(
                r#"<rect x="130" y="{y}" width="{:.0}" height="18" fill="{}"/>"#,
                middle - 130.0,
                if is_ours { OURS } else { OTHERS }
            ),
            format!(
                r#"<path d="M{least:.0} {}H{most:.0}" stroke="black"/>"#,
                y + 9.0
            ),
            text(most + 6.0, y + 13.0, "", median(rates).round()),
        ]);
    }
    shapes
}

fn line(samples: &[f64]) -> Vec<String> {
    if samples.is_empty() {
        return Vec::new();
    }
    let top = (quantile(samples, 1.0) / 8.0).ceil() * 8.0 + 8.0;
    let y = |mebibytes: f64| 280.0 - mebibytes / top * 220.0;
    let point = |(at, sample): (usize, &f64)| {
        format!(
            "{:.0},{:.1}",
            540.0 + at as f64 / samples.len() as f64 * 340.0,
            y(*sample)
        )
    };
    let points: Vec<_> = samples.iter().enumerate().map(point).collect();
    let minutes = (SAMPLE_EVERY * samples.len() as u32).as_secs() / 60;
    let mut shapes = vec![
        text(
            510.0,
            24.0,
            r#"font-weight="bold""#,
            "Resident memory under churn, MiB",
        ),
        text(540.0, 298.0, "", 0),
        text(
            880.0,
            298.0,
            r#"text-anchor="end""#,
            format!("{minutes} min"),
        ),
    ];
    for tick in (0..=4).map(|quarter| top * f64::from(quarter) / 4.0) {
        shapes.push(format!(
            r##"<path d="M540 {:.0}H880" stroke="#ddd"/>"##,
            y(tick)
        ));
        shapes.push(text(532.0, y(tick) + 4.0, r#"text-anchor="end""#, tick));
    }
    shapes.push(format!(
        r#"<polyline points="{}" fill="none" stroke="{OURS}" stroke-width="2"/>"#,
        points.join(" ")
    ));
    shapes
}

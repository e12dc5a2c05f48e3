//! Load and failures over time, as an SVG.

use std::path::Path;

use plotters::prelude::*;
use tower_reprise::BoxError;

use super::contender::Contender;
use super::scenario::Scenario;
use super::trial::{self, Trial};

/// The scenarios to draw, each with its title and the seconds that one point covers.
const PANELS: [(&str, &str, f64); 3] = [
    ("long restart", "Restart: down for 12 s", 0.5),
    ("outage", "Outage: down for 60 s", 1.0),
    ("overload", "Overload: twice the traffic for 10 s", 1.0),
];
const COLOURS: [RGBColor; 4] = [
    RGBColor(150, 150, 150),
    RGBColor(230, 159, 0),
    RGBColor(204, 51, 102),
    RGBColor(0, 100, 190),
];

pub fn draw(file: &Path, contenders: &[Contender]) -> Result<(), BoxError> {
    let page = SVGBackend::new(file, (1080, 560)).into_drawing_area();
    page.fill(&WHITE)?;
    let (legend, charts) = page.split_vertically(36);
    for ((index, contender), colour) in (0..).zip(contenders).zip(COLOURS) {
        let x = 230 + 170 * index;
        legend.draw(&PathElement::new(
            [(x, 20), (x + 28, 20)],
            colour.stroke_width(3),
        ))?;
        legend.draw(&Text::new(
            contender.name(),
            (x + 36, 13),
            ("sans-serif", 18),
        ))?;
    }
    let areas = charts.split_evenly((2, PANELS.len()));
    let (loads, failures) = areas.split_at(PANELS.len());
    for (column, (name, title, step)) in PANELS.into_iter().enumerate() {
        let scenario = Scenario::all()
            .into_iter()
            .find(|s| s.name == name)
            .ok_or(name)?;
        let trials = contenders.iter().map(|c| trial::run(&scenario, c, 1, 1));
        let (load, failed): (Vec<_>, Vec<_>) = trials
            .map(|trial| series(&trial, step, scenario.end))
            .unzip();
        let peak = load.iter().flatten().fold(0.0, |peak, (_, y)| y.max(peak));
        for (area, title, label, top, lines) in [
            (
                &loads[column],
                title,
                "attempts a second",
                peak * 1.05,
                load,
            ),
            (
                &failures[column],
                " ",
                "% of requests that fail",
                103.0,
                failed,
            ),
        ] {
            let mut chart = ChartBuilder::on(area)
                .caption(title, ("sans-serif", 18))
                .margin(8)
                .x_label_area_size(34)
                .y_label_area_size(52)
                .build_cartesian_2d(0.0..scenario.end, -top * 0.02..top)?;
            let whole = |value: &f64| format!("{value:.0}");
            (chart.configure_mesh().disable_mesh())
                .x_desc("seconds")
                .y_desc(label)
                .x_labels(7)
                .y_labels(6)
                .x_label_formatter(&whole)
                .y_label_formatter(&whole)
                .label_style(("sans-serif", 14))
                .draw()?;
            for (line, colour) in lines.into_iter().zip(COLOURS) {
                chart.draw_series(LineSeries::new(line, colour.stroke_width(2)))?;
            }
        }
    }
    Ok(page.present()?)
}

type Line = Vec<(f64, f64)>;

/// Attempts a second, and the percentage of the requests arriving then that went on to fail.
fn series(trial: &Trial, step: f64, end: f64) -> (Line, Line) {
    let points = (0..(end / step) as u32).map(|index| {
        let span = f64::from(index) * step..f64::from(index + 1) * step;
        let attempts = trial.attempts.iter().filter(|sent| span.contains(&sent.at));
        let requests = trial.requests.iter().filter(|r| span.contains(&r.arrived));
        let failed = requests.clone().filter(|r| !r.succeeded).count();
        let x = span.start + step / 2.0;
        let percent = 100.0 * failed as f64 / requests.count().max(1) as f64;
        ((x, attempts.count() as f64 / step), (x, percent))
    });
    points.unzip()
}

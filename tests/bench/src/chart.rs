//! The chart: the CPU that each route adds to a direct call.

use std::error::Error;
use std::io;

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::datapath::{Costs, Route, Workload};

const ROUTES: [Route; 6] = [
    Route::Control,
    Route::Socket,
    Route::Packet,
    Route::HostPort,
    Route::Iptables,
    Route::Nftables,
];
const OURS: RGBColor = RGBColor(0x1f, 0x6f, 0xb5);
const OTHERS: RGBColor = RGBColor(0xb0, 0xb4, 0xba);
const FONT: &str = "sans-serif";
const NAMES_WIDTH: u32 = 160;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), Box<dyn Error>>;

pub fn draw(shapes: &[Costs]) -> io::Result<String> {
    let mut svg = String::new();
    let size = (1000, 40 + 200 * shapes.len() as u32);
    figure(
        &SVGBackend::with_string(&mut svg, size).into_drawing_area(),
        shapes,
    )
    .map_err(|error| io::Error::other(error.to_string()))?;
    Ok(svg)
}

fn figure(root: &Area, shapes: &[Costs]) -> Drawn {
    root.fill(&WHITE)?;
    let title =
        "CPU as a multiple of dialling the pod directly: median and quartiles, shorter is better";
    let body = root.margin(8, 8, 8, 8).titled(title, (FONT, 19))?;

    // All panels share one scale.
    let (mut least, mut most) = (1.0_f64, 1.05_f64);
    for (costs, workload) in shapes
        .iter()
        .flat_map(|costs| Workload::TO_AGENT.map(|w| (costs, w)))
    {
        for route in ROUTES.into_iter().filter(|route| workload.runs_on(*route)) {
            let [low, high] = costs.ratio(workload, route, Route::Direct).quartiles();
            (least, most) = (least.min(low), most.max(high));
        }
    }
    // The margin on the right is for the labels.
    let range = [least - 0.01, most + (most - least) * 0.4];

    for (row, costs) in body.split_evenly((shapes.len(), 1)).iter().zip(shapes) {
        let (names, panels) = row.split_horizontally(NAMES_WIDTH);
        let mut chart = frame(&names, &format!("{} node", costs.shape()), [0.0, 1.0])?;
        chart.draw_series(
            rows().map(|(y, route)| Text::new(route.name(), (1.0, y), label(HPos::Right))),
        )?;
        let panels = panels.split_evenly((1, Workload::TO_AGENT.len()));
        for (area, workload) in panels.iter().zip(Workload::TO_AGENT) {
            panel(area, costs, workload, range)?;
        }
    }
    Ok(root.present()?)
}

fn panel(area: &Area, costs: &Costs, workload: Workload, range: [f64; 2]) -> Drawn {
    let mut chart = frame(area, workload.name(), range)?;
    let gap = (range[1] - range[0]) * 0.03;
    for (y, route) in rows() {
        if !workload.runs_on(route) {
            chart.draw_series([Text::new("TCP only", (1.0 + gap, y), label(HPos::Left))])?;
            continue;
        }
        let ratio = costs.ratio(workload, route, Route::Direct);
        let (median, [low, high]) = (ratio.median(), ratio.quartiles());
        let colour = if matches!(route, Route::Socket | Route::Packet) {
            OURS
        } else {
            OTHERS
        };
        chart.draw_series([Rectangle::new(
            [(1.0, y - 0.35), (median, y + 0.35)],
            colour.filled(),
        )])?;
        chart.draw_series([PathElement::new([(low, y), (high, y)], BLACK)])?;
        let place = (high.max(1.0) + gap, y);
        chart.draw_series([Text::new(format!("{median:.2}×"), place, label(HPos::Left))])?;
    }
    chart.draw_series([PathElement::new(
        [(1.0, 0.0), (1.0, ROUTES.len() as f64)],
        BLACK,
    )])?;
    Ok(())
}

type Axis = plotters::coord::types::RangedCoordf64;
type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<Axis, Axis>>;

fn frame<'a, 'b>(
    area: &'a Area<'b>,
    caption: &str,
    [left, right]: [f64; 2],
) -> Result<Chart<'a, 'b>, Box<dyn Error>> {
    let mut chart = ChartBuilder::on(area);
    chart.margin(8).caption(caption, (FONT, 17));
    Ok(chart.build_cartesian_2d(left..right, 0.0..ROUTES.len() as f64)?)
}

/// Each route and the height of its bar's middle, from the top down.
fn rows() -> impl Iterator<Item = (f64, Route)> {
    (0..ROUTES.len())
        .rev()
        .map(|row| row as f64 + 0.5)
        .zip(ROUTES)
}

fn label(side: HPos) -> TextStyle<'static> {
    TextStyle::from((FONT, 16)).pos(Pos::new(side, VPos::Center))
}

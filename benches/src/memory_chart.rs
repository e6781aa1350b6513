//! A chart of live and reserved bytes over a replay, with a panel for each preset.

use std::path::Path;

use ferrolane::alloc::Preset;
use plotters::prelude::*;

use crate::{MIB, Result};

const PANEL: (u32, u32) = (900, 260);

/// The top of the scale over the peak, which leaves the legend room above the lines.
const HEADROOM: f64 = 1.4;

/// The bytes after each allocation of a trace.
#[derive(Default)]
pub struct History {
    /// What the trace holds.
    pub live: Vec<usize>,
    /// What the allocator holds from the driver.
    pub reserved: Vec<usize>,
}

/// One point for each pixel's worth of allocations, at their peak.
fn points(bytes: &[usize]) -> impl Iterator<Item = (usize, f64)> {
    let step = bytes.len().div_ceil(PANEL.0 as usize).max(1);
    let peak = |run: &[usize]| run.iter().copied().max().unwrap_or(0) as f64 / MIB;
    bytes.chunks(step).enumerate().map(move |(index, run)| (index * step, peak(run)))
}

/// Writes the chart as SVG. The panels share their scales.
pub fn write(path: &Path, histories: &[(Preset, History)]) -> Result<()> {
    draw(path, histories).map_err(|error| format!("{}: {error}", path.display()).into())
}

fn draw(path: &Path, histories: &[(Preset, History)]) -> Result<()> {
    let peak = histories.iter().flat_map(|(_, history)| &history.reserved).max();
    let top = (peak.copied().unwrap_or(0) as f64 / MIB * HEADROOM).max(1.0);
    let page =
        SVGBackend::new(path, (PANEL.0, PANEL.1 * histories.len() as u32)).into_drawing_area();
    page.fill(&WHITE)?;
    for (panel, (preset, history)) in page.split_evenly((histories.len(), 1)).iter().zip(histories)
    {
        let mut chart = ChartBuilder::on(panel)
            .caption(preset.name(), ("sans-serif", 18))
            .margin(12)
            .x_label_area_size(40)
            .y_label_area_size(70)
            .build_cartesian_2d(0..history.live.len().max(1), 0.0..top)?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .x_desc("allocations so far")
            .y_desc("MiB")
            .draw()?;
        for (name, bytes, colour) in
            [("reserved", &history.reserved, RED), ("live", &history.live, BLUE)]
        {
            chart
                .draw_series(LineSeries::new(points(bytes), colour))?
                .label(name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour));
        }
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).draw()?;
    }
    Ok(page.present()?)
}

//! An SVG of some rows: a bar for each median, a dot for each sample, and a line at the target.

use crate::{report::Report, row::Row, samples::percentile};

const WIDTH: f64 = 860.0;
const LEFT: f64 = 130.0;
const SPAN: f64 = 620.0;
const TOP: f64 = 36.0;
const ROW_HEIGHT: f64 = 72.0;
const BAR_HEIGHT: f64 = 18.0;

/// `None` if no row has samples. Each row has its own scale, from zero.
pub fn svg(report: &Report, rows: &[Row]) -> Option<String> {
    let rows = Vec::from_iter(rows.iter().filter(|row| !report.series(&row.series).is_empty()));
    let top = |index| TOP + index as f64 * ROW_HEIGHT;
    let body: String =
        rows.iter().enumerate().map(|(index, row)| draw(report, row, top(index))).collect();
    let emulated =
        if report.platform.is_emulated() { "; emulated, not hardware times" } else { "" };
    let (title, height) = (text(8.0, 20.0, &(report.platform.title() + emulated)), top(rows.len()));
    (!rows.is_empty()).then(|| {
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
             font-family='sans-serif' font-size='13'>\n\
             <rect width='100%' height='100%' fill='white'/>\n{title}{body}</svg>\n"
        )
    })
}

fn draw(report: &Report, row: &Row, top: f64) -> String {
    let (own, reference) = (report.series(&row.series), report.reference(row));
    let scale = if row.reference.is_some() { percentile(reference, 50) } else { Some(1.0) };
    let target = row.target.zip(scale).map(|(target, scale)| target.limit() * scale);
    let largest = own.iter().chain(reference).chain(&target).fold(f64::EPSILON, |a, &b| a.max(b));
    let x = |value: f64| LEFT + SPAN * value.max(0.0) / largest;

    let mut svg = format!("<g font-weight='bold'>{}</g>", text(8.0, top + 14.0, &row.name));
    let reference_name = row.reference.as_ref().map_or("", |(name, _)| name);
    for (name, samples, colour, y) in
        [("measured", own, "#8cc79b", top + 22.0), (reference_name, reference, "#ccc", top + 44.0)]
    {
        let Some(median) = percentile(samples, 50) else { continue };
        let (width, middle) = (x(median) - LEFT, y + BAR_HEIGHT / 2.0);
        svg += &format!(
            "<rect x='{LEFT}' y='{y}' width='{width:.1}' height='{BAR_HEIGHT}' fill='{colour}'/>\n"
        );
        for at in samples.iter().copied().map(x) {
            svg += &format!("<circle cx='{at:.1}' cy='{middle}' r='2' opacity='0.4'/>\n");
        }
        svg += &text(8.0, middle + 4.0, name);
        svg += &text(LEFT + SPAN + 10.0, middle + 4.0, &row.unit.show(median));
    }
    if let Some(at) = target.map(x) {
        svg += &format!("<path d='M{at:.1} {}v26' stroke='#c22' stroke-width='2'/>\n", top + 18.0);
    }
    svg
}

fn text(x: f64, y: f64, words: &str) -> String {
    format!("<text x='{x}' y='{y}'>{}</text>\n", words.replace('&', "&amp;").replace('<', "&lt;"))
}

//! What a run has measured, as Markdown and as JSON.

use std::{collections::BTreeMap, fs, thread};

use coppice_client::{time, v1};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    row::{Row, rounded},
    samples::percentile,
};

const FORMAT_VERSION: u32 = 2;
const HEADING: &str = "\
| Row | Samples | Median | Tail | Reference | Ratio | Target | Result |
|---|---|---|---|---|---|---|---|
";

#[derive(Default)]
pub struct Report {
    pub platform: Platform,
    /// Sentences about the whole run.
    pub conditions: Vec<String>,
    /// By series, in the order taken.
    pub samples: BTreeMap<String, Vec<f64>>,
    /// By series. For one without samples, the reason.
    pub notes: BTreeMap<String, String>,
    /// Rounds that the rig lost, and that were taken again.
    pub lost: usize,
    /// Those that it lost in rounds which went on without them.
    pub lost_guests: usize,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Platform {
    pub server_version: String,
    pub hypervisor: String,
    pub hypervisor_version: String,
    pub disk_front_end: String,
    pub in_rig: bool,
}

impl From<v1::Description> for Platform {
    fn from(server: v1::Description) -> Self {
        let v1::NodeInfo { hypervisor, hypervisor_version, disk_front_end, .. } =
            server.nodes.into_iter().next().unwrap_or_default();
        let server_version = server.version;
        Self { server_version, hypervisor, hypervisor_version, disk_front_end, in_rig: false }
    }
}

impl Platform {
    pub fn is_emulated(&self) -> bool {
        self.in_rig || self.hypervisor == "qemu"
    }

    pub fn title(&self) -> String {
        let Self { hypervisor, hypervisor_version, disk_front_end, .. } = self;
        let place = if self.in_rig { " in the rig" } else { "" };
        format!("{hypervisor} {hypervisor_version}{place}, {disk_front_end} disks")
    }
}

/// What a row with samples comes to.
pub struct Figures {
    pub median: f64,
    pub tail: f64,
    pub reference: Option<f64>,
    pub ratio: Option<f64>,
    pub met: Option<bool>,
}

impl Report {
    pub fn series(&self, key: &str) -> &[f64] {
        self.samples.get(key).map_or(&[], Vec::as_slice)
    }

    pub fn reference(&self, row: &Row) -> &[f64] {
        row.reference.as_ref().map_or(&[], |(_, key)| self.series(key))
    }

    pub fn figures(&self, row: &Row) -> Option<Figures> {
        let samples = self.series(&row.series);
        let (median, tail) = (percentile(samples, 50)?, percentile(samples, row.unit.tail())?);
        let reference = percentile(self.reference(row), 50);
        let ratio = reference.map(|reference| median / reference).filter(|ratio| ratio.is_finite());
        let judged = if row.reference.is_some() { ratio } else { Some(median) };
        let met = row.target.zip(judged).map(|(target, value)| target.is_met_by(value));
        Some(Figures { median, tail, reference, ratio, met })
    }

    pub fn markdown(&self, rows: &[Row]) -> String {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let cpu = cpu_model().unwrap_or_else(|| "an unknown CPU".into());
        let mut lines = vec![format!("{cores} cores of {cpu}; {}.", self.platform.title())];
        if self.platform.is_emulated() {
            lines.push("**The guests are emulated, so these are not hardware times.**".into());
        }
        if self.platform.in_rig {
            lines.push(format!("Rounds that the rig lost: {}.", self.lost));
            lines.push(format!("Guests that it lost in other rounds: {}.", self.lost_guests));
        }
        if cfg!(debug_assertions) {
            lines.push("**The benchmark is a debug build.**".into());
        }
        lines.extend(self.conditions.clone());
        let table: String = rows.iter().map(|row| self.line(row) + "\n").collect();
        format!("{}\n\n{HEADING}{table}", lines.join("\n"))
    }

    pub fn line(&self, row: &Row) -> String {
        let note = self.notes.get(&row.series).map(|note| note.replace(['|', '\n'], " "));
        let target = row.target.map_or(String::new(), |target| match row.reference {
            Some(_) => target.to_string(),
            None => format!("{target} {}", row.unit),
        });
        let Some(Figures { median, tail, reference, ratio, met }) = self.figures(row) else {
            let why = note.unwrap_or_else(|| "the run ended first".into());
            return format!("| {} | 0 | | | | | {target} | not run: {why} |", row.name);
        };
        let reference = row.reference.as_ref().zip(reference);
        let cells = [
            note.map_or(row.name.clone(), |note| format!("{} ({note})", row.name)),
            self.series(&row.series).len().to_string(),
            row.unit.show(median),
            rounded(tail),
            reference.map_or(String::new(), |((name, _), it)| format!("{name}: {}", rounded(it))),
            ratio.map(rounded).unwrap_or_default(),
            target,
            met.map_or("", |met| if met { "met" } else { "**missed**" }).into(),
        ];
        format!("| {} |", cells.join(" | "))
    }

    pub fn json(&self, rows: &[Row]) -> Value {
        let row = |row: &Row| {
            let figures = self.figures(row);
            let figures = figures.as_ref();
            json!({
                "id": row.series,
                "name": row.name,
                "unit": row.unit.to_string(),
                "median": figures.map(|it| it.median),
                "tail": figures.map(|it| it.tail),
                "reference": row.reference.as_ref().map(|(name, _)| name),
                "reference_median": figures.and_then(|it| it.reference),
                "ratio": figures.and_then(|it| it.ratio),
                "target": row.target.map(|target| target.to_string()),
                "met": figures.and_then(|it| it.met),
                "note": self.notes.get(&row.series),
                "samples": self.series(&row.series),
                "reference_samples": self.reference(row),
            })
        };
        json!({
            "format_version": FORMAT_VERSION,
            "finished_at": time::now().to_string(),
            "platform": self.platform,
            "emulated": self.platform.is_emulated(),
            "cpu": cpu_model(),
            "cores": thread::available_parallelism().ok(),
            "conditions": self.conditions,
            "lost_rounds": self.lost,
            "lost_guests": self.lost_guests,
            "rows": Vec::from_iter(rows.iter().map(row)),
        })
    }
}

fn cpu_model() -> Option<String> {
    let info = fs::read_to_string("/proc/cpuinfo").ok()?;
    let line = info.lines().find(|line| line.starts_with("model name"))?;
    Some(line.split_once(':')?.1.trim().into())
}

#[test]
fn a_row_is_judged_by_its_ratio_and_never_without_its_samples() {
    let mut report = Report::default();
    report.samples.insert("a".into(), vec![30.0, 20.0, 10.0]);
    report.samples.insert("b".into(), vec![10.0]);
    report.notes.insert("c".into(), "no fio".into());
    let a = || Row::new("a", "A");
    assert_eq!(
        report.line(&a().beside("floor", "b").at_most(1.25)),
        "| A | 3 | 20.0 ms | 30.0 | floor: 10.0 | 2.00 | ≤ 1.25 | **missed** |"
    );
    let met = |row| report.figures(&row).unwrap().met;
    assert_eq!(met(a().beside("floor", "b").at_least(2.0)), Some(true));
    assert_eq!(met(a().at_most(19.0)), Some(false));
    assert_eq!(met(a().beside("floor", "c").at_least(1.0)), None);
    assert_eq!(report.line(&Row::new("c", "C")), "| C | 0 | | | | |  | not run: no fio |");
}

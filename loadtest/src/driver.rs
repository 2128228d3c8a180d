//! Gives groups of rows a server and a worker, and gathers what the worker says. Samples arrive
//! one round at a time, so a rig that dies loses only the round under way.

use std::{collections::BTreeMap, env, fs, process::Stdio, time::Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use coppice_bench::{plot, report::Report};
use nix::{
    sys::signal::{Signal::SIGTERM, killpg},
    unistd::Pid,
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
    signal::unix::{Signal, SignalKind, signal},
};

use crate::{
    host::{self, checkout},
    options::Options,
    rows::Group,
    worker::{Job, Message},
    workload::Workload,
};

const RIG_LIVES: usize = 6;

struct Driver<'a> {
    options: &'a Options,
    report: Report,
    rounds_done: BTreeMap<String, usize>,
    failed: Vec<Group>,
    interrupt: Signal,
}

pub async fn run(options: &Options) -> Result<()> {
    let (began, mut groups) = (Instant::now(), Group::value_variants().to_vec());
    groups.retain(|group| options.only.is_empty() || options.only.contains(group));
    let plots = options.output.with_extension("plots");
    fs::create_dir_all(&plots).with_context(|| format!("cannot make {}", plots.display()))?;
    let load = fs::read_to_string("/proc/loadavg")?;
    prepare(options, &groups).await?;

    let (report, rounds_done, failed) = Default::default();
    let interrupt = signal(SignalKind::interrupt())?;
    let mut driver = Driver { options, report, rounds_done, failed, interrupt };
    let outcome = driver.measure(&groups).await;

    let (mut report, settings) = (driver.report, &options.settings);
    report.conditions.push(format!(
        "Workload `{}`. The run took {} s, and began at a load average of {}.",
        name(&settings.workload),
        began.elapsed().as_secs(),
        load.split(' ').next().unwrap_or_default(),
    ));
    let rows = Vec::from_iter(groups.iter().flat_map(|group| group.rows(settings)));
    let table = report.markdown(&rows);
    println!("{table}");
    fs::write(&options.output, format!("{:#}\n", report.json(&rows)))?;
    fs::write(options.output.with_extension("md"), table)?;
    fs::remove_dir_all(&plots).and_then(|()| fs::create_dir(&plots))?;
    for group in groups {
        if let Some(svg) = plot::svg(&report, &group.rows(settings)) {
            fs::write(plots.join(name(&group) + ".svg"), svg)?;
        }
    }
    eprintln!("Samples are in {}, and plots in {}.", options.output.display(), plots.display());
    ensure!(driver.failed.is_empty(), "these groups failed: {}", names(&driver.failed));
    outcome
}

async fn prepare(options: &Options, groups: &[Group]) -> Result<()> {
    let own = !options.running;
    for (what, is_needed) in [
        ("disk", own && groups.iter().any(|group| group.has_reference_guests())),
        ("fio", own && groups.contains(&Group::Disk)),
        ("cpython", options.settings.workload == Workload::Cpython),
        ("rig", options.rig),
    ] {
        if is_needed {
            let status = command(options, "loadtest/prepare").arg(what).status().await?;
            // Without fio its rows say so, and the others run.
            ensure!(status.success() || what == "fio", "cannot prepare `{what}`");
        }
    }
    Ok(())
}

fn command(options: &Options, script: &str) -> Command {
    let mut command = Command::new(checkout().join(script));
    if options.rig {
        command.envs([("COPPICE_HYPERVISOR", "firecracker"), ("COPPICE_DISK", "ublk")]);
    }
    command.stdin(Stdio::null());
    command
}

impl Driver<'_> {
    async fn measure(&mut self, groups: &[Group]) -> Result<()> {
        let Options { rig: in_rig, ref settings, .. } = *self.options;
        let share_a_server =
            |a: &Group, b: &Group| !in_rig && a.spare_vms(settings) == b.spare_vms(settings);
        for groups in groups.chunk_by(share_a_server) {
            let mut failures = self.live(groups).await?;
            for _ in 1..RIG_LIVES {
                if !in_rig || failures.is_empty() {
                    break;
                }
                eprintln!("==> The rig lost a round of {}; going on in a new one", names(groups));
                self.report.lost += 1;
                failures = self.live(groups).await?;
            }
            for (group, why) in failures {
                self.explain(group, &format!("failed: {why}"));
                self.failed.push(group);
            }
        }
        Ok(())
    }

    /// One server's life. Returns the groups that did not finish, and why.
    async fn live(&mut self, groups: &[Group]) -> Result<BTreeMap<Group, String>> {
        let mut failures =
            BTreeMap::from_iter(groups.iter().map(|&it| (it, "the worker ended".to_owned())));
        let mut worker = self.worker(groups)?.stdout(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(worker.stdout.take().context("no pipe")?).lines();
        // A rig holds nothing worth a clean stop, which a hung guest would draw out.
        let rig = worker.id().filter(|_| self.options.rig).map(|id| Pid::from_raw(id as i32));
        let end_rig = || rig.map(|group| killpg(group, SIGTERM));
        loop {
            let line = tokio::select! {
                biased;
                // The terminal has told any other worker.
                _ = self.interrupt.recv() => {
                    end_rig();
                    worker.wait().await?;
                    bail!("interrupted");
                }
                line = lines.next_line() => line?,
            };
            let Some(line) = line else { break };
            match serde_json::from_str(&line) {
                Ok(message) => {
                    if matches!(message, Message::Finished(..) | Message::Failed(..)) {
                        end_rig();
                    }
                    self.hear(message, &mut failures);
                }
                Err(_) => eprintln!("{line}"),
            }
        }
        let status = worker.wait().await?;
        ensure!(self.options.rig || status.success(), "the server or the worker failed: {status}");
        Ok(failures)
    }

    fn worker(&self, groups: &[Group]) -> Result<Command> {
        let (Options { rig, running, settings, .. }, program) = (self.options, env::current_exe()?);
        let job = Job {
            groups: groups.into(),
            settings: settings.clone(),
            owns_server: !running,
            in_rig: *rig,
            rounds_done: self.rounds_done.clone(),
        };
        let mut worker = if *running {
            Command::new(&program)
        } else if *rig {
            let mut rig = command(self.options, "scripts/rig");
            rig.env("RIG_DISK", host::prepared("rig-disk")).process_group(0);
            for (name, default) in [("RIG_SECONDS", "1200"), ("RIG_MEMORY_MIB", "8192")] {
                rig.env(name, env::var(name).unwrap_or(default.into()));
            }
            rig.arg(checkout().join("loadtest/with-server"));
            rig
        } else {
            command(self.options, "loadtest/with-server")
        };
        if !running {
            worker.env("COPPICE_METRICS", host::METRICS.to_string());
            worker.env("COPPICE_ALLOW_PRIVATE", host::OUTSIDE.to_string());
            if let Some(spare) = groups[0].spare_vms(settings) {
                worker.env("COPPICE_SPARE_VMS", spare.to_string()).env("COPPICE_WARM_GUESTS", "0");
            }
            worker.arg(&program);
        }
        worker.args(["worker", &serde_json::to_string(&job)?]);
        Ok(worker)
    }

    fn hear(&mut self, message: Message, failures: &mut BTreeMap<Group, String>) {
        match message {
            Message::Platform(platform) => {
                self.report.platform = platform;
                self.report.platform.in_rig = self.options.rig;
            }
            Message::Round(values) => {
                if let Some((first, _)) = values.first() {
                    *self.rounds_done.entry(first.clone()).or_default() += 1;
                }
                for (series, value) in values {
                    self.report.samples.entry(series).or_default().push(value);
                }
            }
            Message::Note(series, note) => drop(self.report.notes.insert(series, note)),
            Message::LostGuests(count) => self.report.lost_guests += count,
            Message::Failed(group, why) => {
                eprintln!("==> {} failed: {why}", name(&group));
                failures.insert(group, why);
            }
            Message::CannotRun(group, why) => {
                self.explain(group, &why);
                failures.remove(&group);
            }
            Message::Finished(group, took) => {
                eprintln!("==> {} took {} s", name(&group), took.as_secs());
                for row in group.rows(&self.options.settings) {
                    eprintln!("    {}", self.report.line(&row));
                }
                failures.remove(&group);
            }
        }
    }

    fn explain(&mut self, group: Group, why: &str) {
        let why: String = why.chars().take(200).collect();
        for row in group.rows(&self.options.settings) {
            if self.report.series(&row.series).is_empty() {
                self.report.notes.insert(row.series, why.clone());
            }
        }
    }
}

fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default()
}

fn names(groups: &[Group]) -> String {
    Vec::from_iter(groups.iter().map(name)).join(", ")
}

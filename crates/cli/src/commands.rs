//! `ps`, `logs` and `kill`.

use anyhow::{Context, Result};
use clap::Args;
use coppice_client::{Client, v1};
use serde_json::json;

use crate::{output::Format, relay::relay, text};

const SHOWN_LETTERS: usize = 80;
/// By the guest's numbers, which are not those of every client's system.
const SIGNALS: [(&str, i32); 9] = [
    ("HUP", 1),
    ("INT", 2),
    ("QUIT", 3),
    ("KILL", 0),
    ("USR1", 10),
    ("USR2", 12),
    ("TERM", 15),
    ("CONT", 18),
    ("STOP", 19),
];

#[derive(Args)]
pub struct List {
    sandbox: String,
    /// Print ids only
    #[arg(short, long)]
    quiet: bool,
}

impl List {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        let mut commands = client.sandbox(self.sandbox).commands().await?;
        // Variables hold secrets, and listings end up in logs.
        commands.iter_mut().for_each(|command| command.env.clear());
        format.table(self.quiet, ["ID", "PID", "STATE", "PEAK MEMORY", "COMMAND"], commands, row)
    }
}

fn row(command: v1::Command) -> [String; 5] {
    let state = command.exit.map_or("running".into(), |exit| {
        format!("{} {}", text::variant(exit.outcome().as_str_name(), "OUTCOME_"), exit.code)
    });
    let peak = command.exit.map(|exit| text::bytes(exit.peak_memory_bytes));
    let what = if command.tag.is_empty() { command.argv.join(" ") } else { command.tag };
    let what = text::or_dash(what.chars().take(SHOWN_LETTERS).collect::<String>());
    [command.id, command.pid.to_string(), state, text::or_dash(peak.unwrap_or_default()), what]
}

#[derive(Args)]
pub struct Logs {
    sandbox: String,
    /// As `ps` shows it [default: the latest]
    #[arg(value_name = "COMMAND_ID")]
    command: Option<String>,
    /// Go on until it ends. Ctrl-C leaves it running
    #[arg(short, long)]
    follow: bool,
}

impl Logs {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        let sandbox = client.sandbox(self.sandbox);
        let mut commands = sandbox.commands().await?.into_iter();
        let command = commands.rfind(|it| self.command.as_ref().is_none_or(|id| *id == it.id));
        let id = self.command.or(command.as_ref().map(|command| command.id.clone()));
        let running = command.filter(|command| command.exit.is_none() && !self.follow);
        let until = running.map(|command| [command.stdout_end, command.stderr_end]);
        let execution = sandbox.attach(&id.context("the sandbox has run no command")?);
        relay(execution, until, format).await.map(drop)
    }
}

#[derive(Args)]
pub struct Kill {
    sandbox: String,
    /// As `ps` shows it
    #[arg(value_name = "COMMAND_ID")]
    command: String,
    /// A name such as TERM, or Linux's number
    #[arg(short, long, default_value = "KILL", value_parser = signal)]
    signal: i32,
}

impl Kill {
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        client.sandbox(self.sandbox).signal(&self.command, self.signal).await?;
        format.value(json!({ "id": self.command }))
    }
}

fn signal(text: &str) -> Result<i32, &'static str> {
    let name = text.to_uppercase();
    let known = SIGNALS.iter().find(|(known, _)| *known == name.trim_start_matches("SIG"));
    let number = text.parse().ok().filter(|number| (1..=64).contains(number));
    known.map(|it| it.1).or(number).ok_or("expected a name such as TERM, or 1 to 64")
}

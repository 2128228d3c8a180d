//! Passes a command's output on, and makes an exit code of its end.

use anyhow::{Context, Result};
use coppice_client::{Event, Execution, v1};
use serde_json::json;
use tokio::io::{self, AsyncWrite, AsyncWriteExt};

use crate::{
    output::{Format, to_json},
    text,
};

/// As in Docker, a code that commands do not use.
pub const OWN_FAILURE: i32 = 125;

pub struct Relayed {
    /// `None` if it was not followed that far.
    exit: Option<v1::Exit>,
    /// Nothing was left out.
    whole: bool,
}

/// Goes on to the exit, or until stdout and stderr have reached the offsets `until`.
pub async fn relay(
    mut execution: Execution,
    until: Option<[u64; 2]>,
    format: Format,
) -> Result<Relayed> {
    let (mut reached, mut whole) = ([0; 2], true);
    let mut characters = [Characters::default(), Characters::default()];
    while until.is_none_or(|until| reached[0] < until[0] || reached[1] < until[1]) {
        let (index, output) = match execution.next().await? {
            Event::Stdout(output) => (0, output),
            Event::Stderr(output) => (1, output),
            Event::Exit(exit) => {
                for (name, Characters(rest)) in NAMES.into_iter().zip(characters) {
                    if !rest.is_empty() {
                        format
                            .value(json!({ name: String::from_utf8_lossy(&rest), "skipped": 0 }))?;
                    }
                }
                format.value(json!({ "exit": to_json(&exit) }))?;
                return Ok(Relayed { exit: Some(exit), whole });
            }
        };
        let v1::Output { offset, data, skipped } = output;
        let name = NAMES[index];
        (reached[index], whole) = (offset.saturating_add(data.len() as u64), whole && skipped == 0);
        if skipped > 0 {
            format.remark(format_args!("{skipped} bytes of {name} were dropped unread"));
        }
        let written = match index {
            _ if format.json => {
                let line = json!({ name: characters[index].decode(&data), "skipped": skipped });
                write(io::stdout(), (text::json(&line) + "\n").as_bytes()).await
            }
            0 => write(io::stdout(), &data).await,
            _ => write(io::stderr(), &data).await,
        };
        written.with_context(|| format!("writing to {name}"))?;
    }
    Ok(Relayed { exit: None, whole })
}

const NAMES: [&str; 2] = ["stdout", "stderr"];

async fn write(mut to: impl AsyncWrite + Unpin, data: &[u8]) -> io::Result<()> {
    to.write_all(data).await?;
    to.flush().await
}

impl Relayed {
    /// Says what the code alone does not, and returns the code to exit with. A copy with a hole in
    /// it must not look like a good one, unless the hole was asked for.
    pub fn code(self, capped: bool, format: Format) -> i32 {
        let exit = self.exit.unwrap_or_default();
        match exit.outcome() {
            v1::Outcome::TimedOut => format.remark("the command timed out"),
            v1::Outcome::OutOfMemory => format.remark("the command ran out of memory"),
            v1::Outcome::GuestStopped => {
                format.remark("the guest's kernel stopped, ending the sandbox")
            }
            _ => {}
        }
        // The system keeps only the low byte, and no failure may come out as success.
        match exit.code {
            0 if exit.outcome() != v1::Outcome::Exited => 255,
            0 if !self.whole && !capped => OWN_FAILURE,
            code @ 0..=255 => code,
            _ => 255,
        }
    }
}

/// Holds back the start of a character whose end is in the next chunk.
#[derive(Default)]
struct Characters(Vec<u8>);

impl Characters {
    fn decode(&mut self, chunk: &[u8]) -> String {
        self.0.extend(chunk);
        let unfinished = self.0.utf8_chunks().last().map_or(0, |last| last.invalid().len());
        let rest = self.0.split_off(self.0.len() - unfinished);
        String::from_utf8_lossy(&std::mem::replace(&mut self.0, rest)).into()
    }
}

#[test]
fn a_character_split_between_chunks_stays_whole() {
    let (mut characters, bytes) = (Characters::default(), ["a木".as_bytes(), b"\xffz"].concat());
    let text: String = bytes.iter().map(|byte| characters.decode(&[*byte])).collect();
    assert_eq!(text, "a木\u{fffd}z");
}

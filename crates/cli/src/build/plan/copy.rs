//! `COPY` and `ADD`.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, ensure};
use coppice_client::v1::{CopyStep, step::Action};

use super::{Planner, refuse};
use crate::build::{context::Selection, instructions::Instruction, words};

const ARCHIVE_SIGNS: [(usize, &[u8]); 5] =
    [(257, b"ustar"), (0, b"\x1f\x8b"), (0, b"BZh"), (0, b"\xfd7zXZ\0"), (0, b"\x28\xb5\x2f\xfd")];

impl Planner<'_> {
    pub(super) fn copy(&mut self, instruction: &Instruction) -> Result<()> {
        let mut step = CopyStep { owner: "0:0".into(), ..CopyStep::default() };
        for flag in &instruction.flags {
            match flag.split_once('=').unwrap_or((flag, "")) {
                ("--chown", owner) => step.owner = self.owner(owner)?,
                ("--chmod", mode) => {
                    let mode = u32::from_str_radix(&self.known_word(mode)?, 8);
                    step.mode = Some(mode.ok().context("--chmod takes an octal mode")?);
                }
                // It changes how Docker caches, and not what is copied.
                ("--link", _) => {}
                _ => refuse(flag)?,
            }
        }
        let split = || words::split(&instruction.rest, self.escape).into_iter().map(String::from);
        let mut sources = instruction.json().unwrap_or_else(|| split().collect());
        let destination = sources.pop().filter(|_| !sources.is_empty());
        step.destination =
            self.word(&destination.context("it needs a source and a destination")?)?;

        let mut selection = Selection::default();
        for source in &sources {
            match instruction.heredocs.iter().find(|heredoc| heredoc.marker == *source) {
                Some(it) if it.expands => {
                    selection.add_text(&it.name, self.settle(&text(&it.body))?)
                }
                Some(it) => selection.add_text(&it.name, it.body.clone()),
                None => self.select(source, instruction.keyword == "ADD", &mut selection)?,
            }
        }
        if selection.sources.is_empty() {
            self.plan
                .remarks
                .push(format!("line {}: nothing matches, so nothing is copied", instruction.line));
            return Ok(());
        }
        let upload = self.context.pack(&selection)?;
        (step.upload_key, step.sources) = (upload.key.clone(), selection.sources);
        self.plan.uploads.push(upload);
        self.push(Action::Copy(step));
        Ok(())
    }

    fn select(&self, source: &str, is_add: bool, selection: &mut Selection) -> Result<()> {
        let source = self.known_word(source)?;
        let is_remote = source.contains("://") || source.starts_with("git@");
        ensure!(!is_remote, "a URL is not supported; fetch it with RUN");
        let found = self.context.select(&source, selection)?;
        ensure!(
            !(is_add && found.iter().any(|path| is_archive(path))),
            "unpacking {source} is not supported; use COPY, and unpack it with RUN"
        );
        Ok(())
    }

    /// For Docker, a number alone is the group too.
    fn owner(&self, text: &str) -> Result<String> {
        match self.known_word(text) {
            Ok(id) if id.parse::<u32>().is_ok() => Ok(format!("{id}:{id}")),
            _ => self.word(text),
        }
    }
}

/// In a here-document a backslash escapes only `$`, itself and a line's end, as in a shell.
fn text(body: &str) -> String {
    let (mut letters, mut word) = (body.chars().peekable(), String::new());
    while let Some(letter) = letters.next() {
        match (letter, letters.next_if(|next| letter == '\\' && "$\\\n".contains(*next))) {
            (_, Some('\n')) => {}
            ('\\', escaped) => word.extend(['\\', escaped.unwrap_or('\\')]),
            _ => word.push(letter),
        }
    }
    word
}

fn is_archive(path: &Path) -> bool {
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(512).read_to_end(&mut start));
    read.is_ok()
        && ARCHIVE_SIGNS
            .iter()
            .any(|(at, sign)| start.get(*at..).is_some_and(|it| it.starts_with(sign)))
}

//! `ENTRYPOINT` and `CMD` make the start command, and `HEALTHCHECK` the ready command.

use anyhow::{Result, bail};

use crate::{build::instructions::Instruction, text};

#[derive(Default)]
pub struct Startup {
    entrypoint: Option<Vec<String>>,
    /// An entry point that is a script takes no arguments.
    takes_arguments: bool,
    command: Option<Vec<String>>,
    check: Option<Vec<String>>,
}

impl Startup {
    pub fn read(&mut self, instruction: &Instruction, shell: &[String]) -> Result<()> {
        let argv = |it: &Instruction| {
            Some(it.json().unwrap_or_else(|| [shell, std::slice::from_ref(&it.rest)].concat()))
        };
        match &*instruction.keyword {
            "CMD" => self.command = argv(instruction),
            "ENTRYPOINT" => {
                self.entrypoint = argv(instruction);
                self.takes_arguments = instruction.json().is_some();
            }
            // Its flags pace a monitor, and this is a wait for the first success.
            _ => match Instruction::new(instruction.line, &instruction.rest) {
                check if check.keyword == "CMD" && !check.rest.is_empty() => {
                    self.check = argv(&check)
                }
                check if check.keyword == "NONE" => self.check = Some(Vec::new()),
                _ => bail!("it takes CMD and a command, or NONE"),
            },
        }
        Ok(())
    }

    /// The start command and the ready command.
    pub fn commands(self) -> (Option<String>, Option<String>) {
        let start = match (self.entrypoint, self.command) {
            (Some(entrypoint), Some(command)) if self.takes_arguments => {
                Some([entrypoint, command].concat())
            }
            (entrypoint, command) => entrypoint.or(command),
        };
        let line =
            |argv: Vec<String>| Vec::from_iter(argv.iter().map(|it| text::quoted(it))).join(" ");
        (start.map(line), self.check.map(line))
    }
}

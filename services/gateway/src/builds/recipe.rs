//! What can be said of a recipe before anything runs.

use coppice_proto::{
    Reason,
    v1::{Recipe, Step, step::Action},
    variables::expand,
};
use prost::Message;
use tonic::Result;

use crate::limits;

const MAX_STEPS: usize = 256;
const MAX_BYTES: usize = 1 << 20;
const MAX_MODE: u32 = 0o7777;
const TITLE_CHARS: usize = 200;

pub fn check(recipe: &Recipe) -> Result<()> {
    if recipe.steps.len() > MAX_STEPS || recipe.encoded_len() > MAX_BYTES {
        let message = format!("a recipe has at most {MAX_STEPS} steps and {MAX_BYTES} bytes");
        return Err(Reason::InvalidArgument.error(message));
    }
    (1..).zip(&recipe.steps).try_for_each(|(number, step): (usize, _)| {
        check_step(step).map_err(|error| {
            Reason::InvalidArgument.error(format!("step {number}: {}", error.message()))
        })
    })
}

fn check_step(step: &Step) -> Result<()> {
    let invalid = |message| Err(Reason::InvalidArgument.error(message));
    let words = match &step.action {
        None => return invalid("it has no action"),
        Some(Action::Run(run)) if run.argv.is_empty() == run.script.is_empty() => {
            return invalid("give either argv or a script to run");
        }
        Some(Action::Copy(copy)) if copy.sources.is_empty() || copy.destination.is_empty() => {
            return invalid("a copy needs a source and a destination");
        }
        Some(Action::Copy(copy)) if copy.mode > Some(MAX_MODE) => {
            return invalid("a mode is at most 7777 in octal");
        }
        Some(Action::User(user)) if user.user.is_empty() => return invalid("it names no user"),
        Some(Action::Run(run)) => vec![&run.user],
        Some(Action::Copy(copy)) => {
            limits::upload_key(&copy.upload_key)?;
            vec![&copy.destination, &copy.owner]
        }
        Some(Action::Variables(step)) => step.values.values().collect(),
        Some(Action::Directory(path)) => vec![path],
        Some(Action::User(user)) => vec![&user.user],
    };
    words.into_iter().try_for_each(|word| expand(word, |_| None).map(drop))
}

/// One line for the log. Variables' values may be secrets, so it leaves them out.
pub fn title(action: &Action) -> String {
    let full = match action {
        Action::Run(run) => match &run.argv[..] {
            [shell, flag, script] if shell == "/bin/sh" && flag == "-c" => format!("RUN {script}"),
            argv => format!("RUN {}{}", argv.join(" "), run.script),
        },
        Action::Copy(copy) => format!("COPY {} {}", copy.sources.join(" "), copy.destination),
        Action::Variables(step) => {
            let names: Vec<_> = step.values.keys().map(String::as_str).collect();
            format!("{} {}", if step.build_only { "ARG" } else { "ENV" }, names.join(" "))
        }
        Action::Directory(path) => format!("WORKDIR {path}"),
        Action::User(user) => format!("USER {}", user.user),
    };
    let line = full.split_whitespace().collect::<Vec<_>>().join(" ");
    let cut = if line.chars().count() > TITLE_CHARS { "..." } else { "" };
    format!("{line:.TITLE_CHARS$}{cut}")
}

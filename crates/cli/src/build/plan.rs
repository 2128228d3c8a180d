//! What each instruction of a Dockerfile means for a recipe.

mod copy;
mod startup;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use coppice_client::{
    v1::{self, recipe::Source, step::Action},
    variables,
};

use self::startup::Startup;
use super::{
    context::{Context, Upload},
    instructions::{self, Instruction, first_word},
    words,
};

/// After this, `FROM` names a template. No image's name can begin with it.
const TEMPLATE_PREFIX: &str = "template://";
const PLATFORM: &str = "linux/amd64";
const PLATFORM_ARGUMENTS: [(&str, &str); 6] = [
    ("TARGETPLATFORM", PLATFORM),
    ("TARGETOS", "linux"),
    ("TARGETARCH", "amd64"),
    ("BUILDPLATFORM", PLATFORM),
    ("BUILDOS", "linux"),
    ("BUILDARCH", "amd64"),
];
/// Docker passes these on without an `ARG`, in either case.
const PROXY_ARGUMENTS: [&str; 5] =
    ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"];

type Values = BTreeMap<String, String>;

#[derive(Default)]
pub struct Plan {
    pub recipe: v1::Recipe,
    pub uploads: Vec<Upload>,
    /// What the user should know, though the build can go on.
    pub remarks: Vec<String>,
}

struct Planner<'a> {
    plan: Plan,
    context: &'a Context,
    escape: char,
    /// From `--build-arg`.
    given: Values,
    /// The arguments before `FROM`.
    global: Values,
    /// The variables whose values do not depend on the image's.
    known: Values,
    declared: BTreeSet<String>,
    lasting: BTreeSet<String>,
    shell: Vec<String>,
    startup: Startup,
}

impl Plan {
    pub fn of(text: &str, context: &Context, given: Values) -> Result<Self> {
        let dockerfile = instructions::parse(text)?;
        let mut planner = Planner {
            plan: Plan::default(),
            context,
            escape: dockerfile.escape,
            given,
            global: PLATFORM_ARGUMENTS.map(|(name, value)| (name.into(), value.into())).into(),
            known: Values::new(),
            declared: BTreeSet::new(),
            lasting: BTreeSet::new(),
            shell: vec!["/bin/sh".into(), "-c".into()],
            startup: Startup::default(),
        };
        for instruction in &dockerfile.instructions {
            let Instruction { line, keyword, .. } = instruction;
            planner.read(instruction).with_context(|| format!("line {line}: {keyword:.40}"))?;
        }
        let Planner { mut plan, given, declared, startup, .. } = planner;
        ensure!(plan.recipe.source.is_some(), "it has no FROM");
        (plan.recipe.start_command, plan.recipe.ready_command) = startup.commands();
        let unused = given.keys().filter(|name| !declared.contains(*name));
        plan.remarks.extend(unused.map(|name| format!("no ARG takes --build-arg {name}")));
        Ok(plan)
    }
}

impl Planner<'_> {
    fn read(&mut self, instruction: &Instruction) -> Result<()> {
        let Instruction { keyword, flags, rest, line, .. } = instruction;
        ensure!(!rest.is_empty(), "it needs an argument");
        if !["FROM", "COPY", "ADD", "HEALTHCHECK"].contains(&&**keyword) {
            flags.iter().try_for_each(|flag| refuse(flag))?;
        }
        match (&**keyword, self.plan.recipe.source.is_some()) {
            ("FROM", false) => self.from(instruction)?,
            ("FROM", true) => bail!("a build with several stages is not supported"),
            ("ARG", false) => self.global_arguments(rest)?,
            (_, false) => bail!("only ARG may come before FROM"),
            ("ARG", _) => self.arguments(rest)?,
            ("ENV", _) => self.environment(rest)?,
            ("RUN", _) => self.run(instruction)?,
            ("COPY" | "ADD", _) => self.copy(instruction)?,
            ("WORKDIR", _) => self.push(Action::Directory(self.word(rest)?)),
            ("USER", _) => {
                self.push(Action::User(v1::UserStep { user: self.word(rest)?, ..<_>::default() }))
            }
            ("SHELL", _) => {
                let shell = instruction.json().filter(|shell| !shell.is_empty());
                self.shell = shell.context("it takes a JSON array of strings")?;
            }
            ("CMD" | "ENTRYPOINT" | "HEALTHCHECK", _) => {
                self.startup.read(instruction, &self.shell)?
            }
            ("LABEL" | "MAINTAINER" | "EXPOSE" | "VOLUME" | "STOPSIGNAL", _) => {
                self.plan
                    .remarks
                    .push(format!("line {line}: {keyword} has no effect on a template"));
            }
            ("ONBUILD", _) => bail!("it is not supported"),
            _ => bail!("there is no such instruction"),
        }
        Ok(())
    }

    fn from(&mut self, instruction: &Instruction) -> Result<()> {
        for flag in &instruction.flags {
            match flag.split_once('=') {
                Some(("--platform", value)) => {
                    let platform = self.global_word(value)?;
                    ensure!(platform == PLATFORM, "sandboxes are {PLATFORM}, not {platform}");
                }
                _ => refuse(flag)?,
            }
        }
        let reference = match words::split(&instruction.rest, self.escape)[..] {
            [image] => self.global_word(image)?,
            [image, word, _] if word.eq_ignore_ascii_case("as") => self.global_word(image)?,
            _ => bail!("it takes one image"),
        };
        ensure!(reference != "scratch", "scratch is not supported; use `coppice import`");
        ensure!(!reference.is_empty(), "the image's name expands to nothing");
        self.plan.recipe.source = Some(match reference.strip_prefix(TEMPLATE_PREFIX) {
            Some(name) => Source::Template(name.into()),
            None => {
                self.plan.recipe.directory = "/".into();
                Source::Image(v1::Image { reference, ..<_>::default() })
            }
        });
        let is_proxy = |name: &&String| PROXY_ARGUMENTS.contains(&&*name.to_lowercase());
        let proxies: Vec<_> = self.given.keys().filter(is_proxy).cloned().collect();
        self.arguments(&proxies.join(" "))
    }

    fn global_arguments(&mut self, text: &str) -> Result<()> {
        for word in words::split(text, self.escape) {
            let (name, default) =
                word.split_once('=').map_or((word, None), |it| (it.0, Some(it.1)));
            let default = default.map(|it| self.global_word(it)).transpose()?;
            self.declared.insert(name.into());
            self.global
                .extend(self.given.get(name).cloned().or(default).map(|it| (name.into(), it)));
        }
        Ok(())
    }

    fn arguments(&mut self, text: &str) -> Result<()> {
        for word in words::split(text, self.escape) {
            let (name, default) =
                word.split_once('=').map_or((word, None), |it| (it.0, Some(it.1)));
            let outer = |values: &Values| values.get(name).map(|it| variables::escape(it));
            let default = default.map(|it| self.word(it)).transpose()?;
            self.declared.insert(name.into());
            if let Some(value) = outer(&self.given).or(default).or(outer(&self.global)) {
                self.set([(name.into(), value)].into(), true);
            }
        }
        Ok(())
    }

    fn environment(&mut self, text: &str) -> Result<()> {
        let pairs = match first_word(text) {
            (name, "") if !name.contains('=') => bail!("{name} has no value"),
            (name, value) if !name.contains('=') => vec![(name, value)],
            _ => {
                let words = words::split(text, self.escape).into_iter();
                let pairs = words.map(|word| word.split_once('=').context("expected NAME=VALUE"));
                pairs.collect::<Result<_>>()?
            }
        };
        let pair = |(name, value)| Ok((self.known_word(name)?, self.word(value)?));
        self.set(pairs.into_iter().map(pair).collect::<Result<_>>()?, false);
        Ok(())
    }

    fn set(&mut self, values: Values, build_only: bool) {
        let settled: Vec<_> =
            values.iter().map(|(name, it)| (name, self.settle(it).ok())).collect();
        for (name, value) in settled {
            if !build_only {
                self.lasting.insert(name.clone());
            } else if self.lasting.contains(name) {
                continue;
            }
            self.known.remove(name);
            self.known.extend(value.map(|value| (name.clone(), value)));
        }
        self.push(Action::Variables(v1::VariablesStep { values, build_only }));
    }

    fn run(&mut self, instruction: &Instruction) -> Result<()> {
        let script = match &instruction.heredocs[..] {
            [only] if only.marker == instruction.rest && only.body.starts_with("#!") => {
                let file = r#"f=$(mktemp) && printf %s "$1" >"$f" && chmod +x "$f" || exit
"$f"; code=$?; rm -f "$f"; exit $code"#;
                let argv = ["/bin/sh", "-c", file, "sh", &only.body].map(String::from).into();
                self.push(Action::Run(v1::RunStep { argv, ..<_>::default() }));
                return Ok(());
            }
            [only] if only.marker == instruction.rest => only.body.clone(),
            heredocs => heredocs.iter().fold(instruction.rest.clone(), |script, heredoc| {
                format!("{script}\n{}{}", heredoc.body, heredoc.name)
            }),
        };
        let argv = instruction.json().unwrap_or_else(|| [&self.shell[..], &[script]].concat());
        ensure!(!argv.is_empty(), "it needs a command");
        self.push(Action::Run(v1::RunStep { argv, ..<_>::default() }));
        Ok(())
    }

    fn push(&mut self, action: Action) {
        self.plan.recipe.steps.push(v1::Step { action: Some(action), force: false });
    }

    /// For the server to expand.
    fn word(&self, text: &str) -> Result<String> {
        let word = words::unquote(text, self.escape)?;
        expand(&word, |_| None)?;
        Ok(word)
    }

    fn global_word(&self, text: &str) -> Result<String> {
        expand(&self.word(text)?, |name| self.global.get(name).cloned())
    }

    /// For what is needed here, before the image is.
    fn known_word(&self, text: &str) -> Result<String> {
        self.settle(&self.word(text)?)
    }

    fn settle(&self, word: &str) -> Result<String> {
        let mut unknown = None;
        let value = expand(word, |name| {
            let unset = self.declared.contains(name) && !self.lasting.contains(name);
            if !self.known.contains_key(name) && !unset {
                unknown = Some(name.to_owned());
            }
            self.known.get(name).cloned()
        })?;
        let refuse = |name| anyhow!("${name} can be used here only if this file gives its value");
        unknown.map_or(Ok(value), |name| Err(refuse(name)))
    }
}

fn expand(word: &str, lookup: impl FnMut(&str) -> Option<String>) -> Result<String> {
    variables::expand(word, lookup).map_err(|error| anyhow!("{}", error.message()))
}

fn refuse(flag: &str) -> Result<()> {
    bail!("{} is not supported", flag.split('=').next().unwrap_or_default())
}

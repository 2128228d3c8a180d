//! The user, directory and variables between steps, and what each step asks of a guest given them.

use std::{collections::BTreeMap, path::Path};

use coppice_proto::{
    guest::DEFAULT_PATH,
    internal::GuestDefaults,
    v1::{
        CopyRequest, CopyStep, ExecRequest, PathRequest, RunStep, SandboxOptions, UserStep,
        step::Action,
    },
    variables,
};
use prost::Message;
use tonic::Result;

use crate::limits;

/// The builder's id must not find its way into the template.
const LOGIN_SHELL: &str = r#"unset COPPICE_SANDBOX_ID
command -v bash >/dev/null && exec bash -l -c "$1"
exec sh -l -c "$1""#;
const ROOT: &str = "root";

pub struct Context {
    pub defaults: GuestDefaults,
    build_only: BTreeMap<String, String>,
}

/// A change to the disk. It depends on nothing but the disk and what it holds itself.
pub enum Work {
    /// Brings writes that are only in a snapshot's memory onto its disk.
    Flush,
    Run(ExecRequest),
    Copy {
        upload_key: String,
        request: CopyRequest,
    },
    Directory(PathRequest),
    Account(UserStep),
}

impl Work {
    pub fn fingerprint(&self) -> Vec<u8> {
        let (kind, content) = match self {
            Self::Flush => ("flush".into(), Vec::new()),
            Self::Run(request) => ("run".into(), request.encode_to_vec()),
            Self::Copy { upload_key, request } => {
                (format!("copy {upload_key}"), request.encode_to_vec())
            }
            Self::Directory(request) => ("directory".into(), request.encode_to_vec()),
            Self::Account(step) => (String::from("account"), step.encode_to_vec()),
        };
        [kind.as_bytes(), b"\n", &content].concat()
    }
}

impl Context {
    pub fn new(defaults: GuestDefaults) -> Self {
        Self { defaults, build_only: BTreeMap::new() }
    }

    pub fn advance(&mut self, action: Action) -> Result<Option<Work>> {
        Ok(match action {
            Action::Run(run) => Some(Work::Run(self.command(run)?)),
            Action::Copy(copy) => Some(self.copy(copy)?),
            Action::Variables(mut step) => {
                for value in step.values.values_mut() {
                    *value = self.expand(value)?;
                }
                let added = SandboxOptions { env: step.values, ..SandboxOptions::default() };
                limits::options(&added, BTreeMap::new(), self.variables())?;
                let kept =
                    if step.build_only { &mut self.build_only } else { &mut self.defaults.env };
                kept.extend(added.env);
                None
            }
            Action::Directory(path) => {
                let path = Path::new("/").join(&self.defaults.directory).join(self.expand(&path)?);
                let path = path.to_string_lossy().into_owned();
                self.defaults.directory.clone_from(&path);
                let request = PathRequest { path, user: self.user(), ..PathRequest::default() };
                (request.path != "/").then_some(Work::Directory(request))
            }
            Action::User(step) => {
                let user = self.expand(&step.user)?;
                self.defaults.user.clone_from(&user);
                (step.create && user != ROOT).then_some(Work::Account(UserStep { user, ..step }))
            }
        })
    }

    fn command(&self, run: RunStep) -> Result<ExecRequest> {
        let env = self.variables();
        let argv = if run.script.is_empty() {
            run.argv
        } else {
            // Most images' /etc/profile replaces PATH, which would undo the recipe's.
            let quoted = env.get("PATH").map(|path| path.replace('\'', r"'\''"));
            let restore = quoted.map(|path| format!("PATH='{path}':$PATH; "));
            let script = restore.unwrap_or_default() + &run.script;
            ["/bin/sh", "-c", LOGIN_SHELL, "sh", &script].map(String::from).into()
        };
        let user = if run.user.is_empty() { self.user() } else { self.expand(&run.user)? };
        let directory = self.defaults.directory.clone();
        Ok(ExecRequest { argv, user, directory, env, ..ExecRequest::default() })
    }

    fn copy(&self, step: CopyStep) -> Result<Work> {
        let mut destination = self.expand(&step.destination)?;
        if !destination.starts_with('~') {
            let whole = Path::new(&self.defaults.directory).join(destination);
            destination = whole.to_string_lossy().into_owned();
        }
        let request = CopyRequest {
            sources: step.sources,
            // Only a path from a home needs the current user, who may not exist yet.
            user: if destination.starts_with('/') && !step.owner.is_empty() {
                ROOT.into()
            } else {
                self.user()
            },
            destination,
            owner: self.expand(&step.owner)?,
            mode: step.mode,
            ..CopyRequest::default()
        };
        Ok(Work::Copy { upload_key: step.upload_key, request })
    }

    fn user(&self) -> String {
        if self.defaults.user.is_empty() { ROOT.into() } else { self.defaults.user.clone() }
    }

    fn variables(&self) -> BTreeMap<String, String> {
        self.build_only.clone().into_iter().chain(self.defaults.env.clone()).collect()
    }

    fn expand(&self, text: &str) -> Result<String> {
        variables::expand(text, |name| {
            let set = self.defaults.env.get(name).or_else(|| self.build_only.get(name)).cloned();
            set.or_else(|| (name == "PATH").then(|| DEFAULT_PATH.into()))
        })
    }
}

#[cfg(test)]
mod tests {
    use coppice_proto::v1::VariablesStep;

    use super::*;

    fn set(context: &mut Context, pairs: &[(&str, &str)], build_only: bool) {
        let values = pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        context.advance(Action::Variables(VariablesStep { values, build_only })).unwrap();
    }

    #[test]
    fn a_step_sees_earlier_variables_and_lasting_ones_beat_the_builds_own() {
        let mut context = Context::new(GuestDefaults::default());
        set(&mut context, &[("A", "lasting")], false);
        set(&mut context, &[("A", "brief"), ("B", "brief")], true);
        set(&mut context, &[("A", "new"), ("C", "$A $B"), ("PATH", "/opt:$PATH")], false);
        assert_eq!(context.defaults.env["C"], "lasting brief");
        assert_eq!(context.defaults.env["PATH"], format!("/opt:{DEFAULT_PATH}"));
        assert!(!context.defaults.env.contains_key("B"));
    }
}

//! Calls that make sandboxes and snapshots. Each is repeated under one key until it has an answer.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use coppice_client::{Error, Options, Reason, Sandbox, v1};
use futures::StreamExt;
use rand::RngExt;

use super::{
    Held, Kept, Worker,
    calls::{Answer, Outcome},
};
use crate::{
    contents::{Contents, FILES},
    model::{Broken, Effect, Lineage, Model, Verdict},
};

/// No sandbox times out, however long the run.
fn options() -> Option<v1::SandboxOptions> {
    Some(Options::new().timeout(std::time::Duration::from_secs(86_400)).into())
}

impl Worker {
    /// From `base` if there is no `source`.
    pub(super) async fn create(&mut self, source: Option<Kept>) -> Verdict {
        let source = source.unwrap_or_else(|| Kept {
            id: "base".into(),
            contents: [Contents::default()].into(),
            lineage: Lineage::new(),
            local_since: None,
        });
        let request = v1::CreateRequest {
            template: source.id.clone(),
            idempotency_key: self.next_version().to_string(),
            options: options(),
            ..<_>::default()
        };
        let (began, create) =
            (Instant::now(), async || self.client.create_with(request.clone()).await);
        match self.call("create", &source.id, &source.lineage).make(create).await?.answer {
            Answer::Done(sandbox) => {
                self.adopt(sandbox, &source.contents, &source.lineage, began).await
            }
            Answer::Refused(error) if self.may_be_gone(&source, &error) => {
                self.forget(source).await
            }
            Answer::Refused(error) => self.stillborn(&error, began, &source.lineage),
            Answer::GaveUp => unreachable!("it insists"),
        }
    }

    pub(super) async fn fork(&mut self, parent: &mut Held) -> Verdict {
        let (id, count) = (parent.sandbox.id().to_owned(), self.random.random_range(1..=2));
        let request = v1::ForkRequest {
            source: Some(v1::fork_request::Source::SandboxId(id.clone())),
            count,
            idempotency_key: self.next_version().to_string(),
            options: options(),
            ..<_>::default()
        };
        let (began, mut children) = (Instant::now(), BTreeMap::new());
        parent.model.begin(began);
        let fork = async || {
            let (mut results, mut failures) =
                (self.client.fork(request.clone()).await?, Vec::new());
            while let Some(result) = results.next().await {
                match result {
                    Ok(child) => drop(children.insert(child.id().to_owned(), child)),
                    Err(error) => failures.push(error),
                }
            }
            // A child that may yet come is worth another try.
            failures.sort_by_key(|it| {
                matches!(it.reason(), Some(Reason::SandboxEnded | Reason::DataLost))
            });
            failures.into_iter().next().map_or(Ok(()), Err)
        };
        let answer = self.call("fork", &id, &parent.lineage).make(fork).await?.answer;
        if children.len() > count as usize {
            return Err(Broken::RanTwice.because(format!("a fork of {count} gave {children:?}")));
        }
        if !children.is_empty() {
            parent.model.done(&Effect::Capture)?;
        }
        let contents = parent.model.contents();
        for child in children.into_values() {
            self.adopt(child, &contents, &parent.lineage, began).await?;
        }
        match answer {
            Answer::Refused(error) if !error.to_string().contains(&id) => {
                // The fork point is node-local.
                let is_gone = error.reason() == Some(Reason::DataLost)
                    && self.world.harm().node_died_since(began);
                if is_gone { Ok(()) } else { self.stillborn(&error, began, &parent.lineage) }
            }
            answer => self.accept(parent, answer).await.map(drop),
        }
    }

    pub(super) async fn snapshot(&mut self, held: &mut Held, node_local: bool) -> Verdict {
        let idempotency_key = self.next_version().to_string();
        let request = v1::CreateSnapshotRequest { node_local, idempotency_key, ..<_>::default() };
        let (name, began) = (if node_local { "checkpoint" } else { "snapshot" }, Instant::now());
        held.model.begin(began);
        let capture = async || held.sandbox.snapshot_with(request.clone()).await;
        let outcome = self.call(name, held.sandbox.id(), &held.lineage).make(capture).await?;
        let Some(snapshot) = self.accept(held, outcome.answer).await? else { return Ok(()) };
        self.world.note(&self.name, format_args!("  it is {}", snapshot.id));
        if snapshot.node_local && !node_local {
            return Err(Broken::WrongAnswer.because(format!("{} is not durable", snapshot.id)));
        }
        held.model.done(&Effect::Capture)?;
        self.snapshots.push(Kept {
            lineage: held.lineage.iter().chain([&snapshot.id]).cloned().collect(),
            id: snapshot.id,
            contents: held.model.contents(),
            local_since: snapshot.node_local.then_some(began),
        });
        Ok(())
    }

    pub(super) async fn delete_snapshot(&mut self, Kept { id, lineage, .. }: Kept) -> Verdict {
        let delete = async || self.client.delete_snapshot(&id).await;
        let Outcome { answer, in_doubt } =
            self.call("delete snapshot", &id, &lineage).make(delete).await?;
        match answer {
            Answer::Refused(error)
                if !(in_doubt && error.reason() == Some(Reason::SnapshotNotFound)) =>
            {
                return Err(Broken::Lost.because(error.to_string()));
            }
            _ => self.deleted_snapshots.push(id),
        }
        Ok(())
    }

    /// Whether a fault explains that a snapshot cannot be restored.
    pub(super) fn may_be_gone(&self, snapshot: &Kept, error: &Error) -> bool {
        let harm = self.world.harm();
        let is_damaged = harm.is_damaged(&snapshot.lineage);
        match error.reason() {
            Some(Reason::DataLost) => {
                is_damaged || snapshot.local_since.is_some_and(|it| harm.node_died_since(it))
            }
            Some(Reason::Internal | Reason::GuestUnresponsive) => is_damaged,
            _ => false,
        }
    }

    pub(super) async fn forget(&mut self, snapshot: Kept) -> Verdict {
        self.world.count("snapshots that were damaged, or lost with their node");
        self.snapshots.retain(|it| it.id != snapshot.id);
        self.delete_snapshot(snapshot).await
    }

    async fn adopt(
        &mut self,
        sandbox: Sandbox,
        contents: &BTreeSet<Contents>,
        lineage: &Lineage,
        began: Instant,
    ) -> Verdict {
        let is_first = lineage.is_empty();
        let lineage = lineage.iter().cloned().chain([sandbox.id().into()]).collect();
        let model = Model::running(contents, began);
        let mut held = Held { sandbox, model, lineage, seems_paused: false, spent: false };
        self.exec(&mut held, FILES, is_first).await?;
        self.put_back(held).await
    }

    /// A repeat finds that the sandbox of an earlier try has been lost meanwhile.
    fn stillborn(&self, error: &Error, began: Instant, lineage: &Lineage) -> Verdict {
        let mut harm = self.world.harm();
        let excused = match error.reason() {
            Some(Reason::SandboxEnded) => {
                ["node-1", "node-2"].iter().any(|it| harm.excuse(it, began))
            }
            _ => false,
        };
        let excused = excused || harm.is_damaged(lineage);
        if excused { Ok(()) } else { Err(Broken::Lost.because(error.to_string())) }
    }
}

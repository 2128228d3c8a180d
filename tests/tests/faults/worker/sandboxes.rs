//! Calls on one sandbox, each with what its answer means for the model.

use std::{ops::Range, time::Instant};

use coppice_client::{Error, Reason, v1::EndCause};
use rand::RngExt;

use super::{
    Held, Kept, Worker,
    calls::{Answer, Call, Outcome},
};
use crate::{
    contents::{self, FILES, TALLY},
    model::{Broken, Effect, Lineage, Verdict},
};

impl Worker {
    pub(super) async fn write(&mut self, held: &mut Held, slot: usize) -> Verdict {
        let (version, sandbox) = (self.next_version(), held.sandbox.clone());
        let (path, bytes, began) = (contents::path(slot), contents::bytes(version), Instant::now());
        let write = async || sandbox.write_file(&path, &bytes).await;
        let outcome = self.change(held, "write", Effect::Set(slot, version), write).await?;
        if self.accept(held, outcome).await?.is_some() {
            held.model.alive_at = began;
        }
        Ok(())
    }

    /// A command runs once however often it is sent, so the doubt begins only after the call.
    pub(super) async fn exec(
        &mut self,
        held: &mut Held,
        slots: Range<usize>,
        is_first: bool,
    ) -> Verdict {
        let (token, insists, began) = (self.next_version(), self.insists(), Instant::now());
        let command = contents::command(slots.clone(), token, is_first);
        let (swap, subject) = (Effect::Set(TALLY, token), held.sandbox.id());
        held.model.begin(began);
        let call = self.call("exec", &format!("{subject} {slots:?} {token}"), &held.lineage);
        let call = Call { insists: insists || is_first, ..call };
        let Outcome { answer, in_doubt } =
            call.make(async || held.sandbox.exec(command.clone()).await).await?;
        if let Answer::Done(output) = &answer {
            if !output.success() {
                let cause = format!("{:?} {}", output.exit, output.stderr_text());
                return self.spend(held, Broken::Lost, cause);
            }
            for (slot, version) in contents::read(slots, &output.stdout_text())? {
                held.model.saw(slot, version)?;
            }
            held.model.done(&swap)?;
            held.model.alive_at = began;
        }
        if in_doubt {
            held.model.doubt(swap);
        }
        self.accept(held, answer).await.map(drop)
    }

    pub(super) async fn pause(&mut self, held: &mut Held) -> Verdict {
        let sandbox = held.sandbox.clone();
        let answer = self.change(held, "pause", Effect::Pause, async || sandbox.pause().await);
        let answer = answer.await?;
        held.seems_paused |= self.accept(held, answer).await?.is_some();
        Ok(())
    }

    pub(super) async fn resume(&mut self, held: &mut Held) -> Verdict {
        let sandbox = held.sandbox.clone();
        let answer = self.change(held, "resume", Effect::Resume, async || sandbox.resume().await);
        let answer = answer.await?;
        self.read_all_if_running(held, answer).await
    }

    pub(super) async fn roll_back(&mut self, held: &mut Held, target: Kept) -> Verdict {
        held.lineage.extend(target.lineage.iter().cloned());
        let (sandbox, effect) = (held.sandbox.clone(), Effect::RollBack(target.contents.clone()));
        let roll_back = async || sandbox.rollback(&target.id).await;
        match self.change(held, "rollback", effect, roll_back).await? {
            Answer::Refused(error) if self.may_be_gone(&target, &error) => {
                self.forget(target).await
            }
            answer => self.read_all_if_running(held, answer).await,
        }
    }

    pub(super) async fn delete(&mut self, mut held: Held) -> Verdict {
        let call = self.call("delete", held.sandbox.id(), &held.lineage);
        let Outcome { answer, in_doubt } = call.make(async || held.sandbox.delete().await).await?;
        if in_doubt {
            held.model.doubt(Effect::Delete);
        }
        match answer {
            Answer::Refused(error) if error.reason() == Some(Reason::SandboxNotFound) => {
                held.model.found_deleted()?
            }
            Answer::Refused(error) => return Err(Broken::WrongAnswer.because(error.to_string())),
            _ => held.model.done(&Effect::Delete)?,
        }
        held.lineage.clear();
        self.deleted_sandboxes.push(held);
        Ok(())
    }

    pub(super) async fn haunt(&mut self) -> Verdict {
        if let Some(id) = self.deleted_snapshots.last() {
            let lineage = Lineage::new();
            let get = async || self.client.get_snapshot(id).await;
            if let Answer::Done(_) = self.call("get", id, &lineage).make(get).await?.answer {
                return Err(Broken::Returned.because(format!("snapshot {id}")));
            }
        }
        if self.deleted_sandboxes.is_empty() {
            return Ok(());
        }
        let index = self.random.random_range(0..self.deleted_sandboxes.len());
        let mut held = self.deleted_sandboxes.swap_remove(index);
        self.resume(&mut held).await?;
        self.deleted_sandboxes.push(held);
        Ok(())
    }

    async fn change<T>(
        &mut self,
        held: &mut Held,
        name: &str,
        effect: Effect,
        attempt: impl AsyncFnMut() -> Result<T, Error>,
    ) -> Verdict<Answer<T>> {
        let (insists, subject) = (self.insists(), format!("{} {effect:?}", held.sandbox.id()));
        held.model.begin(Instant::now());
        let call = Call { insists, ..self.call(name, &subject, &held.lineage) };
        let Outcome { answer, in_doubt } = call.make(attempt).await?;
        if in_doubt {
            held.model.doubt(effect.clone());
        }
        if let Answer::Done(_) = answer {
            held.model.done(&effect)?;
        }
        Ok(answer)
    }

    async fn read_all_if_running<T>(&mut self, held: &mut Held, answer: Answer<T>) -> Verdict {
        if self.accept(held, answer).await?.is_none() {
            return Ok(());
        }
        held.seems_paused = false;
        self.exec(held, FILES, false).await
    }

    /// Judges a refusal, and passes a reply on.
    pub(super) async fn accept<T>(&self, held: &mut Held, answer: Answer<T>) -> Verdict<Option<T>> {
        let error = match answer {
            Answer::Done(reply) => return Ok(Some(reply)),
            Answer::GaveUp => return Ok(None),
            Answer::Refused(error) => error,
        };
        match error.reason() {
            Some(Reason::SandboxPaused) => {
                held.seems_paused = true;
                held.model.found_paused()
            }
            Some(Reason::SandboxNotFound) => held.model.found_deleted(),
            Some(Reason::SandboxEnded) => self.mourn(held).await,
            Some(Reason::DataLost) => self.spend(held, Broken::Lost, error.to_string()),
            _ => self.spend(held, Broken::WrongAnswer, error.to_string()),
        }?;
        Ok(None)
    }

    async fn mourn(&self, held: &mut Held) -> Verdict {
        // A gateway without etcd answers from its mirror, and a node records the end once it can.
        let ended = async || match held.sandbox.info().await? {
            record if record.end_cause() != EndCause::Unspecified => Ok(record),
            _ => Err(Reason::Unavailable.error("its record has not ended").into()),
        };
        let outcome = self.call("get", held.sandbox.id(), &held.lineage).make(ended).await?;
        let Answer::Done(record) = outcome.answer else { return held.model.found_deleted() };
        self.world
            .note(&self.name, format_args!("  {:?} on {}", record.end_cause(), record.node_id));
        self.world.count("sandboxes lost");
        held.spent = true;
        let mut harm = self.world.harm();
        let (is_damaged, is_lost) =
            (harm.is_damaged(&held.lineage), record.end_cause() == EndCause::Lost);
        held.model.found_lost(|since| is_lost && harm.excuse(&record.node_id, since) || is_damaged)
    }

    /// A clear error is allowed from damage, and from a guest whose disk server is dying.
    fn spend(&self, held: &mut Held, otherwise: Broken, cause: String) -> Verdict {
        let harm = self.world.harm();
        let is_dying = held.model.may_run() && harm.node_died_since(held.model.alive_at);
        if !harm.is_damaged(&held.lineage) && !is_dying {
            return Err(otherwise.because(cause));
        }
        self.world.note(&self.name, format_args!("  excused: {cause}"));
        self.world.count("sandboxes that gave an excused error");
        held.spent = true;
        Ok(())
    }
}

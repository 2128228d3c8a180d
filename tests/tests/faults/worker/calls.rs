//! Makes one call through faults, and keeps track of whether a failed try may have had an effect.

use std::time::Duration;

use coppice_client::{Error, Reason, Started};
use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    model::{Broken, Lineage, Verdict},
    world::World,
};

/// Far longer than any fault lasts.
const HANG: Duration = Duration::from_secs(100);
const BETWEEN_TRIES: Duration = Duration::from_millis(300);

pub struct Call<'a> {
    pub world: &'a World,
    pub worker: &'a str,
    pub name: &'a str,
    pub subject: String,
    pub lineage: &'a Lineage,
    /// Else it gives up at its first failure, and leaves the model in doubt.
    pub insists: bool,
}

pub struct Outcome<T> {
    pub answer: Answer<T>,
    /// A try before the answer may have had an effect, or may yet.
    pub in_doubt: bool,
}

pub enum Answer<T> {
    Done(T),
    Refused(Error),
    GaveUp,
}

impl Call<'_> {
    pub async fn make<T>(
        self,
        mut attempt: impl AsyncFnMut() -> Result<T, Error>,
    ) -> Verdict<Outcome<T>> {
        let Self { world, worker, name, subject, .. } = &self;
        let (deadline, mut in_doubt, mut last) = (Instant::now() + HANG, false, String::new());
        world.note(worker, format_args!("{name} {subject}"));
        let answer = loop {
            let result = timeout_at(deadline, attempt()).await.ok();
            let Some(result) = result.filter(|_| Instant::now() < deadline) else {
                return Err(Broken::Hang.because(format!("{name} {subject} {last}")));
            };
            let error = match result {
                Ok(reply) => break Answer::Done(reply),
                Err(error) => error,
            };
            if error.to_string() != last {
                last = error.to_string();
                world.note(worker, format_args!("  {last}"));
            }
            let reason = error.reason().map_or("no connection", Reason::name);
            world.count(format!("tries that failed with {reason}"));
            if !self.may_pass(&error) {
                break Answer::Refused(error);
            }
            in_doubt |= !error.is_retryable() && error.started() != Started::No;
            sleep(BETWEEN_TRIES).await;
            if !self.insists {
                break Answer::GaveUp;
            }
        };
        let how = match answer {
            Answer::Done(_) => "done",
            Answer::Refused(_) => "refused",
            Answer::GaveUp => "given up",
        };
        world.note(worker, format_args!("  {how}{}", if in_doubt { ", in doubt" } else { "" }));
        world.count(format!("calls {how}: {name}"));
        Ok(Outcome { answer, in_doubt })
    }

    fn may_pass(&self, error: &Error) -> bool {
        match error.reason() {
            Some(Reason::Unavailable | Reason::NoCapacity | Reason::NodeUnreachable) => true,
            // A VM died or a disk filled up in the middle of the call. Damage does not pass.
            Some(Reason::Internal | Reason::GuestUnresponsive) => {
                !self.world.harm().is_damaged(self.lineage)
            }
            Some(_) => false,
            None => !matches!(error, Error::Protocol(_)),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_never_answers_or_never_stops_failing_hangs() {
    let (world, lineage) = (&World::new(), &Lineage::new());
    let call = || Call { world, worker: "", name: "", subject: "".into(), lineage, insists: true };
    let silent = call().make::<()>(async || std::future::pending().await).await;
    let failing = call().make::<()>(async || Err(Reason::Unavailable.error("").into())).await;
    assert_eq!([silent, failing].map(|it| it.err().unwrap().broken), [Broken::Hang; 2]);
}

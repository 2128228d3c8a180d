//! Questions that several services ask of a sandbox's record.

use std::time::{Duration, SystemTime};

use crate::{
    internal::SandboxRecord,
    time,
    v1::{Sandbox, SandboxState},
};

/// How long an ended sandbox can still tell its cause, and hold its idempotency key.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);

impl SandboxRecord {
    pub fn id(&self) -> &str {
        self.sandbox.as_ref().map_or("", |sandbox| &sandbox.id)
    }

    pub fn state(&self) -> SandboxState {
        self.sandbox.as_ref().map_or(SandboxState::Unspecified, Sandbox::state)
    }

    /// When a sandbox that does not run needs `Node.Settle`. One that runs has an owner to see to it.
    pub fn due_at(&self) -> Option<SystemTime> {
        let sandbox = self.sandbox.as_ref()?;
        match sandbox.state() {
            SandboxState::Paused => sandbox.deadline.map(|at| time::system(Some(at))),
            SandboxState::Ended => {
                let forgotten = time::system(sandbox.stopped_at) + REMEMBERED_FOR;
                Some(forgotten.max(time::system(self.repeatable_until)))
            }
            SandboxState::Running | SandboxState::Unspecified => None,
        }
    }

    pub fn is_due(&self) -> bool {
        self.due_at().is_some_and(|at| at <= SystemTime::now())
    }
}

impl Sandbox {
    /// Whether it is paused, and a command, file or port call resumes it.
    pub fn wakes_on_call(&self) -> bool {
        let asked_for = self.lifecycle.is_some_and(|it| it.auto_resume) && !self.disk_only;
        self.state() == SandboxState::Paused && (self.asleep || asked_for)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tombstone_stays_while_the_call_that_made_it_can_be_repeated() {
        let sandbox = Some(Sandbox { state: SandboxState::Ended.into(), ..Sandbox::default() });
        let mut record = SandboxRecord { sandbox, ..SandboxRecord::default() };
        assert!(record.is_due());
        record.repeatable_until = Some(time::after(REMEMBERED_FOR));
        assert!(!record.is_due());
    }
}

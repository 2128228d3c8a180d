//! Which requests are legal, and what each one does to a sandbox. There is no I/O here.

use coppice_proto::v1::{EndCause, Lifecycle};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Running,
    /// It runs on another node.
    Elsewhere,
    /// Paused by Coppice. To its user it still runs.
    Asleep,
    Paused {
        has_memory: bool,
    },
    /// An unknown id counts as deleted.
    Ended(EndCause),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Pause {
        disk_only: bool,
    },
    Resume {
        disk_only: bool,
    },
    /// A command, file or port call.
    Reach,
    /// Needs a VM, and does not undo a pause.
    UseVm,
    MoveDeadline,
    /// It is idle, or its node is to be emptied.
    Sleep,
    /// Needs only the sandbox's state: a capture, or a change of settings.
    UseState,
    Delete,
    /// Its deadline has passed.
    Expire,
    /// Its VM is gone.
    Exited(EndCause),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Stay,
    Wake {
        disk_only: bool,
    },
    Suspend {
        disk_only: bool,
    },
    Sleep,
    /// From asleep to paused.
    Rest,
    End(EndCause),
    RefuseAsPaused,
    RefuseAsElsewhere,
    RefuseAsEnded(EndCause),
}

pub fn decide(phase: Phase, verb: Verb, lifecycle: Lifecycle) -> Step {
    use {Phase::*, Verb::*};
    match (phase, verb) {
        (Ended(_), Expire | Exited(_)) => Step::Stay,
        (Ended(cause), Delete) if cause != EndCause::Deleted => Step::End(EndCause::Deleted),
        (Ended(cause), _) => Step::RefuseAsEnded(cause),
        (_, Delete) => Step::End(EndCause::Deleted),

        // Its node may yet return and store it.
        (Elsewhere, Expire) if lifecycle.pause_on_timeout => Step::Stay,
        (Asleep, Expire) if lifecycle.pause_on_timeout => Step::Rest,
        (Running, Expire) if lifecycle.pause_on_timeout => {
            Step::Suspend { disk_only: lifecycle.pause_disk_only }
        }
        (_, Expire) => Step::End(EndCause::TimedOut),
        (Elsewhere, _) => Step::RefuseAsElsewhere,

        (Running, Sleep) => Step::Sleep,
        (Running, Pause { disk_only }) => Step::Suspend { disk_only },
        (Running, Exited(cause)) => Step::End(cause),
        (Running, Resume { .. } | Reach | UseVm | UseState | MoveDeadline) => Step::Stay,

        (Asleep, Reach | UseVm) => Step::Wake { disk_only: false },
        (Asleep, Pause { .. }) => Step::Rest,
        (Asleep, UseState | MoveDeadline | Sleep | Exited(_)) => Step::Stay,

        (Asleep | Paused { .. }, Resume { disk_only }) => Step::Wake { disk_only },
        (Paused { has_memory: true }, Reach) if lifecycle.auto_resume => {
            Step::Wake { disk_only: false }
        }
        (Paused { .. }, Reach | UseVm | MoveDeadline) => Step::RefuseAsPaused,
        (Paused { .. }, Pause { .. } | Sleep | UseState | Exited(_)) => Step::Stay,
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn verbs() -> impl Strategy<Value = Vec<Verb>> {
        let verb = prop_oneof![
            6 => any::<bool>().prop_map(|disk_only| Verb::Pause { disk_only }),
            6 => any::<bool>().prop_map(|disk_only| Verb::Resume { disk_only }),
            9 => prop::sample::select(vec![Verb::Reach, Verb::UseVm, Verb::UseState]),
            6 => prop::sample::select(vec![Verb::Sleep, Verb::MoveDeadline]),
            2 => prop::sample::select(vec![Verb::Delete, Verb::Expire, Verb::Exited(EndCause::Lost)]),
        ];
        prop::collection::vec(verb, 1..40)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_order_of_requests_keeps_the_promises(
            verbs in verbs(),
            (pause_on_timeout, pause_disk_only, auto_resume) in any::<(bool, bool, bool)>(),
        ) {
            let lifecycle = Lifecycle { pause_on_timeout, pause_disk_only, auto_resume, ..Lifecycle::default() };
            let (mut phase, mut vms) = (Phase::Running, 1);
            for verb in verbs {
                let (before, step) = (phase, decide(phase, verb, lifecycle));
                (phase, vms) = match step {
                    Step::Wake { .. } => (Phase::Running, vms + 1),
                    Step::Suspend { disk_only } => (Phase::Paused { has_memory: !disk_only }, vms - 1),
                    Step::Sleep => (Phase::Asleep, vms - 1),
                    Step::Rest => (Phase::Paused { has_memory: true }, vms),
                    Step::End(cause) => (Phase::Ended(cause), 0),
                    _ => (phase, vms),
                };
                let refused = matches!(step, Step::RefuseAsPaused | Step::RefuseAsEnded(_));
                let deleted = Phase::Ended(EndCause::Deleted);

                prop_assert_eq!(vms, i32::from(phase == Phase::Running), "it runs once or not at all");
                if matches!(before, Phase::Ended(_)) {
                    prop_assert!(phase == before || phase == deleted, "nothing comes back");
                }
                match verb {
                    Verb::Delete => prop_assert_eq!(phase, deleted),
                    Verb::Reach | Verb::UseVm | Verb::Resume { .. } => {
                        prop_assert_eq!(refused, phase != Phase::Running);
                    }
                    Verb::Pause { .. } | Verb::Sleep | Verb::Expire | Verb::Exited(_) => {
                        prop_assert_ne!(phase, Phase::Running);
                    }
                    Verb::UseState | Verb::MoveDeadline => prop_assert_eq!(phase, before),
                }
                prop_assert!(before != Phase::Asleep || !refused, "sleep does not show");
                if verb == Verb::Reach && before == (Phase::Paused { has_memory: false }) {
                    prop_assert!(refused, "only an explicit resume boots a sandbox");
                }
            }
        }
    }
}

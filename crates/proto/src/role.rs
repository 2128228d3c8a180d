//! The parts of a cluster, as they know each other.

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Role {
    Gateway,
    Scheduler,
    Node,
    Snapshotd,
}

impl Role {
    pub const ALL: [Self; 4] = [Self::Gateway, Self::Scheduler, Self::Node, Self::Snapshotd];

    pub fn name(self) -> &'static str {
        match self {
            Self::Gateway => "gateway",
            Self::Scheduler => "scheduler",
            Self::Node => "node",
            Self::Snapshotd => "snapshotd",
        }
    }
}

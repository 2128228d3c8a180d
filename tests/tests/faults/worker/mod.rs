//! A client with a few sandboxes and snapshots of its own, which does random things to them.

mod calls;
mod sandboxes;
mod starts;

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use coppice_client::{Client, Sandbox};
use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

use self::calls::Call;
use crate::{
    contents::{Contents, FILES, Version},
    model::{Lineage, Model, Verdict},
    world::World,
};

const MOST_SANDBOXES: usize = 3;
const MOST_SNAPSHOTS: usize = 2;

#[derive(Clone, Copy)]
enum Operation {
    Write,
    Exec,
    Create,
    Fork,
    Checkpoint,
    Snapshot,
    Pause,
    Resume,
    RollBack,
    Delete,
    /// Tries to bring back something that was deleted.
    Haunt,
}

use Operation::*;

/// Beside writes and commands, whose weights the run chooses.
const WHILE_RUNNING: [(Operation, u64); 9] = [
    (Create, 2),
    (Fork, 2),
    (Checkpoint, 2),
    (Snapshot, 1),
    (Pause, 3),
    (Resume, 1),
    (RollBack, 2),
    (Delete, 2),
    (Haunt, 2),
];
const WHILE_PAUSED: [(Operation, u64); 7] =
    [(Resume, 10), (Exec, 4), (Fork, 1), (Snapshot, 1), (Pause, 1), (RollBack, 2), (Delete, 1)];

pub struct Worker {
    pub name: String,
    world: Arc<World>,
    client: Client,
    random: SmallRng,
    while_running: Vec<(Operation, u64)>,
    last_version: Version,
    sandboxes: Vec<Held>,
    snapshots: Vec<Kept>,
    deleted_sandboxes: Vec<Held>,
    deleted_snapshots: Vec<String>,
}

struct Held {
    sandbox: Sandbox,
    model: Model,
    lineage: Lineage,
    /// Only steers the choice of operations.
    seems_paused: bool,
    /// It is lost or damaged, so all that is left is to delete it.
    spent: bool,
}

#[derive(Clone)]
struct Kept {
    id: String,
    contents: BTreeSet<Contents>,
    lineage: Lineage,
    /// When it was asked for, if only its node has it.
    local_since: Option<Instant>,
}

impl Worker {
    /// The fewer operations there are `per_fault`, the fewer of them are writes and commands.
    pub fn new(number: u64, seed: u64, per_fault: u64, world: Arc<World>, client: &Client) -> Self {
        let weight = per_fault.clamp(10, 50);
        Self {
            name: format!("worker-{number}"),
            world,
            client: client.with_patience(Duration::ZERO),
            random: SmallRng::seed_from_u64(seed << 16 | number),
            while_running: [&[(Write, weight), (Exec, weight)], &WHILE_RUNNING[..]].concat(),
            // All have as many digits, and no two workers share one.
            last_version: (100 + number) * 10_000_000,
            sandboxes: Vec::new(),
            snapshots: Vec::new(),
            deleted_sandboxes: Vec::new(),
            deleted_snapshots: Vec::new(),
        }
    }

    pub async fn work(&mut self) -> Verdict {
        while !self.world.enough.load(Relaxed) {
            self.step().await?;
            self.world.operations.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    /// Reads all that every snapshot and sandbox holds, and leaves the sandboxes running.
    pub async fn audit(&mut self) -> Verdict {
        for snapshot in self.snapshots.clone() {
            self.create(Some(snapshot)).await?;
        }
        for mut held in std::mem::take(&mut self.sandboxes) {
            self.resume(&mut held).await?;
            self.put_back(held).await?;
        }
        Ok(())
    }

    pub async fn delete_everything(&mut self) -> Verdict {
        while let Some(held) = self.sandboxes.pop() {
            self.delete(held).await?;
        }
        while let Some(snapshot) = self.snapshots.pop() {
            self.delete_snapshot(snapshot).await?;
        }
        Ok(())
    }

    pub fn holdings(&self) -> impl Iterator<Item = String> {
        let sandboxes = self.sandboxes.iter().map(|it| it.sandbox.id().into());
        sandboxes.chain(self.snapshots.iter().map(|it| it.id.clone()))
    }

    pub fn deleted(&self) -> impl Iterator<Item = String> {
        let sandboxes = self.deleted_sandboxes.iter().map(|it| it.sandbox.id().into());
        sandboxes.chain(self.deleted_snapshots.iter().cloned())
    }

    async fn step(&mut self) -> Verdict {
        if self.snapshots.len() > MOST_SNAPSHOTS {
            let snapshot = self.snapshots.remove(self.random.random_range(0..MOST_SNAPSHOTS));
            return self.delete_snapshot(snapshot).await;
        }
        if self.sandboxes.is_empty() {
            return self.create(None).await;
        }
        let is_full = self.sandboxes.len() >= MOST_SANDBOXES;
        let mut held = self.sandboxes.remove(self.random.random_range(0..self.sandboxes.len()));
        let mix = if held.seems_paused { &WHILE_PAUSED[..] } else { &self.while_running };
        let operation = mix.choose_weighted(&mut self.random, |it| it.1).expect("a mix").0;
        let snapshot = self.snapshots.choose(&mut self.random).cloned();
        let slot = self.random.random_range(FILES);
        match (operation, snapshot) {
            (Create | Fork, _) if is_full => return self.delete(held).await,
            (Delete, _) => return self.delete(held).await,
            (Write, _) => self.write(&mut held, slot).await,
            (Exec, _) => self.exec(&mut held, slot..slot + 1, false).await,
            (Create, snapshot) => {
                let source = snapshot.filter(|_| self.random.random_bool(0.6));
                self.create(source).await
            }
            (Fork, _) => self.fork(&mut held).await,
            (Checkpoint, _) | (RollBack, None) => self.snapshot(&mut held, true).await,
            (Snapshot, _) => self.snapshot(&mut held, false).await,
            (Pause, _) => self.pause(&mut held).await,
            (Resume, _) => self.resume(&mut held).await,
            (RollBack, Some(snapshot)) => self.roll_back(&mut held, snapshot).await,
            (Haunt, _) => self.haunt().await,
        }?;
        self.put_back(held).await
    }

    async fn put_back(&mut self, held: Held) -> Verdict {
        if held.spent {
            return self.delete(held).await;
        }
        self.sandboxes.push(held);
        Ok(())
    }

    fn next_version(&mut self) -> Version {
        self.last_version += 1;
        self.last_version
    }

    fn call<'a>(&'a self, name: &'a str, subject: &str, lineage: &'a Lineage) -> Call<'a> {
        if !matches!(name, "write" | "exec" | "get") {
            self.world.transitions.fetch_add(1, Relaxed);
        }
        let (world, worker) = (&*self.world, &self.name);
        Call { world, worker, name, subject: subject.into(), lineage, insists: true }
    }

    /// Half of the calls that need not be seen through are not, while there are faults.
    fn insists(&mut self) -> bool {
        self.random.random_bool(0.5) || self.world.enough.load(Relaxed)
    }
}

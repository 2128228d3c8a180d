//! A seeded random workload against a real cluster under faults, checked against a model.
//! `docs/testing.md` describes the method and the variables.

mod contents;
mod model;
mod nemesis;
mod survey;
mod worker;
mod world;

use std::{
    fs,
    io::{Write, stderr},
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use coppice_test_servers::chosen_path;
use coppice_tests::{Cluster, PATIENCE, Party, paths::chosen_number};
use futures::future::try_join_all;
use tokio::runtime::Runtime;

use crate::{
    model::{Verdict, Violation},
    nemesis::Nemesis,
    worker::Worker,
    world::{NEMESIS, World},
};

const WORKERS: u64 = 4;
const REPORT_EVERY: Duration = Duration::from_secs(15);

/// With the name of whoever saw it.
type Finding<T = ()> = Result<T, (String, Violation)>;

struct Run {
    operations: u64,
    faults: u64,
    world: Arc<World>,
    nemesis: Nemesis,
    runtime: &'static Runtime,
}

#[test]
fn the_promises_hold_under_random_faults() {
    let seed = chosen_number("TEST_SEED", 1);
    let (operations, faults) =
        (chosen_number("TEST_OPERATIONS", 150), chosen_number("TEST_FAULTS", 24));
    nemesis::private_mounts();
    let (cluster, world) = (Cluster::with_pools().unwatched(), Arc::new(World::new()));
    let nemesis = Nemesis::new(cluster, world.clone(), seed, faults);
    // After a failure the workers may still be in their calls.
    let runtime = Box::leak(Box::new(Runtime::new().expect("starting a runtime")));
    let mut run = Run { operations, faults, world, nemesis, runtime };

    let outcome = run.work(seed).and_then(|workers| run.finish(workers));
    run.report("in all");
    let _ = write!(stderr(), "{}", run.world.counts());
    if let Err((who, Violation { broken, detail })) = outcome {
        panic!(
            "{}\n{broken:?}: {detail}\n\nTEST_SEED={seed} TEST_OPERATIONS={operations} \
             TEST_FAULTS={faults}\nThe whole history and the logs are in {}",
            run.world.history_of(&who),
            run.keep_logs(seed),
        );
    }
}

impl Run {
    /// Goes on until both the operations and the faults are used up.
    fn work(&mut self, seed: u64) -> Finding<Vec<Worker>> {
        let (runtime, world) = (self.runtime, self.world.clone());
        let (mut workers, per_fault) = (Vec::new(), self.operations / self.faults.max(1));
        for number in 0..WORKERS {
            // A connection each, so that both gateways have callers.
            let client = runtime.block_on(self.nemesis.cluster.client());
            workers.push(Worker::new(number, seed, per_fault, world.clone(), &client));
        }
        let working = thread::spawn(move || {
            runtime.block_on(each(&mut workers, Worker::work)).map(|()| workers)
        });
        let mut reported = Instant::now();
        while !working.is_finished() {
            let (done, dealt) = (world.operations.load(Relaxed), self.dealt());
            let is_due = done * (self.faults + 1) >= (dealt + 1) * self.operations;
            self.nemesis.act(is_due).map_err(by_nemesis)?;
            world.enough.store(done >= self.operations && self.nemesis.is_finished(), Relaxed);
            if reported.elapsed() > REPORT_EVERY {
                self.report("so far");
                reported = Instant::now();
            }
            sleep(Duration::from_millis(20));
        }
        working.join().expect("a worker panicked")
    }

    fn finish(&self, mut workers: Vec<Worker>) -> Finding {
        let (runtime, cluster) = (self.runtime, &self.nemesis.cluster);
        self.report("before the audit");
        survey::census(cluster, &workers).nothing_is_lost().map_err(by_nemesis)?;
        runtime.block_on(each(&mut workers, Worker::audit))?;

        // Its warm guests go with it, so every VM that is left must be a sandbox.
        let delete_base = async { cluster.client().await.delete_snapshot("base").await };
        runtime.block_on(delete_base).expect("deleting base");
        self.until_nothing_is_left_over(&workers)?;

        runtime.block_on(each(&mut workers, Worker::delete_everything))?;
        for id in survey::Records::read(cluster).fork_points() {
            self.world.count("fork points of broken calls, removed ahead of their expiry");
            cluster.etcdctl(&["del", &format!("coppice/records/snapshots/{id}")]);
        }
        self.until_nothing_is_left_over(&workers)
    }

    fn until_nothing_is_left_over(&self, workers: &[Worker]) -> Finding {
        let began = Instant::now();
        loop {
            match survey::census(&self.nemesis.cluster, workers).nothing_is_left_over() {
                Err(_) if began.elapsed() < PATIENCE => sleep(Duration::from_millis(500)),
                verdict => return verdict.map_err(by_nemesis),
            }
        }
    }

    fn dealt(&self) -> u64 {
        self.faults - self.nemesis.undealt()
    }

    /// Not `eprintln`, which libtest would hold back.
    fn report(&self, when: &str) {
        let (done, dealt) = (self.world.operations.load(Relaxed), self.dealt());
        let seconds = self.world.began.elapsed().as_secs();
        let _ = writeln!(stderr(), "{seconds:>4} s: {done} operations and {dealt} faults {when}");
    }

    fn keep_logs(&self, seed: u64) -> String {
        let directory = chosen_path("COPPICE_WORK_DIR", "target").join(format!("faults/{seed}"));
        fs::create_dir_all(&directory).expect("making a directory for the logs");
        fs::write(directory.join("history"), self.world.history()).expect("writing the history");
        for party in Party::ALL {
            let log = self.nemesis.cluster.daemon(party).log_path();
            fs::copy(log, directory.join(party.to_string())).expect("copying a log");
        }
        directory.display().to_string()
    }
}

async fn each(workers: &mut [Worker], task: impl AsyncFn(&mut Worker) -> Verdict) -> Finding {
    let task =
        async |worker: &mut Worker| task(worker).await.map_err(|it| (worker.name.clone(), it));
    try_join_all(workers.iter_mut().map(&task)).await.map(drop)
}

fn by_nemesis(violation: Violation) -> (String, Violation) {
    (NEMESIS.into(), violation)
}

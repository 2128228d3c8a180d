//! What an exit tells besides the code, and capped output.

use std::time::{Duration, Instant};

use coppice_client::{Command, Reason, v1::Outcome};
use coppice_tests::{assert_fails, sandbox};

use super::read_until;

const MIB: u64 = 1 << 20;

#[tokio::test]
async fn an_exit_has_its_own_peak_memory_and_the_size_of_its_capped_output() {
    let sandbox = sandbox().await;
    let flood = "echo first; dd if=/dev/zero bs=40M count=1 status=none; echo last; echo oh >&2";
    let output = sandbox.exec(Command::script(flood).cap(6, 5).id("flood")).await.unwrap();
    assert_eq!((&*output.stdout_text(), &*output.stderr_text()), ("first\nlast\n", "oh\n"));
    let exit = output.exit;
    assert_eq!(
        (output.skipped, exit.stdout_bytes, exit.stderr_bytes),
        (40 * MIB, 40 * MIB + 11, 3)
    );
    assert!((40 * MIB..80 * MIB).contains(&exit.peak_memory_bytes), "{exit:?}");
    let again = sandbox.attach("flood").output().await.unwrap();
    assert_eq!((again.stdout, again.skipped), (output.stdout, output.skipped));
    for _ in 0..3 {
        let peak = sandbox.exec(":").await.unwrap().exit.peak_memory_bytes;
        assert!((1..10 * MIB).contains(&peak), "{peak}");
    }

    let too_large = sandbox.exec(Command::script(":").cap(0, (4 << 20) + 1)).await;
    assert_fails(too_large, Reason::InvalidArgument);
}

#[tokio::test]
async fn time_spent_paused_counts_toward_neither_timeout_nor_run_time() {
    const LIMIT: Duration = Duration::from_secs(6);
    let (sandbox, began) = (sandbox().await, Instant::now());
    let mut sleeper =
        sandbox.spawn(Command::script("echo up; sleep 600").timeout(LIMIT)).await.unwrap();
    read_until(&mut sleeper, "up").await;
    sandbox.pause().await.unwrap();
    tokio::time::sleep(LIMIT).await;
    sandbox.resume().await.unwrap();
    let output = sandbox.attach(sleeper.id()).output().await.unwrap();
    assert_eq!(output.exit.outcome(), Outcome::TimedOut);
    let (ran, passed) = (output.run_time(), began.elapsed());
    assert!(ran >= LIMIT && passed >= ran + LIMIT, "it ran for {ran:?} of {passed:?}");
}

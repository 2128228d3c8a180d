//! Guests that do their worst beside a neighbour. All that they start ends by itself.

use std::time::{Duration, Instant};

use coppice_client::{Command, Event, Reason, Sandbox, v1::Outcome};
use coppice_tests::{PATIENCE, SandboxExt, Server, assert_fails};
use futures::future::join_all;
use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
use tokio::time::{sleep, timeout};

use crate::world::{servers::GREETER, *};

/// Caches and the buffers of a pause, but nothing that grows with what a guest sends.
const GROWTH: u64 = 128 << 20;
const FLOOD: Duration = Duration::from_secs(300);

/// A server, and a sandbox on it that minds its own business.
struct Street {
    neighbour: Sandbox,
    server: Server,
    memory: u64,
    _world: World,
}

impl Street {
    async fn new(flags: &[&str]) -> Self {
        let _world = World::enter();
        let server = _world.coppiced_with(flags);
        let neighbour = server.client().await.create("base").await.unwrap();
        Self { neighbour, memory: server.footprint().service_memory(), server, _world }
    }

    async fn newcomer(&self) -> Sandbox {
        self.neighbour.client().create("base").await.unwrap()
    }

    async fn is_unharmed(&self) {
        let work = format!("head -1 </dev/tcp/a.test/{GREETER} >note; sync note; cat note");
        assert_eq!(self.neighbour.sh(Command::script(work).timeout(PATIENCE)).await, A.to_string());
        let grown = self.server.footprint().service_memory().saturating_sub(self.memory);
        assert!(grown < GROWTH, "the service grew by {} MiB", grown >> 20);
    }
}

fn python(program: &str, arguments: &[&str]) -> Command {
    Command::argv([&["python3", "-ISc", program], arguments].concat()).user("root").timeout(FLOOD)
}

#[tokio::test]
async fn a_fork_bomb_a_memory_hog_and_a_full_disk_hurt_only_their_own_sandbox() {
    let street = Street::new(&["--disk-bandwidth=16MiB"]).await;
    let guest = street.newcomer().await;

    let began = Instant::now();
    guest.sh("dd if=/dev/zero of=big bs=1M count=40 oflag=direct").await;
    assert!(began.elapsed() > Duration::from_millis(1400), "{:?}", began.elapsed());

    let bomb = Command::script("bomb() { bomb | bomb & }; bomb; exec sleep 300");
    let bomb = bomb.user("root").cap(0, 0).timeout(Duration::from_secs(4));
    let (bombed, ()) = tokio::join!(guest.exec(bomb), street.is_unharmed());
    let outcome = bombed.unwrap().exit.outcome();
    assert!([Outcome::TimedOut, Outcome::OutOfMemory].contains(&outcome), "{outcome:?}");

    let fill = "for size in 1G 64M 4M 256K 4K; do
        while fallocate -l $size /fill$((n++)); do :; done; done; true";
    guest.sh(Command::script(fill).user("root")).await;
    assert_fails(guest.write_file("more", vec![1; 1 << 20]).await, Reason::GuestFull);
    street.is_unharmed().await;
    guest.pause().await.unwrap();
    guest.resume().await.unwrap();

    let hog = Command::argv(["tail", "/dev/zero"]).user("root").timeout(FLOOD);
    let (hogged, ()) = tokio::join!(guest.exec(hog), street.is_unharmed());
    assert_eq!(hogged.unwrap().exit.outcome(), Outcome::OutOfMemory);
    guest.delete().await.unwrap();
    street.is_unharmed().await;
}

#[tokio::test]
async fn floods_of_output_console_lines_and_connections_stop_no_neighbour_and_no_pause() {
    let (_, most) = getrlimit(RLIMIT_NOFILE).unwrap();
    setrlimit(RLIMIT_NOFILE, most, most).unwrap();
    let street = Street::new(&[]).await;
    let guest = street.newcomer().await;

    let greeter = [A.to_string(), GREETER.to_string()];
    let flood = python(include_str!("hostile/connections.py"), &[&greeter[0], &greeter[1]]);
    let mut connections = guest.spawn(flood).await.unwrap();
    let Event::Stdout(held) = connections.next().await.unwrap() else { panic!("it failed") };
    assert_eq!(held.data, "512\n");

    let mut unread = Vec::new();
    for flood in ["yes", "yes >&2", "yes console-flood >/dev/console"] {
        unread.push(guest.spawn(Command::script(flood).user("root").timeout(FLOOD)).await.unwrap());
    }
    sleep(Duration::from_secs(2)).await;
    street.is_unharmed().await;
    let commands = guest.commands().await.unwrap();
    assert!(commands.len() == 4 && commands.iter().all(|it| it.exit.is_none()), "{commands:?}");

    guest.pause().await.unwrap();
    guest.resume().await.unwrap();
    guest.delete().await.unwrap();
    street.is_unharmed().await;
    assert!(!street.server.log().contains("console-flood"));
}

#[tokio::test]
async fn a_guest_that_kills_envd_or_lies_in_its_place_can_still_be_paused_and_deleted() {
    let street = Street::new(&[]).await;

    // No signal kills process 1, so this fills its code with an instruction that does.
    let kill = "import os, time
line = next(line for line in open('/proc/1/maps') if 'r-xp' in line)
start, end = (int(address, 16) for address in line.split()[0].split('-'))
os.pwrite(os.open('/proc/1/mem', os.O_WRONLY), b'\\xf4' * (end - start), start)
print('wake up', flush=True)
time.sleep(300)";
    let killer = street.newcomer().await;
    assert_eq!(killer.exec(python(kill, &[])).await.unwrap().exit.outcome(), Outcome::GuestStopped);
    killer.delete().await.unwrap();

    let liar = street.newcomer().await;
    let garbage = liar.exec(python(include_str!("hostile/impostor.py"), &[])).await;
    assert_fails(garbage, Reason::GuestUnresponsive);
    for answer in ["forged", "enormous", "undecodable", "deaf"] {
        assert_fails(liar.stat(answer).await, Reason::GuestUnresponsive);
    }

    // Each of these would wait two minutes for a connection.
    let ignored = join_all((0..3).map(|_| liar.stat("anything")));
    let (ignored, paused) = tokio::join!(ignored, async {
        street.is_unharmed().await;
        timeout(PATIENCE, liar.pause()).await
    });
    paused.expect("the pause waited for the guest").unwrap();
    ignored.into_iter().for_each(|call| drop(assert_fails(call, Reason::SandboxPaused)));
    liar.delete().await.unwrap();
    street.is_unharmed().await;
}

//! etcds that are set up otherwise than the other tests' single member.

use std::process::Command;

use coppice_proto::Reason;
use coppice_records::{Guard, Records, View};
use coppice_records_etcd::{Config, connect};
use coppice_test_servers::{Daemon, LOOPBACK, free_address, root};
use futures::future::join_all;

use crate::{
    eventually,
    suite::{key, put, read, within},
};

struct Members(Vec<(Daemon, Command)>);

impl Members {
    async fn start(count: usize, flags: &[&str]) -> (Self, Records) {
        let urls =
            || Vec::from_iter((0..count).map(|_| format!("http://{}", free_address(LOOPBACK))));
        let (endpoints, peers) = (urls(), urls());
        let all: Vec<_> =
            peers.iter().enumerate().map(|(name, url)| format!("{name}={url}")).collect();
        let member = |index: usize| {
            let mut command = Command::new(root().join("target/servers/bin/etcd"));
            let (url, peer) = (&*endpoints[index], &*peers[index]);
            command.args(flags).args(["--data-dir=data", "--logger=zap"]);
            command.args(["--heartbeat-interval=50", "--election-timeout=500"]);
            command.args(["--name", &index.to_string(), "--initial-cluster", &all.join(",")]);
            command.args(["--listen-client-urls", url, "--advertise-client-urls", url]);
            command.args(["--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer]);
            let mut daemon = Daemon::new("etcd");
            spawn(&mut daemon, &command);
            (daemon, command)
        };
        let mut members = Self((0..count).map(member).collect());
        (0..count).for_each(|index| members.wait_for(index));
        let records = connect(&Config { endpoints, ..Config::default() }).await.unwrap();
        (members, records)
    }

    fn wait_for(&mut self, index: usize) {
        self.0[index].0.wait_until(|etcd| etcd.log().contains("\"serving client traffic"));
    }
}

/// A daemon adds to the command that it is given, so each start gets a copy.
fn spawn(daemon: &mut Daemon, command: &Command) {
    daemon.spawn(Command::new(command.get_program()).env_clear().args(command.get_args()));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn each_commit_counts_once_or_fails_while_members_freeze_and_die_in_turn() {
    let (mut members, records) = Members::start(3, &[]).await;
    let mirror = records.mirror(&key("")).await.unwrap();
    let (stop, stopped) = tokio::sync::watch::channel(false);
    let counters = Vec::from_iter((0..4).map(|name: u32| {
        let (records, stopped) = (records.clone(), stopped.clone());
        tokio::spawn(async move {
            let (name, mut counted) = (&name.to_string(), 0);
            let count = |view: View| async move {
                let read = view.get(&key(name)).await?;
                let so_far = read.as_ref().map_or(0, |it| it.value.snapshot_id.parse().unwrap());
                let next = put(name, &format!("{}", so_far + 1));
                Ok((next.when(Guard::unchanged(&key(name), read.as_ref())), so_far))
            };
            while !*stopped.borrow() {
                if let Ok(so_far) = records.change(count).await {
                    assert_eq!(so_far, counted);
                    counted += 1;
                }
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            }
            format!("{counted}")
        })
    }));
    let all_go_on = async || {
        let revision = |name: &str| mirror.get(&key(name)).map_or(0, |it| it.revision);
        let now = ["0", "1", "2", "3"].map(revision).into_iter().max().unwrap();
        eventually(async || ["0", "1", "2", "3"].iter().all(|it| revision(it) > now + 20)).await;
    };
    for index in 0..3 {
        members.0[index].0.freeze();
        all_go_on().await;
        members.0[index].0.thaw();
        all_go_on().await;
        members.0[index].0.kill();
        all_go_on().await;
        let (daemon, command) = &mut members.0[index];
        spawn(daemon, command);
        members.wait_for(index);
    }
    stop.send_replace(true);
    let counted: Vec<_> = within(join_all(counters)).await.into_iter().flatten().collect();
    eventually(async || mirror.caught_up().await.is_ok()).await;
    assert_eq!(
        Vec::from_iter(mirror.values().iter().map(|it| it.value.snapshot_id.clone())),
        counted
    );
}

#[tokio::test]
async fn a_full_etcd_fails_only_the_commits_that_it_did_not_apply() {
    let (_members, records) = Members::start(1, &["--quota-backend-bytes=1000000"]).await;
    let text = "x".repeat(100_000);
    for round in 0.. {
        let names = [0, 1, 2, 3].map(|writer| format!("{round}-{writer}"));
        let outcomes =
            within(join_all(names.iter().map(|it| records.commit(put(it, &text))))).await;
        for (name, outcome) in names.iter().zip(&outcomes) {
            assert_eq!(read(&records, name).await.is_some(), outcome.is_ok());
        }
        if let Some(full) = outcomes.into_iter().find_map(Result::err) {
            assert_eq!(Reason::of(&full), Some(Reason::Unavailable));
            assert!(full.message().contains("space"), "{full}");
            return;
        }
    }
}

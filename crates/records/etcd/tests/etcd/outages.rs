use std::time::Duration;

use coppice_peers::{Candidate, join};
use coppice_proto::{Reason, Role, internal::Registration};
use coppice_records::{Guard, Records, Transaction, keys};
use coppice_records_etcd::{Config, connect};
use coppice_test_servers::Etcd;
use futures::FutureExt;
use tokio::time::{sleep, timeout};

use crate::{
    config, eventually, open, open_secure,
    relay::{BAIT, Mode, Relay},
    suite::{key, put, read, told, value, within},
};

fn named(id: &str) -> Registration {
    Registration { id: id.into(), address: String::new() }
}

async fn is_up(records: &Records) -> bool {
    records.get(&key("")).await.is_ok()
}

#[tokio::test]
async fn calls_fail_while_etcd_is_down_and_mirrors_carry_on_after_it() {
    // A restart also forgets the tokens that it gave for passwords.
    let (mut etcd, records) = open_secure().await;
    records.commit(put("a", "1")).await.unwrap();
    let mirror = records.mirror(&key("")).await.unwrap();
    let mut changes = mirror.changes();
    changes.next().await;

    etcd.kill();
    assert_eq!(Reason::of(&records.get(&key("a")).await.unwrap_err()), Some(Reason::Unavailable));
    let refused = within(records.commit(put("a", "lost"))).await.unwrap_err();
    assert_eq!(Reason::of(&refused), Some(Reason::Unavailable));
    assert!(mirror.caught_up().await.is_err());
    assert_eq!(mirror.values().len(), 1);

    etcd.start_again();
    eventually(async || is_up(&records).await).await;
    records.commit(put("a", "2")).await.unwrap();
    assert_eq!(within(told(&mut changes)).await, "a: 1 -> 2");
}

#[tokio::test]
async fn a_commit_whose_answer_is_lost_waits_to_learn_that_it_applied() {
    let (etcd, direct) = open().await;
    let relay = Relay::to(&etcd).await;
    let records = connect(&config(relay.url.clone())).await.unwrap();
    relay.set(Mode::LoseAnswer);
    let claim = put("a", BAIT).when(Guard::at(&key("a"), None));
    let mut commit = tokio::spawn(async move { records.commit(claim).await });
    within(relay.is_cut()).await;
    eventually(async || read(&direct, "a").await.is_some()).await;
    let applied = direct.get(&key("a")).await.unwrap().unwrap().revision;
    direct.commit(put("a", "later")).await.unwrap();
    assert!(timeout(Duration::from_millis(500), &mut commit).await.is_err());

    relay.set(Mode::Open);
    assert_eq!(within(commit).await.unwrap().unwrap(), Some(applied));
    assert_eq!(read(&direct, "a").await.unwrap(), "later");
}

#[tokio::test]
async fn a_request_that_arrives_after_its_commit_has_returned_does_nothing() {
    let (etcd, direct) = open().await;
    let relay = Relay::to(&etcd).await;
    let records = connect(&config(relay.url.clone())).await.unwrap();
    relay.set(Mode::DelayRequest);
    let mend =
        relay.is_cut().then(|()| sleep(Duration::from_millis(50))).map(|()| relay.set(Mode::Open));
    let (committed, ()) =
        within(async { tokio::join!(records.commit(put("a", BAIT)), mend) }).await;
    assert_eq!(committed.unwrap(), direct.get(&key("a")).await.unwrap().map(|it| it.revision));

    direct.commit(put("a", "later")).await.unwrap();
    within(relay.deliver()).await;
    assert_eq!(read(&direct, "a").await.unwrap(), "later");
}

#[tokio::test]
async fn a_mirror_misses_nothing_that_was_compacted_while_it_was_cut_off() {
    let (etcd, direct) = open().await;
    let relay = Relay::to(&etcd).await;
    let records = connect(&config(relay.url.clone())).await.unwrap();
    direct.commit(put("a", "1").put(&key("b"), &value("1"))).await.unwrap();
    let mut changes = records.mirror(&key("")).await.unwrap().changes();
    changes.next().await;

    relay.set(Mode::Cut);
    eventually(async || !is_up(&records).await).await;
    let removed = direct.commit(Transaction::new().remove(&key("a"))).await.unwrap().unwrap();
    etcd.ctl(&["compact", "--physical", &removed.to_string()]);
    relay.set(Mode::Open);
    assert_eq!(within(told(&mut changes)).await, "a: 1 -> none");
    direct.commit(put("c", "1")).await.unwrap();
    assert_eq!(within(told(&mut changes)).await, "c: none -> 1");
}

#[tokio::test]
async fn another_endpoint_takes_over_and_no_call_fails() {
    let etcd = Etcd::start();
    let relays = [Relay::to(&etcd).await, Relay::to(&etcd).await];
    let endpoints = relays.iter().map(|relay| relay.url.clone()).collect();
    let records = connect(&Config { endpoints, ..Config::default() }).await.unwrap();
    let mirror = records.mirror(&key("")).await.unwrap();
    for round in 0..6 {
        relays[round % 2].set(Mode::Open);
        relays[1 - round % 2].set(Mode::Cut);
        let name = round.to_string();
        let claim = put(&name, "").when(Guard::at(&key(&name), None));
        assert!(within(records.commit(claim)).await.unwrap().is_some());
        mirror.caught_up().await.unwrap();
        assert_eq!(mirror.values().len(), round + 1);
    }
}

#[tokio::test]
async fn a_leader_that_is_cut_off_steps_down_before_another_takes_over() {
    let (etcd, direct) = open().await;
    let relay = Relay::to(&etcd).await;
    let records = connect(&config(relay.url.clone())).await.unwrap();
    let mut first = Candidate::new(&records, named("first")).await.unwrap();
    let term = within(first.win()).await;
    let mut second = Candidate::new(&direct, named("second")).await.unwrap();

    relay.set(Mode::Cut);
    within(second.win()).await;
    assert!(term.over().now_or_never().is_some());
    assert_eq!(direct.commit(put("a", "").when(term.guard())).await.unwrap(), None);
}

#[tokio::test]
async fn a_member_is_in_doubt_through_a_long_outage_and_then_registers_again() {
    let (mut etcd, records) = open().await;
    let member = join(&records, Role::Node, named("n")).await.unwrap();
    let (mut state, mirror) = (member.state(), records.mirror(&keys::nodes()).await.unwrap());
    let mut changes = mirror.changes();
    changes.next().await;

    etcd.kill();
    within(state.wait_for(Option::is_none)).await.unwrap();
    etcd.start_again();
    within(state.wait_for(|&session| session == Some(2))).await.unwrap();
    // Others never saw it missing.
    let change = within(changes.next()).await;
    assert!(matches!(change, coppice_records::Change::Record { old: Some(_), new: Some(_), .. }));
}

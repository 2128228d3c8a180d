//! The checker catches each kind of violation, and allows what the promises allow.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::{Broken::*, Effect::*, *};
use crate::contents;

fn after(effects: &[Effect]) -> Model {
    let mut model = Model::running(&[Contents::default()].into(), Instant::now());
    effects.iter().for_each(|effect| model.done(effect).unwrap());
    model
}

fn broken<T>(verdict: Verdict<T>) -> Option<Broken> {
    verdict.err().map(|violation| violation.broken)
}

fn ids<const N: usize>(ids: [&str; N]) -> BTreeSet<String> {
    ids.map(String::from).into()
}

#[test]
fn an_acknowledged_write_must_outlast_a_pause_and_end_with_a_rollback() {
    let history = [Set(0, 1), Set(0, 2), Pause, Resume];
    assert_eq!(broken(after(&history).saw(0, 2)), None);
    assert_eq!(broken(after(&history).saw(0, 1)), Some(Lost));
    let history = [Set(0, 1), Set(0, 2), RollBack(after(&[Set(0, 1)]).contents())];
    assert_eq!(broken(after(&history).saw(0, 1)), None);
    assert_eq!(broken(after(&history).saw(0, 2)), Some(Lost));
}

#[test]
fn a_call_in_doubt_may_take_effect_late_but_is_never_undone() {
    let mut model = after(&[Set(0, 1)]);
    model.doubt(Set(0, 2));
    model.doubt(Pause);
    model.saw(0, 1).unwrap();
    model.found_paused().unwrap();
    model.done(&Resume).unwrap();
    model.saw(0, 2).unwrap();
    assert_eq!(broken(model.saw(0, 1)), Some(Lost));
}

#[test]
fn answers_must_fit_the_phase() {
    assert_eq!(broken(after(&[]).found_paused()), Some(WrongAnswer));
    assert_eq!(broken(after(&[Pause]).saw(0, 0)), Some(WrongAnswer));
    assert_eq!(broken(after(&[Pause]).done(&Set(0, 1))), Some(WrongAnswer));
    assert_eq!(broken(after(&[Pause]).found_deleted()), Some(Lost));
}

#[test]
fn a_second_copy_shows_in_the_tally() {
    assert_eq!(broken(after(&[Set(TALLY, 1), Set(TALLY, 2)]).saw(TALLY, 1)), Some(RanTwice));
}

#[test]
fn nothing_deleted_or_lost_returns() {
    assert_eq!(broken(after(&[Delete]).found_deleted()), None);
    assert_eq!(broken(after(&[Delete]).done(&Resume)), Some(Returned));
    assert_eq!(broken(after(&[Delete]).found_lost(|_| true)), Some(Returned));
    let mut model = after(&[]);
    model.found_lost(|_| true).unwrap();
    assert_eq!(broken(model.saw(0, 0)), Some(WrongAnswer));
}

#[test]
fn only_a_running_sandbox_can_be_lost_and_only_with_an_excuse() {
    assert_eq!(broken(after(&[]).found_lost(|_| false)), Some(Lost));
    assert_eq!(broken(after(&[Pause]).found_lost(|_| true)), Some(Lost));

    let (mut model, later) = (after(&[Pause]), Instant::now() + Duration::from_secs(1));
    model.begin(later);
    model.done(&Resume).unwrap();
    assert_eq!(broken(model.found_lost(|since| since < later)), Some(Lost));
}

#[test]
fn a_blow_excuses_only_what_it_can_have_hit() {
    let (now, mut harm) = (Instant::now(), Harm::default());
    harm.killed_hypervisor("node-1", now);
    assert!(!harm.node_died_since(now));
    assert!(!harm.excuse("node-2-abc", now));
    assert!(!harm.excuse("node-1-abc", now + Duration::from_secs(1)));
    assert_eq!([(); 2].map(|()| harm.excuse("node-1-abc", now)), [true, false]);
    harm.killed_all_vms("node-1", now);
    assert_eq!([(); 2].map(|()| harm.excuse("node-1-abc", now)), [true, true]);
    harm.damage(ids(["parent"]));
    assert!(harm.is_damaged(&ids(["parent", "child"])) && !harm.is_damaged(&ids(["other"])));
}

#[test]
fn one_wrong_or_missing_byte_is_found() {
    let read = |file: &str| contents::read(1..2, &format!("{file}\n9\n"));
    let right = contents::bytes(7);
    assert_eq!(read(&right).unwrap(), [(1, 7), (TALLY, 9)]);
    let mut flipped = right.clone().into_bytes();
    flipped[5000] ^= 1;
    for wrong in [&String::from_utf8(flipped).unwrap(), &right[..4096], "\0\0\0"] {
        assert_eq!(broken(read(wrong)), Some(WrongBytes));
    }
}

#[test]
fn a_census_finds_what_is_missing_and_what_is_left_over() {
    let empty = Census::default;
    let check = |it: Census| broken(it.nothing_is_lost().and(it.nothing_is_left_over()));
    assert_eq!(check(empty()), None);
    for (census, expected) in [
        (Census { expected: ids(["a"]), ..empty() }, Lost),
        (Census { durable: ids(["a"]), ..empty() }, Lost),
        (Census { recorded: ids(["a"]), deleted: ids(["a"]), ..empty() }, Returned),
        (Census { running: 1, guests: 2, ..empty() }, RanTwice),
        (Census { recorded: ids(["a"]), ..empty() }, Leak),
        (Census { guests: 1, ..empty() }, Leak),
        (Census { stored: ids(["a"]), ..empty() }, Leak),
        (Census { cached: ids(["a"]), ..empty() }, Leak),
        (Census { scratch: vec!["a".into()], ..empty() }, Leak),
    ] {
        assert_eq!(check(census), Some(expected));
    }
}

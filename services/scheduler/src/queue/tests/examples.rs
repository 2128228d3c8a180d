use coppice_proto::v1::Priority::{High, Low};

use super::*;
use crate::queue::{
    GRANT_LIFE,
    fleet::{GRACE, SILENCE},
    waiting::MAX_REQUESTS_PER_TENANT,
};

#[test]
fn room_goes_to_the_tenant_that_has_least_whatever_the_priorities() {
    let mut bench = Bench::with([NodeStatus { usage: running("a", 4), ..node("n", 10) }]);
    bench.asks([ask("a", 100).at(High), ask("b", 100).at(Low), ask("c", 2)]);
    assert_eq!(bench.advance(), "1:n*2 2:n*6 3:n*2");
    assert_eq!(bench.queue.waiting().sandboxes_of("a"), 98);
}

#[test]
fn a_tenant_is_served_by_priority_and_then_in_order() {
    let mut bench = Bench::with([node("n", 0)]);
    let one = || ask("a", 1);
    bench.asks([one().at(Low), one(), one().memory(256), one(), one().at(High)]);
    for (room, ticket) in (1..).zip([5, 2, 3, 4, 1]) {
        bench.report(node("n", room));
        assert_eq!(bench.advance(), format!("{ticket}:n*1"));
    }
}

#[test]
fn a_request_pinned_to_a_full_node_holds_nobody_up() {
    let mut bench = Bench::with([node("full", 0), node("free", 5)]);
    bench.limit("a", 10, 0);
    bench.asks([ask("a", 1).pinned("full").at(High), ask("a", 2)]);
    assert_eq!(bench.advance(), "2:free*2");
    bench.queue.set_drained("full", true);
    bench.report(node("full", 1));
    assert_eq!(bench.advance(), "1:full*1");
}

#[test]
fn only_high_priority_gets_what_a_node_or_a_quota_holds_back() {
    let mut bench = Bench::with([NodeStatus { reserve: 1, ..node("n", 3) }]);
    bench.asks([ask("a", 9)]);
    assert_eq!(bench.advance(), "1:n*3");
    bench.asks([ask("a", 9).at(High)]);
    assert_eq!(bench.advance(), "2:n*1");

    for (quota, normal, high) in [(1, "1:n*1", ""), (2, "1:n*1", "2:n*1"), (17, "1:n*15", "2:n*2")]
    {
        for (sandboxes, memory_mib) in [(quota, 0), (0, u64::from(quota) * 128 + 100)] {
            let mut bench = Bench::with([node("n", 100)]);
            bench.limit("a", sandboxes, memory_mib);
            bench.asks([ask("a", 99)]);
            assert_eq!(bench.advance(), normal);
            bench.asks([ask("a", 99).at(High)]);
            assert_eq!(bench.advance(), high);
        }
    }
}

#[test]
fn small_requests_do_not_starve_a_large_one_of_quota_unless_they_are_urgent() {
    let mut bench = Bench::with([NodeStatus { usage: running("a", 1), ..node("n", 9) }]);
    bench.limit("a", 0, 1024);
    bench.asks([ask("a", 1).memory(1024).at(High), ask("a", 1), ask("a", 1).at(High)]);
    assert_eq!(bench.advance(), "3:n*1");
    bench.now += GRANT_LIFE;
    bench.report(node("n", 9));
    assert_eq!(bench.advance(), "1:n*1");
}

#[test]
fn a_grant_holds_room_until_it_is_claimed_or_expires() {
    let mut bench = Bench::with([node("n", 1)]);
    bench.asks([ask("a", 3)]);
    let id = bench.queue.advance(bench.now).remove(0).1.unwrap().id;
    bench.report(node("n", 1));
    assert_eq!(bench.advance(), "");
    bench.report(NodeStatus { claimed_grants: vec![id.clone(), id], ..node("n", 1) });
    assert_eq!(bench.advance(), "1:n*1");

    assert_eq!(bench.queue.next_due(), Some(bench.now + GRANT_LIFE));
    bench.now += GRANT_LIFE;
    bench.report(node("n", 1));
    assert_eq!(bench.advance(), "1:n*1");
    assert_eq!(bench.queue.next_due(), None);
}

#[test]
fn a_wait_ends_with_what_could_be_granted() {
    let mut bench = Bench::with([node("n", 1)]);
    bench.asks([ask("a", 2).waiting(0), ask("a", 1).waiting(2), ask("a", 1).waiting(1 << 40)]);
    assert_eq!(bench.advance(), "1:n*1 1:NO_CAPACITY");
    bench.now = bench.queue.next_due().unwrap();
    assert_eq!(bench.advance(), "2:NO_CAPACITY");
    bench.now += Duration::from_secs(3598);
    assert_eq!(bench.advance(), "3:NO_CAPACITY");
}

#[test]
fn what_can_never_fit_fails_at_once_or_as_soon_as_that_is_so() {
    let mut bench =
        Bench::with([node("n", 0), NodeStatus { platform: platform("qemu"), ..node("q", 0) }]);
    bench.limit("a", 0, 1000);
    let loading = |hypervisor| ask("b", 1).place(|it| it.platform = platform(hypervisor));
    for (ask, reason) in [
        (ask("b", 1).memory(8192), Reason::ImpossibleSize),
        (ask("b", 1).memory(1), Reason::ImpossibleSize),
        (ask("a", 1).memory(1024), Reason::OverQuota),
        (loading("other"), Reason::NoCompatibleNode),
        (loading("qemu").pinned("n"), Reason::NoCompatibleNode),
        (ask("b", 1).pinned("gone"), Reason::NodeUnreachable),
        (ask("b", 0), Reason::InvalidArgument),
    ] {
        assert_eq!(bench.ask(ask), Err(reason));
    }
    bench.asks([loading("qemu"), ask("a", 1).memory(512), ask("b", 1)]);
    bench.queue.set_registered("q", false, bench.now);
    assert_eq!(bench.advance(), "1:NO_COMPATIBLE_NODE");
    bench.limit("a", 0, 500);
    assert_eq!(bench.advance(), "2:OVER_QUOTA");
}

#[test]
fn requests_wait_for_nodes_that_are_absent_drained_or_silent() {
    let mut bench = Bench::with([]);
    bench.asks([ask("a", 1)]);
    bench.report(node("n", 5));
    assert_eq!(bench.advance(), "");
    bench.register("n");
    bench.queue.set_drained("n", true);
    assert_eq!(bench.advance(), "");
    bench.queue.set_drained("n", false);
    bench.now += SILENCE;
    assert_eq!(bench.advance(), "");
    assert_eq!(bench.queue.fleet().describe(bench.now)[0].room, 0);
    bench.report(node("n", 5));
    assert_eq!(bench.advance(), "1:n*1");
}

#[test]
fn a_new_leader_refuses_nothing_and_trusts_no_usage_until_the_nodes_have_had_their_say() {
    let mut bench = Bench::with([node("n", 9)]);
    bench.register("late");
    bench.register("dead");
    bench.limit("a", 1, 0);
    bench.asks([ask("b", 1).memory(8192), ask("a", 1).waiting(0), ask("b", 1)]);
    assert_eq!(bench.advance(), "3:n*1");
    bench.report(NodeStatus { usage: running("a", 1), ..node("late", 9) });
    assert_eq!(bench.queue.next_due(), Some(bench.now + GRACE));
    bench.now += GRACE;
    assert_eq!(bench.advance(), "1:IMPOSSIBLE_SIZE 2:NO_CAPACITY");

    // What ran on a node stops counting when the node is gone.
    bench.queue.set_registered("late", false, bench.now);
    bench.now += SILENCE;
    bench.report(node("n", 9));
    bench.asks([ask("a", 1)]);
    assert_eq!(bench.advance(), "4:n*1");
}

#[test]
fn placement_weighs_layers_against_room() {
    let place = |ask: Ask| {
        let cached = NodeStatus { cached_snapshots: vec!["s".into()], ..node("cached", 11) };
        let mut small = node("small", 1);
        small.info.as_mut().unwrap().available_memory_mib = 512;
        let mut bench = Bench::with([cached, node("maker", 6), node("roomy", 20), small]);
        bench.asks([ask]);
        bench.advance()
    };
    let large = |count| ask("a", count).memory(1024);
    assert_eq!(place(large(11)), "1:cached*1 1:roomy*10");
    assert_eq!(place(large(1).place(|it| it.snapshot_id = "s".into())), "1:cached*1");
    assert_eq!(place(large(4).preferring("maker")), "1:maker*2 1:roomy*2");
    let fork = Ask(large(7).preferring("maker").0, Layers::NodeLocal);
    assert_eq!(place(fork), "1:maker*6 1:roomy*1");
    assert_eq!(place(ask("a", 1).memory(512)), "1:small*1");
}

#[test]
fn one_tenant_cannot_fill_the_queue_and_two_hundred_nodes_empty_it() {
    let nodes = |room| (0..200).map(move |index| node(&index.to_string(), room));
    let mut bench = Bench::with(nodes(0));
    bench.asks(vec![ask("a", 1); MAX_REQUESTS_PER_TENANT]);
    assert_eq!(bench.ask(ask("a", 1)), Err(Reason::NoCapacity));
    bench.asks([ask("b", 200)]);
    for status in nodes(51) {
        bench.report(status);
        assert!(!bench.advance().is_empty());
    }
    assert_eq!(bench.queue.waiting().sandboxes(), 0);
}

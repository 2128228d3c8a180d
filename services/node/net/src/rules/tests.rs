use std::net::{Ipv4Addr, SocketAddrV4};

use coppice_proto::v1;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};

use super::*;
use crate::kernel::Fate;

const ALL: &str = "0.0.0.0/0";
const HERE: Ipv4Addr = Ipv4Addr::new(11, 0, 0, 1);
const NAMES: &[&str] = &["a.test", "x.a.test", "y.x.a.test", "ba.test", "b.test"];
const ENTRIES: &[&str] =
    &[ALL, "11.0.0.0/30", "11.0.0.1", "11.0.0.5", "a.test", "*.a.test", "x.a.test", "b.test", "*"];
const OPENINGS: &[&str] = &["10.0.0.0/8", "10.0.0.1:80", "169.254.0.0/16", "192.168.0.0/24:81"];

fn parse(allow: &[&str], deny: &[&str]) -> Result<Policy, RuleError> {
    let owned = |list: &[&str]| list.iter().map(|&entry| entry.into()).collect();
    (&v1::Network { allow_out: owned(allow), deny_out: owned(deny), ..<_>::default() }).try_into()
}

fn policy(allow: &[&str], deny: &[&str]) -> Policy {
    parse(allow, deny).unwrap()
}

fn domain(text: &str) -> Domain {
    Domain::parse(text).unwrap()
}

fn perimeter(openings: &[&str]) -> Perimeter {
    Perimeter::new(openings.iter().map(|text| text.parse().unwrap()).collect())
}

fn at(text: &str) -> SocketAddrV4 {
    text.parse().unwrap()
}

#[test]
fn a_bad_entry_is_named() {
    for bad in
        ["", "10.0.0.256", "10.0.0.0/33", "a..test", "a.*.test", "https://a.test", "a.test:80"]
    {
        let message = parse(&["a.test"], &["::/0", bad]).unwrap_err().to_string();
        assert!(message.starts_with(&format!("deny_out entry {bad:?}")), "{message}");
    }
    assert!(parse(&[&"a".repeat(1 << 20)], &[]).unwrap_err().to_string().len() < 400);
    assert!(parse(&["a.test"; 256], &[]).is_ok());
    let message = parse(&["a.test"; 257], &[]).unwrap_err().to_string();
    assert_eq!(message, "allow_out has 257 entries, and the limit is 256");
}

#[test]
fn a_wildcard_covers_subdomains_at_any_depth_and_nothing_else() {
    let policy = policy(&["*.A.test."], &[ALL]);
    let resolved: Vec<_> = NAMES.iter().filter(|name| policy.resolves(&domain(name))).collect();
    assert_eq!(resolved, [&"x.a.test", &"y.x.a.test"]);
}

#[test]
fn a_label_with_a_dot_in_it_is_no_name() {
    assert_eq!(Domain::from_labels([&b"x.a"[..], b"test"].into_iter()), None);
}

#[test]
fn denying_every_address_in_parts_is_off_too() {
    assert!(policy(&[], &["0.0.0.0/1", "128.0.0.0/1"]).is_off());
    assert!(!policy(&[], &["0.0.0.0/1"]).is_off());
    assert!(!policy(&["11.0.0.1"], &[ALL]).resolves(&domain("a.test")));
}

#[test]
fn a_claim_chooses_among_the_names_of_a_shared_address() {
    let names = [domain("a.test"), domain("b.test")];
    let verdicts = |policy: Policy| {
        let [a, b, other] = ["a.test", "b.test", "c.test"].map(|name| Claim::Name(domain(name)));
        [a, b, other, Claim::None, Claim::Hidden].map(|claim| policy.permits(HERE, &names, &claim))
    };
    assert_eq!(verdicts(policy(&["a.test"], &[ALL])), [true, false, false, true, false]);
    assert_eq!(verdicts(policy(&[], &["b.test"])), [true, false, false, false, false]);
}

#[test]
fn special_addresses_are_closed_and_their_neighbours_open() {
    let closed = "0.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.2 169.254.1.1 172.16.0.0 \
                  172.31.255.255 192.168.0.1 198.19.0.1 203.0.113.1 224.0.0.1 240.0.0.1 255.255.255.255";
    let open = "9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.32.0.0 223.255.255.255";
    let opens = |address: &str| perimeter(&[]).opens(at(&format!("{address}:80")), true);
    assert_eq!(closed.split(' ').find(|address| opens(address)), None);
    assert_eq!(open.split(' ').find(|address| !opens(address)), None);
}

#[test]
fn only_its_exact_address_opens_the_host_or_a_link_local_service() {
    let wide = perimeter(&[ALL]);
    assert!(wide.opens(at("10.0.0.1:80"), true));
    assert!(!wide.opens(at("10.0.0.1:80"), false));
    assert!(!wide.opens(at("11.0.0.1:80"), false));
    assert!(!wide.opens(at("169.254.1.1:80"), true));
    let exact = perimeter(&["10.0.0.1:80", "169.254.1.1"]);
    assert!(exact.opens(at("10.0.0.1:80"), false));
    assert!(!exact.opens(at("10.0.0.1:81"), false));
    assert!(exact.opens(at("169.254.1.1:81"), true));
}

#[test]
fn a_bad_opening_is_refused() {
    for bad in ["", "10.0.0.1:0", "10.0.0.1:", "10.0.0.1:65536", "::1", "*.a.test", "10.0.1"] {
        assert!(bad.parse::<Opening>().is_err(), "{bad}");
    }
}

fn entries() -> impl Strategy<Value = Vec<&'static str>> {
    subsequence(ENTRIES, 0..4)
}

fn claims() -> impl Strategy<Value = Claim> {
    let named = select(NAMES).prop_map(|name| Claim::Name(domain(name)));
    prop_oneof![Just(Claim::None), Just(Claim::Hidden), named]
}

fn flows() -> impl Strategy<Value = (Ipv4Addr, Vec<Domain>, Claim)> {
    let names = subsequence(NAMES, 0..3).prop_map(|names| names.into_iter().map(domain).collect());
    ((0..8u8).prop_map(|last| Ipv4Addr::new(11, 0, 0, last)), names, claims())
}

proptest! {
    #![proptest_config(crate::fuzz::seeded())]

    #[test]
    fn allowing_never_closes_and_denying_never_opens(
        allow in entries(), deny in entries(), more in select(ENTRIES), flow in flows(),
    ) {
        let permits = |allow: &[_], deny: &[_]| policy(allow, deny).permits(flow.0, &flow.1, &flow.2);
        let with_more = |list: &[&'static str]| [list, &[more]].concat();
        prop_assert!(permits(&with_more(&allow), &deny) >= permits(&allow, &deny));
        prop_assert!(permits(&allow, &with_more(&deny)) <= permits(&allow, &deny));
    }

    #[test]
    fn a_claim_that_is_not_the_addresss_name_opens_nothing(
        allow in entries(), deny in entries(), (address, names, claim) in flows(),
    ) {
        let policy = policy(&allow, &deny);
        let genuine = matches!(&claim, Claim::Name(name) if names.contains(name));
        let gained = policy.permits(address, &names, &claim)
            && !policy.permits(address, &names, &Claim::None);
        prop_assert!(genuine || !gained);
    }

    #[test]
    fn off_permits_no_flow_and_no_lookup(deny in entries(), flow in flows(), name in select(NAMES)) {
        let policy = policy(&[], &[&deny[..], &[ALL]].concat());
        prop_assert!(policy.is_off());
        prop_assert!(!policy.permits(flow.0, &flow.1, &flow.2) && !policy.resolves(&domain(name)));
    }

    #[test]
    fn the_kernel_refuses_nothing_that_the_perimeter_opens(
        openings in subsequence(OPENINGS, 0..4),
        network in select(&[[10, 0], [11, 0], [169, 254], [192, 168]][..]),
        last in 0..3u8,
        port in 80..83u16,
    ) {
        let (perimeter, address) = (perimeter(&openings), Ipv4Addr::new(network[0], network[1], 0, last));
        let mut spans = perimeter.outline().into_iter();
        let span = spans.find(|span| span.block.contains(&address) && span.port.is_none_or(|p| p == port));
        let opens = perimeter.opens(SocketAddrV4::new(address, port), true);
        prop_assert!(span.unwrap().fate == Fate::Relayed || !opens);
    }
}

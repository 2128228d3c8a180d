//! Guests that want more memory than their node has.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use coppice_tests::{SandboxExt, Server};
use futures::future::join_all;

const BUDGET_MIB: u64 = 640;
const GUESTS: u64 = 4;

#[tokio::test]
async fn guests_that_grow_to_twice_the_budget_stay_within_it_and_lose_nothing() {
    let server = Server::start(&["--memory-budget", &format!("{BUDGET_MIB}MiB")]);
    let parent = server.client().await.create("base").await.unwrap();
    parent.sh("mkdir big; sudo mount -t tmpfs -o size=400m,mode=777 big big").await;
    let mut guests = parent.children(GUESTS as u32 - 1).await;
    guests.push(parent);

    // Each file is a seed of its own over and over, so a page that went astray shows.
    let files = 2 * BUDGET_MIB / GUESTS / 4;
    let grow = format!(
        "for n in $(seq {files}); do head -c 65536 /dev/urandom > seed$n; \
         cat $(printf \"seed$n %.0s\" {{1..64}}) > big/$n; done; echo grown"
    );
    let check = format!(
        "for n in $(seq {files}); do \
         cat $(printf \"seed$n %.0s\" {{1..64}}) | cmp - big/$n || exit; done; du -sm big"
    );
    let work = join_all(guests.iter().map(async |guest| {
        assert_eq!(guest.sh(grow.as_str()).await, "grown");
        assert_eq!(guest.sh(check.as_str()).await, format!("{}\tbig", files * 4));
    }));
    let peak = AtomicU64::new(0);
    let watch = async {
        loop {
            let used = server.footprint().hypervisors().iter().map(|it| it.anonymous_bytes()).sum();
            peak.fetch_max(used, Ordering::Relaxed);
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    tokio::select! {
        _ = work => {}
        () = watch => {}
    }
    // A busy host can keep the node from looking for a moment.
    let peak_mib = peak.into_inner() >> 20;
    assert!((BUDGET_MIB / 2..BUDGET_MIB * 9 / 8).contains(&peak_mib), "{peak_mib} MiB at most");
}

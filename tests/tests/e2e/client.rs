//! What the Rust client adds to the API: retries that are safe, and a heartbeat.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use coppice_client::{Client, Options, Reason, time, v1};
use coppice_tests::{SandboxExt, Server, assert_fails, eventually, tenant};
use futures::{StreamExt, TryStreamExt, stream};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::{
    io::{self, AsyncReadExt},
    net::{TcpListener, TcpStream},
};

/// Leads to the shared server, and cuts the nth connection after it has answered `allowance(n)`
/// bytes. Returns its URL, and a way to count its connections.
pub async fn unreliable_proxy(
    mut allowance: impl FnMut(usize) -> u64 + Send + 'static,
) -> (String, impl Fn() -> usize) {
    let server = Server::shared().url().replace("http://", "");
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let connections = Arc::new(AtomicUsize::new(0));
    let count = connections.clone();
    tokio::spawn(async move {
        loop {
            let (mut client, _) = listener.accept().await.unwrap();
            let mut server = TcpStream::connect(&server).await.unwrap();
            let allowance = allowance(count.fetch_add(1, Relaxed));
            client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
            tokio::spawn(async move {
                let ((mut requests, mut down), (replies, mut up)) =
                    (client.split(), server.split());
                let mut replies = replies.take(allowance);
                tokio::select! {
                    _ = io::copy(&mut requests, &mut up) => {}
                    _ = io::copy(&mut replies, &mut down) => {}
                }
            });
        }
    });
    (url, move || connections.load(Relaxed))
}

#[tokio::test]
async fn through_random_drops_every_start_command_and_checkpoint_happens_once() {
    let (tenant, mut random) = (tenant().await, StdRng::seed_from_u64(6));
    let (url, connections) = unreliable_proxy(move |_| random.random_range(60..1400)).await;
    let client = Client::connect(&url, &tenant.api_key).await.unwrap();
    let mut events = client.watch(<_>::default()).await.unwrap();

    let mut made =
        futures::future::try_join_all([(); 3].map(|()| client.create("base"))).await.unwrap();
    let parent = made[0].clone();
    let batch = client.start_batch("base", 2, Options::new()).await.unwrap();
    made.extend(batch.try_collect::<Vec<_>>().await.unwrap());
    made.extend(parent.children(3).await);
    let made: BTreeSet<_> = made.iter().map(|it| it.id().to_owned()).collect();
    let listed = tenant.list().await.unwrap().into_iter().map(|it| it.id).collect();
    assert_eq!((made.len(), &made), (8, &listed));
    let mut created = BTreeSet::new();
    while created != made {
        let event = events.try_next().await.unwrap().unwrap();
        assert!(event.kind() != v1::EventKind::Created || created.insert(event.sandbox_id));
    }
    drop(events);

    let parent = &parent;
    let run = |number| async move {
        let script = format!("echo {number} >> runs; echo a{number}; sleep 0.05; echo b{number}");
        assert_eq!(parent.sh(script).await, format!("a{number}\nb{number}"));
    };
    stream::iter(0..30).for_each_concurrent(3, run).await;
    assert_eq!(parent.sh("wc -l < runs; sort -u runs | wc -l").await, "30\n30");
    for _ in 0..4 {
        parent.checkpoint().await.unwrap();
    }
    let filter = v1::ListSnapshotsRequest { sandbox_id: parent.id().into(), ..<_>::default() };
    assert_eq!(tenant.list_snapshots_with(filter).await.unwrap().len(), 4);
    for id in made {
        client.sandbox(id).delete().await.unwrap();
    }
    assert!(connections() > 10, "only {} connections", connections());
}

#[tokio::test]
async fn a_cancelled_start_leaves_only_the_sandboxes_that_it_gave_out() {
    let tenant = tenant().await;
    let count = async || tenant.list().await.unwrap().len();
    let mut batch = tenant.start_batch("base", 3, Options::new()).await.unwrap();
    let kept = batch.try_next().await.unwrap().unwrap();
    eventually("all have started", async || count().await == 3).await;
    drop(batch);

    // A boot takes far longer than this.
    let started = tokio::time::timeout(Duration::from_millis(20), kept.fork_disk(Options::new()));
    assert!(started.await.is_err());
    tenant.swept().await;
    let left: Vec<_> = tenant.list().await.unwrap().into_iter().map(|it| it.id).collect();
    assert_eq!(left, [kept.id()]);
}

#[tokio::test]
async fn the_heartbeat_outlives_a_blocked_runtime_and_stops_with_its_holder() {
    let tenant = tenant().await;
    let seconds = |count| Some(time::span(Duration::from_secs(count)));
    let request =
        v1::AcquireLeaseRequest { name: "run".into(), ttl: seconds(3), grace: seconds(0) };
    let first = tenant.lease_with(request.clone()).await.unwrap();
    let sandbox = first.create("base").await.unwrap();
    std::thread::sleep(Duration::from_secs(5));
    sandbox.sh("true").await;

    let second = tenant.lease_with(request).await.unwrap();
    assert_eq!(first.lost().await.reason(), Some(Reason::LeaseTaken));
    assert_fails(first.release().await, Reason::LeaseTaken);
    assert_eq!(second.sandboxes().await.unwrap()[0].id, sandbox.id());
    drop(second);
    eventually("the lease lapses", async || tenant.list().await.unwrap().is_empty()).await;
}

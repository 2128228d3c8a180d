use std::time::Duration;

use coppice_client::{Client, Reason, Result, Sandbox};
use coppice_tests::{Footprint, PATIENCE, SandboxExt, Server};
use futures::{StreamExt, future::join_all};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::time::{Instant, sleep, timeout};

#[derive(Clone, Copy, Debug)]
enum Call {
    Pause,
    Resume,
    Fork,
    Snapshot,
    Delete,
}

impl Call {
    async fn make(self, sandbox: &Sandbox) -> Result<()> {
        match self {
            Self::Pause => sandbox.pause().await.map(drop),
            Self::Resume => sandbox.resume().await.map(drop),
            Self::Snapshot => sandbox.snapshot().await.map(drop),
            Self::Delete => sandbox.delete().await,
            Self::Fork => {
                let children: Vec<_> = sandbox.fork(2).await?.collect().await;
                children.into_iter().try_for_each(|child| child.map(drop))
            }
        }
    }
}

#[tokio::test]
async fn racing_and_abandoned_calls_leak_nothing() {
    use Call::*;
    let server = Server::start(&[]);
    let client = server.client().await;
    let idle = settled(&server).await;
    let mut random = StdRng::seed_from_u64(2);
    for round in 0..6 {
        let sandbox = client.create("base").await.unwrap();
        sandbox.sh("echo intact > note").await;
        let mut calls = vec![Pause, Resume, Fork, Snapshot, Pause, Resume];
        calls.extend((round % 3 != 0).then_some(Delete));
        join_all(calls.into_iter().map(|call| {
            let delay = Duration::from_millis(random.random_range(0..300));
            // In half of the rounds, some callers give up while the server is at work.
            let abandons = round % 2 == 1 && random.random_bool(0.5);
            let patience = abandons.then(|| Duration::from_millis(random.random_range(1..100)));
            race(call, &sandbox, delay, patience)
        }))
        .await;
        check_and_delete_everything(&client).await;
    }
    until_nothing_is_left(&server, &client, &idle).await;
}

/// The disk server goes on making spare devices after the server is ready.
async fn settled(server: &Server) -> Footprint {
    loop {
        let before = server.footprint();
        sleep(Duration::from_secs(2)).await;
        if server.footprint().open == before.open {
            return before;
        }
    }
}

async fn race(call: Call, sandbox: &Sandbox, delay: Duration, patience: Option<Duration>) {
    sleep(delay).await;
    match timeout(patience.unwrap_or(PATIENCE), call.make(sandbox)).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => {
            assert_eq!(error.reason(), Some(Reason::SandboxNotFound), "{call:?}: {error}")
        }
        Err(_) => assert!(patience.is_some(), "{call:?} hangs"),
    }
}

/// Whatever the races left in the listing must be whole.
async fn check_and_delete_everything(client: &Client) {
    for listed in client.list().await.unwrap() {
        let sandbox = client.sandbox(listed.id);
        let checked = async {
            sandbox.resume().await?;
            assert_eq!(sandbox.read_file("note").await?, b"intact\n");
            sandbox.delete().await
        };
        // An abandoned delete or pause may still be under way.
        if let Err(error) = checked.await {
            let expected = [Reason::SandboxNotFound, Reason::SandboxPaused].map(Some);
            assert!(expected.contains(&error.reason()), "{error}");
        }
    }
    for snapshot in
        client.list_snapshots().await.unwrap().iter().filter(|snapshot| !snapshot.shared)
    {
        client.delete_snapshot(&snapshot.id).await.unwrap();
    }
}

async fn until_nothing_is_left(server: &Server, client: &Client, idle: &Footprint) {
    let deadline = Instant::now() + PATIENCE;
    loop {
        // An abandoned fork or snapshot may finish late. What is listed is no leak.
        check_and_delete_everything(client).await;
        let leaked = server.footprint().beyond(idle);
        if leaked.is_empty() {
            return;
        }
        assert!(Instant::now() < deadline, "leaked: {leaked:#?}");
        sleep(Duration::from_millis(500)).await;
    }
}

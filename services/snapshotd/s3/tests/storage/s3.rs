//! What only a server can do: TLS, credentials, errors, stalls and short reads.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use coppice_proto::Reason;
use coppice_records::{Transaction, keys};
use coppice_snapshotd::Bucket;
use coppice_snapshotd_s3::{Config, connect};
use coppice_test_servers::{PASSWORD, S3};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
};

use crate::world::*;

#[tokio::test]
async fn only_the_right_ca_keys_and_bucket_will_do() {
    let s3 = S3::start_secure();
    let right = Config { ca: Some(s3.tls().ca.clone()), ..config(&s3) };
    let marker = async |config: Config| connect(&config).await?.marker().await;
    connect(&right).await.unwrap().mark("mine").await.unwrap();
    assert_eq!(marker(right.clone()).await.unwrap().unwrap(), "mine");
    assert_eq!(s3.keys(), ["a/b/coppice-store"]);
    assert_eq!(marker(Config { prefix: "a".into(), ..right.clone() }).await.unwrap(), None);
    assert!(!format!("{right:?}").contains(PASSWORD));

    use Reason::{InvalidArgument, Unavailable};
    let no_ca = Some(s3.tls().client_key.clone());
    for (wrong, reason, naming) in [
        (Config { ca: None, ..right.clone() }, Unavailable, "certificate"),
        (Config { secret_access_key: "guess".into(), ..right.clone() }, Unavailable, "Signature"),
        (Config { bucket: "other".into(), ..right.clone() }, Unavailable, "NoSuchBucket"),
        (Config { access_key_id: "".into(), ..right.clone() }, InvalidArgument, "access_key_id"),
        (Config { endpoint: Some("host:1".into()), ..right.clone() }, InvalidArgument, "endpoint"),
        (Config { ca: no_ca, ..right.clone() }, InvalidArgument, "no certificate"),
    ] {
        let message = assert_fails(marker(wrong).await, reason);
        assert!(message.contains(naming), "{message}");
    }
}

/// Takes one request a connection. It refuses `refusals` of them, and cuts every reply at 500 kB.
async fn faulty_proxy(s3: &S3, refusals: Arc<AtomicUsize>) -> String {
    const BUSY: &[u8] = b"HTTP/1.1 503 Slow Down\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let server = s3.url().replace("http://", "");
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let (server, refusals) = (server.clone(), refusals.clone());
            tokio::spawn(async move {
                let mut head = Vec::new();
                while !head.ends_with(b"\r\n\r\n") {
                    head.push(client.read_u8().await?);
                }
                if refusals.try_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok() {
                    client.write_all(BUSY).await?;
                    return copy(&mut client, &mut tokio::io::sink()).await;
                }
                head.splice(head.len() - 2.., *b"Connection: close\r\n\r\n");
                let (replies, mut requests) = TcpStream::connect(server).await?.into_split();
                requests.write_all(&head).await?;
                let ((mut from, mut to), mut replies) = (client.split(), replies.take(500_000));
                tokio::select! {
                    copied = copy(&mut from, &mut requests) => copied,
                    copied = copy(&mut replies, &mut to) => copied,
                }
            });
        }
    });
    url
}

#[tokio::test(flavor = "multi_thread")]
async fn errors_stalls_and_short_reads_are_outages_and_reads_need_no_etcd() {
    let mut world = World::cluster().await;
    let (mut etcd, mut s3) = world.servers.take().unwrap();
    let refusals = Arc::new(AtomicUsize::new(0));
    let endpoint = Some(faulty_proxy(&s3, refusals.clone()).await);
    let faulty = Config { endpoint, timeout_seconds: 2, ..config(&s3) };
    world.bucket = Arc::new(connect(&faulty).await.unwrap());
    let (snapshotd, ids, data) = (world.snapshotd().await, layers::<1>(), pattern(1 << 20));
    world.commit(Transaction::new().put(&keys::snapshot("s"), &record("s", &ids, |_| {}))).await;
    let read = async |length| snapshotd.read(&ids[0], 0, Some(length)).await;

    refusals.store(usize::MAX, SeqCst);
    let refused = assert_fails(snapshotd.put(&ids[0], 1, b"x").await, Reason::Unavailable);
    assert!(refused.contains("503"), "{refused}");
    assert_fails(read(1).await, Reason::Unavailable);
    refusals.store(2, SeqCst);
    snapshotd.put(&ids[0], data.len(), &data).await.unwrap();
    assert_fails(read(1 << 20).await, Reason::Unavailable);

    s3.freeze();
    assert_fails(read(1).await, Reason::Unavailable);
    s3.thaw();
    s3.kill();
    assert_fails(read(1).await, Reason::Unavailable);
    s3.start_again();
    etcd.kill();
    assert_eq!(read(1000).await.unwrap().1, data[..1000]);
}

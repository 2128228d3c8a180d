use std::{fs, future::ready, path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_proto::{Reason, internal::LayerIds};
use coppice_records::{Transaction, keys};
use coppice_snapshotd::Bucket;
use futures::{StreamExt, stream};

use crate::world::*;

/// Three parts in S3.
const LARGE: usize = (16 << 20) + 1000;

async fn name(world: &World, layers: &[String]) {
    world.commit(Transaction::new().put(&keys::snapshot("s"), &record("s", layers, |_| {}))).await;
}

pub async fn layers_of_any_size_come_back_by_any_range(world: World) {
    let (snapshotd, ids) = (world.snapshotd().await, layers::<4>());
    name(&world, &ids).await;
    for (id, size) in ids.iter().zip([0, 1000, LARGE]) {
        let data = pattern(size);
        snapshotd.put(id, size, &data).await.unwrap();
        let size = size as u64;
        assert!(snapshotd.read(id, 0, None).await.unwrap() == (size, data.clone()));
        for (offset, length) in
            [(7, 500), (5, 0), (size.saturating_sub(3), 9), (size, 1), (u64::MAX, 9)]
        {
            let part =
                &data[offset.min(size) as usize..offset.saturating_add(length).min(size) as usize];
            assert_eq!(
                snapshotd.read(id, offset, Some(length)).await.unwrap(),
                (size, part.into())
            );
        }
    }
    assert_eq!(world.stored().await, ids[..3]);
    let missing = snapshotd.layers().missing(LayerIds { ids: ids.to_vec() }).await.unwrap();
    assert_eq!(missing.into_inner().ids, ids[3..]);
    assert_fails(snapshotd.read(&ids[3], 0, None).await, Reason::DataLost);
    assert_fails(snapshotd.read("../coppice-store", 0, None).await, Reason::InvalidArgument);
    assert_fails(snapshotd.put("../coppice-store", 0, b"").await, Reason::InvalidArgument);
    for _ in 0..2 {
        world.bucket.remove(&ids[0]).await.unwrap();
    }
    assert_eq!(world.stored().await, ids[1..3]);
}

/// The bytes that unfinished writes hold.
fn unfinished_bytes(world: &World) -> u64 {
    fn under(path: &Path) -> u64 {
        match fs::read_dir(path) {
            Ok(entries) => entries.flatten().map(|entry| under(&entry.path())).sum(),
            Err(_) => fs::metadata(path).map_or(0, |file| file.len()),
        }
    }
    under(&match &world.servers {
        Some((_, s3)) => s3.directory().join("data/.minio.sys/multipart"),
        None => world.directory.path().join("store/partial"),
    })
}

pub async fn a_write_that_breaks_or_is_abandoned_leaves_nothing(world: World) {
    let (snapshotd, [id]) = (world.snapshotd().await, layers());
    name(&world, std::slice::from_ref(&id)).await;
    for (claimed, sent) in [(10, 9), (10, 11), (LARGE, LARGE - 1), (16 << 20, LARGE)] {
        assert_fails(snapshotd.put(&id, claimed, &pattern(sent)).await, Reason::InvalidArgument);
    }
    eventually("the parts are dropped", async || unfinished_bytes(&world) == 0).await;

    let data = stream::once(ready(Ok(Bytes::from(pattern(9 << 20))))).chain(stream::pending());
    let (bucket, stalled_id) = (world.bucket.clone(), id.clone());
    let stalled =
        tokio::spawn(async move { bucket.write(&stalled_id, LARGE as u64, data.boxed()).await });
    eventually("a part is written", async || unfinished_bytes(&world) >= 8 << 20).await;
    world.bucket.drop_abandoned(Duration::from_secs(3600)).await.unwrap();
    assert!(unfinished_bytes(&world) >= 8 << 20);
    world.bucket.drop_abandoned(Duration::ZERO).await.unwrap();
    eventually("it is dropped", async || unfinished_bytes(&world) == 0).await;
    stalled.abort();
    assert!(!world.bucket.contains(&id).await.unwrap());
}

pub async fn a_bucket_serves_only_the_records_that_marked_it(world: World) {
    let refusal = async |world: &World, bucket: &Arc<dyn Bucket>| {
        assert_fails(Snapshotd::start(&world.records, bucket).await, Reason::DataLost)
    };
    let (other, ids) = (World::embedded(), layers::<1>());
    world.bucket.write(&ids[0], 0, stream::empty().boxed()).await.unwrap();
    assert!(refusal(&other, &world.bucket).await.contains("no marker"));

    name(&world, &ids).await;
    tokio::join!(world.snapshotd(), world.snapshotd());
    world.bucket.mark("another").await.unwrap();
    world.snapshotd().await;
    assert!(refusal(&other, &world.bucket).await.contains("the records are new"));
    assert!(refusal(&world, &other.bucket).await.contains("has no marker"));
    other.snapshotd().await;
    assert!(refusal(&other, &world.bucket).await.contains("belongs to cluster"));
    let later = World::embedded();
    later.bucket.mark("coppice-store/2 id").await.unwrap();
    assert!(refusal(&later, &later.bucket).await.contains("coppice-store/2"));

    let snapshotd = world.snapshotd().await;
    let wipe = Transaction::new().remove(&keys::setting("store-id")).remove(&keys::snapshot("s"));
    world.commit(wipe).await;
    let ask = async || snapshotd.layers().unreachable(LayerIds { ids: ids.to_vec() }).await;
    eventually("it refuses to judge", async || ask().await.is_err()).await;
    assert_eq!(world.stored().await, ids);
}

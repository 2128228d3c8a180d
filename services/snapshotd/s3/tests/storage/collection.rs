use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use bytes::Bytes;
use coppice_proto::internal::{
    CacheRecord, ForeignLayerRecord, LayerIds, PutLayerRequest, SandboxRecord,
};
use coppice_records::{Transaction, keys};
use futures::{StreamExt, channel::mpsc, stream};

use crate::world::*;

fn sandbox(layers: &[String]) -> SandboxRecord {
    SandboxRecord { head: manifest(layers), ..SandboxRecord::default() }
}

pub async fn layers_go_with_their_last_name_and_no_sooner(world: World) {
    let (first, second) = (world.snapshotd().await, world.snapshotd().await);
    let ids = layers::<6>();
    let [_, _, upload, foreign, late, stray] = &ids;
    let named = Transaction::new()
        .put(&keys::snapshot("parent"), &record("parent", &ids[..2], |_| {}))
        .put(&keys::sandbox("child"), &sandbox(&ids[..1]))
        .put(
            &keys::build_cache("t", "k"),
            &CacheRecord { layer_id: upload.clone(), ..<_>::default() },
        )
        .put(&keys::snapshot("image"), &record("image", &ids[3..5], |_| {}))
        .put(
            &keys::foreign_layer(foreign),
            &ForeignLayerRecord { layer_id: foreign.clone(), ..<_>::default() },
        );
    world.commit(named).await;
    for id in &ids[..3] {
        first.put(id, 1, b"x").await.unwrap();
    }
    let unreachable = second.layers().unreachable(LayerIds { ids: ids.to_vec() }).await;
    assert_eq!(unreachable.unwrap().into_inner().ids, ids[5..]);

    // This upload ends only after its layer has been collected.
    let (sender, parts) = mpsc::unbounded();
    let data = Bytes::from_static(b"x");
    sender.unbounded_send(PutLayerRequest { layer_id: late.clone(), size: 1, data }).unwrap();
    let mut store = first.layers();
    let uploading = tokio::spawn(async move { store.put(parts).await });
    for id in ["parent", "image"] {
        second.catalog().delete(query(id)).await.unwrap();
    }
    let kept = [ids[0].clone(), upload.clone()];
    eventually("only the child's and the upload are left", async || {
        world.stored().await == kept
            && world.records.get(&keys::foreign_layer(foreign)).await.unwrap().is_none()
    })
    .await;
    drop(sender);
    uploading.await.unwrap().unwrap();
    eventually("the late one is gone", async || world.stored().await == kept).await;

    world.bucket.write(stray, 0, stream::empty().boxed()).await.unwrap();
    world.snapshotd().await;
    eventually("a new instance finds the stray", async || world.stored().await == kept).await;
    let rest =
        Transaction::new().remove(&keys::sandbox("child")).remove(&keys::build_cache("t", "k"));
    world.commit(rest).await;
    eventually("the bucket is empty", async || world.stored().await.is_empty()).await;
}

pub async fn a_name_that_moves_between_records_is_never_missed(world: World) {
    let (snapshotd, ids) = (world.snapshotd().await, layers::<1>());
    let (snapshot, key) = (record("s", &ids, |_| {}), keys::snapshot("s"));
    world.commit(Transaction::new().put(&key, &snapshot)).await;
    snapshotd.put(&ids[0], 1, b"x").await.unwrap();
    let is_over = AtomicBool::new(false);
    let moves = async {
        let (child, child_key) = (sandbox(&ids), keys::sandbox("child"));
        for _ in 0..200 {
            world.commit(Transaction::new().remove(&key).put(&child_key, &child)).await;
            world.commit(Transaction::new().remove(&child_key).put(&key, &snapshot)).await;
        }
        is_over.store(true, SeqCst);
    };
    let questions = async {
        while !is_over.load(SeqCst) {
            let answer = snapshotd.layers().unreachable(LayerIds { ids: ids.to_vec() }).await;
            assert_eq!(answer.unwrap().into_inner().ids, [""; 0]);
            tokio::task::yield_now().await;
        }
    };
    tokio::join!(moves, questions);
    assert_eq!(world.stored().await, ids);
}

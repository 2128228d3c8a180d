use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use coppice_net::{Egress, EgressConfig};
use coppice_oci::Registries;
use coppice_proto::{
    Link, Reason, ids,
    internal::{
        Manifest, PutLayerRequest, ReadLayerRequest, SnapshotQuery, SnapshotRecord, Stacks,
        catalog_client::CatalogClient, layer_store_client::LayerStoreClient,
    },
    time,
    v1::Snapshot,
};
use coppice_records::{Records, Transaction};
use coppice_snapshotd::{Bucket, Directory};
use coppice_snapshotd_s3::{Config, connect};
use coppice_test_servers::{Etcd, PASSWORD, S3, USER};
use futures::{TryStreamExt, stream};
use tempfile::TempDir;
use tonic::Result;

pub struct World {
    pub records: Records,
    pub bucket: Arc<dyn Bucket>,
    pub directory: TempDir,
    pub servers: Option<(Etcd, S3)>,
}

impl World {
    pub fn embedded() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let records = Records::open(&directory.path().join("records")).unwrap();
        let bucket = Arc::new(Directory::open(&directory.path().join("store")).unwrap());
        Self { records, bucket, directory, servers: None }
    }

    pub async fn cluster() -> Self {
        let (etcd, s3) = (Etcd::start(), S3::start());
        let endpoints = vec![etcd.url()];
        let records = coppice_records_etcd::Config { endpoints, ..<_>::default() };
        Self {
            records: coppice_records_etcd::connect(&records).await.unwrap(),
            bucket: Arc::new(connect(&config(&s3)).await.unwrap()),
            directory: tempfile::tempdir().unwrap(),
            servers: Some((etcd, s3)),
        }
    }

    /// Another instance.
    pub async fn snapshotd(&self) -> Snapshotd {
        Snapshotd::start(&self.records, &self.bucket).await.unwrap()
    }

    pub async fn commit(&self, transaction: Transaction) {
        self.records.commit(transaction).await.unwrap().unwrap();
    }

    pub async fn stored(&self) -> Vec<String> {
        let mut ids: Vec<_> = self.bucket.list().try_collect().await.unwrap();
        ids.sort();
        ids
    }
}

pub fn config(s3: &S3) -> Config {
    Config {
        endpoint: Some(s3.url()),
        bucket: S3::BUCKET.into(),
        prefix: "/a/b".into(),
        access_key_id: USER.into(),
        secret_access_key: PASSWORD.into(),
        ..Config::default()
    }
}

pub struct Snapshotd(Link);

impl Snapshotd {
    pub async fn start(records: &Records, bucket: &Arc<dyn Bucket>) -> Result<Self> {
        let registries = Registries::new(Egress::new(EgressConfig::default()).unwrap());
        let routes = coppice_snapshotd::start(records.clone(), bucket.clone(), registries).await?;
        Ok(Self(Link::new(routes)))
    }

    pub fn catalog(&self) -> CatalogClient<Link> {
        CatalogClient::new(self.0.clone())
    }

    pub fn layers(&self) -> LayerStoreClient<Link> {
        LayerStoreClient::new(self.0.clone())
    }

    pub async fn put(&self, id: &str, size: usize, data: &[u8]) -> Result<()> {
        let first = PutLayerRequest { layer_id: id.into(), size: size as u64, data: Bytes::new() };
        let part = |data| PutLayerRequest { data: Bytes::copy_from_slice(data), ..<_>::default() };
        let parts = Vec::from_iter([first].into_iter().chain(data.chunks(300_000).map(part)));
        self.layers().put(stream::iter(parts)).await.map(drop)
    }

    pub async fn read(&self, id: &str, offset: u64, length: Option<u64>) -> Result<(u64, Vec<u8>)> {
        let request = ReadLayerRequest { layer_id: id.into(), offset, length };
        let chunks: Vec<_> = self.layers().read(request).await?.into_inner().try_collect().await?;
        Ok((chunks[0].layer_size, Vec::from_iter(chunks.into_iter().map(|it| it.data)).concat()))
    }
}

/// In order.
pub fn layers<const N: usize>() -> [String; N] {
    let mut layers = [(); N].map(|()| ids::layer());
    layers.sort();
    layers
}

pub fn manifest(layers: &[String]) -> Option<Manifest> {
    let stacks = Some(Stacks { disk: layers.into(), ..Stacks::default() });
    Some(Manifest { stacks, ..Manifest::default() })
}

pub fn record(id: &str, layers: &[String], edit: impl FnOnce(&mut Snapshot)) -> SnapshotRecord {
    let (sandbox_id, created_at) = ("sandbox".into(), Some(time::now()));
    let mut snapshot = Snapshot { id: id.into(), sandbox_id, created_at, ..Snapshot::default() };
    edit(&mut snapshot);
    let (snapshot, manifest) = (Some(snapshot), manifest(layers));
    SnapshotRecord { snapshot, tenant: "tenant".into(), manifest, ..SnapshotRecord::default() }
}

pub fn query(snapshot: &str) -> SnapshotQuery {
    SnapshotQuery { tenant: "tenant".into(), admin: false, snapshot: snapshot.into() }
}

pub fn pattern(length: usize) -> Vec<u8> {
    Vec::from_iter(0..251).repeat(length / 251 + 1)[..length].into()
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, reason: Reason) -> String {
    let error = result.err().expect("it should have failed");
    assert_eq!(Reason::of(&error), Some(reason), "{error}");
    error.message().into()
}

pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !condition().await {
        assert!(began.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

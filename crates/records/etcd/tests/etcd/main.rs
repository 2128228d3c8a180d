mod members;
mod outages;
mod relay;
mod setup;
#[path = "../../../tests/suite/mod.rs"]
mod suite;

use std::time::Duration;

use coppice_records::Records;
use coppice_records_etcd::{Config, connect};
use coppice_test_servers::{Etcd, PASSWORD, USER};

fn config(url: String) -> Config {
    Config { endpoints: vec![url], ..Config::default() }
}

fn secure_config(etcd: &Etcd) -> Config {
    Config {
        ca: Some(etcd.tls().ca.clone()),
        cert: Some(etcd.tls().client_certificate.clone()),
        key: Some(etcd.tls().client_key.clone()),
        user: Some(USER.into()),
        password: Some(PASSWORD.into()),
        ..config(etcd.url())
    }
}

async fn open() -> (Etcd, Records) {
    let etcd = Etcd::start();
    let records = connect(&config(etcd.url())).await.unwrap();
    (etcd, records)
}

async fn open_secure() -> (Etcd, Records) {
    let etcd = Etcd::start_secure();
    let records = connect(&secure_config(&etcd)).await.unwrap();
    (etcd, records)
}

async fn eventually(mut holds: impl AsyncFnMut() -> bool) {
    suite::within(async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
}

mod plain {
    crate::suite::suite!(super::open);
}

mod with_tls_and_a_password {
    crate::suite::suite!(super::open_secure);
}

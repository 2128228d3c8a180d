use coppice_proto::Reason;
use coppice_records_etcd::{Config, connect};
use coppice_test_servers::{Etcd, PASSWORD};

use crate::{
    config, eventually, open, open_secure, secure_config,
    suite::{key, put, read},
};

async fn refusal(config: Config) -> (Reason, String) {
    let refusal = connect(&config).await.err().expect("it connected");
    (Reason::of(&refusal).unwrap(), refusal.message().into())
}

#[tokio::test]
async fn a_secure_etcd_needs_the_certificate_and_the_password() {
    let mut etcd = Etcd::start_secure();
    let good = secure_config(&etcd);
    assert!(!format!("{good:?}").contains(PASSWORD));
    let (reason, message) =
        refusal(Config { password: Some("wrong".into()), ..good.clone() }).await;
    assert!(reason != Reason::Unavailable && message.contains("password"), "{message}");
    refusal(Config { cert: None, key: None, ..good.clone() }).await;
    let (_, message) = refusal(Config { ca: good.cert.clone(), ..good.clone() }).await;
    assert!(message.contains("certificate"), "{message}");
    for mistake in [
        Config { key: None, ..good.clone() },
        Config { user: None, ..good.clone() },
        Config { ca: Some(etcd.directory().join("absent")), ..good.clone() },
        Config { endpoints: vec![etcd.url().replace("https", "http")], ..good.clone() },
        Config { endpoints: vec![], ..good.clone() },
    ] {
        assert_eq!(refusal(mistake).await.0, Reason::InvalidArgument);
    }
    etcd.kill();
    assert_eq!(refusal(good).await.0, Reason::Unavailable);
}

#[tokio::test]
async fn a_token_that_is_no_longer_valid_is_replaced_unnoticed() {
    let (etcd, records) = open_secure().await;
    let mirror = records.mirror(&key("")).await.unwrap();
    // This forgets all tokens, and leaves the connections open.
    etcd.ctl(&["auth", "disable"]);
    etcd.ctl(&["auth", "enable"]);
    records.commit(put("a", "1")).await.unwrap();
    mirror.caught_up().await.unwrap();
    assert_eq!(mirror.values().len(), 1);
}

#[tokio::test]
async fn prefixes_keep_installations_apart_and_each_has_a_format() {
    let (etcd, records) = open().await;
    let other = Config { prefix: "coppice2".into(), ..config(etcd.url()) };
    records.commit(put("a", "1")).await.unwrap();
    assert_eq!(read(&connect(&other).await.unwrap(), "a").await, None);

    etcd.ctl(&["put", "coppice2/format", "2"]);
    assert!(refusal(other).await.1.contains("format 2"));
}

#[tokio::test]
async fn old_history_is_compacted_away() {
    let etcd = Etcd::start();
    let config = Config { history_seconds: 1, ..config(etcd.url()) };
    let (records, _rival) = (connect(&config).await.unwrap(), connect(&config).await.unwrap());
    let view = records.view();
    view.get(&key("a")).await.unwrap();
    records.commit(put("a", "1")).await.unwrap();
    let is_forgotten = |error| Reason::of(&error) == Some(Reason::Unavailable);
    eventually(async || view.get(&key("a")).await.is_err_and(is_forgotten)).await;
    assert_eq!(read(&records, "a").await.unwrap(), "1");
}

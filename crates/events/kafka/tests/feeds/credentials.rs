use std::{
    fs,
    time::{Duration, Instant},
};

use coppice_events::Feed;
use coppice_events_kafka::{Config, KafkaFeed, Mechanism, Sasl, Tls};
use coppice_test_servers::PASSWORD;
use futures::future::join_all;

use crate::{
    PATIENCE,
    broker::{KAFKA, Node, new_topic},
    event, next, watch,
};

#[tokio::test]
async fn each_mechanism_gets_in_and_wrong_credentials_do_not() {
    let kafka = KAFKA.read().await;
    let good = new_topic(&kafka);
    let sasl = good.sasl.clone().unwrap();
    let with = |sasl| Config { sasl: Some(sasl), ..good.clone() };

    let feed = KafkaFeed::new(&with(Sasl { mechanism: Mechanism::ScramSha256, ..sasl.clone() }));
    let mut events = watch(&feed.unwrap()).await;
    let node = Node::start(&with(Sasl { mechanism: Mechanism::ScramSha512, ..sasl.clone() }));
    node.log.append(event("a", 1));
    assert_eq!(next(&mut events).await.sequence, 1);

    let wrong_password = with(Sasl { password: "wrong".into(), ..sasl });
    let unknown_ca = Config { tls: Some(Tls::default()), ..good.clone() };
    let log = tempfile::NamedTempFile::new().unwrap();
    tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).init();
    let logged = || fs::read_to_string(&log).unwrap();
    let cases = [(wrong_password, "Authentication failed"), (unknown_ca, "verify failed")];
    join_all(cases.map(async |(config, cause)| {
        let node = Node::start(&config);
        node.log.append(event("b", 1));
        assert!(KafkaFeed::new(&config).unwrap().watch(None).await.is_err());
        let began = Instant::now();
        while !logged().contains(cause) {
            assert!(began.elapsed() < PATIENCE, "{cause} is not in\n{}", logged());
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        assert_eq!(node.log.backlog(), 1);
    }))
    .await;
    assert!(!logged().contains(PASSWORD));
    assert!(!format!("{good:?}").contains(PASSWORD));
}

#[test]
fn mistakes_in_the_configuration_are_named_at_the_start() {
    let tls = |tls| Config { tls: Some(tls), ..Config::default() };
    for (config, named) in [
        (Config { brokers: Vec::new(), ..Config::default() }, "brokers"),
        (Config { topic: "a b".into(), ..Config::default() }, "topic"),
        (Config { partitions: 0, ..Config::default() }, "partitions"),
        (tls(Tls { key: Some("key".into()), ..Tls::default() }), "tls.certificate"),
        (tls(Tls { ca: Some("/no/such/file".into()), ..Tls::default() }), "ssl.ca.location"),
    ] {
        let error = config.check().unwrap_err().to_string();
        assert!(error.contains(named), "{error}");
    }
}

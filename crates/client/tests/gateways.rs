//! TLS and failover, against gRPC servers that have only the health service.

use std::fs;

use coppice_client::{Client, Error, Settings};
use tokio::{net::TcpSocket, sync::oneshot, task::JoinHandle};
use tonic::transport::{Identity, Server, ServerTlsConfig, server::TcpIncoming};
use tonic_health::{
    ServingStatus,
    pb::{HealthCheckRequest, health_client::HealthClient},
};

struct Gateway {
    address: String,
    stop: oneshot::Sender<()>,
    served: JoinHandle<Result<(), tonic::transport::Error>>,
}

/// It knows of one service, `name`.
async fn gateway(name: &str, identity: Option<Identity>) -> Gateway {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_service_status(name, ServingStatus::Serving).await;
    let mut server = Server::builder();
    if let Some(identity) = identity {
        server = server.tls_config(ServerTlsConfig::new().identity(identity)).unwrap();
    }
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let (address, (stop, stopped)) =
        (incoming.local_addr().unwrap().to_string(), oneshot::channel());
    let stopped = async { stopped.await.unwrap_or_default() };
    let served =
        tokio::spawn(server.add_service(health).serve_with_incoming_shutdown(incoming, stopped));
    Gateway { address, stop, served }
}

async fn reaches(client: &Client, name: &str) -> bool {
    let request = HealthCheckRequest { service: name.into() };
    HealthClient::new(client.raw().link()).check(request).await.is_ok()
}

#[tokio::test]
async fn clients_spread_over_the_gateways_that_answer_and_move_on_when_one_stops() {
    // Bound but not listening, so the port is this test's and refuses connections.
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let closed = format!("http://{}", closed.local_addr().unwrap());
    let (first, second) = (gateway("first", None).await, gateway("second", None).await);
    let urls = format!("{closed}, http://{},http://{}", first.address, second.address);
    let client_of = async |name: &str| {
        for _ in 0..64 {
            let client = Client::connect(&urls, "key").await.unwrap();
            if reaches(&client, name).await {
                return client;
            }
        }
        panic!("no client began at the {name} gateway");
    };
    client_of("second").await;
    let client = client_of("first").await;

    first.stop.send(()).unwrap();
    first.served.await.unwrap().unwrap();
    // This server has no `Admin`, and says so, which only one that is reached can.
    assert!(matches!(client.describe().await, Err(Error::Protocol(_))));
    assert!(reaches(&client, "second").await);

    let error = Client::connect(&closed, "key").await.unwrap_err();
    assert!(error.is_retryable() && error.to_string().contains(&closed), "{error}");
}

#[tokio::test]
async fn a_password_in_a_url_is_refused_and_not_repeated() {
    for start in ["http://me:secret", "ftp://me:secret", "http://me:secret,/x", "me:secret"] {
        let error = Client::connect(&format!("{start}@127.0.0.1:0"), "key").await.unwrap_err();
        assert!(matches!(&error, Error::Settings(text) if !text.contains("secret")), "{error}");
    }
}

#[tokio::test]
async fn https_trusts_only_the_given_ca_and_only_for_its_names() {
    let [own, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let identity = Identity::from_pem(own.cert.pem(), own.signing_key.serialize_pem());
    let gateway = gateway("secure", Some(identity)).await;
    let directory = tempfile::tempdir().unwrap();
    let connect = async |address: &str, pem: String| {
        let path = directory.path().join("ca.pem");
        fs::write(&path, pem).unwrap();
        let settings = Settings::new(format!("https://{address}"), "key");
        Client::connect_with(&Settings { ca_file: Some(path), ..settings }).await
    };
    let saved_on_windows = format!("\u{feff}{}", own.cert.pem().replace('\n', "\r\n"));
    assert!(reaches(&connect(&gateway.address, saved_on_windows).await.unwrap(), "secure").await);

    let by_name = gateway.address.replace("127.0.0.1", "localhost");
    for (address, pem) in [
        (&gateway.address, other.cert.pem()),
        (&gateway.address, "nonsense".into()),
        (&by_name, own.cert.pem()),
    ] {
        let error = connect(address, pem).await.unwrap_err().to_string();
        assert!(error.contains("certificate"), "{error}");
    }
    assert!(Client::connect(&format!("https://{}", gateway.address), "key").await.is_err());
}

//! Who may call a service, and how its certificates are replaced.

use std::{fs, path::Path};

use coppice_client::Reason;
use coppice_tests::{Cluster, Memory, Party, SandboxExt, eventually};
use tempfile::TempDir;
use tonic::{
    Request, Status,
    client::Grpc,
    transport::{Certificate, ClientTlsConfig, Endpoint, Identity},
};
use tonic_prost::ProstCodec;

const ROLES: [&str; 4] = ["gateway", "scheduler", "node", "snapshotd"];

#[derive(Debug, PartialEq)]
enum Outcome {
    /// The service itself answered, if only to complain of the empty request.
    Served,
    Forbidden,
    NotConnected,
}

#[tokio::test]
async fn strangers_and_wrong_roles_are_refused_and_a_new_ca_needs_no_restart() {
    let cluster = Cluster::start();
    let (own, foreign) = (cluster.certificates(), TempDir::new().unwrap());
    Cluster::issue_certificates(foreign.path());
    for service in Party::services() {
        let (ca, right) = (own.join("ca.pem"), rightful_caller(service));
        let call =
            async |identity| call(&cluster, service, Some(tls(service, &ca, identity))).await;
        assert_eq!(call(Some(identity(&own, right))).await, Outcome::Served, "{service}");
        assert_eq!(call(Some(identity(&own, "snapshotd"))).await, Outcome::Forbidden, "{service}");
        assert_eq!(call(Some(identity(foreign.path(), right))).await, Outcome::NotConnected);
        assert_eq!(call(None).await, Outcome::NotConnected, "{service} without a certificate");
        assert_eq!(self::call(&cluster, service, None).await, Outcome::NotConnected, "plaintext");
    }

    let sandbox = cluster.client().await.create("base").await.unwrap();
    let memory = Memory::start(&sandbox).await;
    let old: Vec<_> = ROLES.iter().map(|role| (*role, identity(&own, role))).collect();
    let (old_ca, new_ca) = (read(&own, "ca.pem"), read(foreign.path(), "ca.pem"));
    let replace = |name: &str, text: String| {
        fs::write(own.join("new"), text).unwrap();
        fs::rename(own.join("new"), own.join(name)).unwrap();
    };
    let until_all = async |ca: &Path, caller: &dyn Fn(&str) -> Identity, outcome: Outcome| {
        for service in Party::services() {
            let tls = tls(service, &ca.join("ca.pem"), Some(caller(rightful_caller(service))));
            let reached = async || call(&cluster, service, Some(tls.clone())).await == outcome;
            eventually(&format!("{service} gives {outcome:?}"), reached).await;
        }
    };
    let new_caller = |role: &str| identity(foreign.path(), role);
    let old_caller = |role: &str| old.iter().find(|it| it.0 == role).unwrap().1.clone();

    // Trust both CAs, show the new one's certificates, and then trust it alone.
    replace("ca.pem", old_ca + &new_ca);
    until_all(&own, &new_caller, Outcome::Served).await;
    for name in ROLES.iter().flat_map(|role| [format!("{role}.key"), format!("{role}.pem")]) {
        replace(&name, read(foreign.path(), &name));
    }
    until_all(foreign.path(), &old_caller, Outcome::Served).await;
    assert_eq!(memory.add(&sandbox, "between").await, "between");
    replace("ca.pem", new_ca);
    until_all(&own, &old_caller, Outcome::NotConnected).await;

    sandbox.pause().await.unwrap();
    sandbox.resume().await.unwrap();
    assert_eq!(memory.add(&sandbox.child().await, "after").await, "between after");
}

fn rightful_caller(service: Party) -> &'static str {
    if service == Party::Snapshotd { "node" } else { "gateway" }
}

/// Sends an empty message to a method that changes nothing.
async fn call(cluster: &Cluster, service: Party, tls: Option<ClientTlsConfig>) -> Outcome {
    let path = match service {
        Party::Gateway(_) => "/coppice.internal.v1.Gateway/ListHolds",
        Party::Scheduler(_) => "/coppice.internal.v1.Scheduler/Describe",
        Party::Snapshotd => "/coppice.internal.v1.LayerStore/Missing",
        _ => "/coppice.internal.v1.Node/Settle",
    };
    let door = cluster.door_to(service);
    let endpoint = match tls {
        Some(tls) => {
            Endpoint::from_shared(format!("https://{}", door.address)).unwrap().tls_config(tls)
        }
        None => Endpoint::from_shared(door.url()),
    };
    let mut grpc = Grpc::new(endpoint.unwrap().connect_lazy());
    if grpc.ready().await.is_err() {
        return Outcome::NotConnected;
    }
    let codec = ProstCodec::<(), ()>::default();
    let reply: Result<_, Status> = grpc.unary(Request::new(()), path.parse().unwrap(), codec).await;
    match reply.err().map(|status| Reason::of(&status)) {
        Some(None) => Outcome::NotConnected,
        Some(Some(Reason::Forbidden)) => Outcome::Forbidden,
        _ => Outcome::Served,
    }
}

fn tls(service: Party, ca: &Path, identity: Option<Identity>) -> ClientTlsConfig {
    let tls = ClientTlsConfig::new()
        .ca_certificate(Certificate::from_pem(fs::read(ca).unwrap()))
        .domain_name(format!("{}.coppice.internal", service.role()));
    identity.into_iter().fold(tls, ClientTlsConfig::identity)
}

fn identity(directory: &Path, role: &str) -> Identity {
    let [certificate, key] = ["pem", "key"].map(|kind| read(directory, &format!("{role}.{kind}")));
    Identity::from_pem(certificate, key)
}

fn read(directory: &Path, name: &str) -> String {
    fs::read_to_string(directory.join(name)).unwrap()
}

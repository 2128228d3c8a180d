//! What a generic gRPC tool, or a client that knows nothing yet, can find out.

use coppice_tests::{Server, paths, tenant};
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};

async fn without_a_key() -> Channel {
    Endpoint::from_shared(Server::shared().url()).unwrap().connect().await.unwrap()
}

#[tokio::test]
async fn health_answers_without_a_key() {
    let reply = HealthClient::new(without_a_key().await).check(HealthCheckRequest::default()).await;
    assert_eq!(reply.unwrap().into_inner().status(), ServingStatus::Serving);
}

#[tokio::test]
async fn reflection_lists_the_public_services_and_no_internal_one() {
    let message_request = Some(MessageRequest::ListServices(String::new()));
    let requests =
        futures::stream::iter([ServerReflectionRequest { message_request, ..<_>::default() }]);
    let replies =
        ServerReflectionClient::new(without_a_key().await).server_reflection_info(requests).await;
    let reply = replies.unwrap().into_inner().message().await.unwrap().unwrap();
    let Some(MessageResponse::ListServicesResponse(list)) = reply.message_response else {
        panic!("{reply:?}");
    };
    let names: Vec<_> = list.service.iter().map(|service| service.name.as_str()).collect();
    for service in ["Sandboxes", "Snapshots", "Commands", "Files", "Admin"] {
        assert!(names.contains(&&*format!("coppice.v1.{service}")), "{names:?}");
    }
    assert!(names.iter().all(|name| !name.contains("internal")), "{names:?}");
}

#[tokio::test]
async fn the_node_runs_the_hypervisor_and_disk_front_end_under_test() {
    let nodes = tenant().await.describe().await.unwrap().nodes;
    assert_eq!(nodes.len(), Server::shared().nodes());
    for node in nodes {
        assert_eq!(
            (node.hypervisor, &*node.disk_front_end),
            (paths::hypervisor(), paths::disk_front_end())
        );
        assert!(!node.hypervisor_version.is_empty() && !node.hypervisor_reason.is_empty());
    }
}

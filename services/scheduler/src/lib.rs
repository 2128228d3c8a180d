//! Chooses the node for each sandbox, from what the nodes last reported.

mod placement;

use std::{collections::BTreeMap, time::Duration};

use coppice_proto::{
    Link, Reason,
    internal::{
        ListNodesRequest, ListNodesResponse, NodeStatus, PlaceRequest, Placement, ReportResponse,
        scheduler_server::{Scheduler, SchedulerServer},
    },
};
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::{Request, Response, Result};

/// A node that has not reported for this long gets no work.
const SILENCE: Duration = Duration::from_secs(30);

pub fn start() -> Link {
    Link::new(SchedulerServer::new(Nodes::default()))
}

#[derive(Default)]
struct Nodes(Mutex<BTreeMap<String, (Instant, NodeStatus)>>);

impl Nodes {
    fn live(&self) -> Vec<NodeStatus> {
        let mut nodes = self.0.lock();
        nodes.retain(|_, (heard, _)| heard.elapsed() < SILENCE);
        nodes.values().map(|(_, status)| status.clone()).collect()
    }
}

#[tonic::async_trait]
impl Scheduler for Nodes {
    async fn report(&self, call: Request<NodeStatus>) -> Result<Response<ReportResponse>> {
        let status = call.into_inner();
        let info =
            status.info.as_ref().ok_or_else(|| Reason::InvalidArgument.error("name the node"))?;
        self.0.lock().insert(info.id.clone(), (Instant::now(), status));
        Ok(Response::new(ReportResponse {}))
    }

    async fn place(&self, call: Request<PlaceRequest>) -> Result<Response<Placement>> {
        let node_id = placement::choose(self.live(), call.get_ref())?;
        Ok(Response::new(Placement { node_id }))
    }

    async fn list_nodes(
        &self,
        _: Request<ListNodesRequest>,
    ) -> Result<Response<ListNodesResponse>> {
        let nodes = self.live().into_iter().filter_map(|status| status.info).collect();
        Ok(Response::new(ListNodesResponse { nodes }))
    }
}

//! What the guest says of itself.

use std::sync::Arc;

use coppice_proto::v1::{
    GetEnvironmentRequest, GetEnvironmentResponse, GetLogsRequest, GetLogsResponse,
    GetMetricsRequest, GetMetricsResponse, monitor_server::Monitor,
};
use tonic::{Request, Response, Result};

use crate::{errors::Explain, server::Guest};

pub struct MonitorService(pub Arc<Guest>);

#[tonic::async_trait]
impl Monitor for MonitorService {
    async fn get_metrics(
        &self,
        _: Request<GetMetricsRequest>,
    ) -> Result<Response<GetMetricsResponse>> {
        let metrics = self.0.metrics.recent().or_status("reading the guest's metrics")?;
        Ok(Response::new(GetMetricsResponse { metrics }))
    }

    async fn get_logs(&self, _: Request<GetLogsRequest>) -> Result<Response<GetLogsResponse>> {
        Ok(Response::new(GetLogsResponse { entries: self.0.log.entries() }))
    }

    async fn get_environment(
        &self,
        _: Request<GetEnvironmentRequest>,
    ) -> Result<Response<GetEnvironmentResponse>> {
        Ok(Response::new(GetEnvironmentResponse { env: self.0.identity.get().env.clone() }))
    }
}

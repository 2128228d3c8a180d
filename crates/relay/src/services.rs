//! Each call, decoded and sent on. Decoding bounds a guest's messages, and drops its metadata.

use coppice_proto::{
    Replies,
    v1::{
        commands_client::CommandsClient, commands_server::Commands, files_client::FilesClient,
        files_server::Files, monitor_client::MonitorClient, monitor_server::Monitor,
        ports_client::PortsClient, ports_server::Ports, *,
    },
};
use tonic::{Request, Response, Result, Streaming};

use crate::{
    Hop, Relay, Router,
    replies::{self, Call},
    requests::{Breakage, peek},
    tunnel,
};

/// Routes a request and makes the same call there. Gives the hop and its answer.
macro_rules! pass {
    ($relay:ident, $client:ident::$method:ident($request:ident)) => {{
        let hop = $relay.0.route($request.extensions(), &$request.get_ref().sandbox_id).await?;
        let answer = hop.hear($client::new(hop.link()).$method($request.into_inner())).await;
        (hop, answer.map(Response::into_inner))
    }};
    ($relay:ident, $client:ident::$method:ident(stream $request:ident)) => {{
        let (_, call, mut rest) = $request.into_parts();
        let first = peek(&mut rest).await?;
        let hop = $relay.0.route(&call, &first.sandbox_id).await?;
        pass!(hop, $client::$method(first, rest))
    }};
    ($hop:ident, $client:ident::$method:ident($first:ident, $rest:ident)) => {{
        let breakage = Breakage::default();
        let mut client = $client::new(breakage.watch($hop.link()));
        let answer = $hop.hear(client.$method(breakage.clone().resume($first, $rest))).await;
        ($hop, answer.map(Response::into_inner).map_err(|error| breakage.error().unwrap_or(error)))
    }};
}

fn unary<T>((_, answer): (impl Hop, Result<T>)) -> Result<Response<T>> {
    answer.map(Response::new)
}

fn streamed<T: Send + 'static>(
    (hop, answer): (impl Hop, Result<Streaming<T>>),
) -> Result<Response<Replies<T>>> {
    Ok(Response::new(replies::forward(hop, answer?)))
}

#[tonic::async_trait]
impl<R: Router> Commands for Relay<R> {
    type ExecStream = Replies<CommandEvent>;
    type AttachStream = Replies<CommandEvent>;

    async fn exec(&self, call: Request<ExecRequest>) -> Result<Response<Self::ExecStream>> {
        let routed = self.0.route(call.extensions(), &call.get_ref().sandbox_id).await;
        let hop = routed.map_err(replies::not_started)?;
        let command_id = call.get_ref().command_id.clone();
        let answer = hop.hear(CommandsClient::new(hop.link()).exec(call.into_inner())).await;
        let events = replies::command(hop, answer.map(Response::into_inner), Call::Exec)?;
        Ok(Response::new(replies::begun(command_id, events)))
    }

    async fn attach(&self, call: Request<AttachRequest>) -> Result<Response<Self::AttachStream>> {
        let (hop, answer) = pass!(self, CommandsClient::attach(call));
        replies::command(hop, answer, Call::Attach).map(Response::new)
    }

    async fn write_stdin(
        &self,
        call: Request<WriteStdinRequest>,
    ) -> Result<Response<WriteStdinResponse>> {
        unary(pass!(self, CommandsClient::write_stdin(call)))
    }

    async fn kill(&self, call: Request<KillRequest>) -> Result<Response<KillResponse>> {
        unary(pass!(self, CommandsClient::kill(call)))
    }

    async fn resize(&self, call: Request<ResizeRequest>) -> Result<Response<ResizeResponse>> {
        unary(pass!(self, CommandsClient::resize(call)))
    }

    async fn list(
        &self,
        call: Request<ListCommandsRequest>,
    ) -> Result<Response<ListCommandsResponse>> {
        unary(pass!(self, CommandsClient::list(call)))
    }
}

#[tonic::async_trait]
impl<R: Router> Files for Relay<R> {
    type ReadStream = Replies<FileChunk>;
    type ReadArchiveStream = Replies<ArchiveChunk>;
    type ListStream = Replies<ListFilesResponse>;

    async fn read(&self, call: Request<ReadFileRequest>) -> Result<Response<Self::ReadStream>> {
        streamed(pass!(self, FilesClient::read(call)))
    }

    async fn write(
        &self,
        call: Request<Streaming<WriteFileRequest>>,
    ) -> Result<Response<FileInfo>> {
        unary(pass!(self, FilesClient::write(stream call)))
    }

    async fn copy(&self, call: Request<Streaming<CopyRequest>>) -> Result<Response<CopyResponse>> {
        unary(pass!(self, FilesClient::copy(stream call)))
    }

    async fn read_archive(
        &self,
        call: Request<PathRequest>,
    ) -> Result<Response<Self::ReadArchiveStream>> {
        streamed(pass!(self, FilesClient::read_archive(call)))
    }

    async fn write_archive(
        &self,
        call: Request<Streaming<WriteArchiveRequest>>,
    ) -> Result<Response<CopyResponse>> {
        unary(pass!(self, FilesClient::write_archive(stream call)))
    }

    async fn stat(&self, call: Request<PathRequest>) -> Result<Response<FileInfo>> {
        unary(pass!(self, FilesClient::stat(call)))
    }

    async fn make_directory(&self, call: Request<PathRequest>) -> Result<Response<FileInfo>> {
        unary(pass!(self, FilesClient::make_directory(call)))
    }

    async fn list(&self, call: Request<ListFilesRequest>) -> Result<Response<Self::ListStream>> {
        streamed(pass!(self, FilesClient::list(call)))
    }

    async fn r#move(&self, call: Request<MoveRequest>) -> Result<Response<FileInfo>> {
        unary(pass!(self, FilesClient::r#move(call)))
    }

    async fn remove(&self, call: Request<PathRequest>) -> Result<Response<RemoveResponse>> {
        unary(pass!(self, FilesClient::remove(call)))
    }

    async fn create_watch(&self, call: Request<CreateWatchRequest>) -> Result<Response<Watch>> {
        unary(pass!(self, FilesClient::create_watch(call)))
    }

    async fn read_watch(
        &self,
        call: Request<ReadWatchRequest>,
    ) -> Result<Response<ReadWatchResponse>> {
        unary(pass!(self, FilesClient::read_watch(call)))
    }

    async fn remove_watch(
        &self,
        call: Request<RemoveWatchRequest>,
    ) -> Result<Response<RemoveResponse>> {
        unary(pass!(self, FilesClient::remove_watch(call)))
    }
}

#[tonic::async_trait]
impl<R: Router> Ports for Relay<R> {
    type TunnelStream = Replies<TunnelResponse>;

    async fn tunnel(
        &self,
        call: Request<Streaming<TunnelRequest>>,
    ) -> Result<Response<Self::TunnelStream>> {
        let (_, call, mut rest) = call.into_parts();
        let first = peek(&mut rest).await?;
        let mut hop = self.0.route(&call, &first.sandbox_id).await?;
        let Some(socket) = hop.dial(first.port).await else {
            return streamed(pass!(hop, PortsClient::tunnel(first, rest)));
        };
        Ok(Response::new(replies::forward_until_departure(hop, tunnel(socket, first, rest))))
    }
}

#[tonic::async_trait]
impl<R: Router> Monitor for Relay<R> {
    async fn get_metrics(
        &self,
        call: Request<GetMetricsRequest>,
    ) -> Result<Response<GetMetricsResponse>> {
        unary(pass!(self, MonitorClient::get_metrics(call)))
    }

    async fn get_logs(&self, call: Request<GetLogsRequest>) -> Result<Response<GetLogsResponse>> {
        unary(pass!(self, MonitorClient::get_logs(call)))
    }

    async fn get_environment(
        &self,
        call: Request<GetEnvironmentRequest>,
    ) -> Result<Response<GetEnvironmentResponse>> {
        unary(pass!(self, MonitorClient::get_environment(call)))
    }
}

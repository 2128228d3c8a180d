//! Commands, which belong to the guest and outlive the calls that start and follow them.

mod cgroup;
mod command;
mod cooling;
mod input;
mod launch;
mod output;
mod pump;
mod reaper;
mod spawn;
mod stdio;
mod supervisor;
mod table;
mod tail;

use std::{io, sync::Arc, time::Duration};

use coppice_proto::{
    Replies,
    v1::{
        AttachRequest, CommandEvent, ExecRequest, KillRequest, KillResponse, ListCommandsRequest,
        ListCommandsResponse, ResizeRequest, ResizeResponse, WriteStdinRequest, WriteStdinResponse,
        commands_server::Commands,
    },
};
use tonic::{Request, Response, Result};

use self::{cgroup::Cgroups, command::Reader, cooling::Climate, reaper::Reaper, table::Table};
use crate::{errors::invalid, metrics, server::Guest};

#[derive(Clone)]
pub struct CommandService(Arc<Shared>);

struct Shared {
    guest: Arc<Guest>,
    table: Table,
    reaper: Arc<Reaper>,
    cgroups: Cgroups,
    climate: Climate,
}

impl CommandService {
    pub fn new(guest: Arc<Guest>) -> io::Result<Self> {
        let table = Table::new(metrics::total_memory()?);
        Ok(Self(Arc::new(Shared {
            guest,
            table,
            reaper: Reaper::start()?,
            cgroups: Cgroups::default(),
            climate: Climate::default(),
        })))
    }

    /// The guest has been restored.
    pub fn begin_life(&self, forget_finished: bool) {
        self.0.climate.begin_life();
        if forget_finished {
            self.0.table.forget_finished();
        }
    }

    pub fn idle_for(&self) -> Option<Duration> {
        self.0.table.idle_for()
    }
}

#[tonic::async_trait]
impl Commands for CommandService {
    type ExecStream = Replies<CommandEvent>;
    type AttachStream = Replies<CommandEvent>;

    async fn exec(&self, request: Request<ExecRequest>) -> Result<Response<Self::ExecStream>> {
        let request = request.into_inner();
        launch::validate(&request)?;
        let (command, is_new) = self.0.table.admit(&request)?;
        // Before the command starts, so that this reader misses nothing.
        let reader = Reader::attach(command.clone(), Some([0, 0]))?;
        if is_new {
            supervisor::start(self.0.clone(), command, request);
        }
        reader.events().await.map(Response::new)
    }

    async fn attach(
        &self,
        request: Request<AttachRequest>,
    ) -> Result<Response<Self::AttachStream>> {
        let request = request.into_inner();
        let offsets =
            (!request.unread_only).then_some([request.stdout_offset, request.stderr_offset]);
        let reader = Reader::attach(self.0.table.get(&request.command_id)?, offsets)?;
        reader.events().await.map(Response::new)
    }

    async fn write_stdin(
        &self,
        request: Request<WriteStdinRequest>,
    ) -> Result<Response<WriteStdinResponse>> {
        let WriteStdinRequest { command_id, offset, data, close, .. } = request.into_inner();
        let command = self.0.table.get(&command_id)?;
        let offset = command.input.lock().await.write(&command, offset, &data, close).await?;
        Ok(Response::new(WriteStdinResponse { offset }))
    }

    async fn kill(&self, request: Request<KillRequest>) -> Result<Response<KillResponse>> {
        let request = request.into_inner();
        let signal = if request.signal == 0 { libc::SIGKILL } else { request.signal };
        if !(1..=libc::SIGRTMAX()).contains(&signal) {
            return Err(invalid(format!("{signal} is not a signal")));
        }
        self.0.table.get(&request.command_id)?.signal(signal).await?;
        Ok(Response::new(KillResponse {}))
    }

    async fn resize(&self, request: Request<ResizeRequest>) -> Result<Response<ResizeResponse>> {
        let request = request.into_inner();
        let size = stdio::window(request.size.unwrap_or_default())?;
        self.0.table.get(&request.command_id)?.resize(size).await?;
        Ok(Response::new(ResizeResponse {}))
    }

    async fn list(
        &self,
        _: Request<ListCommandsRequest>,
    ) -> Result<Response<ListCommandsResponse>> {
        Ok(Response::new(ListCommandsResponse { commands: self.0.table.list() }))
    }
}

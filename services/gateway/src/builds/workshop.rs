//! One build's sandbox, and the snapshot that its steps have reached. A sandbox is started only
//! for the first step that the cache does not have.

use std::{sync::Arc, time::Duration};

use coppice_proto::{
    Link, OrInternal, Reason, ids,
    internal::{CacheRecord, SnapshotRecord},
    refusals::snapshot_not_found,
    time,
    v1::{
        CopyRequest, CreateRequest, CreateSnapshotRequest, ExecRequest, KillRequest, Outcome,
        PathRequest, Queueing, Resources, SandboxOptions, SandboxRef, Snapshot,
        command_event::Event, commands_client::CommandsClient, files_client::FilesClient,
        sandboxes_client::SandboxesClient, snapshots_client::SnapshotsClient,
    },
};
use coppice_records::{Guard, Transaction, keys};
use tonic::Result;

use super::{
    BUILD_LABEL, accounts, cache,
    context::Work,
    hidden_tenant,
    holds::Hold,
    job::{Job, TIME_LIMIT},
    log::Lines,
};
use crate::{Caller, Gateway};

/// After this long without room, the log says so.
const QUIET_WAIT: Duration = Duration::from_secs(30);

pub struct Workshop {
    pub gateway: Gateway,
    pub job: Arc<Job>,
    /// Acts as the hidden tenant.
    pub api: Link,
    /// Zeros: the snapshot's own.
    pub resources: Resources,
    /// The id of the snapshot reached.
    pub head: String,
    pub forced: bool,
    pub holds: Vec<Hold>,
    /// Its disk is the head's.
    sandbox: Option<Hold>,
}

impl Workshop {
    pub fn new(gateway: &Gateway, job: &Arc<Job>) -> Self {
        Self {
            api: gateway.api(Caller { tenant: hidden_tenant(&job.tenant), admin: false }),
            gateway: gateway.clone(),
            job: job.clone(),
            resources: Resources::default(),
            head: String::new(),
            forced: false,
            holds: Vec::new(),
            sandbox: None,
        }
    }

    /// Starts from a hidden copy of `source`, which has no start command.
    pub async fn stand_on(&mut self, source: &SnapshotRecord) -> Result<()> {
        self.head = source.id().into();
        let key = cache::digest(&self.head, b"source");
        if !self.recall(&key).await? {
            let own = source.snapshot.clone().unwrap_or_default();
            let Snapshot { resources, disk_only, node_local, .. } = own;
            let copy = SnapshotRecord {
                snapshot: Some(Snapshot { resources, disk_only, node_local, ..<_>::default() }),
                manifest: source.manifest.clone(),
                defaults: source.defaults.clone(),
                node_id: source.node_id.clone(),
                ..SnapshotRecord::default()
            };
            let id = self.derive(copy).await?;
            self.remember(key, id, 0).await?;
        }
        Ok(())
    }

    /// Records a hidden snapshot of layers that the head names, and gives its id.
    pub async fn derive(&mut self, mut record: SnapshotRecord) -> Result<String> {
        let id = ids::snapshot();
        self.hold(&id);
        record.tenant = hidden_tenant(&self.job.tenant);
        let snapshot = record.snapshot.get_or_insert_default();
        (snapshot.id, snapshot.created_at) = (id.clone(), Some(time::now()));
        let change = Transaction::new().when(Guard::present(&keys::snapshot(&self.head)));
        let written =
            self.gateway.records().commit(change.put(&keys::snapshot(&id), &record)).await?;
        written.map(|_| id).ok_or_else(|| snapshot_not_found(&self.head))
    }

    pub async fn perform(&mut self, work: Work) -> Result<()> {
        let key = cache::digest(&self.head, &work.fingerprint());
        if !self.forced && self.recall(&key).await? {
            self.job.note("Taken from the cache");
            return Ok(());
        }
        let sandbox_id = self.sandbox().await?;
        if !self.change_disk(work, sandbox_id.clone()).await? {
            return self.remember(key, self.head.clone(), 0).await;
        }
        let request = CreateSnapshotRequest { sandbox_id, disk_only: true, ..<_>::default() };
        let snapshot = SnapshotsClient::new(self.api.clone()).create(request).await?.into_inner();
        self.hold(&snapshot.id);
        self.remember(key, snapshot.id, snapshot.added_disk_bytes).await
    }

    /// False if there was nothing to do.
    async fn change_disk(&self, work: Work, sandbox_id: String) -> Result<bool> {
        let mut files = FilesClient::new(self.api.clone());
        match work {
            Work::Flush => {}
            Work::Run(request) => self.run(ExecRequest { sandbox_id, ..request }).await?,
            Work::Copy { upload_key, request } => {
                let request = CopyRequest { sandbox_id, ..request };
                self.gateway.copy_upload(&self.job.tenant, &upload_key, files, request).await?;
            }
            Work::Directory(request) => {
                return match files.make_directory(PathRequest { sandbox_id, ..request }).await {
                    Err(error) if Reason::of(&error) == Some(Reason::FileExists) => Ok(false),
                    made => made.map(|_| true),
                };
            }
            Work::Account(step) => return accounts::ensure(files, sandbox_id, step).await,
        }
        Ok(true)
    }

    async fn run(&self, request: ExecRequest) -> Result<()> {
        let mut commands = CommandsClient::new(self.api.clone());
        let mut kill = KillRequest { sandbox_id: request.sandbox_id.clone(), ..<_>::default() };
        let mut events = commands.exec(request).await?.into_inner();
        let (log, [mut stdout, mut stderr]) = (&self.job.log, <[Lines; 2]>::default());
        let exit = loop {
            let event = events.message().await?.and_then(|it| it.event);
            match event.ok_or("it ended with no exit").or_internal("following a command")? {
                Event::Started(started) => kill.command_id = started.command_id,
                Event::Stdout(output) => log.send_modify(|log| stdout.feed(&output.data, log)),
                Event::Stderr(output) => log.send_modify(|log| stderr.feed(&output.data, log)),
                Event::Exit(exit) => break exit,
            }
        };
        log.send_modify(|log| {
            [&mut stdout, &mut stderr].into_iter().for_each(|lines| lines.flush(log))
        });
        let how = match exit.outcome() {
            // What it left running would not be there after a restore from the cache.
            Outcome::Exited if exit.code == 0 => return commands.kill(kill).await.map(drop),
            Outcome::OutOfMemory => "ran out of memory".into(),
            Outcome::GuestStopped => "stopped the machine".into(),
            Outcome::Signalled => format!("was ended by signal {}", exit.signal),
            _ => format!("exited with code {}", exit.code),
        };
        Err(Reason::BuildFailed.error(format!(
            "the command {how}{}{}",
            stdout.tail(),
            stderr.tail()
        )))
    }

    async fn recall(&mut self, key: &str) -> Result<bool> {
        let Some(found) = self.gateway.cached(&self.job.tenant, key).await? else {
            return Ok(false);
        };
        if found.id != self.head {
            self.close().await;
            self.head.clone_from(&found.id);
        }
        self.holds.push(found);
        Ok(true)
    }

    async fn remember(&mut self, key: String, snapshot_id: String, bytes: u64) -> Result<()> {
        let parent_id = std::mem::replace(&mut self.head, snapshot_id.clone());
        let tenant = self.job.tenant.clone();
        let entry = CacheRecord { tenant, key, snapshot_id, parent_id, bytes, ..<_>::default() };
        self.gateway.records().commit(cache::put(Transaction::new(), entry)).await.map(drop)
    }

    fn hold(&mut self, id: &str) {
        self.holds.push(self.gateway.builds.holds.hold(id));
    }

    /// The id of a running sandbox whose disk is the head's.
    pub async fn sandbox(&mut self) -> Result<String> {
        if let Some(sandbox) = &self.sandbox {
            return Ok(sandbox.id.clone());
        }
        let options = SandboxOptions {
            timeout: Some(time::span(TIME_LIMIT)),
            labels: [(BUILD_LABEL.into(), self.job.build_id.clone())].into(),
            queueing: Some(Queueing { max_wait: Some(time::span(QUIET_WAIT)), ..<_>::default() }),
            ..SandboxOptions::default()
        };
        let request = CreateRequest {
            template: self.head.clone(),
            resources: Some(self.resources),
            options: Some(options),
            ..CreateRequest::default()
        };
        let create =
            || async { SandboxesClient::new(self.api.clone()).create(request.clone()).await };
        let id = self.job.with_room(create).await?.into_inner().id;
        self.sandbox = Some(self.gateway.builds.holds.hold(&id));
        Ok(id)
    }

    /// Deletes the sandbox, if there is one.
    pub async fn close(&mut self) {
        let Some(sandbox) = &self.sandbox else { return };
        let request = SandboxRef { sandbox_id: sandbox.id.clone() };
        if let Err(error) = SandboxesClient::new(self.api.clone()).delete(request).await {
            tracing::warn!(build = self.job.build_id, "deleting its sandbox: {}", error.message());
        }
        self.sandbox = None;
    }
}

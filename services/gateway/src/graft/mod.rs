//! Paths taken from one sandbox and put into others.
//!
//! The archives come from a hostile guest and are never opened here. Each is unpacked by the
//! child's agent into a directory that holds nothing else, which no entry or link can leave.

mod paths;
mod spool;

use std::{future::ready, time::Duration};

use coppice_proto::{
    Link, Reason, ids,
    v1::{Graft, MoveRequest, PathRequest, WriteArchiveRequest, files_client::FilesClient},
};
use coppice_relay::Hop;
use futures::{StreamExt, stream};
use tokio::time::timeout;
use tonic::Result;

use self::spool::Spool;
pub use self::{paths::checked, spool::SpoolBudget};
use crate::{Caller, Gateway, call::WaitLimit, launch::Order};

/// For reading all the paths, and again for writing them into one child.
const TIME_LIMIT: Duration = Duration::from_secs(600);
const ROOT: &str = "0";

/// The named paths, as the other sandbox had them.
pub struct Scion {
    spool: Spool,
    paths: Vec<String>,
    /// For each path. `None`: the sandbox lacks it.
    archives: Vec<Option<Archive>>,
}

struct Archive {
    is_directory: bool,
    /// In the spool.
    bytes: std::ops::Range<u64>,
}

/// One sandbox's files, as root.
struct Files {
    client: FilesClient<Link>,
    sandbox_id: String,
}

impl Gateway {
    #[tracing::instrument(target = "phase", name = "graft_read", skip_all)]
    pub(crate) async fn cut_scion(
        &self,
        caller: &Caller,
        graft: &Graft,
        limit: WaitLimit,
    ) -> Result<Scion> {
        let mut files = self.files(caller, &graft.sandbox_id, limit).await?;
        let (mut spool, mut archives) = (Spool::new(&self.state.spool).await?, Vec::new());
        in_time(async {
            for path in &graft.paths {
                archives.push(match files.read(path, &mut spool).await {
                    Err(error) if Reason::of(&error) == Some(Reason::FileNotFound) => None,
                    archive => Some(archive?),
                });
            }
            Ok(())
        })
        .await?;
        metrics::counter!("coppice_gateway_graft_bytes_total").increment(spool.len());
        Ok(Scion { spool, paths: graft.paths.clone(), archives })
    }

    #[tracing::instrument(target = "phase", name = "graft_write", skip_all)]
    pub(crate) async fn graft(
        &self,
        order: &Order,
        scion: &Scion,
        child_id: &str,
        is_leftover: bool,
    ) -> Result<()> {
        let mut files = self.files(&order.caller, child_id, order.limit).await?;
        in_time(async {
            let places = paths::places(&mut files, &scion.paths, is_leftover).await?;
            for (place, archive) in places.iter().zip(&scion.archives) {
                if let Some(place) = place {
                    files.replace(place, archive.as_ref(), &scion.spool).await?;
                }
            }
            Ok(())
        })
        .await
    }

    async fn files(&self, caller: &Caller, sandbox_id: &str, limit: WaitLimit) -> Result<Files> {
        let link = self.hop(caller, sandbox_id, limit).await?.link();
        Ok(Files { client: FilesClient::new(link), sandbox_id: sandbox_id.into() })
    }
}

impl Files {
    fn at(&self, path: &str) -> PathRequest {
        PathRequest { sandbox_id: self.sandbox_id.clone(), path: path.into(), user: ROOT.into() }
    }

    async fn read(&mut self, path: &str, spool: &mut Spool) -> Result<Archive> {
        let mut chunks = self.client.read_archive(self.at(path)).await?.into_inner();
        let (start, mut is_directory) = (spool.len(), None);
        while let Some(chunk) = chunks.message().await? {
            is_directory.get_or_insert(chunk.directory);
            spool.append(chunk.data).await?;
        }
        Ok(Archive { is_directory: is_directory.unwrap_or(false), bytes: start..spool.len() })
    }

    async fn replace(
        &mut self,
        path: &str,
        archive: Option<&Archive>,
        spool: &Spool,
    ) -> Result<()> {
        self.client.remove(self.at(path)).await?;
        let Some(archive) = archive else { return Ok(()) };
        if archive.is_directory {
            return self.unpack(path, archive, spool).await;
        }
        // Unpacked beside its neighbours, a reply that holds other names would replace them.
        let (parent, name) = paths::split(path);
        let staging = format!("{parent}/.graft-{}", ids::random());
        self.unpack(&staging, archive, spool).await?;
        let PathRequest { sandbox_id, path: source, user } = self.at(&format!("{staging}/{name}"));
        self.client
            .r#move(MoveRequest { sandbox_id, source, destination: path.into(), user })
            .await?;
        self.client.remove(self.at(&staging)).await.map(drop)
    }

    async fn unpack(&mut self, directory: &str, archive: &Archive, spool: &Spool) -> Result<()> {
        let PathRequest { sandbox_id, path, user } = self.at(directory);
        let first =
            WriteArchiveRequest { sandbox_id, path, user, keep_owners: true, ..<_>::default() };
        let data = spool.read(archive.bytes.clone());
        let data = data.map(|data| data.map(|data| WriteArchiveRequest { data, ..<_>::default() }));
        let last = WriteArchiveRequest { finish: true, ..<_>::default() };
        // After a read error there is no `finish`, which the guest refuses.
        let parts = stream::iter([Ok(first)]).chain(data).chain(stream::iter([Ok(last)]));
        self.client.write_archive(parts.scan((), |(), part| ready(part.ok()))).await.map(drop)
    }
}

async fn in_time(work: impl Future<Output = Result<()>>) -> Result<()> {
    let minutes = TIME_LIMIT.as_secs() / 60;
    let late = |_| Reason::GuestUnresponsive.error(format!("a graft took over {minutes} minutes"));
    timeout(TIME_LIMIT, work).await.map_err(late)?
}

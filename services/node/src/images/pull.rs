//! From a reference to its snapshot, which usually exists already.

use coppice_oci::Source;
use coppice_proto::{
    OrInternal, Reason, Replies,
    internal::{NodePullRequest, SnapshotRecord},
    v1::{Image, PullEvent, PullProgress, PullRequest, Resources, Snapshot, pull_event::Event},
};
use futures::{FutureExt, StreamExt};
use prost::Message;
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tonic::Result;

use super::Order;
use crate::{Node, snapshot};

impl Node {
    /// The pull goes on if the stream is dropped, since its caller is likely to try again.
    pub(crate) fn pull_image(&self, request: NodePullRequest) -> Result<Replies<PullEvent>> {
        self.must_be_open()?;
        let PullRequest { image, resources, boot } = request.pull.unwrap_or_default();
        let (progress, reports) = watch::channel(PullProgress::default());
        let node = self.clone();
        let pull = self.tasks.spawn(async move {
            let (image, resources) = (image.unwrap_or_default(), resources.unwrap_or_default());
            let record = node.snapshot_of(request.tenant, &image, resources, progress).await?;
            let snapshot = record.snapshot.clone().unwrap_or_default();
            if boot {
                let _seat = node.wait_for_seat().await?;
                node.booted_copy(record, snapshot.resources.unwrap_or_default()).await?;
            }
            Ok(Event::Snapshot(snapshot))
        });
        let last = pull.map(|ended| ended.or_internal("pulling an image")?).into_stream();
        let events =
            WatchStream::from_changes(reports).map(|it| Ok(Event::Progress(it))).chain(last);
        Ok(events.map(|event| event.map(|it| PullEvent { event: Some(it) })).boxed())
    }

    async fn snapshot_of(
        &self,
        tenant: String,
        image: &Image,
        resources: Resources,
        progress: watch::Sender<PullProgress>,
    ) -> Result<SnapshotRecord> {
        let repository = self.images.registries.open(image).await?;
        let identity = format!("{tenant}/{}/{}/", image.reference, repository.digest());
        let id = snapshot::id_for(&[identity.as_bytes(), &resources.encode_to_vec()]);

        let mut turn = tokio::select! {
            biased;
            turn = self.images.turns.take(id.clone()) => turn,
            () = progress.closed() => return Err(Reason::Unavailable.error("the caller hung up")),
        };
        if let Some(record) = self.usable_snapshot(&id).await? {
            self.renew_credentials(&record, image).await?;
            return Ok(record);
        }
        if let Some(failure) = turn.clone() {
            return Err(failure);
        }
        let snapshot = Snapshot { id, image: image.reference.clone(), ..Snapshot::default() };
        let order = Order { tenant, snapshot, resources, progress };
        let source = Source::Registry(repository);
        let pulled = async {
            match source.describe().await? {
                description if description.overlaybd => {
                    self.adopt(&order, image, description).await
                }
                description => self.convert(&order, &source, description).await,
            }
        };
        pulled.await.inspect_err(|failure| *turn = Some(failure.clone()))
    }
}

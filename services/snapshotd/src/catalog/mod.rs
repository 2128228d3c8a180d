//! Snapshots and their template names.

mod changes;
mod lookup;

use coppice_proto::{
    internal::{
        KeepRequest, ListCatalogRequest, PublishResponse, SnapshotQuery, SnapshotRecord,
        catalog_server::Catalog,
    },
    paging::Page,
    v1::{DeleteResponse, ListSnapshotsResponse, Snapshot},
};
use coppice_records::{Mirror, Records};
use tonic::{Request, Response, Result};

use self::lookup::{is_import, is_visible, resolve};

pub struct Snapshots {
    pub records: Records,
    pub all: Mirror<SnapshotRecord>,
}

#[tonic::async_trait]
impl Catalog for Snapshots {
    async fn publish(&self, call: Request<SnapshotRecord>) -> Result<Response<PublishResponse>> {
        self.records.change(|view| changes::publish(view, call.get_ref())).await?;
        Ok(Response::new(PublishResponse {}))
    }

    async fn keep(&self, call: Request<KeepRequest>) -> Result<Response<Snapshot>> {
        let KeepRequest { snapshot, name } = call.into_inner();
        let query = snapshot.unwrap_or_default();
        self.records.change(|view| changes::keep(view, &query, &name)).await.map(Response::new)
    }

    async fn resolve(&self, call: Request<SnapshotQuery>) -> Result<Response<SnapshotRecord>> {
        Ok(Response::new(resolve(&self.records.view(), call.get_ref()).await?.value))
    }

    async fn list(
        &self,
        call: Request<ListCatalogRequest>,
    ) -> Result<Response<ListSnapshotsResponse>> {
        let ListCatalogRequest { tenant, filter } = call.into_inner();
        let filter = filter.unwrap_or_default();
        let matches = |wanted: &str, found: &str| wanted.is_empty() || wanted == found;
        let passes = |it: &&Snapshot| {
            matches(&filter.sandbox_id, &it.sandbox_id)
                && matches(&filter.name, &it.name)
                && matches(&filter.lease_id, &it.lease_id)
                && filter.labels.iter().all(|(key, value)| it.labels.get(key) == Some(value))
                && !(filter.captures_only && is_import(it))
        };
        self.all.caught_up().await?;
        let records = self.all.values();
        let visible = records.iter().filter(|stored| is_visible(&stored.value, &tenant));
        let found = visible.flat_map(|stored| &stored.value.snapshot).filter(passes).cloned();
        let page = Page { size: filter.page_size, token: &filter.page_token, oldest_first: false };
        let (snapshots, next_page_token) =
            page.of(found.collect(), |it| (it.created_at, &it.id))?;
        Ok(Response::new(ListSnapshotsResponse { snapshots, next_page_token }))
    }

    async fn delete(&self, call: Request<SnapshotQuery>) -> Result<Response<DeleteResponse>> {
        self.records.change(|view| changes::delete(view, call.get_ref())).await?;
        Ok(Response::new(DeleteResponse {}))
    }
}

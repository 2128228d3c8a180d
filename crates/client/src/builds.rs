//! Templates, their tags and their builds.

use tokio::io::AsyncRead;

use crate::{
    Client, Reason, Result, paging,
    retry::{Repeat, rpc},
    upload, v1,
};

/// A build on the server. It goes on when this is dropped.
#[derive(Clone, Debug)]
pub struct Build {
    client: Client,
    reference: v1::BuildRef,
}

impl Client {
    /// The build waits for its uploads and then for [`Build::start`].
    pub async fn create_build(&self, request: v1::CreateBuildRequest) -> Result<Build> {
        let name = request.name.clone();
        let build = self.call_as(Repeat::NoEffect, rpc!(templates.create_build), request).await?;
        Ok(self.build(&name, &build.id))
    }

    /// A handle to an existing build. This makes no call.
    pub fn build(&self, template: &str, id: &str) -> Build {
        let reference = v1::BuildRef { name: template.into(), build_id: id.into() };
        Build { client: self.clone(), reference }
    }

    /// Stores a tar of `size` bytes for copy steps, unless one is stored under `key` already.
    pub async fn upload_tar(
        &self,
        key: &str,
        size: u64,
        tar: impl AsyncRead + Unpin,
    ) -> Result<()> {
        if self.call(rpc!(templates.find_upload), v1::UploadRef { key: key.into() }).await?.present
        {
            return Ok(());
        }
        let message = |data, _last| v1::UploadRequest { key: key.into(), size, data };
        upload::send(self, tar, message, rpc!(templates.upload)).await.map(drop)
    }

    pub async fn get_template(&self, name: &str) -> Result<v1::Template> {
        self.call(rpc!(templates.get), v1::TemplateRef { name: name.into() }).await
    }

    /// Every template that this tenant can use, newest first.
    pub async fn list_templates(&self) -> Result<Vec<v1::Template>> {
        paging::all(String::new(), |page_token| async {
            let request = v1::ListTemplatesRequest { page_token, ..<_>::default() };
            let page = self.call(rpc!(templates.list), request).await?;
            Ok((page.templates, page.next_page_token))
        })
        .await
    }

    pub async fn delete_template(&self, name: &str) -> Result<()> {
        let request = v1::TemplateRef { name: name.into() };
        self.remove(rpc!(templates.delete), request, Reason::SnapshotNotFound).await
    }

    /// `target` is `name`, `name:tag` or `name:<build id>`.
    pub async fn tag(&self, target: &str, tags: &[impl AsRef<str>]) -> Result<v1::Build> {
        let request = v1::TagRequest { target: target.into(), tags: owned(tags) };
        self.call(rpc!(templates.tag), request).await
    }

    pub async fn untag(&self, name: &str, tags: &[impl AsRef<str>]) -> Result<v1::Template> {
        let request = v1::UntagRequest { name: name.into(), tags: owned(tags) };
        self.call(rpc!(templates.untag), request).await
    }

    pub async fn clear_build_cache(&self) -> Result<()> {
        self.call(rpc!(templates.clear_cache), v1::ClearCacheRequest {}).await.map(drop)
    }
}

impl Build {
    pub fn id(&self) -> &str {
        &self.reference.build_id
    }

    pub async fn start(&self, recipe: v1::Recipe) -> Result<()> {
        let (build, recipe) = (Some(self.reference.clone()), Some(recipe));
        let request = v1::StartBuildRequest { build, recipe };
        self.client.call_as(Repeat::NoEffect, rpc!(templates.start_build), request).await.map(drop)
    }

    /// Passes on the whole log, and returns once the build is ready. Its failure is the error.
    pub async fn follow(&self, mut read: impl FnMut(v1::BuildLogEntry)) -> Result<v1::Build> {
        let build = Some(self.reference.clone());
        let mut request = v1::ReadBuildRequest { build, log_offset: 0, wait: true };
        loop {
            let v1::ReadBuildResponse { build, entries } =
                self.client.call(rpc!(templates.read_build), request.clone()).await?;
            if let Some(mut build) = build.filter(|it| it.is_finished() && entries.is_empty()) {
                return build
                    .failure
                    .take()
                    .map_or(Ok(build), |it| Err(tonic::Status::from(it).into()));
            }
            request.log_offset += entries.len() as u32;
            entries.into_iter().for_each(&mut read);
        }
    }

    pub async fn cancel(&self) -> Result<v1::Build> {
        self.client.call(rpc!(templates.cancel_build), self.reference.clone()).await
    }
}

fn owned(tags: &[impl AsRef<str>]) -> Vec<String> {
    tags.iter().map(|tag| tag.as_ref().into()).collect()
}

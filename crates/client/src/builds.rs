//! Templates, their tags and their builds.

use tokio::io::AsyncRead;

use crate::{Client, Result, retry, upload, v1};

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
        let build = self.raw().templates().create_build(request).await?.into_inner();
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
        let mut templates = self.raw().templates();
        if templates.find_upload(v1::UploadRef { key: key.into() }).await?.get_ref().present {
            return Ok(());
        }
        let message = |data, _last| v1::UploadRequest { key: key.into(), size, data };
        upload::send(tar, message, |messages| templates.upload(messages)).await.map(drop)
    }

    pub async fn get_template(&self, name: &str) -> Result<v1::Template> {
        Ok(self.raw().templates().get(v1::TemplateRef { name: name.into() }).await?.into_inner())
    }

    /// Every template that this tenant can use, newest first.
    pub async fn list_templates(&self) -> Result<Vec<v1::Template>> {
        let (mut request, mut templates) = (v1::ListTemplatesRequest::default(), Vec::new());
        loop {
            let page = self.raw().templates().list(request.clone()).await?.into_inner();
            templates.extend(page.templates);
            if page.next_page_token.is_empty() {
                return Ok(templates);
            }
            request.page_token = page.next_page_token;
        }
    }

    pub async fn delete_template(&self, name: &str) -> Result<()> {
        self.raw().templates().delete(v1::TemplateRef { name: name.into() }).await?;
        Ok(())
    }

    /// `target` is `name`, `name:tag` or `name:<build id>`.
    pub async fn tag(&self, target: &str, tags: &[impl AsRef<str>]) -> Result<v1::Build> {
        let request = v1::TagRequest { target: target.into(), tags: owned(tags) };
        Ok(self.raw().templates().tag(request).await?.into_inner())
    }

    pub async fn untag(&self, name: &str, tags: &[impl AsRef<str>]) -> Result<v1::Template> {
        let request = v1::UntagRequest { name: name.into(), tags: owned(tags) };
        Ok(self.raw().templates().untag(request).await?.into_inner())
    }

    pub async fn clear_build_cache(&self) -> Result<()> {
        self.raw().templates().clear_cache(v1::ClearCacheRequest {}).await?;
        Ok(())
    }
}

impl Build {
    pub fn id(&self) -> &str {
        &self.reference.build_id
    }

    pub async fn start(&self, recipe: v1::Recipe) -> Result<()> {
        let (build, recipe) = (Some(self.reference.clone()), Some(recipe));
        self.client.raw().templates().start_build(v1::StartBuildRequest { build, recipe }).await?;
        Ok(())
    }

    /// Passes on the whole log, and returns once the build is ready. Its failure is the error.
    pub async fn follow(&self, mut read: impl FnMut(v1::BuildLogEntry)) -> Result<v1::Build> {
        let build = Some(self.reference.clone());
        let mut request = v1::ReadBuildRequest { build, log_offset: 0, wait: true };
        loop {
            let next =
                || async { Ok(self.client.raw().templates().read_build(request.clone()).await?) };
            let v1::ReadBuildResponse { build, entries } = retry::repeat(next).await?.into_inner();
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
        Ok(self.client.raw().templates().cancel_build(self.reference.clone()).await?.into_inner())
    }
}

fn owned(tags: &[impl AsRef<str>]) -> Vec<String> {
    tags.iter().map(|tag| tag.as_ref().into()).collect()
}

//! Registries, through `oci-client`.

use std::{collections::VecDeque, io, net::Ipv4Addr, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_net::Egress;
use coppice_proto::{OrInternal, Reason, Replies, v1::Image};
use futures::{StreamExt, TryStreamExt};
use oci_client::{
    Client, Reference, RegistryOperation,
    client::{BlobResponse, ClientConfig, ClientProtocol},
    errors::OciDistributionError,
    manifest::{
        IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
        OCI_IMAGE_MEDIA_TYPE,
    },
    secrets::RegistryAuth,
};
use parking_lot::Mutex;
use tokio_util::io::{StreamReader, SyncIoBridge};
use tonic::Result;

use crate::{
    Blob, Layer, MAX_DOCUMENT_BYTES,
    errors::{classify, root_cause},
    guard::Guard,
    invalid,
    layer::check_digest,
};

const MAX_CLIENTS: usize = 64;
const MAX_REFERENCE_BYTES: usize = 512;
const MAX_CREDENTIAL_BYTES: usize = 16 << 10;
/// How much of a body can fill sockets' buffers before its head is read.
const IN_FLIGHT_BYTES: u64 = 32 << 20;
const PATIENCE: Duration = Duration::from_secs(60);
const MANIFEST_TYPES: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];

/// Keeps a client for each registry and login lately used, with its open connections.
#[derive(Clone)]
pub struct Registries {
    egress: Egress,
    /// Most recently used first.
    clients: Arc<Mutex<VecDeque<Arc<Login>>>>,
}

struct Login {
    identity: (String, ClientProtocol, RegistryAuth),
    client: Client,
    guard: Guard,
}

/// One image, as its reference meant when it was opened.
#[derive(Clone)]
pub struct Repository {
    registries: Registries,
    login: Arc<Login>,
    reference: Reference,
    digest: String,
}

impl Registries {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but aws-lc is slow to build"
    )]
    pub fn new(egress: Egress) -> Self {
        // It fails only if another part of the program has done the same.
        let _ = rustls::crypto::ring::default_provider().install_default();
        Self { egress, clients: Arc::default() }
    }

    /// Logs in afresh and asks for the image, so this succeeds only for one who may pull it now.
    pub async fn open(&self, image: &Image) -> Result<Repository> {
        let mut repository = self.repository(image).await?;
        let Repository { login, reference, .. } = &repository;
        let auth = &login.identity.2;
        repository.ask(login.client.auth(reference, auth, RegistryOperation::Pull)).await?;
        repository.digest =
            repository.ask(login.client.fetch_manifest_digest(reference, auth)).await?;
        check_digest(&repository.digest)?;
        Ok(repository)
    }

    /// Part of a blob. `length` must be above zero.
    pub async fn read(
        &self,
        image: &Image,
        digest: &str,
        offset: u64,
        length: u64,
    ) -> Result<Replies<Bytes>> {
        let repository = self.repository(image).await?;
        let Repository { login, reference, .. } = &repository;
        let range = login.client.pull_blob_stream_partial(reference, digest, offset, Some(length));
        let _head_start = login.guard.allow(IN_FLIGHT_BYTES);
        match repository.ask(range).await? {
            BlobResponse::Partial(body) => Ok(repository.receive(body.stream, length)),
            BlobResponse::Full(body) if body.content_length == Some(length) => {
                Ok(repository.receive(body.stream, length))
            }
            BlobResponse::Full(_) => {
                Err(invalid("the registry does not serve ranges, which overlaybd needs"))
            }
        }
    }

    async fn repository(&self, image: &Image) -> Result<Repository> {
        let (reference, protocol) = parse(image)?;
        let auth = match (image.username.as_str(), image.password.as_str()) {
            ("", "") => RegistryAuth::Anonymous,
            (username, password) => RegistryAuth::Basic(username.into(), password.into()),
        };
        let identity = (reference.resolve_registry().to_owned(), protocol, auth);
        let known = self
            .clients
            .lock()
            .iter()
            .find(|it| it.identity == identity && it.guard.is_alive())
            .cloned();
        let login = match known {
            Some(login) => login,
            None => Arc::new(self.connect(identity).await?),
        };
        let mut clients = self.clients.lock();
        clients.retain(|it| it.identity != login.identity);
        clients.push_front(login.clone());
        clients.truncate(MAX_CLIENTS);
        Ok(Repository { registries: self.clone(), login, reference, digest: String::new() })
    }

    async fn connect(&self, identity: (String, ClientProtocol, RegistryAuth)) -> Result<Login> {
        const CONNECTING: &str = "making a registry client";
        let guard = Guard::start(self.egress.clone()).await.or_internal(CONNECTING)?;
        let config = ClientConfig {
            protocol: identity.1.clone(),
            http_proxy: Some(guard.url.clone()),
            https_proxy: Some(guard.url.clone()),
            connect_timeout: Some(PATIENCE / 4),
            read_timeout: Some(PATIENCE),
            ..ClientConfig::default()
        };
        // It reads the system's certificates.
        let client = tokio::task::spawn_blocking(|| Client::try_from(config)).await;
        let client = client.or_internal(CONNECTING)?.or_internal(CONNECTING)?;
        client.store_auth_if_needed(&identity.0, &identity.2).await;
        Ok(Login { identity, client, guard })
    }
}

impl Repository {
    /// Of its index or manifest.
    pub fn digest(&self) -> &str {
        &self.digest
    }

    pub(crate) async fn manifest(&self, digest: &str) -> Result<Bytes> {
        let pinned = self.reference.clone_with_digest(digest.into());
        let Login { client, identity, .. } = &*self.login;
        Ok(self.ask(client.pull_manifest_raw(&pinned, &identity.2, &MANIFEST_TYPES)).await?.0)
    }

    pub(crate) async fn config(&self, digest: &str) -> Result<Bytes> {
        let mut bytes = Vec::new();
        self.ask(self.login.client.pull_blob(&self.reference, digest, &mut bytes)).await?;
        Ok(bytes.into())
    }

    /// With a client of its own, so that no other answer can spend a layer's large allowance.
    pub(crate) async fn blob(&self, layer: &Layer) -> Result<Blob> {
        let login = Arc::new(self.registries.connect(self.login.identity.clone()).await?);
        Self { login, ..self.clone() }.download(layer).await
    }

    async fn download(&self, layer: &Layer) -> Result<Blob> {
        let digest = layer.digest.as_deref().unwrap_or_default();
        let _head_start = self.login.guard.allow(IN_FLIGHT_BYTES);
        let body = self.ask(self.login.client.pull_blob_stream(&self.reference, digest)).await?;
        if let Some(length) = body.content_length.filter(|length| *length < layer.size) {
            return Err(invalid(format!(
                "layer {digest} is cut short: {length} of {} bytes",
                layer.size
            )));
        }
        let body = self.receive(body.stream, layer.size).map_err(io::Error::other);
        Ok(Box::new(SyncIoBridge::new(StreamReader::new(body))))
    }

    async fn ask<T>(
        &self,
        call: impl Future<Output = Result<T, OciDistributionError>>,
    ) -> Result<T> {
        let _allowance = self.login.guard.allow(MAX_DOCUMENT_BYTES * 2);
        call.await.map_err(|error| classify(error, &self.reference.whole(), &self.login.guard))
    }

    fn receive(
        &self,
        body: futures::stream::BoxStream<'static, io::Result<Bytes>>,
        length: u64,
    ) -> Replies<Bytes> {
        // TLS and HTTP add their own bytes.
        let allowance =
            self.login.guard.allow(length.saturating_mul(2).saturating_add(MAX_DOCUMENT_BYTES));
        let held = (self.login.clone(), allowance);
        let image = self.reference.whole();
        body.map_err(move |error| {
            let _ = &held;
            Reason::RegistryUnavailable
                .error(format!("a blob of {image} is cut short: {}", root_cause(&error)))
        })
        .boxed()
    }
}

/// As in Docker, a registry on loopback speaks plain HTTP. A scheme in front overrides that.
fn parse(image: &Image) -> Result<(Reference, ClientProtocol)> {
    let refuse = |why: String| Reason::InvalidArgument.error(why);
    if image.reference.len() > MAX_REFERENCE_BYTES
        || image.username.len() + image.password.len() > MAX_CREDENTIAL_BYTES
    {
        return Err(refuse(format!(
            "an image reference has at most {MAX_REFERENCE_BYTES} bytes, and its credentials {MAX_CREDENTIAL_BYTES}"
        )));
    }
    let (scheme, text) = image.reference.split_once("://").unwrap_or(("", &image.reference));
    let reference: Reference = text
        .parse()
        .map_err(|error| refuse(format!("the image reference is malformed: {error}")))?;
    let host = reference.registry().split(':').next().unwrap_or_default();
    let on_loopback =
        host == "localhost" || host.parse::<Ipv4Addr>().is_ok_and(|it| it.is_loopback());
    match scheme {
        "http" => Ok((reference, ClientProtocol::Http)),
        "" | "docker" if on_loopback => Ok((reference, ClientProtocol::Http)),
        "" | "docker" | "https" => Ok((reference, ClientProtocol::Https)),
        _ => Err(refuse(format!("{scheme:?} is no registry's scheme"))),
    }
}

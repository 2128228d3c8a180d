//! From an index or manifest to the one image that runs here.

use std::collections::BTreeMap;

use bytes::Bytes;
use coppice_proto::Reason;
use serde::{Deserialize, de::DeserializeOwned};
use tonic::Result;

use crate::{
    Description, Layer, MAX_INDEX_DEPTH, Source, archive,
    config::Config,
    invalid,
    layer::{check_digest, digest_of},
};

const OVERLAYBD: &str = "containerd.io/snapshot/overlaybd/";

/// An index or a manifest.
#[derive(Deserialize)]
pub struct Document {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    #[serde(default)]
    media_type: String,
    digest: String,
    size: u64,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

pub fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|error| invalid(format!("the image's {what} is malformed: {error}")))
}

pub async fn describe(source: &Source, digest: &str) -> Result<Description> {
    let mut digest = digest.to_owned();
    for _ in 0..=MAX_INDEX_DEPTH {
        let document: Document = parse("manifest", &fetch(source, Part::Manifest, &digest).await?)?;
        match document.config {
            Some(config) => {
                return describe_image(source, config, document.layers.unwrap_or_default()).await;
            }
            None => digest = document.choose()?,
        }
    }
    Err(invalid(format!("the image's indexes nest more than {MAX_INDEX_DEPTH} deep")))
}

impl Document {
    /// The digest of this index's entry for linux/amd64.
    pub fn choose(self) -> Result<String> {
        let mut entries =
            self.manifests.ok_or_else(|| invalid("the manifest is not of schema 2 or OCI"))?;
        // Emulated CPUs lack the later levels' instructions.
        let plain = |it: &Platform| matches!(it.variant.as_deref(), None | Some("" | "v1"));
        let runs = |it: &Platform| it.os == "linux" && it.architecture == "amd64";
        entries.retain(|entry| entry.platform.as_ref().is_none_or(runs));
        entries.sort_by_key(|entry| !entry.platform.as_ref().is_some_and(plain));
        match entries.as_slice() {
            [] => Err(Reason::ImageNotFound.error("the image has no build for linux/amd64")),
            [first, rest @ ..]
                if first.platform.is_some() || rest.iter().all(|it| it.digest == first.digest) =>
            {
                Ok(first.digest.clone())
            }
            _ => Err(invalid("the index holds several images; give one")),
        }
    }
}

async fn describe_image(
    source: &Source,
    config: Descriptor,
    blobs: Vec<Descriptor>,
) -> Result<Description> {
    let config = Config::parse(&fetch(source, Part::Config, &config.digest).await?)?;
    let mut layers = blobs.iter().map(Descriptor::layer).collect::<Result<Vec<_>>>()?;
    config.identify(&mut layers)?;

    let block_layers = blobs.iter().filter(|blob| blob.overlaybd("blob-digest").is_some()).count();
    let overlaybd = block_layers > 0;
    if overlaybd && (block_layers < blobs.len() || matches!(source, Source::Archive(_))) {
        return Err(invalid(
            "overlaybd layers are read only from a registry, with no other layers",
        ));
    }
    Ok(Description { layers, defaults: config.defaults()?, overlaybd })
}

impl Descriptor {
    fn layer(&self) -> Result<Layer> {
        check_digest(&self.digest)?;
        let unsupported = if self.media_type.ends_with("+encrypted") {
            "encrypted layers".into()
        } else if self
            .overlaybd("turbo-oci/target-digest")
            .or(self.overlaybd("fastoci/target-digest"))
            .is_some()
        {
            "TurboOCI layers".into()
        } else if let Some(kind) = self.overlaybd("blob-fs-type").filter(|kind| *kind != "ext4") {
            format!("overlaybd layers of {kind}")
        } else {
            let (location, digest) = (archive::blob_path(&self.digest), Some(self.digest.clone()));
            return Ok(Layer { location, digest, size: self.size, ..Layer::default() });
        };
        Err(invalid(format!("{unsupported} are not supported")))
    }

    fn overlaybd(&self, annotation: &str) -> Option<&String> {
        self.annotations.as_ref()?.get(&format!("{OVERLAYBD}{annotation}"))
    }
}

enum Part {
    Manifest,
    Config,
}

async fn fetch(source: &Source, part: Part, digest: &str) -> Result<Bytes> {
    check_digest(digest)?;
    let bytes = match (source, part) {
        (Source::Archive(archive), _) => archive.document(&archive::blob_path(digest)).await?,
        (Source::Registry(repository), Part::Manifest) => repository.manifest(digest).await?,
        (Source::Registry(repository), Part::Config) => repository.config(digest).await?,
    };
    if digest_of(&bytes) != digest {
        return Err(invalid(format!("{digest} does not match its content")));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn choose(entries: &[(&str, &str, &str)]) -> Result<String, Reason> {
        let entry = |(digest, architecture, variant): &(&str, &str, &str)| {
            let platform = json!({"os": "linux", "architecture": architecture, "variant": variant});
            json!({"digest": digest, "size": 1, "platform": (!architecture.is_empty()).then_some(platform)})
        };
        let index = json!({"manifests": entries.iter().map(entry).collect::<Vec<_>>()});
        serde_json::from_value::<Document>(index)
            .unwrap()
            .choose()
            .map_err(|it| Reason::of(&it).unwrap())
    }

    #[test]
    fn an_index_gives_its_plainest_amd64_image_and_never_a_guess() {
        assert_eq!(
            choose(&[("a", "arm64", ""), ("b", "amd64", "v3"), ("c", "amd64", "")]).unwrap(),
            "c"
        );
        assert_eq!(choose(&[("a", "", ""), ("a", "", "")]).unwrap(), "a");
        assert_eq!(choose(&[("a", "arm64", "")]), Err(Reason::ImageNotFound));
        assert_eq!(choose(&[("a", "", ""), ("b", "", "")]), Err(Reason::ImageInvalid));
    }
}

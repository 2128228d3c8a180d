//! OCI images that tests make.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::{NamedTempFile, TempDir};

use crate::paths;

const MEDIA: &str = "application/vnd.oci.image";

#[derive(Clone, Copy)]
pub enum Packing {
    Plain,
    Gzip,
    Zstd,
}

/// An OCI layout on disk whose one image, tagged `latest`, grows as layers are added.
pub struct TestImage {
    layout: TempDir,
    /// The `config` object of its configuration: `Env`, `User`, `WorkingDir`.
    pub config: Value,
    pub architecture: &'static str,
    /// Descriptors, lowest first.
    pub layers: Vec<Value>,
    pub diff_ids: Vec<String>,
}

impl TestImage {
    pub fn empty() -> Self {
        fs::create_dir_all(paths::scratch()).unwrap();
        let layout = TempDir::new_in(paths::scratch()).unwrap();
        fs::create_dir_all(layout.path().join("blobs/sha256")).unwrap();
        Self { layout, config: json!({}), architecture: "amd64", layers: vec![], diff_ids: vec![] }
    }

    /// One layer: a static BusyBox with `sh` and a few other commands. No users, no bash.
    pub fn busybox() -> Self {
        let mut image = Self::empty();
        image.add(Packing::Gzip, |tar| {
            tar.append_path_with_name("/bin/busybox", "bin/busybox")?;
            ["sh", "cat", "id", "ls", "true", "sleep", "sha256sum"].into_iter().try_for_each(
                |name| {
                    let mut link = header(tar::EntryType::Symlink, 0o777, 0);
                    tar.append_link(&mut link, format!("bin/{name}"), "busybox")
                },
            )
        });
        image
    }

    pub fn add_file(&mut self, path: &str, data: &[u8]) {
        self.add(Packing::Plain, |tar| {
            tar.append_data(
                &mut header(tar::EntryType::Regular, 0o644, data.len() as u64),
                path,
                data,
            )
        });
    }

    pub fn add(
        &mut self,
        packing: Packing,
        fill: impl FnOnce(&mut tar::Builder<File>) -> io::Result<()>,
    ) {
        let plain = NamedTempFile::new_in(self.path()).unwrap();
        let mut tar = tar::Builder::new(plain.reopen().unwrap());
        fill(&mut tar).and_then(|()| tar.finish()).expect("writing a layer");
        self.diff_ids.push(digest(plain.path()));

        let (mut from, packed) =
            (plain.reopen().unwrap(), NamedTempFile::new_in(self.path()).unwrap());
        let (file, suffix) = match packing {
            Packing::Plain => (plain, ""),
            Packing::Zstd => {
                zstd::stream::copy_encode(from, packed.as_file(), 1).unwrap();
                (packed, "+zstd")
            }
            Packing::Gzip => {
                io::copy(&mut from, &mut GzEncoder::new(packed.as_file(), Compression::fast()))
                    .unwrap();
                (packed, "+gzip")
            }
        };
        self.layers.push(self.keep(file, &format!("layer.v1.tar{suffix}")));
    }

    /// Adds a blob that is no tar, such as an overlaybd layer. Annotate it through `layers`.
    pub fn add_blob(&mut self, source: &Path) {
        let file = NamedTempFile::new_in(self.path()).unwrap();
        fs::copy(source, file.path()).unwrap();
        let descriptor = self.keep(file, "layer.v1.tar");
        self.diff_ids.push(descriptor["digest"].as_str().unwrap().into());
        self.layers.push(descriptor);
    }

    /// Writes the configuration, manifest and index. Returns the first two's descriptors.
    pub fn finish(&self) -> (Value, Value) {
        let rootfs = json!({"type": "layers", "diff_ids": self.diff_ids});
        let config = json!({"architecture": self.architecture, "os": "linux", "config": self.config, "rootfs": rootfs});
        let config = self.keep_json(&config, "config.v1+json");
        let media_type = format!("{MEDIA}.manifest.v1+json");
        let manifest = json!({"schemaVersion": 2, "mediaType": media_type, "config": config, "layers": self.layers});
        let mut manifest = self.keep_json(&manifest, "manifest.v1+json");
        manifest["annotations"] = json!({"org.opencontainers.image.ref.name": "latest"});
        manifest["platform"] = json!({"os": "linux", "architecture": self.architecture});
        let index = json!({"schemaVersion": 2, "manifests": [manifest]});
        fs::write(self.path().join("index.json"), index.to_string()).unwrap();
        fs::write(self.path().join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        (config, manifest)
    }

    pub fn path(&self) -> &Path {
        self.layout.path()
    }

    pub fn blob(&self, descriptor: &Value) -> PathBuf {
        self.path().join("blobs").join(descriptor["digest"].as_str().unwrap().replace(':', "/"))
    }

    fn keep_json(&self, value: &Value, kind: &str) -> Value {
        let mut file = NamedTempFile::new_in(self.path()).unwrap();
        write!(file, "{value}").unwrap();
        self.keep(file, kind)
    }

    fn keep(&self, file: NamedTempFile, kind: &str) -> Value {
        let (digest, size) = (digest(file.path()), file.as_file().metadata().unwrap().len());
        let descriptor =
            json!({"mediaType": format!("{MEDIA}.{kind}"), "digest": digest, "size": size});
        file.persist(self.blob(&descriptor)).unwrap();
        descriptor
    }
}

/// A tar header that root owns.
pub fn header(kind: tar::EntryType, mode: u32, size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(1_700_000_000);
    header
}

fn digest(path: &Path) -> String {
    let (mut file, mut hash) =
        (io::BufReader::with_capacity(1 << 20, File::open(path).unwrap()), Sha256::new());
    while let chunk @ [_, ..] = io::BufRead::fill_buf(&mut file).unwrap() {
        let length = chunk.len();
        hash.update(chunk);
        io::BufRead::consume(&mut file, length);
    }
    format!("sha256:{}", hex::encode(hash.finalize()))
}

//! A layer's bytes, from its blob to a plain tar.

use std::{
    io::{self, BufReader, Read},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use coppice_proto::{CHUNK_BYTES, OrInternal, Reason};
use flate2::bufread::MultiGzDecoder;
use sha2::{Digest, Sha256};
use tokio::{sync::mpsc, task::JoinHandle};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Result, Status};

use crate::invalid;

const CHUNKS_AHEAD: usize = 8;

/// Read it on a thread that may block. An error that holds a `Status` is passed on as it is.
pub type Blob = Box<dyn Read + Send>;

#[derive(Clone, Debug, Default)]
pub struct Layer {
    /// Names this layer together with all below it.
    pub chain_id: String,
    /// Of the blob. Older `docker save` archives have none.
    pub digest: Option<String>,
    pub size: u64,
    /// Of the tar.
    pub(crate) diff_id: String,
    /// Its path in an archive.
    pub(crate) location: String,
}

pub struct Tar {
    /// Nothing made from these is to be trusted before `verdict` says so.
    pub chunks: ReceiverStream<Bytes>,
    /// Of the blob.
    pub bytes_read: Arc<AtomicU64>,
    pub verdict: Verdict,
}

pub struct Verdict(JoinHandle<Result<()>>);

impl Verdict {
    /// Waits for the whole blob to be read, which goes on if the chunks are dropped.
    pub async fn wait(self) -> Result<()> {
        self.0.await.or_internal("reading a layer")?
    }
}

impl Tar {
    pub(crate) fn new(blob: Blob, layer: Layer, most_bytes: u64) -> Self {
        let (sender, chunks) = mpsc::channel(CHUNKS_AHEAD);
        let bytes_read = Arc::<AtomicU64>::default();
        let blob = Measured {
            inner: blob.take(layer.size),
            hash: Sha256::new(),
            count: bytes_read.clone(),
        };
        let reading = tokio::task::spawn_blocking(move || pump(blob, &layer, most_bytes, &sender));
        Self { chunks: chunks.into(), bytes_read, verdict: Verdict(reading) }
    }
}

fn pump(
    mut blob: Measured<impl Read>,
    layer: &Layer,
    most_bytes: u64,
    out: &mpsc::Sender<Bytes>,
) -> Result<()> {
    let name = layer.digest.as_ref().unwrap_or(&layer.diff_id);
    let damaged = |error| explain(error, &format!("layer {name}"));
    let mut tar = Measured {
        inner: decompress(&mut blob).map_err(damaged)?,
        hash: Sha256::new(),
        count: Arc::default(),
    };
    loop {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        if tar.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut chunk).map_err(damaged)? == 0 {
            break;
        }
        if tar.count.load(Ordering::Relaxed) > most_bytes {
            let message = format!("layer {name} unpacks to far more than the disk holds");
            return Err(Reason::ImpossibleSize.error(message));
        }
        // A reader may stop at the tar's end marker, and the digest covers what follows too.
        let _ = out.blocking_send(chunk.into());
    }
    let diff_id = tar.digest();
    if blob.count.load(Ordering::Relaxed) < layer.size {
        return Err(invalid(format!("layer {name} is cut short")));
    }
    if layer.digest.as_ref().is_some_and(|digest| *digest != blob.digest())
        || diff_id != layer.diff_id
    {
        return Err(invalid(format!("layer {name} does not match its digest")));
    }
    Ok(())
}

/// Media types are missing or wrong too often, so the first bytes decide.
pub(crate) fn decompress<'a>(mut reader: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    reader.by_ref().take(4).read_to_end(&mut magic)?;
    let whole = BufReader::with_capacity(CHUNK_BYTES, io::Cursor::new(magic.clone()).chain(reader));
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(whole)),
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            Box::new(zstd::Decoder::with_buffer(whole)?)
        }
        _ => Box::new(whole),
    })
}

pub(crate) fn explain(error: io::Error, what: &str) -> Status {
    match error.downcast::<Status>() {
        Ok(status) => status,
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            invalid(format!("{what} is cut short"))
        }
        Err(error) if error.kind() == io::ErrorKind::StorageFull => {
            Reason::Unavailable.error(format!("the node's disk has no room for {what}"))
        }
        Err(error) => invalid(format!("{what} is damaged: {error}")),
    }
}

pub(crate) fn digest_of(bytes: impl AsRef<[u8]>) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

/// A digest goes into URLs and paths.
pub(crate) fn check_digest(digest: &str) -> Result<()> {
    let lower_hex = |hex: &str| {
        hex.len() == 64 && hex.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'))
    };
    let valid = digest.strip_prefix("sha256:").is_some_and(lower_hex);
    valid.then_some(()).ok_or_else(|| invalid(format!("{digest:?} is no SHA-256 digest")))
}

struct Measured<R> {
    inner: R,
    hash: Sha256,
    count: Arc<AtomicU64>,
}

impl<R> Measured<R> {
    fn digest(self) -> String {
        format!("sha256:{}", hex::encode(self.hash.finalize()))
    }
}

impl<R: Read> Read for Measured<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.hash.update(&buffer[..length]);
        self.count.fetch_add(length as u64, Ordering::Relaxed);
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use flate2::{Compression, read::GzEncoder};
    use tokio_stream::StreamExt;

    use super::*;

    fn forms(tar: &[u8]) -> [Vec<u8>; 3] {
        let mut gzip = Vec::new();
        GzEncoder::new(tar, Compression::fast()).read_to_end(&mut gzip).unwrap();
        [tar.into(), gzip, zstd::encode_all(tar, 1).unwrap()]
    }

    async fn read(tar: &[u8], blob: &[u8], served: &[u8], most_bytes: u64) -> Result<Vec<u8>> {
        let (digest, size) = (Some(digest_of(blob)), blob.len() as u64);
        let layer = Layer { digest, size, diff_id: digest_of(tar), ..Layer::default() };
        let Tar { chunks, verdict, .. } =
            Tar::new(Box::new(io::Cursor::new(served.to_vec())), layer, most_bytes);
        let chunks: Vec<Bytes> = chunks.collect().await;
        verdict.wait().await.map(|()| chunks.concat())
    }

    #[test]
    fn a_full_disk_is_not_the_images_fault() {
        let status = explain(io::ErrorKind::StorageFull.into(), "the archive");
        assert_eq!(Reason::of(&status), Some(Reason::Unavailable));
    }

    #[tokio::test]
    async fn every_compression_gives_the_tar_or_names_its_fault() {
        let tar: Vec<u8> = (0..200_000u32).flat_map(u32::to_le_bytes).collect();
        for (blob, other) in forms(&tar).iter().zip(forms(b"another layer")) {
            assert!(read(&tar, blob, blob, u64::MAX).await.unwrap() == tar);
            let fault = |outcome: Result<Vec<u8>>| outcome.unwrap_err().message().to_owned();
            assert!(
                fault(read(&tar, blob, &blob[..blob.len() / 2], u64::MAX).await)
                    .contains("cut short")
            );
            assert!(fault(read(&tar, &other, &other, u64::MAX).await).contains("does not match"));
            assert!(fault(read(&tar, blob, blob, 1000).await).contains("more than the disk"));
        }
    }
}

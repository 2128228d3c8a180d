//! The node's disk is a bounded cache over layer storage. Each conversion boots a builder, so these
//! run on QEMU alone.

mod heavy {
    use std::{
        fs::{self, File},
        io::{self, Read},
        os::unix::fs::{FileExt, MetadataExt},
        path::PathBuf,
    };

    use coppice_client::{Client, v1};
    use coppice_tests::{
        Registry, SandboxExt, Server, TestImage, eventually,
        image::{Packing, header},
        registry::Auth,
    };
    use futures::future::try_join_all;
    use serde_json::json;
    use sha2::{Digest, Sha256};

    const MIB: u64 = 1 << 20;
    const GIB: u64 = 1 << 30;

    fn files(server: &Server, directory: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(server.data_dir().join(directory)).unwrap();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    fn bytes(files: impl IntoIterator<Item = PathBuf>) -> u64 {
        files.into_iter().filter_map(|file| file.metadata().ok()).map(|it| it.blocks() * 512).sum()
    }

    fn cached_bytes(server: &Server) -> u64 {
        let pieces = server.data_dir().join("cache/pieces");
        bytes(files(server, "cache/layers").into_iter().chain([pieces]))
    }

    fn noise(length: u64) -> Vec<u8> {
        let block = Vec::from_iter((0..4099).map(|_| rand::random::<u8>()));
        block.repeat(length as usize / block.len())
    }

    /// Pulls an image, and returns the disk layers that this stored, smallest first.
    async fn pull(server: &Server, client: &Client, image: &v1::Image) -> Vec<PathBuf> {
        let before = files(server, "store");
        let request = v1::PullRequest { image: Some(image.clone()), ..<_>::default() };
        let resources = client.pull(request, drop).await.unwrap().resources.unwrap();
        let is_of_a_disk = |layer: &PathBuf| {
            let mut virtual_size = [0; 8];
            File::open(layer).unwrap().read_exact_at(&mut virtual_size, 48).unwrap();
            u64::from_le_bytes(virtual_size) == u64::from(resources.disk_mib) * MIB
        };
        let mut layers = files(server, "store");
        layers.retain(|layer| !before.contains(layer) && is_of_a_disk(layer));
        layers.sort_by_key(|layer| bytes([layer.clone()]));
        layers
    }

    #[tokio::test]
    async fn a_large_image_is_stored_once_and_starts_from_a_fraction_of_itself() {
        let registry = Registry::start(Auth::Open);
        let mut server = Server::start(&["--allow-private", &registry.address]);
        let client = server.client().await;
        let mut image = TestImage::empty();
        image.add(Packing::Zstd, |tar| {
            tar.append_path_with_name("/bin/busybox", "bin/sh")?;
            tar.append_path_with_name("/bin/busybox", "bin/tail")?;
            let content = io::repeat(b'x').take(GIB - 3).chain(&b"end"[..]);
            tar.append_data(&mut header(tar::EntryType::Regular, 0o644, GIB), "large", content)
        });
        let base = pull(&server, &client, &registry.push("base", &image)).await;
        assert!(bytes(base.clone()) > GIB);
        image.add_file("more", &noise(10 * MIB));
        let second = registry.push("second", &image);
        let added = bytes(pull(&server, &client, &second).await);
        assert!((10 * MIB..15 * MIB).contains(&added), "{added}");

        server.stop();
        fs::remove_dir_all(server.data_dir().join("cache")).unwrap();
        server.start_again();
        let client = server.client().await;
        let first_command = async |image| {
            let sandbox = client.create_from_image(image).await.unwrap();
            assert_eq!(sandbox.sh("tail -c 4 /large").await, "xend");
        };
        // Memory counts here too.
        let before = cached_bytes(&server);
        first_command(second).await;
        let fetched = cached_bytes(&server) - before;
        assert!(fetched < GIB / 10, "{fetched}");

        let mut overlaybd = TestImage::empty();
        for layer in &base {
            overlaybd.add_blob(layer);
            let blob = overlaybd.layers.last_mut().unwrap();
            blob["annotations"] =
                json!({"containerd.io/snapshot/overlaybd/blob-digest": blob["digest"]});
        }
        first_command(registry.push("overlaybd", &overlaybd)).await;
        let downloaded = overlaybd.layers.iter().flat_map(|blob| registry.downloads(blob)).sum();
        assert!((1..GIB / 10).contains(&downloaded), "{downloaded}");
    }

    #[tokio::test]
    async fn images_of_ten_times_the_cache_run_at_once_within_its_limit() {
        const LIMIT: u64 = 8 * MIB;
        let registry = Registry::start(Auth::Open);
        let server = Server::start(&["--allow-private", &registry.address, "--cache-size", "8MiB"]);
        let client = server.client().await;
        let images = [0, 1, 2].map(|number| {
            let (mut image, data) = (TestImage::busybox(), noise(10 * LIMIT / 3));
            image.add_file("data", &data);
            (registry.push(&format!("task{number}"), &image), hex::encode(Sha256::digest(data)))
        });
        let creates = images.iter().map(|(image, _)| client.create_from_image(image.clone()));
        let sandboxes = try_join_all(creates).await.unwrap();

        // A new layer stays until storage has it, whatever its size.
        eventually("the new layers are stored and trimmed", async || {
            bytes(files(&server, "cache/writable")) < MIB && cached_bytes(&server) <= LIMIT
        })
        .await;
        for (sandbox, (_, digest)) in sandboxes.iter().zip(&images) {
            assert_eq!(sandbox.sh("sha256sum < /data").await, format!("{digest}  -"));
            assert!(cached_bytes(&server) <= LIMIT);
        }
    }
}

//! fio on the host, against the server's disks and against a qcow2 chain of the same shape.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use coppice_bench::row::{Row, Unit};
use coppice_proto::{
    Link, ids,
    internal::{
        AttachVolumeRequest, DetachRequest, SealRequest, disk_server_client::DiskServerClient,
        volume::Disk,
    },
};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};
use serde_json::Value;
use tokio::{
    process::{Child, Command},
    time::sleep,
};

use crate::{
    host,
    worker::{Bench, CannotRun, Cost},
};

const DEPTH: usize = 64;
const DISK_BYTES: u64 = 256 << 20;
/// qcow2's default.
const CLUSTER_BYTES: usize = 64 << 10;

pub fn rows() -> Vec<Row> {
    let row = |key| {
        Row::new(key, format!("4 KiB random {key}, {DEPTH} layers")).unit(Unit::OperationsPerSecond)
    };
    vec![
        row("reads").beside("qcow2", "reads.qcow2").at_least(2.0),
        row("reads").beside("one layer", "reads.flat").at_least(0.9),
        row("writes").beside("qcow2", "writes.qcow2").at_least(2.0),
    ]
}

pub async fn measure(bench: &Bench) -> Result<()> {
    let (directory, layers) = (bench.server()?.scratch("qcow2")?, layout());
    ensure!(host::prepared("tools").exists(), CannotRun("fio could not be downloaded"));
    let cluster = Vec::from_iter(rand::random_iter::<u8>().take(CLUSTER_BYTES));
    let deep = Volume::stack(bench, &layers, &cluster).await?;
    let flat = Volume::stack(bench, &layers[..1], &cluster).await?;
    let (mut daemon, qcow2) = export_chain(&directory, &layers, &cluster).await?;
    bench.settle().await;
    nix::unistd::syncfs(File::open(&directory)?)?;

    let fio = async |path: &Path, verb| fio(path, verb, bench.settings.seconds.max(1)).await;
    let reads = async || {
        let own = fio(&deep.path, "read").await?;
        Ok([own, fio(&qcow2, "read").await?, fio(&flat.path, "read").await?])
    };
    bench.sample(["reads", "reads.qcow2", "reads.flat"], Cost::High, reads).await?;
    let writes = async || Ok([fio(&deep.path, "write").await?, fio(&qcow2, "write").await?]);
    bench.sample(["writes", "writes.qcow2"], Cost::High, writes).await?;

    daemon.kill().await?;
    nix::mount::umount2(&qcow2, nix::mount::MntFlags::MNT_DETACH)?;
    fs::remove_dir_all(directory)?;
    deep.detach().await?;
    flat.detach().await
}

/// The offsets that each layer writes. The lowest fills the disk, and each ends up with a 64th.
fn layout() -> Vec<Vec<u64>> {
    let all = Vec::from_iter((0..DISK_BYTES).step_by(CLUSTER_BYTES));
    let mut shuffled = all.clone();
    shuffled.shuffle(&mut StdRng::seed_from_u64(0));
    let upper = shuffled.chunks(all.len() / DEPTH).skip(1).map(<[u64]>::to_vec);
    [all.clone()].into_iter().chain(upper).collect()
}

struct Volume {
    id: String,
    path: PathBuf,
    disks: DiskServerClient<Link>,
}

impl Volume {
    async fn stack(bench: &Bench, layers: &[Vec<u64>], cluster: &[u8]) -> Result<Self> {
        let (server, id) = (bench.server()?, ids::random());
        let mut disks = DiskServerClient::new(Link::unix(server.run_path("sockets/disk")));
        let request =
            AttachVolumeRequest { volume_id: id.clone(), disk_bytes: DISK_BYTES, ..<_>::default() };
        let path = match disks.attach(request).await?.into_inner().disk.context("no disk")? {
            Disk::DiskFile(name) => server.run_path("files").join(name),
            Disk::DiskDevice(path) => path.into(),
        };
        let (file, mut depth) = (File::options().write(true).open(&path)?, 0);
        for offsets in layers {
            offsets.iter().try_for_each(|&offset| file.write_all_at(cluster, offset))?;
            file.sync_all()?;
            let seal = SealRequest { volume_id: id.clone(), keep_layers: true, ..<_>::default() };
            depth = disks.seal(seal).await?.into_inner().stacks.unwrap_or_default().disk.len();
        }
        ensure!(depth == layers.len(), "the disk has {depth} layers, not {}", layers.len());
        Ok(Self { id, path, disks })
    }

    async fn detach(mut self) -> Result<()> {
        Ok(self.disks.detach(DetachRequest { volume_id: self.id }).await.map(drop)?)
    }
}

/// Returns the daemon, and the file that it exports.
async fn export_chain(
    directory: &Path,
    layers: &[Vec<u64>],
    cluster: &[u8],
) -> Result<(Child, PathBuf)> {
    fs::write(directory.join("cluster"), cluster)?;
    // One more than the layers: as in a volume, writes go to an empty one on top.
    for (number, offsets) in layers.iter().chain([&Vec::new()]).enumerate() {
        let (name, mut create) = (number.to_string(), tool("qemu-img"));
        create.current_dir(directory).args(["create", "-f", "qcow2"]);
        if let Some(below) = number.checked_sub(1) {
            create.args(["-u", "-F", "qcow2", "-b", &below.to_string()]);
        }
        host::run(create.args([&name, &DISK_BYTES.to_string()])).await?;
        let mut write = tool("qemu-io");
        write.current_dir(directory).args(["-f", "qcow2", "-t", "unsafe", &name]);
        for offset in offsets {
            write.args(["-c", &format!("write -q -s cluster {offset} {CLUSTER_BYTES}")]);
        }
        host::run(&mut write).await?;
    }

    let (top, export) = (layers.len(), directory.join("export"));
    File::create(&export)?;
    let mut daemon = tool("qemu-storage-daemon")
        .current_dir(directory)
        .arg(format!("--blockdev=qcow2,node-name=top,file.driver=file,file.filename={top}"))
        .arg("--export=fuse,id=top,node-name=top,mountpoint=export,writable=on")
        .arg("--pidfile=ready")
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .spawn()?;
    while !directory.join("ready").exists() {
        ensure!(daemon.try_wait()?.is_none(), "qemu-storage-daemon ended");
        sleep(Duration::from_millis(20)).await;
    }
    Ok((daemon, export))
}

/// Operations a second.
async fn fio(path: &Path, verb: &str, seconds: u64) -> Result<f64> {
    let mut fio = tool("fio");
    fio.args(["--name=bench", "--bs=4k", "--direct=1", "--ioengine=psync", "--numjobs=4"]);
    fio.args(["--time_based", "--randrepeat=0", "--norandommap", "--allow_file_create=0"]);
    fio.args(["--group_reporting", "--output-format=json"]);
    fio.args([format!("--rw=rand{verb}"), format!("--runtime={seconds}")]);
    fio.args([format!("--size={DISK_BYTES}"), format!("--filename={}", path.display())]);
    let report: Value = serde_json::from_str(&host::run(&mut fio).await?)?;
    report["jobs"][0][verb]["iops"].as_f64().context("fio gave no rate")
}

/// Unpacked by `loadtest/prepare`, or else the host's.
fn tool(name: &str) -> Command {
    let usr = host::prepared("tools/usr");
    let (own, libraries) = (usr.join("bin").join(name), usr.join("lib/x86_64-linux-gnu"));
    let mut command = Command::new(if own.exists() { own } else { name.into() });
    command.env("LD_LIBRARY_PATH", format!("{0}:{0}/ceph", libraries.display()));
    command
}

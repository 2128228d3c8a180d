//! Times pulls and cold starts. It needs a registry and an empty cache, so unlike `coppice-bench`
//! it starts servers of its own.

use std::{
    fs::{self, File},
    time::Duration,
};

use anyhow::{Result, ensure};
use coppice_bench::{
    report::Report,
    samples::{Sampler, Samples, timed},
};
use coppice_client::{Client, Command, v1};
use coppice_tests::{Registry, Server, TestImage, paths, registry::Auth};

const ADDED_BYTES: usize = 10 << 20;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let registry = Registry::start(Auth::Open);
    let mut server = Server::start(&["--allow-private", &registry.address]);
    let client = server.client().await;
    let mut report = Report::begin(client.describe().await?);
    let once = |took: Duration| Samples(vec![took.as_secs_f64() * 1e3]);

    let (mut image, tar) = (TestImage::empty(), paths::assets().join("base.tar"));
    image.add_blob(&tar);
    let (base, size) = (registry.push("base", &image), File::open(tar)?.metadata()?.len());
    report.compare("pull Debian", size as usize, &once(pull(&client, &base).await?), None);
    image.add_file("added", &Vec::from_iter(rand::random_iter().take(ADDED_BYTES)));
    let task = registry.push("task", &image);
    report.add("pull 10 MiB more", &once(pull(&client, &task).await?));
    report.add("image, first create", &once(create(&client, &task).await?));

    let sampler = Sampler { budget: Duration::ZERO };
    let [warm, cold] = sampler
        .take(async || {
            server.stop();
            fs::remove_dir_all(server.data_dir().join("cache"))?;
            server.start_again();
            let client = server.client().await;
            let cold = create(&client, &task).await?;
            Ok([create(&client, &task).await?, cold])
        })
        .await?;
    report.add("image, empty cache", &cold);
    report.add("image, warm cache", &warm);
    Ok(fs::write(paths::root().join("target/bench-images.json"), format!("{:#}\n", report.json()))?)
}

async fn pull(client: &Client, image: &v1::Image) -> Result<Duration> {
    let request = v1::PullRequest { image: Some(image.clone()), ..<_>::default() };
    timed(async { Ok(client.pull(request, drop).await.map(drop)?) }).await
}

async fn create(client: &Client, image: &v1::Image) -> Result<Duration> {
    let began = std::time::Instant::now();
    let sandbox = client.create_from_image(image.clone()).await?;
    ensure!(sandbox.exec(Command::argv(["true"])).await?.success(), "`true` failed");
    let took = began.elapsed();
    sandbox.delete().await?;
    Ok(took)
}

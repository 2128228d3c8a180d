//! Times pulls and cold starts. It needs a registry and an empty cache, so it starts servers of
//! its own.

use std::{fs, time::Instant};

use anyhow::{Result, ensure};
use coppice_bench::{
    report::Report,
    row::Row,
    samples::{MIB, milliseconds_since, timed},
};
use coppice_client::{Client, Command, v1};
use coppice_tests::{Registry, Server, TestImage, paths, registry::Auth};

const ADDED_BYTES: usize = 10 * MIB;
const ROUNDS: usize = 5;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let registry = Registry::start(Auth::Open);
    let mut server = Server::start(&["--allow-private", &registry.address]);
    let client = server.client().await;
    let mut report = Report { platform: client.describe().await?.into(), ..Report::default() };
    let mut rows = Vec::new();
    let mut add = |name: &str, samples: Vec<f64>| {
        report.samples.insert(name.into(), samples);
        rows.push(Row::new(name, name));
    };

    let (mut image, tar) = (TestImage::empty(), paths::assets().join("base.tar"));
    image.add_blob(&tar);
    let (base, mib) = (registry.push("base", &image), tar.metadata()?.len() >> 20);
    add(&format!("pull Debian, {mib} MiB"), vec![pull(&client, &base).await?]);
    image.add_file("added", &Vec::from_iter(rand::random_iter().take(ADDED_BYTES)));
    let task = registry.push("task", &image);
    add("pull 10 MiB more", vec![pull(&client, &task).await?]);
    add("image, first create", vec![create(&client, &task).await?]);

    let (mut cold, mut warm) = (Vec::new(), Vec::new());
    for _ in 0..=ROUNDS {
        server.stop();
        fs::remove_dir_all(server.data_dir().join("cache"))?;
        server.start_again();
        let client = server.client().await;
        cold.push(create(&client, &task).await?);
        warm.push(create(&client, &task).await?);
    }
    // The first round only warms up.
    add("image, empty cache", cold.split_off(1));
    add("image, warm cache", warm.split_off(1));
    println!("{}", report.markdown(&rows));
    let json = format!("{:#}\n", report.json(&rows));
    Ok(fs::write(paths::root().join("target/bench-images.json"), json)?)
}

async fn pull(client: &Client, image: &v1::Image) -> Result<f64> {
    let request = v1::PullRequest { image: Some(image.clone()), ..<_>::default() };
    timed(client.pull(request, drop)).await
}

async fn create(client: &Client, image: &v1::Image) -> Result<f64> {
    let began = Instant::now();
    let sandbox = client.create_from_image(image.clone()).await?;
    ensure!(sandbox.exec(Command::argv(["true"])).await?.success(), "`true` failed");
    let took = milliseconds_since(began);
    sandbox.delete().await?;
    Ok(took)
}

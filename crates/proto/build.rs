use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const ROOT: &str = "../../proto";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={ROOT}");
    let public = files_in("coppice/v1")?;
    let all = [public.clone(), files_in("coppice/internal/v1")?].concat();

    let descriptors = PathBuf::from(env::var("OUT_DIR")?).join("public.bin");
    fs::write(descriptors, protox::compile(public, [ROOT])?.encode_to_vec())?;

    tonic_prost_build::configure()
        .build_transport(false)
        .bytes(".")
        .btree_map(".")
        .compile_fds(protox::compile(all, [ROOT])?)?;
    Ok(())
}

fn files_in(package: &str) -> std::io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(PathBuf::from(ROOT).join(package))?;
    let mut files = entries.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.sort();
    Ok(files)
}

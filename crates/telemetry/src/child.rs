//! A child process has metrics of its own, which its parent serves along with the parent's.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::OnceLock,
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    time::timeout,
};

use crate::prometheus::render;

const PATIENCE: Duration = Duration::from_secs(2);

static CHILD: OnceLock<(&str, PathBuf)> = OnceLock::new();

/// In the child, in place of `serve`. Its `Config` needs a `metrics_address`, which is not bound.
pub fn serve_to_parent(socket: &Path) -> io::Result<()> {
    _ = fs::remove_file(socket);
    let listener = UnixListener::bind(socket)?;
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((mut parent, _)) => {
                    _ = timeout(PATIENCE, parent.write_all(render().await.as_bytes())).await;
                }
                Err(_) => tokio::time::sleep(PATIENCE).await,
            }
        }
    });
    Ok(())
}

/// In the parent, for its one child: `/metrics` gains the child's, labelled `process="<name>"`.
pub fn include_child(name: &'static str, socket: &Path) {
    CHILD.get_or_init(|| (name, socket.into()));
}

/// A child that does not answer is left out.
pub async fn added_to(own: String) -> String {
    let Some((name, socket)) = CHILD.get() else { return own };
    let mut text = String::new();
    let read = async { UnixStream::connect(socket).await?.read_to_string(&mut text).await };
    match timeout(PATIENCE, read).await {
        Ok(Ok(_)) => merge(&own, &text, name),
        _ => own,
    }
}

/// The format allows each metric one `TYPE` line, with all its series under it.
fn merge(own: &str, childs: &str, name: &str) -> String {
    let mut families = BTreeMap::<&str, String>::new();
    for (text, label) in [(own, None), (childs, Some(format!("process=\"{name}\"")))] {
        let mut family = "";
        for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with("# HELP")) {
            if line.starts_with("# TYPE") {
                family = line;
                continue;
            }
            *families.entry(family).or_default() += &match &label {
                None => format!("{line}\n"),
                Some(label) if line.contains('{') => {
                    line.replacen('{', &format!("{{{label},"), 1) + "\n"
                }
                Some(label) => line.replacen(' ', &format!("{{{label}}} "), 1) + "\n",
            };
        }
    }
    families.iter().map(|(family, series)| format!("{family}\n{series}")).collect()
}

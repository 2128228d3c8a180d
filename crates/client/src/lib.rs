//! The Rust client of `coppice.v1`.
//!
//! ```no_run
//! use coppice_client::{Client, Command};
//! use futures::TryStreamExt;
//!
//! # async fn rollout() -> coppice_client::Result<()> {
//! let client = Client::from_env().await?;
//! let parent = client.create("base").await?;
//! parent.write_file("task.py", "print(6 * 7)").await?;
//!
//! let mut children = parent.fork(16).await?;
//! while let Some(child) = children.try_next().await? {
//!     let output = child.exec(Command::argv(["python", "task.py"])).await?;
//!     assert_eq!(output.stdout_text(), "42\n");
//!     child.delete().await?;
//! }
//! parent.delete().await
//! # }
//! ```
//!
//! [`Client::raw`] reaches every call and field that has no method here.

mod admin;
mod builds;
mod client;
mod command;
mod error;
mod execution;
mod files;
mod images;
mod retry;
mod sandbox;
mod settings;
mod snapshots;
mod stdin;
mod tunnel;
mod upload;

pub use builds::Build;
pub use client::{Client, Raw};
pub use command::{Command, Output};
pub use coppice_proto::{Reason, templates, time, v1, variables};
pub use error::{Error, Result};
pub use execution::{Event, Execution};
pub use images::image;
pub use sandbox::{Children, Sandbox};
pub use settings::{ClientEnv, Settings};
pub use stdin::Stdin;
pub use tunnel::Tunnel;

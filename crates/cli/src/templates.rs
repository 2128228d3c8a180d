//! `template`.

use anyhow::Result;
use clap::Subcommand;
use coppice_client::{Client, templates::DEFAULT_TAG, v1};

use crate::{arguments::for_each, text};

#[derive(Subcommand)]
pub enum Template {
    /// List templates
    Ls {
        /// Print names only
        #[arg(short, long)]
        quiet: bool,
    },
    /// List a template's builds
    Builds {
        name: String,
        /// Print ids only
        #[arg(short, long)]
        quiet: bool,
    },
    /// Point tags at a build
    Tag {
        #[arg(value_name = "NAME[:TAG|:BUILD]")]
        target: String,
        #[arg(required = true, value_name = "TAG")]
        tags: Vec<String>,
    },
    /// Delete templates with all their builds. What was started from them is not affected
    Rm {
        /// With a tag, only that tag is removed
        #[arg(required = true, value_name = "NAME[:TAG]")]
        names: Vec<String>,
    },
    /// Drop the cached steps and uploads of earlier builds
    Prune,
}

impl Template {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Ls { quiet } => {
                let rows = client.list_templates().await?.into_iter().map(row);
                Ok(text::table(
                    quiet,
                    ["NAME", "TAGS", "SIZE", "LAST BUILD", "UPDATED", "NOTES"],
                    rows,
                )?)
            }
            Self::Builds { name, quiet } => {
                let template = client.get_template(&name).await?;
                let rows = template.builds.iter().map(|build| build_row(&template, build));
                Ok(text::table(quiet, ["ID", "STATE", "TAGS", "SIZE", "CREATED", "FAILURE"], rows)?)
            }
            Self::Tag { target, tags } => Ok(text::line(client.tag(&target, &tags).await?.id)?),
            Self::Rm { names } => for_each(&names, async |name| remove(client, name).await).await,
            Self::Prune => Ok(client.clear_build_cache().await?),
        }
    }
}

async fn remove(client: &Client, reference: &str) -> coppice_client::Result<()> {
    let Some((name, tag)) = reference.split_once(':') else {
        return client.delete_template(reference).await;
    };
    client.get_snapshot(reference).await?;
    client.untag(name, &[tag]).await.map(drop)
}

fn row(template: v1::Template) -> [String; 6] {
    let last = template.builds.first().cloned().unwrap_or_default();
    [
        template.name.clone(),
        joined(template.tags.keys().map(String::as_str)),
        size(template.build(DEFAULT_TAG).unwrap_or(&last)),
        state(&last),
        text::when(last.finished_at.or(last.created_at)),
        if template.shared { "shared".into() } else { String::new() },
    ]
}

fn build_row(template: &v1::Template, build: &v1::Build) -> [String; 6] {
    let failure = build.failure.as_ref().and_then(|it| it.message.lines().next());
    [
        build.id.clone(),
        state(build),
        joined(template.tags_of(build)),
        size(build),
        text::when(build.created_at),
        failure.unwrap_or_default().into(),
    ]
}

fn state(build: &v1::Build) -> String {
    build.state().as_str_name().trim_start_matches("BUILD_STATE_").to_lowercase()
}

fn size(build: &v1::Build) -> String {
    if build.snapshot_id.is_empty() { "-".into() } else { text::size(build.resources) }
}

fn joined<'a>(tags: impl Iterator<Item = &'a str>) -> String {
    let joined = tags.collect::<Vec<_>>().join(",");
    if joined.is_empty() { "-".into() } else { joined }
}

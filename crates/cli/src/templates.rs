//! `template`.

use anyhow::Result;
use clap::Subcommand;
use coppice_client::{Client, templates::DEFAULT_TAG, v1};

use crate::{
    output::{Format, to_json},
    text,
};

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
    pub async fn run(self, client: &Client, format: Format) -> Result<()> {
        match self {
            Self::Ls { quiet } => {
                let heading = ["NAME", "TAGS", "SIZE", "LAST BUILD", "UPDATED", "NOTES"];
                format.table(quiet, heading, client.list_templates().await?, row)
            }
            Self::Builds { name, quiet } => {
                let template = client.get_template(&name).await?;
                let heading = ["ID", "STATE", "TAGS", "SIZE", "CREATED", "FAILURE"];
                format
                    .table(quiet, heading, template.builds.clone(), |it| build_row(&template, &it))
            }
            Self::Tag { target, tags } => {
                let build = client.tag(&target, &tags).await?;
                format.either(to_json(&build), &build.id)
            }
            Self::Rm { names } => {
                format.each(&names, async |name| remove(client, name).await).await
            }
            Self::Prune => {
                client.clear_build_cache().await?;
                format.value(serde_json::json!({}))
            }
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
    text::variant(build.state().as_str_name(), "BUILD_STATE_")
}

fn size(build: &v1::Build) -> String {
    if build.snapshot_id.is_empty() { "-".into() } else { text::size(build.resources) }
}

fn joined<'a>(tags: impl Iterator<Item = &'a str>) -> String {
    text::or_dash(tags.collect::<Vec<_>>().join(","))
}

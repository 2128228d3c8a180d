//! `build`: a Dockerfile becomes a recipe, which the server builds.

mod context;
mod ignore;
mod instructions;
mod plan;
#[cfg(test)]
mod tests;
mod words;

use std::{fs, io, path::PathBuf};

use anyhow::{Context as _, Result, bail};
use clap::Args;
use coppice_client::v1;

use self::{context::Context, plan::Plan};
use crate::{
    arguments::{Pair, Size, variable},
    interruption::interruption,
    output::{Format, to_json},
    profiles::Choice,
    text,
};

#[derive(Args)]
pub struct Build {
    /// The directory that COPY reads from
    #[arg(default_value = ".")]
    context: PathBuf,
    /// The template to make. Repeat it to give the build more tags
    #[arg(short, long = "tag", value_name = "NAME[:TAG]", required_unless_present = "dry_run")]
    tags: Vec<String>,
    /// The Dockerfile. `-` is standard input [default: CONTEXT/Dockerfile]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// A value for an ARG. NAME alone takes its value from here
    #[arg(long = "build-arg", value_name = "NAME[=VALUE]", value_parser = variable)]
    arguments: Vec<Pair>,
    /// What runs in every sandbox, in place of ENTRYPOINT and CMD. Empty: nothing
    #[arg(long, value_name = "COMMAND")]
    start: Option<String>,
    /// What must succeed before memory is captured, in place of HEALTHCHECK
    #[arg(long, value_name = "COMMAND")]
    ready: Option<String>,
    /// Run every step again
    #[arg(long)]
    no_cache: bool,
    /// Print the recipe and build nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten, next_help_heading = "Size (default: the source's)")]
    size: Size,
}

impl Build {
    pub async fn run(self, server: &Choice, format: Format) -> Result<()> {
        let Plan { mut recipe, uploads, remarks } = self.plan()?;
        remarks.iter().for_each(text::note);
        if self.dry_run && format.json {
            return format.value(to_json(&recipe));
        } else if self.dry_run {
            return Ok(format!("{recipe:#?}").lines().try_for_each(text::line)?);
        }
        if let Some(v1::recipe::Source::Image(image)) = &mut recipe.source {
            *image = coppice_client::image(&image.reference)?;
        }
        let (name, tags) = name_and_tags(&self.tags)?;
        let client = server.connect().await?;
        let resources = Some(self.size.into());
        let request =
            v1::CreateBuildRequest { name: name.clone(), tags, resources, ..<_>::default() };
        let build = client.create_build(request).await?;
        let work = async {
            for upload in uploads {
                let tar = tokio::fs::File::from_std(upload.tar);
                client.upload_tar(&upload.key, tar.metadata().await?.len(), tar).await?;
            }
            build.start(recipe).await?;
            build.follow(show).await
        };
        let outcome = tokio::select! {
            outcome = work => outcome.map_err(anyhow::Error::from),
            _ = interruption()? => Err(anyhow::anyhow!("interrupted")),
        };
        let built = match outcome {
            Ok(built) => built,
            Err(error) => {
                let _ = build.cancel().await;
                if format.json {
                    return Err(error);
                }
                let message = format!("{error:#}");
                message.lines().skip(1).for_each(|line| text::note(format_args!("> {line}")));
                bail!("{}", message.lines().next().unwrap_or_default());
            }
        };
        format.either(to_json(&built), format_args!("{name}:{}", build.id()))
    }

    fn plan(&self) -> Result<Plan> {
        let path = self.file.clone().unwrap_or_else(|| self.context.join("Dockerfile"));
        let text = if path.as_os_str() == "-" {
            io::read_to_string(io::stdin())
        } else {
            fs::read_to_string(&path)
        };
        let text = text.with_context(|| format!("cannot read {}", path.display()))?;
        let context = Context::open(&self.context, &path)?;
        let plan = Plan::of(&text, &context, self.arguments.iter().cloned().collect());
        let mut plan = plan.with_context(|| path.display().to_string())?;
        let recipe = &mut plan.recipe;
        if self.start.is_some() {
            (recipe.start_command, recipe.ready_command) = (self.start.clone(), None);
        }
        recipe.ready_command = self.ready.clone().or(recipe.ready_command.take());
        recipe.force = self.no_cache;
        Ok(plan)
    }
}

fn name_and_tags(references: &[String]) -> Result<(String, Vec<String>)> {
    let parts = references.iter().map(|it| coppice_client::templates::name_and_tag(it));
    let (names, tags): (Vec<_>, Vec<_>) = parts.unzip();
    match names.split_first() {
        Some((name, rest)) if rest.iter().all(|other| other == name) => {
            Ok((name.to_string(), tags.into_iter().map(String::from).collect()))
        }
        _ => bail!("a build belongs to one template, so every --tag needs the same name"),
    }
}

fn show(entry: v1::BuildLogEntry) {
    match entry.kind() {
        v1::LogKind::Failure => {}
        v1::LogKind::Output => text::note(format_args!("  {}", entry.text.replace('\t', " "))),
        _ => text::note(entry.text),
    }
}

//! A recipe, from its source through its steps.

use coppice_proto::{
    OrInternal, Reason,
    internal::{SnapshotRecord, Startup},
    v1::{
        Image, PullRequest, Recipe, Resources, pull_event::Event, recipe::Source,
        snapshots_client::SnapshotsClient, step::Action,
    },
};
use tonic::{Result, Status};

use super::{
    context::{Context, Work},
    finish::Product,
    log, recipe,
    workshop::Workshop,
};
use crate::{Caller, DEFAULT_TEMPLATE};

/// What an image gets beside the room that was asked to be left free.
const IMAGE_DISK_MIB: u32 = 8192;
const PROGRESS_NOTES: u64 = 10;

impl Workshop {
    pub async fn follow(&mut self, recipe: Recipe) -> Result<Product> {
        let source = self.source(recipe.source).await?;
        self.forced = recipe.force;
        self.set_up(&source).await?;

        let mut defaults = source.defaults.unwrap_or_default();
        if defaults.directory.is_empty() {
            defaults.directory = recipe.directory;
        }
        let mut context = Context::new(defaults);
        if let Some(user) = recipe.user {
            self.take(Action::User(user), &mut context).await?;
        }
        let count = recipe.steps.len();
        for (number, step) in (1..=count).zip(recipe.steps) {
            let Some(action) = step.action else { continue };
            let title = recipe::title(&action);
            self.forced |= step.force;
            self.job.enter(&number.to_string());
            self.job.note(format!("[{number}/{count}] {title}"));
            let done = self.take(action, &mut context).await;
            done.map_err(|error| during(&format!("step {number} ({title})"), &error))?;
        }

        self.job.enter(log::FINALIZE);
        let inherited =
            source.startup.filter(|_| recipe.start_command.is_none()).unwrap_or_default();
        let startup = Startup {
            start_command: recipe.start_command.unwrap_or(inherited.start_command),
            ready_command: recipe.ready_command.unwrap_or(inherited.ready_command),
        };
        self.finish(context.defaults, (startup != Startup::default()).then_some(startup)).await
    }

    async fn take(&mut self, action: Action, context: &mut Context) -> Result<()> {
        match context.advance(action)? {
            Some(work) => self.perform(work).await,
            None => Ok(()),
        }
    }

    async fn source(&self, source: Option<Source>) -> Result<SnapshotRecord> {
        let caller = Caller { tenant: self.job.tenant.clone(), admin: false };
        let name = match source.unwrap_or(Source::Template(DEFAULT_TEMPLATE.into())) {
            Source::Template(name) => {
                self.job.note(format!("FROM template {name:.200}"));
                name
            }
            Source::Image(image) => {
                self.job.note(format!("FROM {:.200}", without_login(&image.reference)));
                self.job.with_room(|| self.pull(&caller, image.clone())).await?
            }
        };
        self.gateway.resolve(&caller, &name).await
    }

    /// Gives the id of the converted image, which is the tenant's like any that it pulls.
    async fn pull(&self, caller: &Caller, image: Image) -> Result<String> {
        let free_mib = self.job.request.min_free_disk_mib;
        let roomy = IMAGE_DISK_MIB.saturating_add(free_mib.div_ceil(1024).saturating_mul(1024));
        let resources = self.wanted().or(Resources { disk_mib: roomy, ..Resources::default() });
        let request = PullRequest { image: Some(image), resources: Some(resources), boot: false };
        let mut snapshots = SnapshotsClient::new(self.gateway.api(caller.clone()));
        let mut events = snapshots.pull(request).await?.into_inner();
        let mut noted = None;
        loop {
            let event = events.message().await?.and_then(|it| it.event);
            match event.ok_or("it ended with no snapshot").or_internal("pulling an image")? {
                Event::Snapshot(snapshot) => return Ok(snapshot.id),
                Event::Progress(progress) => {
                    let (done, total) = (progress.done_bytes, progress.total_bytes);
                    let part = done.saturating_mul(PROGRESS_NOTES).checked_div(total);
                    if part > noted {
                        self.job.note(format!("Converted {} of {} MiB", done >> 20, total >> 20));
                        noted = part;
                    }
                }
            }
        }
    }

    async fn set_up(&mut self, source: &SnapshotRecord) -> Result<()> {
        let snapshot = source.snapshot.clone().unwrap_or_default();
        let own = snapshot.resources.unwrap_or_default();
        let resources = self.wanted().or(own);
        if resources.disk_mib != own.disk_mib {
            let message = format!("the source's disk is fixed at {} MiB", own.disk_mib);
            return Err(Reason::ImpossibleSize.error(message));
        }
        self.stand_on(source).await?;
        if !snapshot.disk_only || snapshot.node_local {
            self.perform(Work::Flush).await?;
            self.close().await;
        }
        self.resources = resources;
        Ok(())
    }

    fn wanted(&self) -> Resources {
        self.job.request.resources.unwrap_or_default()
    }
}

/// A reference cannot hold `user:password@`, but people try it.
fn without_login(reference: &str) -> &str {
    match reference.rsplit_once('@') {
        Some((_, rest)) if !rest.starts_with("sha256:") && !rest.starts_with("sha512:") => rest,
        _ => reference,
    }
}

fn during(what: &str, error: &Status) -> Status {
    Reason::of(error).unwrap_or(Reason::Internal).error(format!("{what}: {}", error.message()))
}

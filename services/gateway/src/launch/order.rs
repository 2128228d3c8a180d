//! The three calls that start sandboxes, checked and put in one form.

use std::collections::BTreeMap;

use coppice_proto::{
    Reason, ids,
    v1::{
        CreateBatchRequest, CreateRequest, ForkRequest, Graft, Image, Resources, SandboxOptions,
        fork_request,
    },
};
use tonic::{Extensions, Result};

use crate::{
    Caller, DEFAULT_TEMPLATE, Gateway, call::WaitLimit, graft, idempotency::Keyed, limits,
};

pub struct Order {
    pub caller: Caller,
    pub limit: WaitLimit,
    pub origin: Origin,
    /// Zeros: the source's.
    pub resources: Resources,
    pub count: u32,
    pub options: SandboxOptions,
    pub disk_only: bool,
    pub graft: Option<Graft>,
    pub keyed: Option<Keyed>,
}

pub enum Origin {
    /// A template name or snapshot id.
    Named(String),
    Image(Image),
    Sandbox(String),
}

impl Gateway {
    /// A create is a batch of one.
    pub(crate) async fn batch_order(
        &self,
        call: &Extensions,
        mut request: CreateRequest,
        count: u32,
    ) -> Result<Order> {
        let caller = Caller::of(call)?;
        limits::count("batch", count, limits::MAX_BATCH)?;
        let options = take_options(&mut request.options)?;
        let origin = match (&request.image, request.template.as_str()) {
            (None, "") => Origin::Named(DEFAULT_TEMPLATE.into()),
            (None, template) => Origin::Named(template.into()),
            (Some(image), "") => Origin::Image(image.clone()),
            (Some(_), _) => {
                return Err(Reason::InvalidArgument.error("give a template or an image, not both"));
            }
        };
        let (key, resources) = (request.idempotency_key.clone(), request.resources);
        let arguments = CreateBatchRequest { create: Some(request), count };
        Ok(Order {
            keyed: self.keyed(&caller, &key, "create", &arguments).await?,
            caller,
            limit: WaitLimit::of(call),
            origin,
            resources: resources.unwrap_or_default(),
            count,
            options,
            disk_only: false,
            graft: None,
        })
    }

    pub(crate) async fn fork_order(
        &self,
        call: &Extensions,
        mut request: ForkRequest,
    ) -> Result<Order> {
        let caller = Caller::of(call)?;
        limits::count("fork", request.count, limits::MAX_FORK)?;
        let options = take_options(&mut request.options)?;
        let keyed = self.keyed(&caller, &request.idempotency_key, "fork", &request).await?;
        let origin = match request.source {
            Some(fork_request::Source::SandboxId(id)) => Origin::Sandbox(id),
            Some(fork_request::Source::Snapshot(name)) => Origin::Named(name),
            None => return Err(Reason::InvalidArgument.error("name a sandbox or snapshot to fork")),
        };
        Ok(Order {
            keyed,
            caller,
            limit: WaitLimit::of(call),
            origin,
            resources: Resources::default(),
            count: request.count,
            options,
            disk_only: request.disk_only,
            graft: request.graft.map(graft::checked).transpose()?,
        })
    }
}

impl Order {
    pub(super) fn child_ids(&self) -> Vec<String> {
        let id = |index| self.keyed.as_ref().map_or_else(ids::random, |it| it.child_id(index));
        (0..self.count).map(id).collect()
    }

    /// A fork point fixes the source by itself, and one child has no siblings to agree with.
    pub(super) fn key_to_record(&self) -> Option<&Keyed> {
        let can_move = self.count > 1 && !matches!(self.origin, Origin::Sandbox(_));
        self.keyed.as_ref().filter(|_| can_move || self.graft.is_some())
    }
}

/// Leaves behind only what counts as an argument of the idempotency key.
fn take_options(given: &mut Option<SandboxOptions>) -> Result<SandboxOptions> {
    let arguments = given.get_or_insert_default();
    limits::options(arguments, BTreeMap::new(), BTreeMap::new())?;
    let options = arguments.clone();
    arguments.queueing = None;
    Ok(options)
}

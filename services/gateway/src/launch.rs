//! Create and fork, which are the same request to a node.

use std::collections::BTreeMap;

use coppice_proto::{
    Link, OrInternal, Reason, ids,
    internal::{
        FromSnapshot, LaunchRequest, PlaceRequest, SnapshotRecord, launch_request,
        node_client::NodeClient,
    },
    v1::{
        CreateRequest, ForkRequest, ForkResult, Resources, Sandbox, SandboxOptions, fork_request,
        fork_result,
    },
};
use coppice_records::{Guard, Transaction, keys};
use prost::Message;
use sha2::{Digest, Sha256};
use tonic::{Extensions, Result, Streaming};

use crate::{Caller, DEFAULT_TEMPLATE, Gateway, limits};

type Plan = (NodeClient<Link>, launch_request::Source);

/// A snapshot, and what the caller calls it.
struct Named {
    name: String,
    record: SnapshotRecord,
}

impl Gateway {
    pub(crate) async fn create_sandbox(
        &self,
        call: &Extensions,
        request: CreateRequest,
    ) -> Result<Sandbox> {
        let (caller, key) = (Caller::of(call)?, &request.idempotency_key);
        limits::length("idempotency key", key, limits::MAX_IDEMPOTENCY_KEY_BYTES)?;
        let (id, request_digest) = if key.is_empty() {
            (ids::random(), Vec::new())
        } else {
            let salted = Sha256::new_with_prefix(self.id_salt().await?);
            let id = salted.clone().chain_update(format!("{}/{key}", caller.tenant)).finalize();
            (ids::from_bytes(&id), salted.chain_update(request.encode_to_vec()).finalize().to_vec())
        };
        let options = request.options.unwrap_or_default();
        let resources = request.resources.unwrap_or_default();
        let source = match (request.image, request.template.as_str()) {
            (None, "") => self.named(&caller, DEFAULT_TEMPLATE).await?,
            (None, template) => self.named(&caller, template).await?,
            (Some(image), "") => {
                limits::options(&options, BTreeMap::new(), BTreeMap::new())?;
                let name = image.reference.clone();
                let id = self.pulled(&caller, image, resources).await?;
                Named { name, ..self.named(&caller, &id).await? }
            }
            (Some(_), _) => {
                return Err(Reason::InvalidArgument.error("give a template or an image, not both"));
            }
        };
        let (mut node, source) =
            self.plan_from_snapshot(caller, source, resources, 1, &options).await?;

        let launch = LaunchRequest {
            source: Some(source),
            sandbox_ids: vec![id],
            options: Some(options),
            request_digest: request_digest.into(),
        };
        let first = node.launch(launch).await?.into_inner().message().await?;
        match first.and_then(|it| it.result).ok_or("no result").or_internal("creating a sandbox")? {
            fork_result::Result::Sandbox(sandbox) => Ok(sandbox),
            fork_result::Result::Failure(failure) => Err(failure.into()),
        }
    }

    pub(crate) async fn fork_sandboxes(
        &self,
        call: &Extensions,
        request: ForkRequest,
    ) -> Result<Streaming<ForkResult>> {
        let (count, options) = (request.count, request.options.unwrap_or_default());
        limits::fork_count(count)?;
        let (mut node, source) = match request.source {
            Some(fork_request::Source::SandboxId(id)) => {
                self.plan_from_sandbox(call, id, count, &options).await?
            }
            Some(fork_request::Source::Snapshot(name)) => {
                let caller = Caller::of(call)?;
                let source = self.named(&caller, &name).await?;
                self.plan_from_snapshot(caller, source, Resources::default(), count, &options)
                    .await?
            }
            None => return Err(Reason::InvalidArgument.error("name a sandbox or snapshot to fork")),
        };
        let launch = LaunchRequest {
            source: Some(source),
            sandbox_ids: (0..count).map(|_| ids::random()).collect(),
            options: Some(options),
            ..LaunchRequest::default()
        };
        Ok(node.launch(launch).await?.into_inner())
    }

    /// A sandbox's id opens its public ports, so it must not follow from the key alone.
    async fn id_salt(&self) -> Result<Vec<u8>> {
        let key = keys::id_salt();
        loop {
            if let Some(salt) = self.records().get(&key)? {
                return Ok(salt.value);
            }
            let first = Transaction::new().when(Guard::at(&key, None));
            self.records().commit(first.put(&key, &ids::secret().into_bytes())).await?;
        }
    }

    async fn named(&self, caller: &Caller, name: &str) -> Result<Named> {
        Ok(Named { name: name.into(), record: self.resolve(caller, name).await? })
    }

    async fn plan_from_sandbox(
        &self,
        call: &Extensions,
        id: String,
        count: u32,
        options: &SandboxOptions,
    ) -> Result<Plan> {
        let parent = self.own_record(call, &id)?;
        let node = self.host(&parent, true, count).await?;
        let labels = parent.sandbox.unwrap_or_default().labels;
        limits::options(options, labels, parent.defaults.unwrap_or_default().env)?;
        Ok((node, launch_request::Source::ParentId(id)))
    }

    async fn plan_from_snapshot(
        &self,
        caller: Caller,
        Named { name: template, record }: Named,
        wanted: Resources,
        count: u32,
        options: &SandboxOptions,
    ) -> Result<Plan> {
        limits::options(options, BTreeMap::new(), record.defaults.clone().unwrap_or_default().env)?;
        let snapshot = record.snapshot.clone().unwrap_or_default();
        let own = snapshot.resources.unwrap_or_default();
        let resources = wanted.or(own);
        let placement = PlaceRequest {
            resources: Some(resources),
            platform: record.manifest.as_ref().and_then(|it| it.platform.clone()),
            count,
            preferred_node_id: record.node_id.clone(),
            node_local: snapshot.node_local,
        };
        let node = self.place(placement).await?;

        if resources.disk_mib != own.disk_mib {
            let message = format!("the disk of {template} is fixed at {} MiB", own.disk_mib);
            return Err(Reason::ImpossibleSize.error(message));
        }
        let source = FromSnapshot {
            record: Some(record),
            tenant: caller.tenant,
            template,
            resources: Some(resources),
        };
        Ok((node, launch_request::Source::Snapshot(source)))
    }
}

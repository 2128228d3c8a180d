//! Create and fork: one origin, and a birth for each id.

use coppice_proto::{
    Replies,
    internal::{FromSnapshot, LaunchRequest},
    v1::{ForkResult, Sandbox, fork_result},
};
use futures::{
    FutureExt, StreamExt,
    stream::{self, FuturesUnordered},
};
use tonic::Result;

use crate::{Node, sandbox::Birth};

impl Node {
    /// Starts every birth at once. The stream only reports them.
    pub(crate) async fn launch_all(&self, request: LaunchRequest) -> Result<Replies<ForkResult>> {
        let LaunchRequest {
            grant,
            source,
            sandbox_ids,
            options,
            request_digest,
            disk_only,
            repeatable_until,
        } = request;
        let FromSnapshot { record, tenant, template, resources } = source.unwrap_or_default();
        let (claim, resources) = (self.admission.claim(grant), resources.unwrap_or_default());
        self.must_take_work()?;
        // First, so that the grant is claimed before it lapses, and a first boot has a seat.
        let admit = |_| self.admission.admit(&claim, &tenant, resources);
        let seats: Vec<_> = sandbox_ids.iter().map(admit).collect();
        drop(claim);
        // With an idempotency key, the id may be in use, and a retry can still claim the sandbox.
        let keyed = !request_digest.is_empty();
        if !keyed && seats.iter().all(Result::is_err) {
            let refusals = seats.into_iter().filter_map(Result::err).zip(0..);
            return Ok(stream::iter(refusals).map(|(why, index)| report(Err(why), index)).boxed());
        }
        let origin =
            self.origin(record.unwrap_or_default(), &template, resources, disk_only).await?;

        let births = sandbox_ids.into_iter().zip(seats).zip(0..).map(|((id, seat), index)| {
            let birth = Birth {
                origin: origin.clone(),
                tenant: tenant.clone(),
                options: options.clone().unwrap_or_default(),
                request_digest: request_digest.clone(),
                repeatable_until,
                seat,
            };
            let born = self.ask_of(&id, !keyed, |owner| owner.be_born(birth).boxed());
            let mut unclaimed = Unclaimed((!keyed).then(|| (self.clone(), id)));
            born.map(move |born| {
                unclaimed.claim();
                report(born, index)
            })
        });
        Ok(births.collect::<FuturesUnordered<_>>().boxed())
    }
}

fn report(born: Result<Sandbox>, index: u32) -> Result<ForkResult> {
    let result = match born {
        Ok(sandbox) => fork_result::Result::Sandbox(sandbox),
        Err(error) => fork_result::Result::Failure(error.into()),
    };
    Ok(ForkResult { result: Some(result), index })
}

/// Deletes a sandbox whose caller hung up before learning its id.
struct Unclaimed(Option<(Node, String)>);

impl Unclaimed {
    fn claim(&mut self) {
        self.0 = None;
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        if let Some((node, id)) = self.0.take() {
            drop(node.ask(&id, |owner| owner.delete().boxed()));
        }
    }
}

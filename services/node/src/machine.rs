//! A VM in the keeper, with its network.

use std::{
    os::fd::{AsFd, AsRawFd},
    process,
    sync::Arc,
};

use coppice_net::Namespace;
use coppice_proto::{
    Link, OrInternal, Reason,
    internal::{
        Assignment, Capture, CaptureRequest, KeptMachine, MachineRef, Manifest, SpawnRequest,
        StartRequest, WaitRequest, keeper_client::KeeperClient,
    },
    v1::EndCause,
};
use tokio::{runtime::Handle, sync::watch};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Response, Result};

use crate::Node;

/// End one with `destroy`. One that is assigned to a sandbox outlives this value otherwise.
pub struct Machine {
    uid: u32,
    pub namespace: Arc<Namespace>,
    keeper: KeeperClient<Link>,
    exit: watch::Receiver<Option<EndCause>>,
    _watcher: AbortOnDropHandle<()>,
    destroy_on_drop: bool,
}

impl Machine {
    /// A started, idle hypervisor with a user and a network of its own.
    pub async fn spawn(node: &Node, uid: u32) -> Result<Self> {
        let namespace = node.config.egress.namespace(uid).await.or_internal("making a network")?;
        let path = format!("/proc/{}/fd/{}", process::id(), namespace.as_fd().as_raw_fd());
        heard(node.keeper().spawn(SpawnRequest { uid, namespace: path }).await)?;
        Ok(Self::new(node, uid, namespace, true))
    }

    pub fn adopt(node: &Node, kept: &KeptMachine) -> Result<Self> {
        let namespace = node.config.egress.adopt(kept.namespace.as_ref());
        let uid = kept.assignment.as_ref().map_or(0, |it| it.uid);
        Ok(Self::new(node, uid, namespace.or_internal("adopting a VM")?, false))
    }

    fn new(node: &Node, uid: u32, namespace: Namespace, destroy_on_drop: bool) -> Self {
        let ((exited, exit), keeper) = (watch::channel(None), node.keeper());
        let watching = wait(keeper.clone(), uid, false);
        let watcher = tokio::spawn(async move {
            exited.send_replace(watching.await);
        });
        let _watcher = AbortOnDropHandle::new(watcher);
        Self { uid, namespace: namespace.into(), keeper, exit, _watcher, destroy_on_drop }
    }

    pub async fn start(&mut self, manifest: &Manifest, builder: bool) -> Result<()> {
        let request = StartRequest { uid: self.uid, manifest: Some(manifest.clone()), builder };
        heard(self.keeper.start(request).await).map(drop)
    }

    /// From now on the keeper holds it through a restart of this service.
    pub fn assign(
        &mut self,
        sandbox_id: &str,
        epoch: u64,
    ) -> impl Future<Output = Result<()>> + use<> {
        self.destroy_on_drop = false;
        let assignment = Assignment { uid: self.uid, sandbox_id: sandbox_id.into(), epoch };
        let mut keeper = self.keeper.clone();
        async move { heard(keeper.assign(assignment).await).map(drop) }
    }

    pub async fn capture(&mut self, disk_only: bool, stay_stopped: bool) -> Result<Capture> {
        heard(self.keeper.capture(CaptureRequest { uid: self.uid, disk_only, stay_stopped }).await)
    }

    pub async fn stop(&mut self) -> Result<()> {
        heard(self.keeper.stop(MachineRef { uid: self.uid }).await).map(drop)
    }

    pub async fn run(&mut self) -> Result<()> {
        heard(self.keeper.run(MachineRef { uid: self.uid }).await).map(drop)
    }

    /// Waits for the VM to end by itself. Safe to cancel.
    pub async fn exited(&mut self) -> EndCause {
        let exit = self.exit.wait_for(Option::is_some).await;
        exit.ok().and_then(|cause| *cause).unwrap_or(EndCause::Lost)
    }

    /// Why the VM ended, if word of that has come.
    pub fn exit(&self) -> Option<EndCause> {
        *self.exit.borrow()
    }

    /// As `exit`, but asks.
    pub async fn exit_now(&mut self) -> Option<EndCause> {
        wait(self.keeper.clone(), self.uid, true).await?;
        Some(self.exited().await)
    }

    pub async fn destroy(mut self) {
        self.destroy_on_drop = false;
        destroy(self.keeper.clone(), self.uid).await;
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if let (true, Ok(runtime)) = (self.destroy_on_drop, Handle::try_current()) {
            runtime.spawn(destroy(self.keeper.clone(), self.uid));
        }
    }
}

/// A keeper that does not answer has died, and taken its VMs along.
async fn wait(mut keeper: KeeperClient<Link>, uid: u32, at_once: bool) -> Option<EndCause> {
    let exit = keeper.wait(WaitRequest { uid, at_once }).await;
    let cause = exit.map_or(EndCause::Lost, |it| it.get_ref().cause());
    (cause != EndCause::Unspecified).then_some(cause)
}

pub async fn destroy(mut keeper: KeeperClient<Link>, uid: u32) {
    let _ = keeper.destroy(MachineRef { uid }).await;
}

fn heard<T>(answer: Result<Response<T>>) -> Result<T> {
    answer.map(Response::into_inner).map_err(|error| match Reason::of(&error) {
        Some(_) => error,
        None => Reason::Unavailable.error(format!("the node's keeper died: {}", error.message())),
    })
}

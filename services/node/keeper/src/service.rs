//! The gRPC contract.

use std::{
    collections::hash_map::Entry,
    fs::File,
    os::fd::{AsFd, AsRawFd},
    process,
};

use coppice_proto::{
    OrInternal, Replies,
    internal::{
        Assignment, AttendRequest, Capture, CaptureRequest, Done, KeeperInfo, KeptMachine,
        MachineExit, MachineRef, MeasureRequest, SpawnRequest, StartRequest, Uses, WaitRequest,
        keeper_server,
    },
    v1::EndCause,
};
use futures::{FutureExt, StreamExt, stream};
use tonic::{Request, Response, Result};

use crate::{
    Keeper, Kept, VERSION,
    handle::{Handle, gone},
    machine::Machine,
    usage,
};

struct Attendance(Keeper);

impl Drop for Attendance {
    fn drop(&mut self) {
        self.0.attendants.send_modify(|count| *count -= 1);
        if *self.0.attendants.borrow() == 0 {
            drop(self.0.destroy_where(|kept| kept.assignment.is_none()));
        }
    }
}

impl Keeper {
    fn handle(&self, uid: u32) -> Result<Handle> {
        self.machines.lock().get(&uid).map(|kept| kept.handle.clone()).ok_or_else(gone)
    }
}

fn done((): ()) -> Response<Done> {
    Response::new(Done {})
}

#[tonic::async_trait]
impl keeper_server::Keeper for Keeper {
    type AttendStream = Replies<KeeperInfo>;

    async fn attend(&self, _: Request<AttendRequest>) -> Result<Response<Self::AttendStream>> {
        self.attendants.send_modify(|count| *count += 1);
        let attendance = Attendance(self.clone());
        drop(self.destroy_where(|kept| kept.assignment.is_none()));
        let describe = |kept: &Kept| KeptMachine {
            assignment: kept.assignment.clone(),
            namespace: format!("/proc/{}/fd/{}", process::id(), kept.namespace.as_raw_fd()),
        };
        let info = KeeperInfo {
            version: VERSION,
            platform: Some(self.config.launcher.platform()),
            hypervisor_reason: self.config.hypervisor_reason.clone(),
            disk_front_end: self.config.disk_front_end.clone(),
            machines: self.machines.lock().values().map(describe).collect(),
        };
        let replies = stream::iter([info]).chain(stream::pending()).map(move |info| {
            let _lasts_as_long = &attendance;
            Ok(info)
        });
        Ok(Response::new(replies.boxed()))
    }

    async fn spawn(&self, call: Request<SpawnRequest>) -> Result<Response<Done>> {
        const STARTING: &str = "starting a hypervisor";
        let SpawnRequest { uid, namespace } = call.into_inner();
        let namespace = File::open(namespace).or_internal(STARTING)?;
        let vm = self.config.launcher.spawn(uid, namespace.as_fd()).await.or_internal(STARTING)?;
        let mut machines = self.machines.lock();
        let Entry::Vacant(place) = machines.entry(uid) else {
            return Err("its uid is in use").or_internal(STARTING);
        };
        let handle = Handle::new(Machine::new(self.config.clone(), uid, vm));
        place.insert(Kept { handle, namespace, assignment: None });
        Ok(done(()))
    }

    async fn start(&self, call: Request<StartRequest>) -> Result<Response<Done>> {
        let StartRequest { uid, manifest, builder } = call.into_inner();
        let manifest = manifest.unwrap_or_default();
        self.handle(uid)?.ask(move |it| it.start(manifest, builder).boxed()).await.map(done)
    }

    async fn assign(&self, call: Request<Assignment>) -> Result<Response<Done>> {
        let (assignment, mut machines) = (call.into_inner(), self.machines.lock());
        let kept = machines.get_mut(&assignment.uid).ok_or_else(gone)?;
        kept.assignment = Some(assignment);
        Ok(done(()))
    }

    async fn stop(&self, call: Request<MachineRef>) -> Result<Response<Done>> {
        self.handle(call.get_ref().uid)?.ask(|it| it.stop().boxed()).await.map(done)
    }

    async fn run(&self, call: Request<MachineRef>) -> Result<Response<Done>> {
        self.handle(call.get_ref().uid)?.ask(|it| it.run().boxed()).await.map(done)
    }

    async fn capture(&self, call: Request<CaptureRequest>) -> Result<Response<Capture>> {
        let CaptureRequest { uid, disk_only, stay_stopped } = call.into_inner();
        let handle = self.handle(uid)?;
        handle.ask(move |it| it.capture(disk_only, stay_stopped).boxed()).await.map(Response::new)
    }

    async fn wait(&self, call: Request<WaitRequest>) -> Result<Response<MachineExit>> {
        let WaitRequest { uid, at_once } = call.into_inner();
        let handle = self.handle(uid)?;
        let runs = at_once && !handle.ask(|it| async { Ok(it.has_exited()) }.boxed()).await?;
        let cause = if runs { EndCause::Unspecified } else { handle.exited().await };
        Ok(Response::new(MachineExit { cause: cause.into() }))
    }

    async fn measure(&self, _: Request<MeasureRequest>) -> Result<Response<Uses>> {
        let sandbox_id = |kept: &Kept| kept.assignment.clone().unwrap_or_default().sandbox_id;
        let all: Vec<_> =
            self.machines.lock().values().map(|it| (it.handle.pid(), sandbox_id(it))).collect();
        let read = || all.into_iter().filter_map(|(pid, id)| usage::of(pid, id)).collect();
        let machines = tokio::task::spawn_blocking(read).await.or_internal("measuring VMs")?;
        Ok(Response::new(Uses { machines }))
    }

    async fn destroy(&self, call: Request<MachineRef>) -> Result<Response<Done>> {
        let kept = self.machines.lock().remove(&call.get_ref().uid);
        if let Some(kept) = kept {
            kept.handle.destroy().await;
        }
        Ok(done(()))
    }
}

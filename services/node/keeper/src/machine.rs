//! A VM with its volume, and the two primitives: restore and capture.

use std::{sync::Arc, time::Instant};

use coppice_proto::{
    OrInternal, Reason,
    internal::{Capture, Manifest},
    refusals, time,
    v1::{EndCause, Resources},
};
use coppice_vmm::{Exit, Vm};
use tonic::Result;

use crate::{Config, read_ahead, volume::Volume};

/// End one with `destroy`.
pub struct Machine {
    config: Arc<Config>,
    uid: u32,
    vm: Vm,
    guest: Option<Guest>,
}

struct Guest {
    volume: Volume,
    resources: Resources,
    builder: bool,
    /// The capture for which it stopped, until it runs again.
    stopped_as: Option<Manifest>,
}

impl Machine {
    pub fn new(config: Arc<Config>, uid: u32, vm: Vm) -> Self {
        Self { config, uid, vm, guest: None }
    }

    pub async fn start(&mut self, manifest: Manifest, builder: bool) -> Result<()> {
        let Config { launcher, disk_server, files, .. } = &*self.config;
        let resources @ Resources { cpus, memory_mib, .. } = manifest.resources.unwrap_or_default();
        let fits = launcher.check_size(cpus, memory_mib);
        fits.map_err(|error| Reason::ImpossibleSize.error(error.to_string()))?;
        if let Some(origin) =
            manifest.platform.as_ref().filter(|it| !launcher.platform().can_load(it))
        {
            return Err(refusals::cannot_load(origin));
        }

        let volume = Volume::attach(disk_server, Some(self.uid), &manifest).await?;
        let Guest { volume, .. } =
            self.guest.insert(Guest { volume, resources, builder, stopped_as: None });
        read_ahead::begin(&mut volume.files, files);
        if builder {
            volume.lift_limit(true).await;
        }
        let machine = coppice_vmm::Machine { cpus, memory_mib, volume: volume.files.clone() };
        if manifest.has_memory() {
            return self.vm.load(&machine).await.or_internal("restoring a VM");
        }
        if manifest.layers().next().is_none() {
            volume.format(files).await?;
        }
        self.vm.boot(&machine, builder).await.or_internal("booting a VM")
    }

    pub async fn capture(&mut self, disk_only: bool, stay_stopped: bool) -> Result<Capture> {
        // Or it would wait for the writes that the disk's limit holds back.
        started(&mut self.guest)?.volume.lift_limit(true).await;
        let captured = self.sync_and_capture(disk_only, stay_stopped).await;
        let guest = started(&mut self.guest)?;
        guest.volume.lift_limit(guest.builder).await;
        let last = captured.as_ref().ok().filter(|_| stay_stopped && !disk_only);
        guest.stopped_as = last.and_then(|capture| capture.head.clone());
        captured
    }

    async fn sync_and_capture(&mut self, disk_only: bool, stay_stopped: bool) -> Result<Capture> {
        // Most of the sync happens here, while the guest still runs.
        started(&mut self.guest)?.volume.sync().await?;
        let stopped_at = Instant::now();
        let captured = self.stop_and_seal(disk_only).await;
        let resumed = if stay_stopped { Ok(()) } else { self.run().await };
        let capture = Capture { stall: Some(time::span(stopped_at.elapsed())), ..captured? };
        resumed.map(|()| capture)
    }

    async fn stop_and_seal(&mut self, disk_only: bool) -> Result<Capture> {
        self.stop().await?;
        let memory = if disk_only {
            None
        } else {
            Some(self.vm.capture().await.or_internal("capturing memory")?)
        };
        let guest = started(&mut self.guest)?;
        guest.volume.sync().await?;
        let sealed = guest.volume.seal(memory, guest.builder).await?;
        let head = Manifest {
            resources: Some(guest.resources),
            stacks: sealed.stacks,
            platform: Some(self.config.launcher.platform()),
        };
        Ok(Capture {
            head: Some(head),
            added_memory_bytes: sealed.added_memory_bytes,
            added_disk_bytes: sealed.added_disk_bytes,
            stall: None,
        })
    }

    pub async fn stop(&mut self) -> Result<()> {
        self.vm.pause().await.or_internal("stopping a VM")
    }

    pub async fn run(&mut self) -> Result<()> {
        if let Some(guest) = &mut self.guest {
            guest.stopped_as = None;
        }
        self.vm.resume().await.or_internal("resuming a VM")
    }

    /// Waits for the VM to end by itself. Safe to cancel.
    pub async fn exited(&mut self) -> EndCause {
        match self.vm.exited().await {
            Exit::Guest => EndCause::GuestStopped,
            Exit::Hypervisor => EndCause::Lost,
        }
    }

    pub fn pid(&mut self) -> u32 {
        self.vm.pid()
    }

    pub fn has_exited(&mut self) -> bool {
        self.vm.has_exited()
    }

    pub async fn destroy(self) {
        // A process cannot die while it waits for its disk.
        if let Some(guest) = &self.guest {
            guest.volume.lift_limit(true).await;
        }
        self.vm.destroy().await;
        if let Some(guest) = self.guest {
            guest.volume.detach().await;
            if let Some(manifest) = guest.stopped_as {
                tokio::spawn(read_ahead::prepare(self.config, manifest));
            }
        }
    }
}

fn started(guest: &mut Option<Guest>) -> Result<&mut Guest> {
    guest.as_mut().ok_or("it has not started").or_internal("capturing a VM")
}

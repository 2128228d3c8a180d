//! What the node asks of envd.

mod connections;
mod freezer;

use std::{fs::File, os::fd::AsRawFd, sync::Arc};

use coppice_proto::{
    OrInternal, Reason,
    internal::{
        ActivityRequest, ActivityResponse, FreezeRequest, FreezeResponse, HandshakeRequest,
        HandshakeResponse, UnpackRequest, UnpackResponse, envd_server::Envd,
    },
    time,
};
use futures::{StreamExt, TryStreamExt, stream};
use nix::{
    sys::time::TimeSpec,
    time::{ClockId, clock_settime},
};
use tokio_util::io::{StreamReader, SyncIoBridge};
use tonic::{Request, Response, Result, Streaming};

use self::freezer::Freezer;
use crate::{
    blocking,
    commands::CommandService,
    errors::invalid,
    identity::Identity,
    init::{Machine, etc},
    server::Guest,
    unpack::{Kind, unpack},
};

const MIN_ENTROPY_BYTES: usize = 32;
const MAX_ENTROPY_BYTES: usize = 512;

pub struct ControlService {
    builder: bool,
    random: File,
    freezer: Freezer,
    guest: Arc<Guest>,
    commands: Option<CommandService>,
}

impl ControlService {
    pub fn new(machine: Machine, guest: Arc<Guest>, commands: Option<CommandService>) -> Self {
        let Machine { builder, root, random } = machine;
        Self { builder, random, freezer: Freezer::new(root), guest, commands }
    }

    async fn take_identity(&self, identity: Identity) -> Result<()> {
        let name = identity.sandbox_id.clone();
        if self.guest.identity.replace(identity).sandbox_id == name {
            return Ok(());
        }
        self.guest.log.clear();
        self.guest.metrics.clear();
        self.guest.log.info(format!("sandbox {name} started"));
        // The guest may have made its own files unwritable. That must not make it unusable.
        if !self.builder
            && !name.is_empty()
            && let Err(error) = blocking(move || Ok(etc::set_hostname(&name))).await?
        {
            self.guest.log.warn(error.to_string());
        }
        Ok(())
    }
}

#[tonic::async_trait]
impl Envd for ControlService {
    async fn handshake(
        &self,
        request: Request<HandshakeRequest>,
    ) -> Result<Response<HandshakeResponse>> {
        let caller = request.remote_addr();
        let request = request.into_inner();
        let now = request.now.ok_or_else(|| invalid("the handshake gives no time"))?;
        clock_settime(ClockId::CLOCK_REALTIME, TimeSpec::new(now.seconds, now.nanos.into()))
            .or_internal("setting the guest's clock")?;
        reseed(&self.random, &request.entropy)?;
        if !request.again {
            connections::reset_outside(caller).or_internal("resetting inherited connections")?;
            self.freezer.thaw().await?;
        }
        if let Some(commands) = &self.commands {
            commands.begin_life(request.forget_commands);
        }
        let defaults = request.defaults.unwrap_or_default();
        self.take_identity(Identity::new(&request.sandbox_id, &request.template, defaults)).await?;
        Ok(Response::new(HandshakeResponse {}))
    }

    async fn freeze(&self, request: Request<FreezeRequest>) -> Result<Response<FreezeResponse>> {
        match request.into_inner().frozen {
            true => self.freezer.freeze().await?,
            false => self.freezer.thaw().await?,
        }
        Ok(Response::new(FreezeResponse {}))
    }

    async fn activity(&self, _: Request<ActivityRequest>) -> Result<Response<ActivityResponse>> {
        let idle_for = self.commands.as_ref().and_then(CommandService::idle_for).map(time::span);
        Ok(Response::new(ActivityResponse { idle_for }))
    }

    async fn unpack(
        &self,
        request: Request<Streaming<UnpackRequest>>,
    ) -> Result<Response<UnpackResponse>> {
        if !self.builder {
            return Err(Reason::GuestRefused.error("only a builder VM unpacks archives"));
        }
        let mut messages = request.into_inner();
        let first = messages.message().await?.unwrap_or_default();
        let kind = if first.oci_layer { Kind::Layer } else { Kind::Root };
        let messages = stream::iter([Ok(first)]).chain(messages);
        let chunks = messages.map_ok(|message| message.data).map_err(std::io::Error::other);
        let input = SyncIoBridge::new(StreamReader::new(chunks));
        blocking(move || unpack(input, "/".as_ref(), kind)).await?;
        Ok(Response::new(UnpackResponse {}))
    }
}

/// The kernel's `rand_pool_info`.
#[repr(C)]
struct Seed {
    bits: i32,
    length: i32,
    bytes: [u8; MAX_ENTROPY_BYTES],
}

nix::ioctl_write_ptr_bad!(add_entropy, nix::request_code_write!(b'R', 3, 8), Seed);
nix::ioctl_none!(reseed_generator, b'R', 7);

/// Added entropy alone would reach the generator only at its next reseed, up to a minute later.
fn reseed(random: &File, entropy: &[u8]) -> Result<()> {
    if !(MIN_ENTROPY_BYTES..=MAX_ENTROPY_BYTES).contains(&entropy.len()) {
        return Err(invalid(format!(
            "entropy must be {MIN_ENTROPY_BYTES} to {MAX_ENTROPY_BYTES} bytes"
        )));
    }
    let length = entropy.len() as i32;
    let mut seed = Seed { bits: length * 8, length, bytes: [0; MAX_ENTROPY_BYTES] };
    seed.bytes[..entropy.len()].copy_from_slice(entropy);
    let random = random.as_raw_fd();
    // SAFETY: the descriptor is open, and `seed` holds as many bytes as it says.
    unsafe { add_entropy(random, &seed).and_then(|_| reseed_generator(random)) }
        .map(drop)
        .or_internal("reseeding the guest's kernel")
}

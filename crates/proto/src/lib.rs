//! The gRPC contracts, and how errors and calls travel over them.

mod error;
pub mod guest;
pub mod ids;
mod link;
mod manifest;
pub mod paging;
pub mod refusals;
mod role;
mod sandbox_record;
pub mod templates;
pub mod time;
pub mod variables;

pub use error::OrInternal;
pub use generated::coppice::{internal::v1 as internal, v1};
pub use link::Link;
pub use role::Role;
pub use v1::Reason;

/// The public API's descriptors, for reflection.
pub const PUBLIC_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/public.bin"));

/// How much file or layer data goes in one message.
pub const CHUNK_BYTES: usize = 256 << 10;

/// What a handler of a server-streaming call returns.
pub type Replies<T> = futures::stream::BoxStream<'static, tonic::Result<T>>;

#[allow(clippy::large_enum_variant)]
mod generated {
    pub mod coppice {
        pub mod v1 {
            tonic::include_proto!("coppice.v1");
        }
        pub mod internal {
            pub mod v1 {
                tonic::include_proto!("coppice.internal.v1");
            }
        }
    }
}

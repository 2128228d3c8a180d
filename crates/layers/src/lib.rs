//! Stacks of immutable block layers in the overlaybd format, for disks and guest memory alike.
//!
//! A [`Layer`] holds changed blocks, a [`Stack`] reads many layers as one, and a [`Disk`] takes
//! writes on top of a stack. A new layer serves reads at once from wherever its data already lies.
//! [`Layer::pack`] turns it into a file later, under the feet of its readers.

mod checked;
mod disk;
mod error;
mod extent;
mod layer;
mod lsmt;
mod pack;
mod source;
mod sparse;
mod stack;
mod wrapper;
mod writable;
mod zfile;

pub use disk::Disk;
pub use error::Error;
pub use layer::Layer;
pub use source::Source;
pub use stack::Stack;

/// The unit in which changes are tracked: a page of memory, or a block of a disk.
pub const BLOCK_BYTES: u64 = 4096;

static ZERO_BLOCK: [u8; BLOCK_BYTES as usize] = [0; _];

//! Ids straight from the kernel: a generator in this process would be cloned by every fork.

use coppice_proto::ids;

pub fn id() -> String {
    let mut bytes = [0u8; 20];
    // SAFETY: the buffer is as long as stated. With this flag a short request cannot fail or wait.
    unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), libc::GRND_INSECURE) };
    ids::from_bytes(&bytes)
}

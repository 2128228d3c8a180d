//! Work that is done once for a template, so that no sandbox waits for it.

mod booted;
mod warm;

#[derive(Default)]
pub struct Templates {
    boots: booted::Boots,
    warm: warm::Pools,
}

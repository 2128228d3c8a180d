//! One task owns each sandbox, and everything else sends it requests. A request runs to its end
//! even if its caller hangs up, so no transition is left half done.

mod adoption;
mod background;
mod birth;
mod captures;
mod idleness;
mod owner;
mod owners;
mod phase;
mod record;
mod relief;
mod requests;
mod rollback;
mod transitions;

pub use self::{adoption::Orphans, birth::Birth, idleness::OpenCall, owner::Owner, owners::Owners};

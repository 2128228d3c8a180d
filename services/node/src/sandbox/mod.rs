//! One task owns each sandbox, and everything else sends it requests. A request runs to its end
//! even if its caller hangs up, so no transition is left half done.

mod birth;
mod owner;
mod owners;
mod phase;
mod requests;
mod transitions;

pub use self::{
    birth::{Anchor, Origin},
    owner::Owner,
    owners::Owners,
};

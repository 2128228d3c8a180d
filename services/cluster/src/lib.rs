//! Coppice's services as separate programs, and the tool that sets them up.

pub mod config;
pub mod gateway;
mod hosts;
mod member;
pub mod node;
mod patience;
mod perimeter;
pub mod program;
pub mod scheduler;
pub mod snapshotd;
pub mod tool;

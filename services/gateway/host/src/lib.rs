//! What a program needs around a gateway, whether that is `coppiced` or `coppice-gateway`.

pub mod base_template;
pub mod client_env;
mod doors;

pub use doors::{Doors, Settings};

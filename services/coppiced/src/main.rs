//! All of Coppice's services in one process, for one machine.

fn main() {}

//! Outbound network. Each test moves its thread into a [`world::World`]: network namespaces with
//! no route out, in which every address belongs to a server that the test started.

mod hostile;
mod machines;
mod names;
mod namespaces;
mod perimeter;
mod streams;
mod world;

mod admission;
mod janitor;
mod leases;
mod world;

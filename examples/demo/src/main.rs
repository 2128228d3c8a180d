//! One group rollout, from set-up to rewards.

fn main() {}

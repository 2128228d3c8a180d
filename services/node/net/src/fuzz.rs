//! What the property tests of this crate share.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

pub fn seeded() -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { rng_seed, cases: 2000, failure_persistence: None, ..<_>::default() }
}

/// One of `messages`, with a few bytes changed, added or taken out.
pub fn mangled(messages: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), select(&b"\0\x01\x0c\xc0\xff.:\r\n "[..])];
    (select(messages), vec((any::<Index>(), 0..4, byte), 0..5)).prop_map(|(mut message, edits)| {
        for (place, kind, byte) in edits {
            match (place.index(message.len()), kind) {
                (at, 0) => message.insert(at, byte),
                (at, 1) => _ = message.remove(at),
                (at, _) => message[at] = byte,
            }
        }
        message
    })
}

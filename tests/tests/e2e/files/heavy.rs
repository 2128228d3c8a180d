use coppice_client::v1;
use coppice_tests::sandbox;
use futures::{StreamExt, stream};

use crate::commands::heavy::envd_peak_mib;

const BLOCK_BYTES: usize = 256 << 10;
/// Twice the guest's memory.
const BLOCKS: usize = 4096;

/// Every page of every block is unlike the others.
fn block(number: usize) -> Vec<u8> {
    let mut block = vec![number as u8; BLOCK_BYTES];
    for (index, page) in block.chunks_mut(4096).enumerate() {
        page[..8].copy_from_slice(&(number << 16 | index).to_le_bytes());
    }
    block
}

#[tokio::test]
async fn a_gibibyte_goes_in_and_out_intact_with_flat_memory() {
    let sandbox = sandbox().await;
    let v1::PathRequest { sandbox_id, path, user } = super::at(&sandbox, "large");
    let mut files = sandbox.client().raw().files();
    let first = v1::WriteFileRequest { sandbox_id: sandbox_id.clone(), ..super::header(&path) };
    let rest = stream::iter(0..BLOCKS).map(|number| {
        let (data, finish) = (block(number).into(), number == BLOCKS - 1);
        v1::WriteFileRequest { data, finish, ..<_>::default() }
    });
    assert_eq!(
        files.write(stream::iter([first]).chain(rest)).await.unwrap().get_ref().size,
        1 << 30
    );

    let request = v1::ReadFileRequest { sandbox_id, path, user, ..<_>::default() };
    let mut chunks = files.read(request).await.unwrap().into_inner();
    let (mut unchecked, mut checked) = (Vec::new(), 0);
    while let Some(chunk) = chunks.message().await.unwrap() {
        unchecked.extend_from_slice(&chunk.data);
        while unchecked.len() >= BLOCK_BYTES {
            assert!(unchecked[..BLOCK_BYTES] == block(checked), "block {checked} differs");
            unchecked = unchecked.split_off(BLOCK_BYTES);
            checked += 1;
        }
    }
    assert_eq!((checked, unchecked.len()), (BLOCKS, 0));
    assert!(envd_peak_mib(&sandbox).await < 24);
}

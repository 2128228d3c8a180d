//! Copies a layer's live data into a new file, in order and without its blocks of zeros.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
};

use crate::{
    BLOCK_BYTES, Source, ZERO_BLOCK,
    checked::Table,
    extent::{self, Extent, Place},
    lsmt::{self, HEADER_BYTES},
};

const STEP: usize = 256 << 10;

/// Writes a whole layer to the empty `file`, and returns its index and checksums.
pub(crate) fn copy(
    source: &dyn Source,
    index: &[Extent],
    size: u64,
    file: &File,
) -> io::Result<(Vec<Extent>, Table)> {
    let mut writer = BufWriter::with_capacity(STEP, file);
    writer.write_all(&[0; HEADER_BYTES as usize])?;
    let (mut packed, mut data_end, mut buffer) = (Vec::new(), HEADER_BYTES, vec![0; STEP]);

    for extent in index {
        if extent.place == Place::Zeros {
            extent::append(&mut packed, *extent);
            continue;
        }
        for mut start in (extent.start..extent.end).step_by(STEP) {
            let piece = extent.clip(&(start..start + STEP as u64));
            let data = &mut buffer[..piece.len() as usize];
            piece.read(source, None, data)?;
            for block in data.chunks(BLOCK_BYTES as usize) {
                let (end, mut place) = (start + block.len() as u64, Place::Zeros);
                if block != &ZERO_BLOCK[..block.len()] {
                    writer.write_all(block)?;
                    place = Place::At(data_end);
                    data_end += block.len() as u64;
                }
                extent::append(&mut packed, Extent { start, end, place });
                start = end;
            }
        }
    }
    writer.flush()?;
    let sums = lsmt::finish(file, data_end, size, &packed)?;
    Ok((packed, sums))
}

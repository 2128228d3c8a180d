//! Packed layers, byte for byte against overlaybd's specification.

use std::{fs, sync::Arc};

use coppice_layers::{Disk, Error, Layer, Stack};
use proptest::{
    collection::vec,
    prelude::*,
    sample::Index,
    test_runner::{Config, RngSeed},
};

const MAGIC: &[u8] =
    b"LSMT\0\x01\x02\0\x65\x7e\x63\xd2\x94\x44\x08\x4c\xa2\xd2\xc8\xec\x4f\xcf\xae\x8a";
const TAG: usize = 134;

fn entry(sector: u64, sectors: u64, file_sector: u64, zeroed: bool) -> [u8; 16] {
    let fields = [(sector, 0), (sectors, 50), (file_sector, 64), (zeroed.into(), 119)];
    fields.iter().map(|&(field, bit)| u128::from(field) << bit).sum::<u128>().to_le_bytes()
}

/// A layer of 16 sectors as overlaybd writes it, with two sectors of data: ones, then twos.
fn foreign(entries: &[[u8; 16]]) -> Vec<u8> {
    let header = |flags: u32, numbers: [u64; 3]| {
        let numbers = numbers.map(u64::to_le_bytes).concat();
        let mut header = [MAGIC, &390u32.to_le_bytes(), &flags.to_le_bytes(), &numbers].concat();
        header.resize(4096, 0);
        header[132..TAG + 6].copy_from_slice(b"\x01\x01commit");
        header
    };
    // Its reserved flags are not always clear.
    let trailer = header(0xdead_0006, [5120, entries.len() as u64, 8192]);
    [header(3, [0; 3]), vec![1; 512], vec![2; 512], entries.concat(), trailer].concat()
}

/// One block of sevens at 8192, and one of zeros at 0.
fn ours() -> Vec<u8> {
    let directory = tempfile::tempdir().unwrap();
    let below = Stack::default().with(&[Arc::new(Layer::from_bytes(&[1; 4096]))]);
    let disk = Disk::new(Arc::new(below), 1 << 20, directory.path().into());
    disk.zero(0, 1 << 20).unwrap();
    disk.write(8192, &[7; 4096]).unwrap();
    fs::read(disk.seal().unwrap().0.pack(directory.path()).unwrap()).unwrap()
}

fn open(bytes: &[u8]) -> Result<Layer, Error> {
    let layer = Layer::open(Arc::new(bytes.to_vec()))?;
    layer.read(0, &mut [0; 12_000])?;
    Ok(layer)
}

#[test]
fn a_packed_layer_is_laid_out_as_specified() {
    let bytes = ours();
    let (header, rest) = bytes.split_at(4096);
    let (data, rest) = rest.split_at(4096);
    let (_checksums, rest) = rest.split_at(512);
    let (index, trailer) = rest.split_at(32);
    assert_eq!(data, [7; 4096]);
    assert_eq!(index, [entry(0, 8, 8, true), entry(16, 8, 8, false)].concat());
    for (part, flags) in [(header, 0b10_0111u32), (trailer, 0b10_0110)] {
        assert_eq!(part[..32], [MAGIC, &390u32.to_le_bytes(), &flags.to_le_bytes()].concat());
        assert_eq!(part[32..56], [8704, 2, 1 << 20].map(u64::to_le_bytes).concat());
        assert!(part[132..].starts_with(b"\x01\x01coppice/1 "));
        assert_eq!(part[390..], [0; 3706]);
    }
}

#[test]
fn a_foreign_layer_with_single_sectors_and_padding_serves_as_a_base() {
    let padding = entry((1 << 50) - 1, 0, 0, false);
    let entries = [entry(1, 1, 9, false), entry(2, 1, 8, true), entry(9, 2, 8, false), padding];
    let stack = Stack::default().with(&[Arc::new(open(&foreign(&entries)).unwrap())]);
    let directory = tempfile::tempdir().unwrap();
    let disk = Disk::new(Arc::new(stack), 8192, directory.path().into());
    let sectors = || {
        let mut all = [0xee; 8192];
        disk.read(0, &mut all).unwrap();
        Vec::from_iter(all.into_iter().step_by(512))
    };
    assert_eq!(sectors(), [0, 2, 0, 0, 0, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 0]);
    disk.zero(0, 8192).unwrap();
    disk.write(9 * 512, &[5]).unwrap();
    assert_eq!(sectors(), [0, 0, 0, 0, 0, 0, 0, 0, 0, 5, 0, 0, 0, 0, 0, 0]);
}

#[test]
fn an_index_that_makes_no_sense_is_refused_without_checksums_too() {
    for (entries, naming) in [
        (vec![entry(4, 1, 8, false), entry(3, 1, 8, false)], "out of order"),
        (vec![entry(4, 2, 8, false), entry(5, 1, 8, true)], "out of order"),
        (vec![entry(15, 2, 8, false)], "past the end"),
        (vec![entry(0, 1, 7, false)], "outside the data"),
        (vec![entry(0, 2, 9, false)], "outside the data"),
        (vec![entry(0, 2, (1 << 55) - 1, false)], "outside the data"),
    ] {
        let error = open(&foreign(&entries)).err().unwrap();
        assert!(matches!(error, Error::Damaged(why) if why.contains(naming)), "{error}");
    }
    for field in [32, 40, 48] {
        let mut bytes = foreign(&[]);
        bytes[5120 + field..][..8].fill(0xff);
        assert!(matches!(open(&bytes), Err(Error::Damaged(_))));
    }
}

#[test]
fn a_layer_cut_off_anywhere_is_refused() {
    let bytes = ours();
    for length in 0..bytes.len() {
        assert!(matches!(open(&bytes[..length]), Err(Error::Damaged(_))), "{length}");
    }
}

#[test]
fn a_flipped_bit_is_refused_wherever_it_has_a_meaning() {
    let bytes = ours();
    let trailer = bytes.len() - 4096;
    let fields = |at: usize| (at..at + 24).chain(at + 32..at + 390);
    for position in fields(0).chain(4096..8196).chain(8704..trailer).chain(fields(trailer)) {
        let mut bytes = bytes.clone();
        bytes[position] ^= 1 << (position % 8);
        assert!(matches!(Layer::check(Arc::new(bytes)), Err(Error::Damaged(_))), "{position}");
    }
}

#[test]
fn a_later_version_is_refused_by_name() {
    let mut later = ours();
    for at in [0, later.len() - 4096] {
        later[at + TAG..][..9].copy_from_slice(b"coppice/2");
    }
    assert!(
        matches!(open(&later), Err(Error::Unsupported(what)) if what.contains("version \"2\""))
    );
}

const LZ4: u8 = 1;
const ZSTD: u8 = 2;

fn zfile(plain: &[u8], algorithm: u8, block_bytes: usize) -> Vec<u8> {
    let crc = |seed: u32, bytes: &[u8]| (!crc32c::crc32c_append(!seed, bytes)).to_le_bytes();
    let (mut blocks, mut index) = (Vec::new(), Vec::new());
    for block in plain.chunks(block_bytes) {
        let mut packed = match algorithm {
            ZSTD => zstd::bulk::compress(block, 1).unwrap(),
            _ => lz4(block),
        };
        packed.extend(crc(100_007, &packed));
        index.extend((packed.len() as u32).to_le_bytes());
        blocks.extend(packed);
    }
    let numbers = [0b1_0110, 512 + blocks.len(), index.len() / 4, plain.len()];
    let mut trailer = b"ZFile\0\x01\0tuji.yyf@Alibaba\x60\0\0\0\0\0\0\0".to_vec();
    trailer.extend(numbers.map(usize::to_le_bytes).concat());
    trailer.extend([crc(0, &index), [0; 4], (block_bytes as u32).to_le_bytes()].concat());
    trailer.resize(512, 0);
    (trailer[76], trailer[88]) = (algorithm, 1);
    [trailer.clone(), blocks, index, trailer].concat()
}

/// overlaybd gives the size in an extended header.
fn tar(file: &[u8], extended: bool) -> Vec<u8> {
    let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_ustar());
    if extended {
        tar.append_pax_extensions([("size", file.len().to_string().as_bytes())]).unwrap();
    }
    header.set_size(if extended { 0 } else { file.len() as u64 });
    tar.append_data(&mut header, "overlaybd.commit", file).unwrap();
    tar.into_inner().unwrap()
}

#[test]
fn layers_read_the_same_compressed_and_inside_a_tar() {
    let plain = foreign(&[entry(7, 2, 8, false)]);
    let (lz4, zstd) = (zfile(&plain, LZ4, 4096), zfile(&plain, ZSTD, 1000));
    for bytes in [tar(&plain, false), tar(&lz4, true), tar(&zstd, false), lz4, zstd] {
        let mut read = [0xee; 514];
        open(&bytes).unwrap().read(8 * 512 - 1, &mut read).unwrap();
        assert_eq!(read[..], [&[1][..], &[2; 512], &[0]].concat());
    }
}

#[test]
fn a_damaged_wrapper_never_gives_wrong_bytes() {
    let compressed = zfile(&foreign(&[entry(0, 2, 8, false)]), LZ4, 4096);
    let bytes = tar(&compressed, true);
    for position in 0..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[position] ^= 1 << (position % 8);
        if let Ok(layer) = open(&damaged) {
            let mut read = [0; 1024];
            layer.read(0, &mut read).unwrap();
            assert_eq!(read[..], [[1; 512], [2; 512]].concat(), "{position}");
        }
        assert_eq!(open(&bytes[..position]).is_ok(), position >= 1536 + compressed.len());
    }
    let unknown = zfile(&ours(), 9, 4096);
    assert!(
        matches!(open(&unknown), Err(Error::Unsupported(what)) if what.contains("algorithm 9"))
    );
}

/// Numbers that sit at the edges of the formats' fields.
fn awkward() -> impl Strategy<Value = u64> {
    let near_a_power =
        (0..64u32, -2..=2i64).prop_map(|(bit, by)| (1u64 << bit).wrapping_add_signed(by));
    prop_oneof![any::<u64>(), 0..20_000u64, Just(u64::MAX), near_a_power]
}

/// Overwrites words at or just after bytes that are not padding, since those are the fields.
fn mutate(mut bytes: Vec<u8>, edits: &[(Index, usize, u64)]) -> Vec<u8> {
    let is_a_field = |at: &usize| bytes[*at] != 0 && bytes[*at] != bytes[at + 1];
    let fields = Vec::from_iter((0..bytes.len() - 64).filter(is_a_field));
    for (field, after, word) in edits {
        bytes[(field.get(&fields) + after) / 4 * 4..][..8].copy_from_slice(&word.to_le_bytes());
    }
    bytes
}

proptest! {
    #![proptest_config(Config {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn no_mangled_layer_panics_a_parser_and_none_of_ours_gives_wrong_bytes(
        shape in 0..6,
        edits in vec((any::<Index>(), 0..32usize, awkward()), 1..4),
    ) {
        let plain = foreign(&[entry(1, 1, 9, false), entry(2, 1, 8, true), entry(9, 2, 8, false)]);
        let bytes = match shape {
            0 => ours(),
            1 => plain,
            2 => zfile(&mutate(plain, &edits), LZ4, 4096),
            3 => zfile(&plain, ZSTD, 1000),
            4 => tar(&mutate(plain, &edits), false),
            _ => tar(&zfile(&plain, LZ4, 512), true),
        };
        let bytes = if matches!(shape, 2 | 4) { bytes } else { mutate(bytes, &edits) };
        if let Ok(layer) = Layer::open(Arc::new(bytes)) {
            let stack = Stack::default().with(&[Arc::new(layer)]);
            let mut read = [0xee; 16_384];
            let _ = stack.read(stack.size().saturating_sub(100), &mut read);
            if stack.read(0, &mut read).is_ok() && shape == 0 {
                prop_assert!(read[..] == [&[0; 8192][..], &[7; 4096], &[0; 4096]].concat());
            }
        }
    }
}

fn lz4(block: &[u8]) -> Vec<u8> {
    let mut packed = vec![0; lz4_flex::block::get_maximum_output_size(block.len())];
    let length = lz4_flex::block::compress_into(block, &mut packed).unwrap();
    packed.truncate(length);
    packed
}

use super::*;

fn pattern(from: u64, length: usize) -> Vec<u8> {
    (from..from + length as u64).map(|offset| (offset % 251) as u8).collect()
}

fn fill(ring: &mut Ring, length: usize) {
    ring.append(&pattern(ring.written(), length));
}

/// Checks every byte, and returns how many were read and skipped.
fn read_all(ring: &mut Ring, reader: ReaderId) -> (usize, u64) {
    std::iter::from_fn(|| ring.read(reader)).fold((0, 0), |(read, skipped), output| {
        assert!(output.data == pattern(output.offset, output.data.len()));
        (read + output.data.len(), skipped + output.skipped)
    })
}

#[test]
fn an_attached_reader_holds_the_command_back_and_loses_nothing() {
    let mut ring = Ring::new(Budget::new(usize::MAX), None);
    ring.attach(1, 0);
    fill(&mut ring, KEPT_BYTES);
    assert_eq!(ring.room(), 0);
    fill(&mut ring, 100);
    assert_eq!(read_all(&mut ring, 1), (KEPT_BYTES + 100, 0));
    assert_eq!(ring.room(), KEPT_BYTES);
    fill(&mut ring, 100_000);
    assert_eq!(read_all(&mut ring, 1), (100_000, 0));
}

#[test]
fn only_the_hindmost_reader_is_overtaken_and_it_is_told_of_the_gap() {
    let mut ring = Ring::new(Budget::new(usize::MAX), None);
    ring.attach(1, 0);
    fill(&mut ring, KEPT_BYTES);
    ring.attach(2, 500);
    ring.overtake();
    assert_eq!(ring.room(), 500);
    fill(&mut ring, 500);
    assert_eq!(read_all(&mut ring, 1), (KEPT_BYTES, 500));
    assert_eq!(read_all(&mut ring, 2), (KEPT_BYTES, 0));
}

#[test]
fn a_spent_budget_narrows_the_window_until_output_is_shed_or_dropped() {
    let budget = Budget::new(1000);
    let (mut old, mut new) = (Ring::new(budget.clone(), None), Ring::new(budget.clone(), None));
    fill(&mut old, 2000);
    assert_eq!(new.room(), LEAN_BYTES);
    old.shed(usize::MAX);
    old.attach(1, 0);
    assert_eq!(read_all(&mut old, 1), (0, 2000));
    fill(&mut new, 2000);
    drop(new);
    assert_eq!(old.room(), KEPT_BYTES);
}

#[test]
fn a_capped_stream_gives_its_head_at_once_and_its_tail_at_the_end() {
    for (head, tail, total) in
        [(10, 20, 1000), (10, 20, 25), (10, 20, 5), (0, 20, 99), (10, 0, 99), (0, 0, 9)]
    {
        let budget = Budget::new(usize::MAX);
        let cap = OutputCap { head_bytes: head as u32, tail_bytes: tail as u32 };
        let mut ring = Ring::new(budget.clone(), Some(cap));
        ring.attach(1, 0);
        (0..total).step_by(7).for_each(|at| fill(&mut ring, 7.min(total - at)));
        let (head, kept) = (head.min(total), (head + tail).min(total));
        assert_eq!(budget.used.load(Relaxed), kept);
        ring.attach(2, total as u64 - 1);
        assert_eq!((read_all(&mut ring, 1), ring.room() > 0), ((head, 0), true));
        assert_eq!(ring.close(), total as u64);
        assert_eq!(read_all(&mut ring, 1), (kept - head, (total - kept) as u64));
        assert_eq!(read_all(&mut ring, 2), if tail > 0 { (1, 0) } else { (0, 1) });
        ring.shed(usize::MAX);
        assert_eq!(budget.used.load(Relaxed), 0);
        ring.attach(3, 0);
        assert_eq!(read_all(&mut ring, 3), (0, total as u64));
    }
}

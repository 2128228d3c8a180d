//! The limit on each disk's rate, through either front end.

use coppice_proto::internal::ThrottleRequest;

use super::*;

fn limited(bytes: u64, operations: u32) -> Node {
    let mut node = Node::start();
    node.rate =
        Rate { bytes: bytes.try_into().unwrap(), operations: operations.try_into().unwrap() };
    node.restart();
    node
}

#[test]
fn a_disk_is_held_to_its_bytes_and_operations_a_second() {
    let node = limited(1 << 20, 20);
    // Each is two seconds' worth, and a disk starts with one in hand.
    let large = |volume: &Volume| {
        volume.write(0, &vec![7; 1 << 20]);
        assert!(volume.read(8 << 20, 1 << 20).iter().all(|&byte| byte == 0));
    };
    let many = |volume: &Volume| (0..40).for_each(|page| volume.write(page * PAGE, &[7; 4096]));
    for work in [large, many] {
        let volume = node.attach(&Stacks::default());
        let began = Instant::now();
        work(&volume);
        assert!(began.elapsed() > Duration::from_millis(900), "{:?}", began.elapsed());
    }
}

#[test]
fn disks_that_wait_for_their_turn_hold_up_no_other_and_go_on_once_the_limit_is_lifted() {
    // Each of these writes would take an hour.
    let node = limited(64, 1);
    let lift = |volume: &Volume| {
        let request = ThrottleRequest { volume_id: volume.id.clone(), lifted: true };
        node.runtime.block_on(node.client().throttle(request)).unwrap();
    };
    // More than the threads that answer FUSE on a small host.
    let held = [(); 5].map(|()| node.attach(&Stacks::default()));
    thread::scope(|scope| {
        let writers = held.each_ref().map(|it| scope.spawn(|| it.write(0, &vec![7; 256 << 10])));
        thread::sleep(Duration::from_millis(200));
        let free = node.attach(&Stacks::default());
        lift(&free);
        free.write(0, b"free");
        assert_eq!(free.read(0, 4), b"free");
        let waited = writers.iter().all(|writer| !writer.is_finished());
        held.iter().for_each(lift);
        assert!(waited);
    });
    assert!(held.iter().all(|volume| volume.read(200_000, 1) == [7]));
}

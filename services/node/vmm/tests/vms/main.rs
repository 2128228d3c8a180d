//! Real guests, for what the end-to-end tests cannot reach. `COPPICE_HYPERVISOR` chooses the
//! hypervisor.

mod host;

use std::fs;
use std::os::fd::AsFd;
use std::time::Duration;

use coppice_vmm::{Error, Exit, Launcher};
use host::{DEADLINE, Host, greet_envd, machine};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::time::{sleep, timeout};

#[tokio::test]
async fn diffs_add_up_to_the_guests_memory_over_generations() {
    let mut host = Host::new();
    let mut vm = host.boot().await;
    for generation in 0..4 {
        greet_envd().await;
        vm.pause().await.unwrap();
        let capture = vm.capture().await.unwrap();
        let bytes = host.take(&capture);
        assert!(generation == 0 || bytes < 8 << 20, "an idle guest changed {bytes} bytes");
        assert_eq!(host.missed_pages(), Vec::<usize>::new());
        vm.destroy().await;
        vm = host.spawn().await;
        vm.load(&host.snapshot(&capture)).await.unwrap_or_else(|error| panic!("{error}"));
    }
    greet_envd().await;
    vm.destroy().await;
    assert!(host.leftovers().is_empty(), "{:?}", host.leftovers());
}

#[tokio::test]
async fn a_capture_misses_nothing_after_a_full_budget_a_failure_and_a_diff_not_taken() {
    let mut host = Host::new();
    host.config.capture_budget_bytes = 8 << 20;
    let mut vm = host.boot().await;

    vm.pause().await.unwrap();
    let hidden = host.config.spill.with_extension("hidden");
    fs::rename(&host.config.spill, &hidden).unwrap();
    vm.capture().await.expect_err("the diff fits nowhere");
    fs::rename(&hidden, &host.config.spill).unwrap();
    vm.resume().await.unwrap();

    vm.pause().await.unwrap();
    let untaken = vm.capture().await.unwrap().memory_diffs;
    assert!(untaken.len() == 1 && untaken[0].starts_with(&host.config.spill), "{untaken:?}");
    vm.resume().await.unwrap();
    sleep(Duration::from_millis(200)).await;

    vm.pause().await.unwrap();
    let capture = vm.capture().await.unwrap();
    let [first, second] = &capture.memory_diffs[..] else { panic!("{:?}", capture.memory_diffs) };
    assert_eq!(first, &untaken[0]);
    assert!(second.starts_with(&host.config.jails), "a small diff fits the budget");
    host.take(&capture);
    assert_eq!(host.missed_pages(), Vec::<usize>::new());

    assert_eq!(vm.capture().await.unwrap().memory_diffs.len(), 1);
    vm.resume().await.unwrap();
    greet_envd().await;
    vm.destroy().await;
    assert!(host.leftovers().is_empty(), "{:?}", host.leftovers());
}

#[tokio::test]
async fn the_probe_passes_and_leaves_nothing() {
    let host = Host::new();
    let outcome = host.launcher().await.probe(host.uid, host.netns.as_fd()).await;
    outcome.unwrap_or_else(|error| panic!("{error}"));
    assert!(host.leftovers().is_empty(), "{:?}", host.leftovers());
}

#[tokio::test]
async fn a_hypervisor_has_no_privileges_and_sees_only_its_jail() {
    let host = Host::new();
    let vm = host.spawn().await;
    let process = host.process().unwrap();
    let status = fs::read_to_string(process.join("status")).unwrap();
    assert!(status.contains("CapPrm:\t0000000000000000"), "{status}");
    assert!(process.join("root/vmlinux").exists() && !process.join("root/etc").exists());
    vm.destroy().await;
}

#[tokio::test]
async fn a_hypervisor_that_is_ended_from_outside_is_not_taken_for_its_guest() {
    let host = Host::new();
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        let mut vm = host.spawn().await;
        assert!(!vm.has_exited());
        let pid = host.process().unwrap().file_name().unwrap().to_str().unwrap().parse().unwrap();
        kill(Pid::from_raw(pid), signal).unwrap();
        assert_eq!(timeout(DEADLINE, vm.exited()).await, Ok(Exit::Hypervisor));
        assert!(vm.has_exited());
        assert_eq!(vm.exited().await, Exit::Hypervisor);
        assert!(matches!(vm.pause().await, Err(Error::Ended { .. })));
        vm.destroy().await;
    }
}

#[tokio::test]
async fn a_dropped_vm_leaves_nothing() {
    let host = Host::new();
    drop(host.spawn().await);
    let gone = async {
        while !host.leftovers().is_empty() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(DEADLINE, gone).await.unwrap();
}

#[tokio::test]
async fn damaged_device_state_fails_the_load() {
    let host = Host::new();
    let capture = coppice_vmm::Capture { memory_diffs: vec![], device_state: vec![7; 100].into() };
    let mut vm = host.spawn().await;
    let error = vm.load(&host.snapshot(&capture)).await.unwrap_err();
    assert!(matches!(error, Error::Refused { .. } | Error::Ended { .. }), "{error}");
    vm.destroy().await;
}

#[tokio::test]
async fn a_failed_boot_quotes_the_console() {
    let host = Host::new();
    fs::File::options()
        .write(true)
        .open(host.config.files.join("disk"))
        .unwrap()
        .set_len(512)
        .unwrap();
    let mut vm = host.spawn().await;
    let error = vm.boot(&machine(), false).await.unwrap_err();
    assert!(matches!(&error, Error::Ended { output, .. } if output.contains("envd")), "{error}");
    assert_eq!(vm.exited().await, Exit::Guest);
    vm.destroy().await;
}

#[tokio::test]
async fn impossible_sizes_and_missing_files_are_named() {
    let mut host = Host::new();
    let launcher = host.launcher().await;
    launcher.check_size(2, 512).unwrap();
    for (cpus, memory_mib, word) in
        [(0, 512, "CPUs"), (33, 512, "CPUs"), (1, 1, "memory"), (1, u32::MAX, "memory")]
    {
        let error = launcher.check_size(cpus, memory_mib).unwrap_err();
        assert!(matches!(&error, Error::Size(message) if message.contains(word)), "{error}");
    }
    host.config.assets = host.config.files.clone();
    let error = Launcher::new(host.config.clone()).await.err().unwrap();
    assert!(matches!(&error, Error::Missing { path, .. } if path.starts_with(&host.config.assets)));
}

//! The pinned cache.

use ferrolane::alloc::{Allocator, Preset, Stream};
use ferrolane_driver::sim::Simulator;

use super::conformance::delay_on_the_gpu;
use super::{allocator, streams, waits_for};
use crate::support::{KIB, MIB, UNKNOWN_ERROR, gpu, logged, memory};

fn a_queued_copy_gets_the_original<Hold>(allocator: &Allocator, hold: impl Fn(&Stream) -> Hold) {
    let stream = Stream::new(allocator.device()).unwrap();
    let mut target = allocator.buffer::<u8>(KIB, &stream).unwrap();
    let mut first = allocator.pinned().buffer::<u8>(KIB).unwrap();
    first.host().unwrap().fill(1);
    let held = hold(&stream);
    first.copy_to_device(&mut target).unwrap();
    drop(first);
    let mut second = allocator.pinned().buffer::<u8>(KIB).unwrap();
    second.host().unwrap().fill(2);
    drop(held);
    second.copy_from_device(target.as_slice()).unwrap();
    assert_eq!(second.host().unwrap(), [1; KIB]);
}

#[test]
fn a_block_is_not_reused_under_a_queued_copy() {
    let simulator = Simulator::new();
    a_queued_copy_gets_the_original(&allocator(&simulator, Preset::Pool, ""), |stream| {
        simulator.stall(stream)
    });
    simulator.assert_clean();
}

#[test]
#[ignore = "needs a GPU"]
fn a_block_is_not_reused_under_a_queued_copy_on_the_gpu() {
    a_queued_copy_gets_the_original(
        &Allocator::new(&gpu(), Preset::Pool, &memory("")).unwrap(),
        delay_on_the_gpu,
    );
}

#[test]
fn the_host_waits_for_the_card_and_so_does_unpinning() {
    let simulator = Simulator::new();
    let (allocator, [stream]) = (
        allocator(&simulator, Preset::Pool, "pinned_max_cached=0,pinned_max_round=0"),
        streams(&simulator),
    );
    let mut device = allocator.upload(&[7_u8; 10], &stream).unwrap();
    let (mut pinned, stall) = (allocator.pinned().buffer(10).unwrap(), simulator.stall(&stream));
    pinned.copy_from_device(device.as_slice()).unwrap();
    assert_eq!(waits_for(stall, || pinned.host().unwrap().to_vec()), [7; 10]);
    let stall = simulator.stall(&stream);
    pinned.copy_to_device(&mut device).unwrap();
    waits_for(stall, || drop(pinned));
    assert_eq!(simulator.pinned_bytes(), 0);
}

#[test]
fn one_stuck_block_does_not_make_the_cache_grow() {
    let simulator = Simulator::new();
    let (allocator, [a, b]) = (allocator(&simulator, Preset::Pool, ""), streams(&simulator));
    let _stall = simulator.stall(&a);
    for stream in [&a].into_iter().chain([&b; 1000]) {
        allocator.pinned().buffer::<u8>(MIB).unwrap().use_on(stream);
    }
    assert_eq!(
        (allocator.snapshot().pinned.peak, allocator.snapshot().pinned.hits),
        (2 * MIB, 999)
    );
}

#[test]
fn rounding_and_caching_have_separate_limits() {
    let simulator = Simulator::new();
    let limited =
        allocator(&simulator, Preset::Pool, "pinned_max_round=128MiB,pinned_max_cached=256MiB");
    let pinned_for = |bytes| limited.pinned().buffer::<u8>(bytes).unwrap().pinned_bytes();
    assert_eq!(pinned_for(129 * MIB), 129 * MIB);
    assert_eq!(simulator.pinned_bytes(), 129 * MIB);
    let mut second = limited.pinned().buffer::<u8>(200 * MIB).unwrap();
    assert_eq!((second.pinned_bytes(), second.host().unwrap().len()), (200 * MIB, 200 * MIB));
    drop(second);
    assert_eq!(
        [pinned_for(0), pinned_for(5 * MIB), pinned_for(257 * MIB)],
        [0, 8 * MIB, 257 * MIB]
    );
    assert_eq!(
        simulator.pinned_bytes(),
        208 * MIB,
        "the first made way for the second; the last was not cached"
    );
    let stats = limited.snapshot().pinned;
    assert_eq!(
        [stats.max_round, stats.max_cached, stats.max_total],
        [128 * MIB, 256 * MIB, 256 * MIB]
    );
}

#[test]
fn past_the_total_blocks_are_neither_rounded_nor_kept() {
    let simulator = Simulator::new();
    let allocator = allocator(&simulator, Preset::Pool, "pinned_max_total=8MiB");
    let blocks = [(); 3].map(|()| allocator.pinned().buffer::<u8>(3 * MIB).unwrap());
    assert_eq!(blocks.each_ref().map(|block| block.pinned_bytes() / MIB), [4, 4, 3]);
    drop(blocks);
    assert_eq!(simulator.pinned_bytes(), 8 * MIB);
    allocator.trim();
    assert_eq!(simulator.pinned_bytes(), 0);
    assert!(allocator.pinned().buffer::<u8>(usize::MAX).is_err());
}

#[test]
fn contradictory_limits_get_a_warning() {
    let simulator = Simulator::new();
    let log = logged(|| {
        let allocator =
            allocator(&simulator, Preset::Pool, "pinned_max_round=64MiB,pinned_max_cached=6MiB");
        assert_eq!(
            [5, 9]
                .map(|size| allocator.pinned().buffer::<u8>(size * MIB).unwrap().pinned_bytes()
                    / MIB),
            [5, 9]
        );
    });
    assert!(
        log.contains("pinned_max_round (64.0 MiB) is above pinned_max_cached (6.0 MiB)"),
        "{log}"
    );
    assert!(!logged(|| drop(allocator(&simulator, Preset::Pool, ""))).contains("WARN"));
}

#[test]
fn each_driver_call_can_fail() {
    for skip in 0.. {
        let simulator = Simulator::new();
        let (allocator, [stream]) =
            (allocator(&simulator, Preset::Cuda, "pinned_max_total=8KiB"), streams(&simulator));
        simulator.fail_call(skip, UNKNOWN_ERROR);
        for bytes in [KIB, KIB, 8 * KIB, MIB] {
            if let (Ok(mut pinned), Ok(mut target)) =
                (allocator.pinned().buffer::<u8>(bytes), allocator.buffer(bytes, &stream))
            {
                _ = pinned.copy_to_device(&mut target);
            }
        }
        drop((allocator, stream));
        simulator.assert_clean();
        if simulator.stop_failing().is_none() {
            break;
        }
    }
}

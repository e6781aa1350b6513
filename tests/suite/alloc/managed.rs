//! The managed presets, on the simulator.

use ferrolane::alloc::{AllocError, OutOfMemory, PointerKind, Preset, RefusedBy};
use ferrolane_driver::sim::Simulator;

use super::{allocator, streams};
use crate::support::{GIB, KIB, MIB, OUT_OF_MEMORY, logged};

#[test]
fn every_block_is_prefetched_reused_ones_too() {
    let simulator = Simulator::new();
    let (pool, [stream]) = (allocator(&simulator, Preset::ManagedPool, ""), streams(&simulator));
    assert_eq!(pool.snapshot().stack, "prefetch over a pool of up to 1.0 GiB over managed memory");
    for bytes in [KIB, KIB, 100 * MIB] {
        let ptr = pool.buffer::<u8>(bytes, &stream).unwrap().ptr();
        assert_eq!(simulator.take_prefetched(), Vec::from_iter(Some(ptr..ptr + bytes as u64)));
    }
    assert_eq!(pool.snapshot().device.usage.hits, 1);
}

#[test]
fn a_card_that_lacks_a_feature_gets_plain_memory_and_the_log_says_so() {
    let simulator = Simulator::with(|card| {
        (card.concurrent_managed_access, card.memory_pools) = (false, false)
    });
    let [stream] = streams(&simulator);
    let cases = [
        (Preset::ManagedPool, Preset::Pool),
        (Preset::Prefetched, Preset::Cuda),
        (Preset::Managed, Preset::Cuda),
        (Preset::Async, Preset::Pool),
    ];
    for (wanted, instead) in cases {
        let log = logged(|| {
            let allocator = allocator(&simulator, wanted, "");
            let buffer = allocator.buffer::<u8>(KIB, &stream).unwrap();
            assert_eq!(
                (allocator.preset(), simulator.device().pointer_info(buffer.ptr()).unwrap().kind),
                (Some(instead), PointerKind::Plain)
            );
        });
        assert!(
            log.contains(&format!("`{instead}` on plain memory stands in for `{wanted}`")),
            "{log}"
        );
    }
    assert_eq!(simulator.count("cuMemPrefetchAsync"), 0);
}

#[test]
fn more_than_the_card_has_free_needs_oversubscribe() {
    let simulator = Simulator::with(|card| card.total_memory = GIB);
    let [stream] = streams(&simulator);
    for preset in [Preset::ManagedPool, Preset::Managed] {
        let bounded = allocator(&simulator, preset, "");
        let first = bounded.buffer::<u8>(768 * MIB, &stream).unwrap();
        let refusal = bounded.buffer::<u8>(512 * MIB, &stream).unwrap_err();
        assert!(
            matches!(refusal, AllocError::OutOfMemory(OutOfMemory { refused_by: RefusedBy::FreeMemory(room), .. }) if room == 256 * MIB)
        );
        drop(first);
        bounded.buffer::<u8>(512 * MIB, &stream).unwrap();
        allocator(&simulator, preset, "oversubscribe").buffer::<u8>(2 * GIB, &stream).unwrap();
    }
}

#[test]
fn the_log_is_true_when_the_pool_could_not_be_made() {
    let simulator = Simulator::new();
    let [stream] = streams(&simulator);
    // The initial slab, the doubled one and the exact one.
    simulator.fail_named("cuMemAllocManaged", 0, 3, OUT_OF_MEMORY);
    let log = logged(|| {
        let pool = allocator(&simulator, Preset::ManagedPool, "initial_pool=64MiB");
        let buffer = pool.buffer::<u8>(KIB, &stream).unwrap();
        assert_eq!(
            (pool.snapshot().device.usage.reserved, simulator.take_prefetched()[0].start),
            (KIB, buffer.ptr())
        );
    });
    assert!(
        log.contains("the initial pool of 64.0 MiB could not be made, so the pool starts empty"),
        "{log}"
    );
    assert!(
        log.contains(
            "cuMemAllocManaged refused); what does not fit is served unpooled from managed memory"
        ),
        "{log}"
    );
}

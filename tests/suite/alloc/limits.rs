//! The bound, the hard limit, and giving back.

use ferrolane::alloc::Preset;
use ferrolane_bench::replay::replay;
use ferrolane_bench::trace::{Step, Trace};
use ferrolane_driver::sim::Simulator;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::{allocator, streams, waits_for};
use crate::support::{GIB, KIB, MIB, eventually, logged};

#[test]
fn the_pool_grows_geometrically_up_to_its_cap() {
    let simulator = Simulator::new();
    let (pool, [stream]) = (allocator(&simulator, Preset::Pool, ""), streams(&simulator));
    let mut blocks: Vec<_> = (0..1024).map(|_| pool.buffer::<u8>(MIB, &stream).unwrap()).collect();
    assert_eq!((simulator.device_bytes(), simulator.allocations()), (GIB, 14));
    let log = logged(|| blocks.push(pool.buffer(MIB, &stream).unwrap()));
    assert!(
        log.contains(
            "(it is at max_pool); what does not fit is served unpooled from plain device memory"
        ),
        "{log}"
    );
    drop(blocks);
    assert_eq!(simulator.device_bytes(), GIB);
    pool.trim();
    assert_eq!(simulator.device_bytes(), 0);
}

#[test]
fn a_block_past_max_block_goes_straight_back() {
    let simulator = Simulator::new();
    let (pool, [stream]) = (allocator(&simulator, Preset::Pool, ""), streams(&simulator));
    drop(pool.buffer::<u8>(64 * MIB + 1, &stream).unwrap());
    assert_eq!(simulator.device_bytes(), 0);
    drop(pool.buffer::<u8>(64 * MIB, &stream).unwrap());
    assert_eq!(simulator.device_bytes(), 64 * MIB);
}

#[test]
fn small_unused_slabs_make_way_for_a_large_one() {
    let simulator = Simulator::new();
    let (pool, [stream]) =
        (allocator(&simulator, Preset::Pool, "max_pool=8MiB"), streams(&simulator));
    drop([(); 4].map(|()| pool.buffer::<u8>(2 * MIB, &stream).unwrap()));
    drop(pool.buffer::<u8>(7 * MIB, &stream).unwrap());
    assert_eq!((simulator.device_bytes(), simulator.peak_device_bytes()), (8 * MIB, 8 * MIB));
    assert_eq!(pool.snapshot().device.usage.driver_frees, 3);
}

#[test]
fn cached_memory_never_stands_in_the_way_of_the_limit() {
    for (preset, settings) in [
        (Preset::Pool, ""),
        (Preset::Pool, "max_block=1GiB"),
        (Preset::Async, ""),
        (Preset::Cuda, ""),
    ] {
        let simulator = Simulator::new();
        let (limited, [stream]) =
            (allocator(&simulator, preset, &format!("limit=1GiB,{settings}")), streams(&simulator));
        for bytes in [KIB, 512 * MIB, 768 * MIB, GIB] {
            limited.buffer::<u8>(bytes, &stream).unwrap();
        }
        assert!(limited.buffer::<u8>(GIB + 1, &stream).unwrap_err().is_out_of_memory());
        assert_eq!(simulator.peak_device_bytes(), GIB, "{preset}");
    }
}

#[test]
fn a_limit_full_of_pending_frees_waits_and_then_succeeds() {
    for preset in [Preset::Pool, Preset::Cuda] {
        let simulator = Simulator::new();
        let (limited, [a, b]) =
            (allocator(&simulator, preset, "limit=128MiB"), streams(&simulator));
        let blocks = [(); 2].map(|()| limited.buffer::<u8>(64 * MIB, &a).unwrap());
        let stall = simulator.stall(&a);
        std::thread::scope(|scope| {
            let synchronised = simulator.count("cuStreamSynchronize");
            let freeing = blocks.map(|block| scope.spawn(|| drop(block)));
            eventually("both frees have begun", || {
                freeing.iter().all(|thread| thread.is_finished())
                    || simulator.count("cuStreamSynchronize") == synchronised + 2
            });
            waits_for(stall, || limited.buffer::<u8>(128 * MIB, &b)).unwrap();
        });
    }
}

#[test]
fn out_of_memory_says_what_was_asked_what_is_held_and_who_refused() {
    let simulator = Simulator::new();
    let [stream] = streams(&simulator);
    simulator.set_capacity(100 * MIB);
    for (settings, who) in
        [("", "cuMemAlloc refused"), ("limit=50MiB", "the hard limit of 50.0 MiB refused")]
    {
        let pool = allocator(&simulator, Preset::Pool, settings);
        let _live = pool.buffer::<u8>(512 * KIB, &stream).unwrap();
        let error = pool.buffer::<u8>(200 * MIB, &stream).unwrap_err();
        assert_eq!(
            error.to_string(),
            format!(
                "out of memory: asked for 200.0 MiB, with 512.0 KiB live and 1.5 MiB cached; {who}"
            )
        );
    }
}

#[test]
fn one_trace_has_comparable_peaks_on_any_number_of_streams() {
    let peaks = [1, 2, 8].map(|streams| {
        let (mut rng, mut live, mut steps) = (SmallRng::seed_from_u64(0), Vec::new(), Vec::new());
        for block in 0..3000 {
            steps.push(Step::Allocate {
                bytes: rng.random_range(1..2 * MIB),
                stream: block % streams,
            });
            live.push(block);
            if live.len() > 100 {
                let block = live.swap_remove(rng.random_range(0..100));
                steps.push(Step::Free { block, stream: block % streams });
            }
        }
        let simulator = Simulator::new();
        replay(
            &Trace { steps, streams, peak: 0 },
            allocator(&simulator, Preset::Pool, "").resource(),
            || {},
        )
        .unwrap();
        simulator.assert_clean();
        simulator.peak_device_bytes()
    });
    assert!(peaks.iter().all(|&peak| peak <= peaks[0] * 5 / 4 && peak <= 256 * MIB), "{peaks:?}");
}

#[test]
fn unused_memory_goes_back_after_the_idle_time() {
    for preset in [Preset::Pool, Preset::Async] {
        let simulator = Simulator::new();
        let (pool, [stream]) =
            (allocator(&simulator, preset, "idle_release=40ms"), streams(&simulator));
        for _ in 0..2 {
            let kept = pool.upload(&[5_u8; 2 * MIB], &stream).unwrap();
            drop((
                pool.buffer::<u8>(8 * MIB, &stream).unwrap(),
                pool.pinned().buffer::<u8>(MIB).unwrap(),
            ));
            eventually("only the live block is held", || {
                simulator.device_bytes() == 2 * MIB && simulator.pinned_bytes() == 0
            });
            assert!(kept.to_vec().unwrap() == [5; 2 * MIB]);
            drop(kept);
            eventually("nothing is held", || simulator.device_bytes() == 0);
        }
    }
}

#[test]
fn idle_release_leaves_a_slab_with_pending_work() {
    let simulator = Simulator::new();
    let (pool, [stream]) =
        (allocator(&simulator, Preset::Pool, "idle_release=8ms"), streams(&simulator));
    let stall = simulator.stall(&stream);
    pool.buffer::<u8>(MIB, &stream).unwrap().fill_bytes(1).unwrap();
    eventually("a few sweeps have looked", || simulator.count("cuStreamQuery") > 3);
    assert_eq!(simulator.device_bytes(), 2 * MIB);
    drop(stall);
    eventually("the slab is back", || simulator.device_bytes() == 0);
    assert_eq!(simulator.take_violations(), [""; 0]);
}

//! Growth in place.

use ferrolane::alloc::{AllocError, Allocator, GrowableBuffer, Preset, Stream};
use ferrolane_driver::sim::Simulator;

use super::conformance::delay_on_the_gpu;
use super::{allocator, fill, streams, waits_for};
use crate::support::{GIB, MIB, OUT_OF_MEMORY, UNKNOWN_ERROR, gpu, memory};

fn without_virtual_memory() -> Simulator {
    Simulator::with(|card| card.virtual_granularity = None)
}

fn keeps_its_contents(allocator: &Allocator) -> Vec<u64> {
    let stream = Stream::new(allocator.device()).unwrap();
    let (mut buffer, values) =
        (GrowableBuffer::new(allocator, &stream).unwrap(), Vec::from_iter(0..3_000_000_u32));
    let mut addresses = Vec::new();
    for (index, piece) in values.chunks(400_001).enumerate() {
        match index % 2 {
            0 => buffer.extend_from_host(piece),
            _ => buffer.extend_from_device(
                allocator
                    .upload(piece, &Stream::new(allocator.device()).unwrap())
                    .unwrap()
                    .as_slice(),
            ),
        }
        .unwrap();
        addresses.push(buffer.as_slice().ptr());
    }
    assert!(buffer.as_slice().to_vec().unwrap() == values);
    buffer.resize(1000).unwrap();
    assert!(
        buffer.as_slice().to_vec().unwrap() == values[..1000]
            && buffer.committed_bytes() <= 2 * MIB
    );
    assert!(matches!(buffer.resize(usize::MAX), Err(AllocError::TooLarge { .. })));
    assert!(buffer.resize(1 << 44).unwrap_err().is_out_of_memory());
    assert_eq!(buffer.len(), 1000);
    addresses.dedup();
    assert_eq!(buffer.is_in_place(), addresses.len() == 1);
    addresses
}

#[test]
fn it_stays_in_place_or_else_copies() {
    for (simulator, moves) in [(Simulator::new(), false), (without_virtual_memory(), true)] {
        assert_eq!(keeps_its_contents(&allocator(&simulator, Preset::Pool, "")).len() > 1, moves);
        simulator.assert_clean();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn it_stays_in_place_on_the_gpu_and_shrinks_behind_a_write() {
    let (allocator, stream) =
        (Allocator::new(&gpu(), Preset::Pool, &memory("")).unwrap(), Stream::new(&gpu()).unwrap());
    assert_eq!(keeps_its_contents(&allocator).len(), 1);
    let mut buffer = GrowableBuffer::<u8>::new(&allocator, &stream).unwrap();
    buffer.resize(200 * MIB).unwrap();
    delay_on_the_gpu(&stream);
    fill(buffer.as_slice().ptr(), 9, 200 * MIB, &stream);
    buffer.resize(3).unwrap();
    assert_eq!(buffer.as_slice().to_vec().unwrap(), [9; 3]);
}

#[test]
fn its_peak_is_the_larger_size_and_nothing_is_copied() {
    let simulator = Simulator::new();
    let (allocator, [stream]) = (allocator(&simulator, Preset::Pool, ""), streams(&simulator));
    let mut buffer = GrowableBuffer::<u8>::new(&allocator, &stream).unwrap();
    for len in [4 * GIB, 6 * GIB - 5, GIB] {
        buffer.resize(len).unwrap();
    }
    assert_eq!(
        [simulator.peak_device_bytes(), simulator.device_bytes(), allocator.snapshot().mapped],
        [6 * GIB, GIB, GIB]
    );
    assert_eq!(simulator.count("cuMemcpyAsync"), 0);
}

#[test]
fn shrinking_and_dropping_wait_for_queued_writes() {
    let simulator = Simulator::new();
    let (allocator, [home, other]) = (allocator(&simulator, Preset::Pool, ""), streams(&simulator));
    let mut buffer = GrowableBuffer::<u8>::new(&allocator, &home).unwrap();
    [MIB, 4 * MIB].into_iter().for_each(|len| buffer.resize(len).unwrap());
    let stall = simulator.stall(&home);
    fill(buffer.as_slice().ptr(), 1, 4 * MIB, &home);
    waits_for(stall, || buffer.resize(MIB)).unwrap();
    let stall = simulator.stall(&other);
    fill(buffer.as_slice().use_on(&other).unwrap(), 2, MIB, &other);
    waits_for(stall, || drop(buffer));
    drop((allocator, home, other));
    simulator.assert_clean();
}

#[test]
fn it_counts_against_the_hard_limit_and_pushes_cached_memory_out() {
    let simulator = Simulator::new();
    let (allocator, [stream]) =
        (allocator(&simulator, Preset::Pool, "limit=100MiB"), streams(&simulator));
    drop(allocator.buffer::<u8>(60 * MIB, &stream).unwrap());
    let mut buffer = GrowableBuffer::<u8>::new(&allocator, &stream).unwrap();
    assert!(buffer.resize(101 * MIB).unwrap_err().to_string().contains("the hard limit"));
    assert_eq!(buffer.committed_bytes(), 0);
    buffer.resize(100 * MIB).unwrap();
    assert!(allocator.buffer::<u8>(1, &stream).is_err());
    assert_eq!(simulator.peak_device_bytes(), 100 * MIB);
}

#[test]
fn each_driver_call_can_fail() {
    for (card, code) in [Simulator::new, without_virtual_memory]
        .into_iter()
        .flat_map(|card| [(card, OUT_OF_MEMORY), (card, UNKNOWN_ERROR)])
    {
        for skip in 0.. {
            let simulator = card();
            let (allocator, [stream]) =
                (allocator(&simulator, Preset::Pool, ""), streams(&simulator));
            let mut buffer = GrowableBuffer::new(&allocator, &stream).unwrap();
            buffer.extend_from_host(&[1_u8, 2, 3]).unwrap();
            simulator.fail_call(skip, code);
            for len in [150 * MIB, 4 * MIB, 3] {
                let before = buffer.len();
                let expected = if buffer.resize(len).is_ok() { len } else { before };
                assert_eq!(buffer.len(), expected);
            }
            let expected = if buffer.extend_from_host(&[4]).is_ok() { 4 } else { 3 };
            let head = || buffer.as_slice().get(..3).unwrap().to_vec();
            assert!(head().or_else(|_| head()).unwrap() == [1, 2, 3] && buffer.len() >= expected);
            drop((buffer, allocator, stream));
            simulator.assert_clean();
            if simulator.stop_failing().is_none() {
                break;
            }
        }
    }
}

//! A call that is stuck holds nothing that other calls need.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use ferrolane::alloc::{
    AllocError, Allocator, DevicePtr, Direct, MemoryResource, Pool, Preset, Stream,
};
use ferrolane::ndarray::Array2;
use ferrolane::{Config, Device, DeviceView, KMeans, Runtime};

use crate::support::routes::runtime_on;
use crate::support::{MIB, eventually, memory, normal, reference, simulator};

fn check(runtime: &Runtime, model: &KMeans<f32>, x: &Array2<f32>) {
    let [wide, centers] = [x, &model.centers()].map(|rows| reference::widen(rows.view()));
    let expected = reference::labels(&reference::squared_distances(&wide, &centers));
    assert_eq!(model.on(runtime).predict(x).unwrap(), expected);
}

/// Makes small calls on every device, with `model` and with a new one, while `stuck` cannot end.
/// Dropping `hold` lets it, and a failure does that too.
fn others_answer<H>(
    runtime: &Runtime,
    model: &KMeans<f32>,
    hold: H,
    stuck: impl FnOnce() + Send,
    has_stuck: impl FnMut() -> bool,
) {
    std::thread::scope(|scope| {
        let (hold, stuck) = (hold, scope.spawn(stuck));
        eventually("the first call is stuck", has_stuck);
        let others = scope.spawn(|| {
            let fresh = KMeans::from_centers(&normal::<f32>(20, 64, 2)).unwrap();
            for device in [Device::Gpu(0), Device::Auto, Device::Cpu] {
                for (model, rows) in [(model, 1), (model, 500), (&fresh, 500)] {
                    check(&runtime.with_device(device), model, &normal(rows, 64, 3));
                }
            }
        });
        eventually("the other calls have answered", || others.is_finished());
        assert!(!stuck.is_finished());
        drop(hold);
    });
}

#[test]
fn small_calls_pass_one_that_waits_for_the_card() {
    let simulator = simulator();
    let runtime = runtime_on(simulator.device(), Preset::Pool, "");
    let x = normal::<f32>(3, 64, 0);
    let (model, stream) =
        (KMeans::from_centers(&x).unwrap(), Stream::new(simulator.device()).unwrap());
    let data = runtime.start_gpu().unwrap().upload(x.as_slice().unwrap(), &stream).unwrap();
    let stuck = || {
        let view = DeviceView::row_major(data.as_slice(), x.dim()).unwrap();
        assert_eq!(model.on(&runtime).predict_device(&view).unwrap().to_vec().unwrap(), [0, 1, 2]);
    };
    others_answer(&runtime, &model, simulator.stall(&stream), stuck, || {
        simulator.count("cuLaunchKernel") > 0
    });
}

/// A driver that takes as long over one large allocation as a test holds the gate.
#[derive(Debug)]
struct Slow {
    upstream: Direct,
    gate: Mutex<()>,
    is_armed: AtomicBool,
}

unsafe impl MemoryResource for Slow {
    fn device(&self) -> &ferrolane::alloc::Device {
        self.upstream.device()
    }

    fn allocate(&self, bytes: usize, stream: &Stream) -> Result<DevicePtr, AllocError> {
        if bytes >= MIB && self.is_armed.swap(false, SeqCst) {
            drop(self.gate.lock());
        }
        self.upstream.allocate(bytes, stream)
    }

    unsafe fn deallocate(&self, ptr: DevicePtr, bytes: usize, stream: &Stream) {
        unsafe { self.upstream.deallocate(ptr, bytes, stream) }
    }
}

#[test]
fn small_calls_pass_one_that_waits_for_the_pool_to_grow() {
    let simulator = simulator();
    let upstream = Direct::plain(simulator.device());
    let slow = Arc::new(Slow { upstream, gate: Mutex::new(()), is_armed: AtomicBool::new(true) });
    let pool = Arc::new(Pool::new(slow.clone(), &memory("")).unwrap());
    let allocator = Allocator::with_resource(pool, &memory(""));
    let runtime = Runtime::with_allocator(Config::default(), allocator).with_device(Device::Gpu(0));
    let model = KMeans::from_centers(&normal::<f32>(3, 64, 1)).unwrap();
    let stuck = || check(&runtime, &model, &normal(20_000, 64, 0));
    others_answer(&runtime, &model, slow.gate.lock(), stuck, || !slow.is_armed.load(SeqCst));
}

//! Predicts on a cust buffer, then hands Ferrolane's result to a kernel launched by cust.

#![allow(unsafe_code)]

use cust::prelude::*;
use ferrolane::ndarray::array;
use ferrolane::{KMeans, Runtime};
use ferrolane_cust::SharedStream;

/// `counts[labels[i]] += 1`, with a thread for each label.
const COUNT_LABELS: &str = "
.version 8.0
.target sm_70
.address_size 64
.visible .entry count_labels(.param .u64 labels, .param .u64 counts) {
    .reg .u64 address;
    .reg .u32 index;
    ld.param.u64 address, [labels];
    mov.u32 index, %tid.x;
    mad.wide.u32 address, index, 4, address;
    ld.global.u32 index, [address];
    ld.param.u64 address, [counts];
    mad.wide.u32 address, index, 4, address;
    red.global.add.u32 [address], 1;
    ret;
}";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let _context = cust::quick_init()?;
    let allocator = Runtime::global()?.start_gpu()?;
    let shared = SharedStream::new(allocator.device())?;

    let points = DeviceBuffer::from_slice(&Vec::from_iter((0..1000_u16).map(f32::from)))?;
    let model = KMeans::from_centers(&array![[0.0_f32], [199.0], [1000.0]])?;
    let labels = model.predict_device(&shared.view(&points, (1000, 1))?)?;

    let counts = allocator.upload(&[0_u32; 3], shared.ferrolane())?;
    let (module, stream) = (Module::from_ptx(COUNT_LABELS, &[])?, shared.cust());
    // SAFETY: there are 1,000 labels, each below 3.
    unsafe {
        launch!(module.count_labels<<<1, 1000, 0, stream>>>(shared.pointer(labels.as_slice())?, shared.pointer(counts.as_slice())?))
    }?;

    let counts = counts.to_vec()?;
    println!("points in each cluster: {counts:?}");
    if counts == [100, 500, 400] {
        Ok(())
    } else {
        Err("the counts should be [100, 500, 400]".into())
    }
}

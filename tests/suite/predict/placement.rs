//! Where input lives decides how it is read.

use ferrolane::alloc::{
    self, Allocator, GrowableBuffer, PointerError, PointerKind, Preset, Stream,
};
use ferrolane::ndarray::{Array1, ArrayView2};
use ferrolane::{Device, DeviceView, Error, KMeans, Reason, Route, last_call};

use crate::support::routes::runtime_on;
use crate::support::{MIB, gpu, memory, normal, simulator};

fn each_kind_is_classified_and_read_in_place(
    card: &alloc::Device,
    presets: &[(Preset, PointerKind)],
) {
    let (x, stream) = (normal::<f32>(30_000, 64, 0), Stream::new(card).unwrap());
    let (values, bytes) = (x.as_slice().unwrap(), x.len() as u64 * 4);
    let runtime = runtime_on(card, Preset::Pool, "");
    let model = KMeans::from_centers(&normal::<f32>(3, 64, 1)).unwrap().on(&runtime);
    let expected = model.on(&runtime.with_device(Device::Cpu)).predict(&x).unwrap();
    let check = |ptr: u64, kind| {
        let info = card.pointer_info(ptr + 4).unwrap();
        assert_eq!((info.kind, info.device, info.extent.start), (kind, Some(0), ptr));
        assert_eq!(alloc::locate(card, ptr..ptr + bytes), Ok(kind));
        let view = |rows| unsafe { DeviceView::<f32>::from_raw(ptr, (rows, 64), (64, 1), &stream) };
        assert_eq!(
            Array1::from(model.predict_device(&view(30_000)).unwrap().to_vec().unwrap()),
            expected,
            "{kind:?}"
        );
        assert_eq!(
            last_call().map(|call| (call.route, call.reason)),
            Some((Route::Gpu, Reason::InputOnGpu))
        );
        let overrun = model.predict_device(&view(3_000_000)).unwrap_err();
        assert!(
            matches!(overrun, Error::Pointer(PointerError::Overrun { .. })),
            "{kind:?}: {overrun}"
        );
    };
    for &(preset, kind) in presets {
        let buffer =
            Allocator::new(card, preset, &memory("")).unwrap().upload(values, &stream).unwrap();
        check(buffer.ptr(), kind);
    }
    let source = Allocator::new(card, Preset::Pool, &memory("")).unwrap();
    let mut growable = GrowableBuffer::new(&source, &stream).unwrap();
    values.chunks(MIB / 3).for_each(|piece| growable.extend_from_host(piece).unwrap());
    check(growable.as_slice().ptr(), PointerKind::Virtual);
    let mut pinned = source.pinned().buffer(values.len()).unwrap();
    pinned.host().unwrap().copy_from_slice(values);
    check(pinned.use_on(&stream), PointerKind::Pinned);

    let pinned_input = ArrayView2::from_shape(x.dim(), pinned.host().unwrap()).unwrap();
    assert_eq!(model.predict(pinned_input).unwrap(), expected);
    let pinned_by_the_runtime = || runtime.allocator().unwrap().snapshot().pinned.peak;
    assert!(pinned_by_the_runtime() < MIB, "nothing so far needed staging");
    assert_eq!(model.predict(&x).unwrap(), expected);
    assert!(pinned_by_the_runtime() > 4 * MIB);

    assert_eq!(card.pointer_info(values.as_ptr() as u64).unwrap().kind, PointerKind::Pageable);
    let refusal = |ptr, strides| {
        model
            .predict_device(&unsafe { DeviceView::<f32>::from_raw(ptr, (9, 64), strides, &stream) })
            .unwrap_err()
            .to_string()
    };
    assert!(
        refusal(values.as_ptr() as u64, (64, 1)).contains("not in memory that the GPU can read")
    );
    assert!(refusal(growable.as_slice().ptr() + 1, (64, 1)).contains("not aligned"));
    assert!(refusal(growable.as_slice().ptr(), (isize::MAX, 1)).contains("overflow"));
}

const UNMANAGED: [(Preset, PointerKind); 3] = [
    (Preset::Cuda, PointerKind::Plain),
    (Preset::Pool, PointerKind::Plain),
    (Preset::Async, PointerKind::StreamOrdered),
];

#[test]
fn every_kind_on_the_simulator() {
    let simulator = simulator();
    each_kind_is_classified_and_read_in_place(
        simulator.device(),
        &[&UNMANAGED[..], &[(Preset::Managed, PointerKind::Managed)]].concat(),
    );
    simulator.assert_clean();
}

#[test]
#[ignore = "needs a GPU"]
fn every_unmanaged_kind_on_the_gpu() {
    each_kind_is_classified_and_read_in_place(&gpu(), &UNMANAGED);
}

#[cfg(feature = "managed-hardware")]
#[test]
#[ignore = "needs a GPU"]
fn managed_memory_on_the_gpu() {
    each_kind_is_classified_and_read_in_place(&gpu(), &[(Preset::Managed, PointerKind::Managed)]);
}

#[test]
fn memory_on_another_card_is_an_error() {
    let simulator = simulator();
    let runtime = runtime_on(simulator.device(), Preset::Cuda, "");
    let data = runtime
        .start_gpu()
        .unwrap()
        .upload(&[1.0_f32; 4], &Stream::new(simulator.device()).unwrap())
        .unwrap();
    simulator.move_to_card(data.ptr(), 1);
    let model = KMeans::from_centers(&normal::<f32>(2, 2, 0)).unwrap().on(&runtime);
    let error =
        model.predict_device(&DeviceView::row_major(data.as_slice(), (2, 2)).unwrap()).unwrap_err();
    assert_eq!(error.to_string(), "the array is on GPU 1, but the work runs on GPU 0");
    assert!(DeviceView::row_major(data.as_slice(), (3, 2)).is_err());
}

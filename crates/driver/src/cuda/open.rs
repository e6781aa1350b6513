//! Finding the driver and a GPU, with a typed reason for each way that can fail.

use std::ffi::CStr;
use std::mem::ManuallyDrop;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{CUdevice, CUmemAllocationGranularity_flags, CUpointer_attribute};
use libloading::Library;
use rustc_hash::FxHashMap;

use super::api::{Api, Probe};
use super::{Cuda, allocation_properties};
use crate::device::Device;
use crate::error::{DriverError, Unavailable};
use crate::health::Health;
use crate::process::{self, ForkLocal};
use crate::types::{DeviceInfo, DevicePtr};

const OLDEST_DRIVER: (u32, u32) = (12, 0);
const OLDEST_CARD: (u32, u32) = (7, 0);
const STUB_LIBRARY: u32 = 34;
const NO_DEVICE: u32 = 100;

/// Set before the driver is loaded, which a fork must not interrupt.
static STARTED: ForkLocal<()> = ForkLocal::new();

/// The driver's library, initialised. It is never unloaded.
struct Loaded {
    library: ManuallyDrop<Library>,
    probe: Probe,
    version: (u32, u32),
}

/// Opens a GPU once for the process. Failures are not kept: a full GPU may have room later.
pub fn open(ordinal: u32) -> Result<Device, Unavailable> {
    static OPEN: ForkLocal<Mutex<FxHashMap<u32, Device>>> = ForkLocal::new();
    if STARTED.is_inherited() {
        return Err(Unavailable::Forked);
    }
    let mut open = OPEN.get().lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(device) = open.get(&ordinal) {
        return Ok(device.clone());
    }
    let device = Device::new(Arc::new(start(ordinal)?));
    open.insert(ordinal, device.clone());
    Ok(device)
}

/// Opens a GPU afresh, with the properties that `edit` gives it.
#[cfg(feature = "simulator")]
pub fn open_as(ordinal: u32, edit: impl FnOnce(&mut DeviceInfo)) -> Result<Device, Unavailable> {
    let mut cuda = start(ordinal)?;
    edit(&mut cuda.info);
    Ok(Device::new(Arc::new(cuda)))
}

/// The GPU that holds `ptr`, if the driver can say that without a context.
pub fn ordinal_of(ptr: DevicePtr) -> Result<Option<u32>, Unavailable> {
    use CUpointer_attribute::*;
    static API: ForkLocal<Api> = ForkLocal::new();
    if STARTED.is_inherited() {
        return Err(Unavailable::Forked);
    }
    // SAFETY: the library is never unloaded.
    let api = API.get_or_try_init(|| unsafe { Api::load(&load()?.library) })?;
    let mut attributes = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL];
    let (mut memory_type, mut ordinal) = (0_u32, -1_i32);
    let mut slots = [(&raw mut memory_type).cast(), (&raw mut ordinal).cast()];
    // SAFETY: each attribute has a live local of the type that CUDA writes.
    let code = api.relaxed(|| unsafe {
        (api.cuPointerGetAttributes)(2, attributes.as_mut_ptr(), slots.as_mut_ptr(), ptr)
    });
    Ok(u32::try_from(ordinal).ok().filter(|_| code == 0 && memory_type != 0))
}

/// Why no GPU could be opened, if that shows without loading the driver. It is looked up once.
pub fn known_absence() -> Option<Unavailable> {
    /// The driver's files on Linux, under WSL and on Tegra.
    const FILES: [&str; 5] =
        ["/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg", "/dev/nvgpu", "/dev/nvhost-ctrl"];
    static ABSENCE: ForkLocal<Option<Unavailable>> = ForkLocal::new();
    let look = || {
        if !FILES.iter().any(|file| Path::new(file).exists()) {
            return Some(Unavailable::NoHardware);
        }
        let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok()?;
        (visible.is_empty() || visible.starts_with('-')).then_some(Unavailable::NoCard)
    };
    ABSENCE.get_or_init(look).clone()
}

fn check(call: &'static str, code: u32) -> Result<(), Unavailable> {
    match code {
        0 => Ok(()),
        STUB_LIBRARY => Err(Unavailable::StubDriver),
        NO_DEVICE => Err(Unavailable::NoCard),
        _ => Err(DriverError::code(call, code).into()),
    }
}

/// Loads the driver under the name that it installs. The toolkit's link-time stub is `libcuda.so`,
/// and once loaded it also answers to `libcuda.so.1`, for every library in the process.
fn load() -> Result<Loaded, Unavailable> {
    // SAFETY: loading CUDA has no precondition.
    let library = unsafe { Library::new("libcuda.so.1").or_else(|_| Library::new("libcuda.so")) };
    let library = ManuallyDrop::new(library.map_err(|_| Unavailable::NoDriver)?);
    STARTED.get();
    // SAFETY: only a stub is unloaded, and its table goes with it.
    let probe = unsafe { Probe::load(&library) }?;
    let version = initialise(&probe);
    if version == Err(Unavailable::StubDriver) {
        drop(ManuallyDrop::into_inner(library));
        return Err(Unavailable::StubDriver);
    }
    Ok(Loaded { library, probe, version: version? })
}

fn start(ordinal: u32) -> Result<Cuda, Unavailable> {
    let Loaded { library, probe, version: driver_version } = load()?;
    // SAFETY: the library is never unloaded. Every pointer passed below is to a live local of the
    // type that CUDA writes.
    unsafe {
        let card = find_card(&probe, ordinal)?;
        // Exit may come while another thread makes the context, which may add handlers of its own.
        process::stop_calling_at_exit();
        let attribute = |which| {
            let mut value = 0;
            check("cuDeviceGetAttribute", (probe.cuDeviceGetAttribute)(&mut value, which, card))
                .map(|()| value as u32)
        };

        let mut name = [0_u8; 256];
        check("cuDeviceGetName", (probe.cuDeviceGetName)(name.as_mut_ptr().cast(), 255, card))?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
        let capability = (
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        );
        if capability < OLDEST_CARD {
            return Err(Unavailable::OldCard { name, found: capability });
        }

        let api = Api::load(&library)?;
        let (mut total_memory, mut granularity) = (0, 0);
        check("cuDeviceTotalMem", (api.cuDeviceTotalMem_v2)(&mut total_memory, card))?;
        let has_virtual_memory =
            attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)? != 0
                && (api.cuMemGetAllocationGranularity)(
                    &mut granularity,
                    &allocation_properties(card),
                    CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM,
                ) == 0;
        let info = DeviceInfo {
            ordinal,
            name,
            capability,
            driver_version,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            clock_khz: attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?,
            total_memory,
            max_shared_memory: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                as usize,
            concurrent_managed_access: attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)?
                != 0,
            memory_pools: attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
            virtual_granularity: has_virtual_memory.then_some(granularity),
        };
        let mut context = null_mut();
        let retained = api.relaxed(|| (api.cuDevicePrimaryCtxRetain)(&mut context, card));
        check("cuDevicePrimaryCtxRetain", retained)?;
        process::stop_calling_at_exit();
        Ok(Cuda { api, card, context: context as usize, info, health: Health::new() })
    }
}

/// Checks the driver's version, starts it, and returns that version.
fn initialise(probe: &Probe) -> Result<(u32, u32), Unavailable> {
    let mut version = 0;
    // SAFETY: writes one integer, and is allowed before `cuInit`.
    check("cuDriverGetVersion", unsafe { (probe.cuDriverGetVersion)(&mut version) })?;
    let found = (version as u32 / 1000, version as u32 % 1000 / 10);
    if found < OLDEST_DRIVER {
        return Err(Unavailable::OldDriver { found });
    }
    // SAFETY: takes no pointer.
    check("cuInit", unsafe { (probe.cuInit)(0) })?;
    Ok(found)
}

fn find_card(probe: &Probe, ordinal: u32) -> Result<CUdevice, Unavailable> {
    let (mut count, mut card) = (0, 0);
    // SAFETY: writes one integer.
    check("cuDeviceGetCount", unsafe { (probe.cuDeviceGetCount)(&mut count) })?;
    match count as u32 {
        0 => return Err(Unavailable::NoCard),
        count if ordinal >= count => return Err(Unavailable::NoSuchCard { ordinal, count }),
        _ => {}
    }
    // SAFETY: writes one integer.
    check("cuDeviceGet", unsafe { (probe.cuDeviceGet)(&mut card, ordinal as i32) })?;
    Ok(card)
}

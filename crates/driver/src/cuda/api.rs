//! The driver's functions, resolved once from its library.
//!
//! cudarc's own wrappers panic on a missing symbol, and return an enum that lacks the codes of
//! newer drivers. These tables return a number instead; each signature is checked against cudarc's
//! for CUDA 12.0. Its other versions each leave out some function that every supported driver exports.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use cudarc::driver::sys::*;
use libloading::Library;

use crate::error::Unavailable;

macro_rules! table {
    ($(#[$doc:meta])* $table:ident { $($name:ident($($arg:ty),*);)* }) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($arg),*) -> u32,)*
        }

        impl $table {
            /// # Safety
            ///
            /// `library` is CUDA's, and stays loaded for as long as the table is used.
            pub unsafe fn load(library: &Library) -> Result<Self, Unavailable> {
                $(
                    #[cfg(feature = "cuda-12000")]
                    const _: unsafe fn($($arg),*) -> CUresult = $name;
                )*
                // SAFETY: the caller's promise; the signatures are CUDA's.
                unsafe {
                    Ok(Self {$(
                        $name: *library
                            .get(stringify!($name).as_bytes())
                            .map_err(|_| Unavailable::MissingFunction(stringify!($name)))?,
                    )*})
                }
            }
        }
    };
}

table! {
    /// What every driver has, and what it takes to say why this one will not do.
    Probe {
        cuInit(c_uint);
        cuDriverGetVersion(*mut c_int);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGet(*mut CUdevice, c_int);
        cuDeviceGetName(*mut c_char, c_int, CUdevice);
        cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    }
}

table! {
    /// The rest, all of which CUDA 12.0 has.
    Api {
        cuDeviceTotalMem_v2(*mut usize, CUdevice);
        cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
        cuCtxGetCurrent(*mut CUcontext);
        cuCtxPushCurrent_v2(CUcontext);
        cuCtxPopCurrent_v2(*mut CUcontext);
        cuCtxSynchronize();
        cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
        cuMemGetInfo_v2(*mut usize, *mut usize);
        cuPointerGetAttributes(c_uint, *mut CUpointer_attribute, *mut *mut c_void, CUdeviceptr);
        cuMemGetAddressRange_v2(*mut CUdeviceptr, *mut usize, CUdeviceptr);
        cuMemAlloc_v2(*mut CUdeviceptr, usize);
        cuMemAllocManaged(*mut CUdeviceptr, usize, c_uint);
        cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
        cuMemFree_v2(CUdeviceptr);
        cuMemFreeHost(*mut c_void);
        cuMemPrefetchAsync(CUdeviceptr, usize, CUdevice, CUstream);
        cuMemPoolCreate(*mut CUmemoryPool, *const CUmemPoolProps);
        cuMemPoolDestroy(CUmemoryPool);
        cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, *mut c_void);
        cuMemPoolGetAttribute(CUmemoryPool, CUmemPool_attribute, *mut c_void);
        cuMemPoolTrimTo(CUmemoryPool, usize);
        cuMemAllocFromPoolAsync(*mut CUdeviceptr, usize, CUmemoryPool, CUstream);
        cuMemFreeAsync(CUdeviceptr, CUstream);
        cuMemGetAllocationGranularity(*mut usize, *const CUmemAllocationProp, CUmemAllocationGranularity_flags);
        cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, u64);
        cuMemAddressFree(CUdeviceptr, usize);
        cuMemCreate(*mut CUmemGenericAllocationHandle, usize, *const CUmemAllocationProp, u64);
        cuMemRelease(CUmemGenericAllocationHandle);
        cuMemRetainAllocationHandle(*mut CUmemGenericAllocationHandle, *mut c_void);
        cuMemMap(CUdeviceptr, usize, usize, CUmemGenericAllocationHandle, u64);
        cuMemUnmap(CUdeviceptr, usize);
        cuMemSetAccess(CUdeviceptr, usize, *const CUmemAccessDesc, usize);
        cuStreamCreate(*mut CUstream, c_uint);
        cuStreamDestroy_v2(CUstream);
        cuStreamGetId(CUstream, *mut u64);
        cuStreamIsCapturing(CUstream, *mut CUstreamCaptureStatus);
        cuStreamQuery(CUstream);
        cuStreamSynchronize(CUstream);
        cuStreamWaitEvent(CUstream, CUevent, c_uint);
        cuEventCreate(*mut CUevent, c_uint);
        cuEventDestroy_v2(CUevent);
        cuEventRecord(CUevent, CUstream);
        cuEventQuery(CUevent);
        cuEventSynchronize(CUevent);
        cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream);
        cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
        cuLinkCreate_v2(c_uint, *mut CUjit_option, *mut *mut c_void, *mut CUlinkState);
        cuLinkAddData_v2(CUlinkState, CUjitInputType, *mut c_void, usize, *const c_char, c_uint, *mut CUjit_option, *mut *mut c_void);
        cuLinkComplete(CUlinkState, *mut *mut c_void, *mut usize);
        cuLinkDestroy(CUlinkState);
        cuModuleLoadData(*mut CUmodule, *const c_void);
        cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
        cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int);
        cuLaunchKernel(CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void, *mut *mut c_void);
    }
}

impl Api {
    /// Makes `call` in relaxed capture mode, and then restores this thread's own mode.
    ///
    /// In the default mode, an allocation, a wait or a query invalidates any CUDA graph capture in
    /// the process. CUDA does not list the calls that do so, hence every call goes through here.
    #[inline]
    pub fn relaxed(&self, call: impl FnOnce() -> u32) -> u32 {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` is a live local.
        let mut exchange = || unsafe { (self.cuThreadExchangeStreamCaptureMode)(&mut mode) };
        let is_exchanged = exchange() == 0;
        let code = call();
        if is_exchanged {
            exchange();
        }
        code
    }
}

//! An open GPU, and its lazily loaded kernels.

use std::ffi::{CStr, CString};
use std::ops::Deref;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use rustc_hash::FxHashMap;

use crate::driver::{Driver, Result};
use crate::error::{DriverError, Unavailable};
use crate::process::{Generation, lock};
use crate::stream::Stream;
use crate::types::{DeviceInfo, DevicePtr, FunctionHandle, Grid, ModuleHandle, PointerInfo};

/// A PTX module that is embedded in the program.
#[derive(Debug)]
pub struct Ptx {
    /// A name that no other module has.
    pub name: &'static str,
    /// The PTX text.
    pub source: &'static str,
}

/// One entry point of a [`Ptx`] module.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    /// The module.
    pub module: &'static Ptx,
    /// The entry point's name.
    pub name: &'static CStr,
}

/// A shared handle to one GPU. Nobody may reset its primary context.
#[derive(Clone, Debug)]
pub struct Device(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    driver: Arc<dyn Driver>,
    born: Generation,
    /// Each module has a lock of its own, so that several can be compiled at once.
    modules: Mutex<FxHashMap<&'static str, Arc<Mutex<Option<ModuleHandle>>>>>,
    functions: RwLock<FxHashMap<(&'static str, &'static CStr), FunctionHandle>>,
}

impl Device {
    /// Starts CUDA if need be (about 0.4 s), and retains the GPU's primary context for good.
    pub fn open(ordinal: u32) -> std::result::Result<Self, Unavailable> {
        crate::cuda::open(ordinal)
    }

    /// Opens a GPU that claims the properties which `edit` gives it, so that tests can run the
    /// kernels of an older one.
    #[cfg(feature = "simulator")]
    #[doc(hidden)]
    pub fn open_as(
        ordinal: u32,
        edit: impl FnOnce(&mut DeviceInfo),
    ) -> std::result::Result<Self, Unavailable> {
        crate::cuda::open_as(ordinal, edit)
    }

    /// Why [`open`](Self::open) would fail, if that shows without loading the driver.
    #[doc(hidden)]
    pub fn known_absence() -> Option<Unavailable> {
        crate::cuda::known_absence()
    }

    /// The GPU that holds `ptr`, if the driver knows. Unlike [`open`](Self::open), this makes no context.
    #[doc(hidden)]
    pub fn ordinal_of(ptr: DevicePtr) -> std::result::Result<Option<u32>, Unavailable> {
        crate::cuda::ordinal_of(ptr)
    }

    pub(crate) fn new(driver: Arc<dyn Driver>) -> Self {
        Self(Arc::new(Inner {
            driver,
            born: Generation::current(),
            modules: Mutex::default(),
            functions: RwLock::default(),
        }))
    }

    /// The GPU's properties.
    #[inline]
    pub fn info(&self) -> &DeviceInfo {
        self.0.driver.info()
    }

    /// Bytes of device memory that no process holds.
    pub fn free_memory(&self) -> Result<usize> {
        self.0.driver.free_memory()
    }

    /// Classifies any address.
    pub fn pointer_info(&self, ptr: DevicePtr) -> Result<PointerInfo> {
        self.0.driver.pointer_info(ptr)
    }

    /// Waits for all work in the context. This invalidates any CUDA graph capture on the GPU.
    pub fn synchronize(&self) -> Result<()> {
        self.0.driver.synchronize()
    }

    /// Whether this is a forked child, which must not take any lock that guards this GPU's state.
    #[inline]
    #[doc(hidden)]
    pub fn is_inherited(&self) -> bool {
        self.0.born.is_inherited()
    }

    /// Queues `kernel`, loading its module on first use.
    ///
    /// # Safety
    ///
    /// `P` has the layout of the kernel's one parameter, `grid` is what the kernel expects, and
    /// the memory that it touches is valid until it has run.
    #[doc(hidden)]
    pub unsafe fn launch<P: bytemuck::NoUninit>(
        &self,
        kernel: Kernel,
        grid: Grid,
        params: &P,
        stream: &Stream,
    ) -> Result<()> {
        let function = self.find(kernel)?;
        // SAFETY: modules are never unloaded; the rest is the caller's promise.
        unsafe { self.0.driver.launch(function, grid, bytemuck::bytes_of(params), stream.handle()) }
    }

    /// Compiles `kernel` ahead of its first launch.
    #[doc(hidden)]
    pub fn load(&self, kernel: Kernel) -> Result<()> {
        self.find(kernel).map(drop)
    }

    /// Whether compiling `kernel` is over, even if it failed.
    #[doc(hidden)]
    pub fn has_tried(&self, kernel: Kernel) -> bool {
        lock(&self.0.modules).get(kernel.module.name).is_some_and(|slot| slot.try_lock().is_ok())
    }

    /// The number of kernels that are ready.
    #[doc(hidden)]
    pub fn loaded_kernels(&self) -> usize {
        self.0.functions.read().unwrap_or_else(PoisonError::into_inner).len()
    }

    fn find(&self, kernel: Kernel) -> Result<FunctionHandle> {
        self.usable()?;
        let key = (kernel.module.name, kernel.name);
        let functions = &self.0.functions;
        if let Some(&function) = functions.read().unwrap_or_else(PoisonError::into_inner).get(&key)
        {
            return Ok(function);
        }
        // Only threads that need this module queue here, and they would compile it twice otherwise.
        let slot = lock(&self.0.modules).entry(kernel.module.name).or_default().clone();
        let mut slot = lock(&slot);
        let module = match *slot {
            Some(module) => module,
            None => {
                let invalid_ptx = |_| DriverError::code("cuModuleLoadData", 218);
                self.load_module(&CString::new(kernel.module.source).map_err(invalid_ptx)?)?
            }
        };
        *slot = Some(module);
        // SAFETY: the module was loaded on this GPU.
        let function = unsafe { self.function(module, kernel.name) }?;
        functions.write().unwrap_or_else(PoisonError::into_inner).insert(key, function);
        Ok(function)
    }
}

/// The raw calls, which are internal to Ferrolane.
#[doc(hidden)]
impl Deref for Device {
    type Target = dyn Driver;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &*self.0.driver
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

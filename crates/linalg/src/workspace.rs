//! The stack, buffers and threads that faer needs.
//!
//! faer takes all three for granted. It overflows a small stack, aborts if it cannot allocate its
//! packing buffer, and uses rayon's global pool, which hangs in a forked child.

use std::cell::Cell;
use std::sync::{Mutex, OnceLock};

use faer::Par;
use ferrolane_driver::process::{ForkLocal, lock};

use crate::NoMemory;
use crate::matrices::{column_blocks, product, zeros};
use crate::{Failure, MatMut};

/// The stack that faer gets, in bytes. It uses about a tenth of this.
const STACK: usize = 1 << 20;

/// A large factorisation is always cut into this many shares, however many threads take them.
const SHARES: usize = 8;

/// The columns of a right-hand side that one thread takes at a time. Wider blocks repay packing the
/// other operand; narrower ones share out better.
const BLOCK_COLUMNS: usize = 128;

/// The multiply-adds that repay waking a thread.
const WORK_PER_THREAD: usize = 1 << 20;

/// Runs `work`, which may call faer, on this thread.
pub fn with_workspace<T, E: From<NoMemory>>(work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    stacker::maybe_grow(STACK, 2 * STACK, || {
        reserve_workspace()?;
        work()
    })
}

/// Has faer allocate this thread's packing buffer, if there is room. Its pages are not touched.
pub fn reserve_workspace() -> Result<(), NoMemory> {
    thread_local!(static IS_RESERVED: Cell<bool> = const { Cell::new(false) });
    static ONE_AT_A_TIME: ForkLocal<Mutex<()>> = ForkLocal::new();
    if !IS_RESERVED.get() {
        // A product of this size is too large for faer's unpacked kernels.
        let square = zeros(24, 24)?;
        let _alone = lock(ONE_AT_A_TIME.get());
        NoMemory::check(1, packing_buffer_bytes() / size_of::<f64>())?;
        product(square.as_ref(), square.as_ref())?;
        IS_RESERVED.set(true);
    }
    Ok(())
}

/// An upper bound on the packing buffer, which is twice all the third-level caches together.
fn packing_buffer_bytes() -> usize {
    /// This covers the buffer's alignment, and its size on a system that lists no such cache.
    const SLACK: usize = 8 << 20;
    let read = |name: &str| std::fs::read_to_string(format!("/sys/devices/system/cpu/{name}")).ok();
    let share_of = |cpu: usize| {
        let size = read(&format!("cpu{cpu}/cache/index3/size"))?;
        let sharers = read(&format!("cpu{cpu}/cache/index3/shared_cpu_map"))?;
        let sharers: u32 =
            sharers.chars().filter_map(|c| c.to_digit(16)).map(u32::count_ones).sum();
        let kib: usize = size.trim().strip_suffix('K')?.parse().ok()?;
        Some((kib << 10).div_ceil(sharers.max(1) as usize))
    };
    static BYTES: ForkLocal<usize> = ForkLocal::new();
    *BYTES.get_or_init(|| 2 * (0..).map_while(share_of).sum::<usize>() + SLACK)
}

/// The threads that a dense step may use, and the caller that may stop it.
#[derive(Clone, Copy)]
pub struct Parallelism<'a> {
    /// The most threads to use, the calling one among them.
    pub threads: usize,
    /// Calls a job with 0 on this thread, and with up to `count - 1` other numbers on helper threads.
    pub run: fn(count: usize, job: &(dyn Fn(usize) + Sync)),
    /// Once this returns false, steps end early and their results are meaningless.
    pub should_continue: &'a (dyn Fn() -> bool + Sync),
}

impl Parallelism<'_> {
    /// The calling thread alone, which is never stopped.
    pub fn serial() -> Self {
        Self { threads: 1, run: |_, job| job(0), should_continue: &|| true }
    }

    /// Calls `job` with each item. All of them together take `work` multiply-adds.
    pub(crate) fn each<I: ExactSizeIterator + Send>(
        &self,
        items: I,
        work: usize,
        job: impl Fn(I::Item) -> Result<(), NoMemory> + Sync,
    ) -> Result<(), NoMemory> {
        let count = self.threads.min(items.len()).min(work / WORK_PER_THREAD);
        let (items, failure) = (Mutex::new(items), OnceLock::new());
        let next = || {
            (failure.get().is_none() && (self.should_continue)()).then(|| lock(&items).next())?
        };
        (self.run)(count, &|worker| {
            let has_room = worker == 0 || reserve_workspace().is_ok();
            if has_room && let Err(error) = std::iter::from_fn(next).try_for_each(&job) {
                _ = failure.set(error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Calls `job` with each block of columns, and the index of its first. One column takes
    /// `work` multiply-adds.
    pub(crate) fn each_block(
        &self,
        matrix: MatMut<'_, f64>,
        work: usize,
        job: impl Fn(usize, MatMut<'_, f64>) -> Result<(), NoMemory> + Sync,
    ) -> Result<(), NoMemory> {
        let work = work.saturating_mul(matrix.ncols());
        self.each(column_blocks(matrix, BLOCK_COLUMNS), work, |(first, block)| job(first, block))
    }

    /// Runs one of faer's factorisations, on threads of its own if it `is_large`.
    pub(crate) fn factorise<T: Send>(
        &self,
        is_large: bool,
        work: impl FnOnce(Par) -> Result<T, Failure> + Send,
    ) -> Result<T, Failure> {
        if !is_large {
            return work(Par::Seq);
        }
        let threads = self.threads.min(SHARES);
        NoMemory::check_for_threads(threads)?;
        let no_thread = NoMemory { rows: threads, columns: STACK / size_of::<f64>() };
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
        let pool = pool.map_err(|_| no_thread)?;
        pool.broadcast(|_| reserve_workspace()).into_iter().collect::<Result<(), _>>()?;
        pool.install(|| spindle::with_lock(threads, || work(Par::rayon(SHARES))))
    }
}

/// Scratch space for a factorisation of a square matrix of this `size`.
pub(crate) fn scratch(
    layout: faer::dyn_stack::StackReq,
    size: usize,
) -> Result<faer::dyn_stack::MemBuffer, NoMemory> {
    faer::dyn_stack::MemBuffer::try_new(layout).map_err(|_| NoMemory { rows: size, columns: size })
}

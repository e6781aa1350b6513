//! Which op this thread is launching, for the simulator's default stand-in.

use std::cell::Cell;

use super::RowOp;
use crate::cuda::Launch;

type Current<'a> = (&'a dyn RowOp, &'a Launch<'a>);

thread_local!(static CURRENT: Cell<Option<Current<'static>>> = const { Cell::new(None) });

/// Forgets the op when it is dropped.
pub struct Noted<'a>(std::marker::PhantomData<Current<'a>>);

pub(super) fn note<'a>(op: &'a dyn RowOp, launch: &'a Launch<'a>) -> Noted<'a> {
    // SAFETY: the only caller drops the guard within the borrow, and `with_current` lends it no longer.
    CURRENT
        .set(Some(unsafe { std::mem::transmute::<Current<'a>, Current<'static>>((op, launch)) }));
    Noted(std::marker::PhantomData)
}

pub fn with_current<T>(visit: impl FnOnce(&dyn RowOp, &Launch<'_>) -> T) -> Option<T> {
    CURRENT.get().map(|(op, launch)| visit(op, launch))
}

impl Drop for Noted<'_> {
    fn drop(&mut self) {
        CURRENT.set(None);
    }
}

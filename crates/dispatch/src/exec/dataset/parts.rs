//! Cutting rows into parts by their shape alone. The parts' results are merged in order, so no bit
//! depends on the thread count.

use std::ops::Range;

/// A part takes between these many multiply-adds: enough to repay waking a thread, and soon over.
const PART_WORK: (usize, usize) = (1 << 20, 1 << 30);

/// More parts balance better; each has results of its own to clear and merge.
const PARTS_WANTED: usize = 128;

/// Consecutive runs of rows. All but the last have the same height.
#[derive(Clone, Copy, Debug)]
pub struct Parts {
    rows: usize,
    pub height: usize,
}

impl Parts {
    /// For `rows` rows that take `row_work` multiply-adds each. A part has at least `fewest_rows`,
    /// however long they take.
    pub fn new(rows: usize, row_work: usize, fewest_rows: usize) -> Self {
        let work = rows.saturating_mul(row_work);
        let wanted = (work / PART_WORK.0).min(PARTS_WANTED).max(work / PART_WORK.1);
        let count = wanted.min(rows / fewest_rows.max(1)).max(1);
        Self { rows, height: rows.div_ceil(count).max(1) }
    }

    pub fn count(&self) -> usize {
        self.rows.div_ceil(self.height)
    }

    pub fn rows_of(&self, part: usize) -> Range<usize> {
        part * self.height..self.rows.min((part + 1) * self.height)
    }
}

//! Size classes with two levels of bitmaps, so that a fitting class is found in constant time.

use crate::resource::ALIGNMENT;

/// Classes for each power of two. More waste less of a good fit, and make each list larger.
const STEPS: usize = 32;
const LEVELS: usize = 50;

/// A size class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class {
    level: usize,
    step: usize,
}

impl Class {
    /// The class whose range holds `bytes`, a multiple of the alignment below 2^62.
    #[inline]
    pub fn of(bytes: usize) -> Self {
        let units = bytes / ALIGNMENT;
        if units < STEPS {
            return Self { level: 0, step: units };
        }
        let shift = (units.ilog2() - STEPS.ilog2()) as usize;
        Self { level: shift + 1, step: (units >> shift) - STEPS }
    }
}

/// The first free block of each class.
#[derive(Debug)]
pub struct Bins {
    levels: u64,
    steps: [u32; LEVELS],
    heads: [[u32; STEPS]; LEVELS],
}

impl Bins {
    pub fn new() -> Self {
        Self { levels: 0, steps: [0; LEVELS], heads: [[0; STEPS]; LEVELS] }
    }

    pub fn is_empty(&self) -> bool {
        self.levels == 0
    }

    #[inline]
    pub fn head(&self, class: Class) -> Option<u32> {
        (self.steps[class.level] >> class.step & 1 == 1)
            .then(|| self.heads[class.level][class.step])
    }

    #[inline]
    pub fn set_head(&mut self, Class { level, step }: Class, head: Option<u32>) {
        if let Some(head) = head {
            self.heads[level][step] = head;
            self.steps[level] |= 1 << step;
            self.levels |= 1 << level;
        } else {
            self.steps[level] &= !(1 << step);
            if self.steps[level] == 0 {
                self.levels &= !(1 << level);
            }
        }
    }

    /// The smallest occupied class whose blocks are all larger than those of `class`.
    #[inline]
    pub fn above(&self, Class { level, step }: Class) -> Option<Class> {
        let steps = self.steps[level] & (!1 << step);
        if steps != 0 {
            return Some(Class { level, step: steps.trailing_zeros() as usize });
        }
        let level = (self.levels & (!1 << level)).trailing_zeros() as usize;
        Some(Class { level, step: self.steps.get(level)?.trailing_zeros() as usize })
    }
}

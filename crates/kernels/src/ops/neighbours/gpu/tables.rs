//! The shards in half precision, as the kernels read them.

use std::ops::Range;

use bytemuck::cast_slice;

use super::super::{NO_ROW, SHARD_ROWS, Vectors};
use crate::ops::nearest::bound::Bound;
use crate::ops::nearest::gpu::plan::{LARGEST_TILE, PANEL_FEATURES, PANEL_LINES};
use crate::ops::nearest::{Effort, Index};
use crate::{NoMemory, TableKey, Tables};

/// The most tiles in a shard.
pub(super) const MAX_TILES: usize = SHARD_ROWS / PANEL_LINES;

/// What the kernels know of one shard. `round.cuh` has the same layout.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub(crate) struct ShardHeader {
    /// The power of two by which the frame scales rows.
    scale: f64,
    bound: Bound,
    pub first_tile: u32,
    pub tiles: u32,
    /// No row's point has a larger norm.
    radius: f32,
    padding: f32,
}

/// All the shards, one after another.
#[derive(Debug)]
pub struct ShardTables {
    /// These two are those of `nearest`'s GPU operands.
    directions: Vec<[u16; 8]>,
    slot_terms: Vec<[f32; 2]>,
    /// Each slot's training row, or [`NO_ROW`].
    members: Vec<u32>,
    headers: Vec<ShardHeader>,
    /// `[shard][feature]`
    shifts: Vec<f64>,
    key: TableKey,
}

/// One shard's share of the tables, which has yet to be filled.
#[derive(Debug)]
pub struct ShardShare<'a> {
    rows: &'a [u32],
    directions: &'a mut [[u16; 8]],
    slot_terms: &'a mut [[f32; 2]],
    members: &'a mut [u32],
    header: &'a mut ShardHeader,
    shift: &'a mut [f64],
}

impl ShardShare<'_> {
    /// Fills it, unless no scale brings its rows within the range of `f32`.
    pub fn fill(self, train: &Vectors<'_>) -> Result<(), NoMemory> {
        let Some(index) = Index::<f64>::with_repeats(&train.gather(self.rows)?, train.features)?
        else {
            return Ok(());
        };
        let screened = index.on_gpu(&[], Effort::Quick)?.screened();
        let (frame, operands, radius) = (screened.frame, screened.operands, screened.radius);
        self.directions.copy_from_slice(&operands.directions);
        self.slot_terms.copy_from_slice(&operands.terms);
        for (row, &member) in self.members.iter_mut().zip(&operands.members) {
            *row = self.rows.get(member as usize).copied().unwrap_or(NO_ROW);
        }
        self.shift.copy_from_slice(&frame.shift[..train.features]);
        *self.header =
            ShardHeader { scale: frame.scale, bound: operands.bound, radius, ..*self.header };
        Ok(())
    }
}

/// The tables of some shards, with their training rows in the order of their slots.
#[derive(Debug)]
pub struct Part<'a> {
    values: Vec<u8>,
    scales: Vec<f64>,
    headers: Vec<ShardHeader>,
    directions: &'a [[u16; 8]],
    slot_terms: &'a [[f32; 2]],
    members: &'a [u32],
    shifts: &'a [f64],
}

impl Part<'_> {
    /// Its arrays, in the order of [`ShardTables::with`].
    pub fn arrays(&self) -> [&[u8]; 7] {
        [
            &self.values,
            cast_slice(&self.scales),
            cast_slice(self.directions),
            cast_slice(self.slot_terms),
            cast_slice(self.members),
            cast_slice(&self.headers),
            cast_slice(self.shifts),
        ]
    }
}

impl ShardTables {
    /// The tables of `shards`, each of at most [`SHARD_ROWS`] rows, once `fill` has filled each share. It is
    /// `None` if one could not be filled.
    pub fn new<E: From<NoMemory>>(
        shards: &[&[u32]],
        features: usize,
        fill: impl FnOnce(Vec<ShardShare<'_>>) -> Result<(), E>,
    ) -> Result<Option<Self>, E> {
        let slots_of = |rows: &[u32]| rows.len().next_multiple_of(LARGEST_TILE);
        let slots = shards.iter().map(|rows| slots_of(rows)).sum();
        let parts = features.next_multiple_of(PANEL_FEATURES) / 8;
        let mut tables = Self {
            directions: NoMemory::zeroed(slots, parts)?,
            slot_terms: NoMemory::zeroed(slots, 1)?,
            members: NoMemory::zeroed(slots, 1)?,
            headers: NoMemory::zeroed(shards.len(), 1)?,
            shifts: NoMemory::zeroed(shards.len(), features)?,
            key: TableKey::default(),
        };
        let (mut directions, mut slot_terms) =
            (&mut tables.directions[..], &mut tables.slot_terms[..]);
        let (mut members, mut first_tile, mut shares) = (&mut tables.members[..], 0, Vec::new());
        let frames = tables.headers.iter_mut().zip(tables.shifts.chunks_exact_mut(features));
        for (&rows, (header, shift)) in shards.iter().zip(frames) {
            assert!(rows.len() <= SHARD_ROWS);
            let slots = slots_of(rows);
            (header.first_tile, header.tiles) =
                (first_tile, rows.len().div_ceil(PANEL_LINES) as u32);
            first_tile += (slots / PANEL_LINES) as u32;
            shares.push(ShardShare {
                rows,
                directions: directions.split_off_mut(..slots * parts).unwrap_or_default(),
                slot_terms: slot_terms.split_off_mut(..slots).unwrap_or_default(),
                members: members.split_off_mut(..slots).unwrap_or_default(),
                header,
                shift,
            });
        }
        fill(shares)?;
        Ok(tables.headers.iter().all(|header| header.scale > 0.0).then_some(tables))
    }

    /// The shards in runs whose [`Part`]s take at most about `bytes`, unless one shard takes more.
    pub fn runs(&self, train: &Vectors<'_>, bytes: usize) -> Vec<Range<usize>> {
        let slot_bytes =
            train.row_bytes() + size_of_val(&self.directions[..]) / self.members.len() + 20;
        let mut runs = Vec::<Range<usize>>::new();
        for shard in 0..self.headers.len() {
            match runs
                .last_mut()
                .filter(|run| self.slots_of(run.start..shard + 1).len() * slot_bytes <= bytes)
            {
                Some(run) => run.end += 1,
                None => runs.push(shard..shard + 1),
            }
        }
        runs
    }

    /// A run of the shards with their rows, for training rows that do not fit on the GPU.
    pub fn part(&self, train: &Vectors<'_>, shards: Range<usize>) -> Result<Part<'_>, NoMemory> {
        let (slots, size) = (self.slots_of(shards.clone()), train.row_bytes());
        let (members, first_tile) =
            (&self.members[slots.clone()], self.headers[shards.start].first_tile);
        let mut values = NoMemory::zeroed(members.len(), size)?;
        for (values, &row) in
            values.chunks_exact_mut(size).zip(members).filter(|slot| *slot.1 != NO_ROW)
        {
            values.copy_from_slice(&train.bytes()[row as usize * size..][..size]);
        }
        let scales_of = |all: &[f64]| {
            members.iter().map(|&row| all.get(row as usize).copied().unwrap_or(0.0)).collect()
        };
        let rebased = |header: &ShardHeader| ShardHeader {
            first_tile: header.first_tile - first_tile,
            ..*header
        };
        let parts = self.directions.len() / self.members.len();
        Ok(Part {
            values,
            scales: train.scales.map(scales_of).unwrap_or_default(),
            headers: self.headers[shards.clone()].iter().map(rebased).collect(),
            directions: &self.directions[slots.start * parts..slots.end * parts],
            slot_terms: &self.slot_terms[slots],
            members,
            shifts: &self.shifts[shards.start * train.features..shards.end * train.features],
        })
    }

    fn slots_of(&self, shards: Range<usize>) -> Range<usize> {
        let first = |shard| {
            self.headers
                .get(shard)
                .map(|header: &ShardHeader| header.first_tile as usize * PANEL_LINES)
        };
        first(shards.start).unwrap_or(0)..first(shards.end).unwrap_or(self.members.len())
    }

    /// Everything that stays on the GPU. `train` is what the tables were made from.
    pub fn with<'a>(&'a self, train: &Vectors<'a>) -> Tables<'a> {
        let arrays = [
            train.bytes(),
            cast_slice(train.scales.unwrap_or_default()),
            cast_slice(&self.directions),
            cast_slice(&self.slot_terms),
            cast_slice(&self.members),
            cast_slice(&self.headers),
            cast_slice(&self.shifts),
        ];
        Tables::new(&self.key, arrays)
    }
}

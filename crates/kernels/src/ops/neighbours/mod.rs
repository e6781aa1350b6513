//! Exact neighbours of query rows among training rows: the k nearest, those within a radius, and the
//! passes of DBSCAN.
//!
//! [`Vectors`] defines the distance, and a [`Question`] says what is wanted of the neighbours. Each of
//! five methods only rules rows out and bounds the distances of the rest, so all give the same [`Answer`]:
//!
//! | Method | For |
//! |---|---|
//! | [`Scan`] | a few queries, since it needs no index |
//! | [`KdTree`] | narrow rows that it can prune |
//! | [`AllPairs`] | the training rows among themselves, if shards would prune little |
//! | [`Shard`] | the rest. A [`Partition`] cuts the rows into shards, and each is an index of `nearest`. |
//! | [`gpu`] | the same shards, on tensor cores |

mod all_pairs;
mod answer;
#[allow(unsafe_code)]
pub mod gpu;
mod kd_tree;
mod partition;
mod scan;
mod sets;
mod shard;
mod vectors;

pub use self::all_pairs::{AllPairs, PAIRED_ROWS, Paired};
pub use self::answer::{Answer, Goal, NO_ROW, Neighbour, Queries, Question, Search};
pub use self::kd_tree::{KdTree, Subtree};
pub use self::partition::Partition;
pub use self::scan::Scan;
pub use self::sets::DisjointSets;
pub use self::shard::{SHARD_ROWS, Shard};
pub use self::vectors::{NARROW, Vectors};

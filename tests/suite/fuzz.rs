//! Seeded fuzzing of the parsers, and of other libraries' shapes and strides.
//! `FUZZ_CASES` makes it run for longer.

use ferrolane::alloc::{Allocator, MemoryConfig, Preset, Stream};
use ferrolane::ndarray::array;
use ferrolane::{Device, DeviceView, KMeans, LinearRegression};
use ferrolane_bench::trace::{self, Step};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::routes::runtime_on;
use crate::support::{seeded_runner, simulator};

fn fuzz<S: Strategy>(cases: u32, inputs: S, check: impl Fn(S::Value)) {
    let cases = std::env::var("FUZZ_CASES").map_or(cases, |text| text.parse().unwrap());
    let outcome = seeded_runner(cases).run(&inputs, |input| {
        check(input);
        Ok(())
    });
    outcome.unwrap();
}

/// Mostly `words`, with some of anything.
fn text(words: &'static str, most: usize) -> impl Strategy<Value = String> {
    let word = select(words.split('~').map(String::from).collect::<Vec<_>>());
    prop::collection::vec(prop_oneof![12 => word, 1 => "[0-9]{1,22}", 1 => "\\PC{0,3}"], 0..most)
        .prop_map(|words| words.concat())
}

#[test]
fn settings() {
    let values = "0~1~.~-~+~e~e308~e-9~_~ ~k~m~GiB~EB~B~s~ms~ns~years~months~inf~nan~never~18446744073709551615~999999999~gpu:~,~=";
    let keys = "max_block max_pool initial_pool limit idle_release oversubscribe pinned_max_round pinned_max_cached pinned_max_total";
    let entry = (select(keys.split(' ').collect::<Vec<_>>()), text(values, 6));
    fuzz(5000, prop::collection::vec(entry, 1..3), |entries| {
        let text = entries.iter().map(|(key, value)| format!("{key}={value},")).collect::<String>();
        _ = (entries[0].1.parse::<Device>(), entries[0].1.parse::<Preset>());
        let config = match text.parse::<MemoryConfig>() {
            Ok(config) => config,
            Err(error) => return assert!(!error.to_string().is_empty()),
        };
        assert_eq!(
            serde_json::from_str::<MemoryConfig>(&serde_json::to_string(&config).unwrap()).unwrap(),
            config
        );
        // A thread for each would outlive the test, and the simulator's memory is real.
        if config.idle_release == MemoryConfig::default().idle_release
            && config.initial_pool < 1 << 20
        {
            let (simulator, mut config) = (simulator(), config);
            config.idle_release = None;
            let Ok(allocator) = Allocator::new(simulator.device(), Preset::Pool, &config) else {
                return;
            };
            match allocator.upload(&[7_u8; 300], &Stream::new(simulator.device()).unwrap()) {
                Ok(buffer) => assert_eq!(buffer.to_vec().unwrap(), [7; 300]),
                Err(error) => assert!(error.is_out_of_memory() && config.limit.is_some()),
            }
            assert!(allocator.pinned().buffer::<u8>(300).is_ok());
        }
    });
}

#[test]
fn traces() {
    let words = "1,2,allocate,0x1,8,0\n~1,2,free,0x1,8,0\n~1,2,allocate,0x2,18446744073709551615,(nil)\n~1,2,free,0x2,1,7\n\
                 ~allocate~free~,~;~\t~\"~\n~\r~#~0x~\u{feff}~é";
    let headers = select(vec![
        "Thread,Time,Action,Pointer,Size,Stream\n",
        "\n#\nsize;action;stream;pointer\r",
        "",
    ]);
    fuzz(
        5000,
        (headers, text(words, 12), prop::collection::vec(any::<(u8, u8)>(), 0..2)),
        |(header, body, damage)| {
            let mut file = (header.to_string() + &body).into_bytes();
            damage.iter().for_each(|&(at, byte)| {
                file.get_mut(usize::from(at)).map_or((), |slot| *slot = byte)
            });
            let Ok(trace) = trace::parse(&file) else { return };
            let mut live = Vec::new();
            for step in trace.steps {
                match step {
                    Step::Allocate { stream, .. } => live.push(stream < trace.streams),
                    Step::Free { block, stream } => {
                        assert!(std::mem::take(&mut live[block]) && stream < trace.streams)
                    }
                }
            }
        },
    );
}

/// A view is either refused, or read as its strides say. The simulator objects to any other access.
#[test]
fn device_shapes_and_strides() {
    const LEN: i128 = 256;
    let extreme = || {
        select(vec![isize::MIN, isize::MAX, 1 << 61, -(1 << 61), 1 << 62, (1 << 62) + 1, 1 << 32])
    };
    let stride = || prop_oneof![6 => -9..9_isize, 1 => -300..300_isize, 1 => extreme()];
    let rows = prop_oneof![9 => 0..40_usize, 1 => select(vec![usize::MAX, 1 << 63, (1 << 62) + 1, 1 << 40])];
    let simulator = simulator();
    let runtime = runtime_on(simulator.device(), Preset::Cuda, "");
    let values: Vec<f32> = (0..LEN).map(|value| value as f32).collect();
    let data = runtime
        .start_gpu()
        .unwrap()
        .upload(&values, &Stream::new(simulator.device()).unwrap())
        .unwrap();
    fuzz(
        2000,
        (rows, 0..3_usize, stride(), stride(), 0..4 * LEN, any::<bool>()),
        |(rows, cols, down, across, offset, is_aligned)| {
            let offset = if is_aligned { offset / 4 * 4 } else { offset };
            let x = unsafe {
                DeviceView::<f32>::from_raw(
                    data.ptr() + offset as u64,
                    (rows, cols),
                    (down, across),
                    data.stream(),
                )
            };
            let at = |row: usize, col: usize| {
                offset / 4 + row as i128 * down as i128 + col as i128 * across as i128
            };
            let is_inside = |row| (0..cols).all(|col| (0..LEN).contains(&at(row, col)));
            let is_valid =
                (1..40).contains(&rows) && cols > 0 && offset % 4 == 0 && (0..rows).all(is_inside);

            let coef = array![1000_f32, 1.];
            let model =
                LinearRegression::from_coef(&coef.as_slice().unwrap()[..cols.max(1)], 0.).unwrap();
            let found = model.on(&runtime).predict_device(&x).map(|y| y.to_vec().unwrap());
            let expected = |row| (0..cols).map(|col| coef[col] * at(row, col) as f32).sum::<f32>();
            assert_eq!(found.ok(), is_valid.then(|| (0..rows).map(expected).collect()));
            assert_eq!(
                KMeans::<f32>::params(1).on(&runtime).fit_device(&x, None).is_ok(),
                is_valid
            );
            let y = array![0.];
            let y = y.broadcast(rows.min(40)).unwrap();
            assert_eq!(
                LinearRegression::<f32>::params().on(&runtime).fit_device(&x, y, None).is_ok(),
                is_valid
            );
        },
    );
    drop((data, runtime));
    simulator.assert_clean();
}

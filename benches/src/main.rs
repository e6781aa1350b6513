//! The `ferrolane-bench` command.

use std::process::ExitCode;

use clap::Parser;
use ferrolane_bench::{
    Result, alloc, callers, ceilings, fit, footprint, predict, replay, soak, workload,
};

/// Benchmarks of Ferrolane. Managed presets run only when they are named.
#[derive(Parser)]
enum Command {
    /// Measure this machine's memory and bus rates
    Ceilings,
    /// Time predict, and check the answers
    Predict(workload::Arguments),
    /// Time fit, and check the answers
    Fit(workload::Arguments),
    /// Count the small predicts that several threads make on one model
    Callers(callers::Arguments),
    /// Time allocate + free of random sizes among many live blocks
    Alloc(alloc::Arguments),
    /// Replay an allocation trace of ours or of RMM's
    Replay(replay::Arguments),
    /// Show the GPU's free memory around growth in place and idle release
    Footprint,
    /// Make many mixed calls, check their answers, and show that memory stays flat
    Soak(soak::Arguments),
}

fn run(command: Command) -> Result<()> {
    ferrolane::init_logging()?;
    match command {
        Command::Ceilings => ceilings::run(),
        Command::Predict(arguments) => workload::run::<predict::Predict>(&arguments),
        Command::Fit(arguments) => workload::run::<fit::Fit>(&arguments),
        Command::Callers(arguments) => callers::run(&arguments),
        Command::Alloc(arguments) => alloc::run(&arguments),
        Command::Replay(arguments) => replay::run(&arguments),
        Command::Footprint => footprint::run(),
        Command::Soak(arguments) => soak::run(&arguments),
    }
}

fn main() -> ExitCode {
    run(Command::parse()).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

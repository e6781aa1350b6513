mod bad_input;
mod exactness;
mod faults;
mod layouts;
mod placement;
mod runtime;
mod sizes;

mod bad_input;
mod exactness;
mod faults;
mod half_precision;
mod layouts;
mod placement;
mod runtime;
mod sizes;

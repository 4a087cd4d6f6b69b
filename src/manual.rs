//! Runs the whole programs of the README and the manual. `tests/manual` runs the other examples.

#[doc = include_str!("../README.md")]
struct Readme;

#[doc = include_str!("../docs/guide/tutorial.md")]
struct Tutorial;

//! Runs the programs of the README and the manual as tests.

#[doc = include_str!("../README.md")]
struct Readme;

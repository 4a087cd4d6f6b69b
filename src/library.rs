//! The parts that are built on actors and refs.

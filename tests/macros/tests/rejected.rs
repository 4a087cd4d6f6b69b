//! Programs that must not compile, each with its error at the user's own line.
//!
//! They are here because trybuild builds every dependency of its package again, and this one has
//! few. If a compiler words an error anew, run with `TRYBUILD=overwrite` and review the change.

#[test]
fn mistakes_are_reported_at_the_users_line() {
    trybuild::TestCases::new().compile_fail("tests/rejected/*.rs");
}

//! What the tests of the programs share.

#[path = "../../support/skip.rs"]
mod skip;

pub use skip::{has_nixl, nixl_status, skip, skip_on_this_machine};

/// Whether the test may download GPT-2. If not, it is skipped.
pub fn has_models() -> bool {
    let may = std::env::var("STAYPUT_TEST_MODELS").as_deref() == Ok("1");
    if !may {
        skip("it downloads 548 MB; set STAYPUT_TEST_MODELS=1 to run it");
    }
    may
}

#![no_main]

use stayput_parsers::LINK;

libfuzzer_sys::fuzz_target!(
    init: LINK.write_samples(env!("CARGO_MANIFEST_DIR")).expect("the corpus can be written"),
    |bytes: &[u8]| {
        (LINK.run)(bytes);
    }
);

#![no_main]

use stayput_parsers::CONFIG;

libfuzzer_sys::fuzz_target!(
    init: CONFIG.write_samples(env!("CARGO_MANIFEST_DIR")).expect("the corpus can be written"),
    |bytes: &[u8]| {
        (CONFIG.run)(bytes);
    }
);

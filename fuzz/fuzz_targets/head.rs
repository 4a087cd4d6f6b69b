#![no_main]

use stayput_parsers::HEAD;

libfuzzer_sys::fuzz_target!(
    init: HEAD.write_samples(env!("CARGO_MANIFEST_DIR")).expect("the corpus can be written"),
    |bytes: &[u8]| {
        (HEAD.run)(bytes);
    }
);

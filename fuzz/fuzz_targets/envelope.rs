#![no_main]

use stayput_parsers::ENVELOPE;

libfuzzer_sys::fuzz_target!(
    init: ENVELOPE.write_samples(env!("CARGO_MANIFEST_DIR")).expect("the corpus can be written"),
    |bytes: &[u8]| {
        (ENVELOPE.run)(bytes);
    }
);

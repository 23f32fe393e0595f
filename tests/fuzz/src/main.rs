//! libFuzzer's driver, for the target that `RAYLIFT_FUZZ_TARGET` names.

#![no_main]

use std::sync::LazyLock;

static CHECK: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    // libFuzzer's hook would also abort for the panics of the YAML scanner, which raylift catches.
    let fatal = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !panic
            .location()
            .is_some_and(|place| place.file().contains("libyaml-safer"))
        {
            fatal(panic);
        }
    }));
    let name = std::env::var("RAYLIFT_FUZZ_TARGET").unwrap_or_default();
    raylift_fuzz::TARGETS
        .iter()
        .find(|(known, _)| *known == name)
        .expect("there is no such target")
        .1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| CHECK(input));

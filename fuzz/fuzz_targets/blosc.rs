#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| nilas_fuzz::read_blosc(bytes));

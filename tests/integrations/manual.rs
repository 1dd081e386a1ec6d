//! Compiles the manual's examples that use the crates with heavy dependencies.

#[cfg(doctest)]
mod pages {
    #[doc = include_str!("../../docs/fine-tuning.md")]
    struct FineTuning;

    #[doc = include_str!("../../docs/services.md")]
    struct Services;
}

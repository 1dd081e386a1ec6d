//! Has the C library keep freed memory for the next step.
//!
//! A backward pass frees most of the heap. glibc then returns it to the system, and faulting it in again
//! took a fifth of a small model's step.
#![allow(unsafe_code)]

/// Unless the environment tunes the allocator itself.
pub(super) fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    {
        const MOST_KEPT: i32 = 1 << 30;
        /// Larger blocks are mapped one by one. glibc allows no more.
        const LARGEST_BLOCK: i32 = 32 << 20;
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(|| {
            let settings = ["MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"];
            if settings.iter().all(|name| std::env::var_os(name).is_none()) {
                // SAFETY: each call sets one number under the allocator's lock, and any value is sound.
                unsafe {
                    libc::mallopt(libc::M_TRIM_THRESHOLD, MOST_KEPT);
                    libc::mallopt(libc::M_MMAP_THRESHOLD, LARGEST_BLOCK);
                }
            }
        });
    }
}

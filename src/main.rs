#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The default of a second holds on to enough freed memory to pass `--memory` by half.
const KEEP_FREED_MILLIS: std::ffi::c_long = 25;

fn main() -> std::process::ExitCode {
    // SAFETY: options must not be set while other threads run, and none has started.
    unsafe { libmimalloc_sys::mi_option_set(libmimalloc_sys::mi_option_purge_delay, KEEP_FREED_MILLIS) };
    segmill::cli::main()
}

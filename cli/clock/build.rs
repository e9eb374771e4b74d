//! Compiles `preload/` to a shared library, which `src/` embeds.
//!
//! Stable Cargo cannot depend on a `cdylib`, so this calls rustc itself. That is also why the
//! library has no dependencies.

use std::{env, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=preload");
    println!("cargo::rerun-if-changed=src/shared_state.rs");
    println!("cargo::rustc-check-cfg=cfg(has_preload_library)");
    let target = env::var("TARGET").expect("Cargo sets TARGET");
    if !matches!(&*target, "x86_64-unknown-linux-gnu" | "aarch64-unknown-linux-gnu") {
        return;
    }
    let rustc = env::var_os("RUSTC").expect("Cargo sets RUSTC");
    // `cargo clippy` sets this wrapper, and so lints the library too.
    let wrapper = env::var_os("RUSTC_WORKSPACE_WRAPPER").filter(|wrapper| !wrapper.is_empty());
    let mut command = Command::new(wrapper.as_ref().unwrap_or(&rustc));
    command
        .args(wrapper.is_some().then_some(&rustc))
        .args(["preload/lib.rs", "--crate-name=hookproof_clock", "--crate-type=cdylib"])
        .args(["--edition=2024", "--target", &target])
        .args(["-Copt-level=2", "-Cpanic=abort", "-Clto", "-Cstrip=symbols"])
        // pthread_cancel unwinds through the library's frames.
        .arg("-Cforce-unwind-tables=yes")
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .arg("--out-dir")
        .arg(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    assert!(command.status().expect("cannot run rustc").success(), "cannot compile preload/");
    println!("cargo::rustc-cfg=has_preload_library");
}

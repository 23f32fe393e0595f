//! Compiles provider crates into WebAssembly components, for the build, the tests and `plugin build`.

#[cfg(feature = "build")]
mod build;
pub mod toolchain;

#[cfg(feature = "build")]
pub use build::{add_section, build, build_project};

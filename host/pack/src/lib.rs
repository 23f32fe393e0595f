//! Compiles provider crates into WebAssembly components, for the build and for tests.

#[cfg(feature = "build")]
mod build;
pub mod toolchain;

#[cfg(feature = "build")]
pub use build::build;

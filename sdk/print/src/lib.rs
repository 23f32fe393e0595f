//! On `wasm32-unknown-unknown`, Rust's own `println!` prints nothing. After
//! `#[macro_use] extern crate raylift_print;` these macros take its place, and `raylift -v` shows their lines.
//!
//! They are not in the SDK, where `use raylift_sdk::*` would make the names ambiguous.

use raylift_sdk::Level;
use raylift_sdk::wit::raylift::provider::system;

#[doc(hidden)]
pub fn print_line(line: std::fmt::Arguments<'_>) {
    if cfg!(target_arch = "wasm32") {
        system::log(Level::Info, &line.to_string());
    } else {
        std::println!("{line}");
    }
}

#[macro_export]
macro_rules! println {
    () => { $crate::println!("") };
    ($($arguments:tt)+) => { $crate::print_line(format_args!($($arguments)+)) };
}

#[macro_export]
macro_rules! eprintln {
    ($($arguments:tt)*) => { $crate::println!($($arguments)*) };
}

/// Each call is a line of its own.
#[macro_export]
macro_rules! print {
    ($($arguments:tt)*) => { $crate::println!($($arguments)*) };
}

#[macro_export]
macro_rules! eprint {
    ($($arguments:tt)*) => { $crate::println!($($arguments)*) };
}

#[macro_export]
macro_rules! dbg {
    () => { $crate::println!("[{}:{}]", file!(), line!()) };
    ($first:expr, $($rest:expr),+ $(,)?) => { ($crate::dbg!($first), $($crate::dbg!($rest)),+) };
    ($value:expr $(,)?) => {
        match $value {
            value => {
                $crate::println!(
                    "[{}:{}] {} = {:?}",
                    file!(),
                    line!(),
                    stringify!($value),
                    &value
                );
                value
            }
        }
    };
}

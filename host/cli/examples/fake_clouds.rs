//! For `cargo xtask bench serve`. Given a path, it builds the test plugins beside that. Otherwise it
//! starts so many clouds as a line asks for, and prints a cluster file for each.

#[allow(dead_code, unused_imports)]
#[path = "../../../tests/e2e/fake/mod.rs"]
mod fake;

#[allow(clippy::print_stdout, reason = "it is a command")]
fn main() {
    if let Some(beside) = std::env::args_os().nth(1).map(std::path::PathBuf::from) {
        let (packages, target) = (
            ["raylift-test-fake", "raylift-test-hostile"],
            beside.with_file_name("../plugins"),
        );
        let built = raylift_pack::build(&raylift_rig::checkout(), &packages, &target)
            .expect("the plugins build");
        for (file, bytes) in ["fake.wasm", "hostile.wasm"].iter().zip(built) {
            std::fs::write(beside.with_file_name(file), bytes).expect("the directory is cargo's");
        }
        return;
    }
    for count in std::io::stdin().lines().map_while(Result::ok) {
        let start = |_| {
            let cloud = fake::Cloud::start();
            cloud.world().is_kind = true;
            cloud.cluster(9)
        };
        let files: serde_json::Value = (0..count.parse().expect("a line is a number"))
            .map(start)
            .collect();
        println!("{files}");
    }
}

//! Leaving out of raylift's binary what an autoscaler does not use. Zeros take no room once it is compressed.

use memchr::memmem;
use object::{Object, ObjectSection};

/// Without these a panic aborts the process, which ends an autoscaler just as unwinding does.
const UNWIND_TABLES: [&str; 3] = [".eh_frame", ".eh_frame_hdr", ".gcc_except_table"];

/// A file that has none of these plugins is not this raylift, and stays as it is.
pub(super) fn trim(binary: &mut [u8], unused_plugins: &[&[u8]]) {
    let place_of = |plugin: &&[u8]| memmem::find(binary, plugin).map(|at| (at, plugin.len()));
    let mut places: Vec<_> = unused_plugins.iter().filter_map(place_of).collect();
    if let Some(file) = object::File::parse(&*binary)
        .ok()
        .filter(|_| !places.is_empty())
    {
        let tables = UNWIND_TABLES
            .iter()
            .filter_map(|name| file.section_by_name(name)?.file_range());
        places.extend(tables.map(|(at, length)| (at as usize, length as usize)));
    }
    for (at, length) in places {
        binary
            .iter_mut()
            .skip(at)
            .take(length)
            .for_each(|byte| *byte = 0);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_trimmed_program_runs_without_its_unwind_tables_and_another_is_left_alone() {
    let (original, plugin) = (
        std::fs::read("/bin/sh").unwrap(),
        &b"stands in for a plugin"[..],
    );
    let mut binary = original.clone();
    trim(&mut binary, &[plugin]);
    assert!(binary == original);

    binary.extend(plugin);
    trim(&mut binary, &[plugin]);
    let (file, zeros) = (object::File::parse(&*binary).unwrap(), |bytes: &[u8]| {
        bytes.iter().all(|byte| *byte == 0)
    });
    assert!(
        zeros(file.section_by_name(".eh_frame").unwrap().data().unwrap())
            && zeros(&binary[original.len()..])
    );
    let install = r#"cat >"$0" && chmod +x "$0" && exec "$0" -c 'exit 7'"#;
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("bytes"), binary).unwrap();
    let mut run = std::process::Command::new("bash");
    run.args(["-c", install]).arg(directory.path().join("sh"));
    let status = run
        .stdin(std::fs::File::open(directory.path().join("bytes")).unwrap())
        .status();
    assert_eq!(status.unwrap().code(), Some(7));
}

//! The `spark` provider, on a real standalone Spark with real Ray.

mod commands;
mod session;

use std::sync::{Mutex, PoisonError};

use raylift_rig::{Need, Spark, User, is_skipped_as_slow, test, until};

/// Runs the body beside a Spark, and then checks that nothing of Ray or of an application is left.
fn on_spark(more: &[Need], body: impl FnOnce(&Spark, &User)) {
    // Ray gives a raylet 30 s to start, which is too little where several Sparks share two cores.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = (!is_skipped_as_slow(more))
        .then(|| ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner));
    test(&[&Spark::NEEDS[..], more].concat(), || {
        let (spark, mut user) = (Spark::start(), crate::user());
        Spark::install(&mut user);
        body(&spark, &user);
        assert_eq!(
            (spark.leftovers(), user.node_processes()),
            (Vec::new(), Vec::new())
        );
        assert_eq!(user.run("list --json").stdout.trim(), "[]");
        assert_eq!(
            user.sh("find $RAYLIFT_RUNTIME_DIR /tmp/spark-* /tmp/blockmgr-* -mindepth 1 -type d")
                .stdout,
            ""
        );
        until("Spark has all its cores again", || {
            spark.master()["coresused"] == 0
        });
    });
}

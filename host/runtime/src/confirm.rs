//! Questions for the user.

use std::sync::Arc;

use raylift_core::api::{Error, ErrorKind, Question, Result};

/// Puts a yes-or-no question to the user. It may block.
pub type Confirm = Arc<dyn Fn(&Question) -> Result<bool> + Send + Sync>;

/// Anything but a yes is an error.
pub(crate) async fn ask(confirm: Option<&Confirm>, question: Question) -> Result<()> {
    let Some(confirm) = confirm.cloned() else {
        return Ok(());
    };
    match tokio::task::spawn_blocking(move || confirm(&question)).await {
        Ok(Ok(true)) => Ok(()),
        Ok(Err(error)) => Err(error),
        _ => Err(Error::new(ErrorKind::Cancelled, "cancelled")),
    }
}

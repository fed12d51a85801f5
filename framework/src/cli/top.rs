//! `rmqa top`.

use super::{Done, Session};

#[derive(clap::Args)]
pub(super) struct Top {}

impl Top {
    pub async fn run(&self, _: &Session) -> Done {
        Err("this command is not built yet".into())
    }
}

//! `rmqa pause` and `rmqa resume`.

use super::{Done, Session};

#[derive(clap::Args)]
pub(super) struct Pause {}

impl Pause {
    pub async fn run(&self, _: &Session) -> Done {
        Err("this command is not built yet".into())
    }
}

#[derive(clap::Args)]
pub(super) struct Resume {}

impl Resume {
    pub async fn run(&self, _: &Session) -> Done {
        Err("this command is not built yet".into())
    }
}

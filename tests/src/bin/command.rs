//! `rmqa` once more, since cargo builds only a package's own programs for its tests.

fn main() -> std::process::ExitCode {
    rocketmq_actors::cli::main()
}

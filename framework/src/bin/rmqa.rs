//! The `rmqa` command. It lives in the library, since it needs the client's private requests.

fn main() -> std::process::ExitCode {
    rocketmq_actors::cli::main()
}

//! The `stayput` command, where this package's tests can find it.

fn main() -> std::process::ExitCode {
    stayput_console::main()
}

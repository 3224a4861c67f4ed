fn main() -> std::process::ExitCode {
    nodeclaim_reaper::cli::main()
}

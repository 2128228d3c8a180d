fn main() -> std::process::ExitCode {
    coppice_cluster::tool::main()
}

fn main() -> std::process::ExitCode {
    coppice_cluster::node::main()
}

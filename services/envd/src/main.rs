use std::process::ExitCode;

fn main() -> ExitCode {
    if std::process::id() != 1 {
        eprintln!("envd: this program is a guest's init, and runs only as process 1");
    } else if let Err(error) = coppice_envd::run_as_init() {
        eprintln!("envd: {error}");
    }
    ExitCode::FAILURE
}

//! Lists the RPCs, so that no other path can become a label's value.

use std::{env, error::Error, fmt::Write, fs, path::PathBuf};

const ROOT: &str = "../../proto";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={ROOT}");
    let files = glob::glob(&format!("{ROOT}/**/*.proto"))?.collect::<Result<Vec<_>, _>>()?;
    let mut code = String::from("fn rpc_name(path: &str) -> Option<&'static str> { match path {\n");
    for file in protox::compile(files, [ROOT])?.file {
        for service in &file.service {
            for method in &service.method {
                let (package, service, method) = (file.package(), service.name(), method.name());
                writeln!(
                    code,
                    r#""/{package}.{service}/{method}" => Some("{service}.{method}"),"#
                )?;
            }
        }
    }
    code += "_ => None } }\n";
    Ok(fs::write(PathBuf::from(env::var("OUT_DIR")?).join("rpcs.rs"), code)?)
}

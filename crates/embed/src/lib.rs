//! Embeds the shared library that Cargo built for a dependency.
//!
//! Cargo's own feature for this, artifact dependencies, is not stable. But for a dependency with
//! `crate-type = ["cdylib", "rlib"]` Cargo builds both files side by side, finishes them before it
//! starts on the dependent, and names the `rlib` on the compiler's command line, where this macro
//! finds it. Unlike a nested `cargo build`, that compiles nothing twice and follows the outer
//! build's target, profile, lock file and patches.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs};

use proc_macro::TokenStream;

/// Expands `cdylib!(dependency)` to the library's bytes and their hash, a `(&[u8], u64)`.
///
/// The bytes are empty where no code is generated: in `cargo check`, Clippy, rustdoc and editors.
/// The dependency is not linked into the caller unless the caller also uses it.
#[proc_macro]
pub fn cdylib(dependency: TokenStream) -> TokenStream {
    let code = expand(&dependency.to_string())
        .unwrap_or_else(|problem| format!("compile_error!({problem:?})"));
    code.parse().expect("the expansion is valid Rust")
}

fn expand(dependency: &str) -> Result<String, String> {
    let arguments = compiler_arguments();
    let Some(library) = find_library(&arguments, dependency) else {
        let links = |argument: &String| argument.starts_with("--emit") && argument.contains("link");
        if arguments.iter().any(links) {
            return Err(format!("`{dependency}` must be a dependency that is cdylib and rlib"));
        }
        return Ok("(&[], 0)".into());
    };
    let unreadable = |error| format!("cannot read {}: {error}", library.display());
    let path = fs::canonicalize(&library).map_err(unreadable)?;
    let mut hasher = DefaultHasher::new();
    hasher.write(&fs::read(&path).map_err(unreadable)?);
    Ok(format!("(include_bytes!({path:?}), {})", hasher.finish()))
}

/// The command line of the compiler in which this macro runs, with `@file` arguments read.
fn compiler_arguments() -> Vec<String> {
    let mut arguments = Vec::new();
    for argument in env::args_os().map(|argument| argument.to_string_lossy().into_owned()) {
        match argument.strip_prefix('@').and_then(|file| fs::read_to_string(file).ok()) {
            Some(lines) => arguments.extend(lines.lines().map(String::from)),
            None => arguments.push(argument),
        }
    }
    arguments
}

fn find_library(arguments: &[String], dependency: &str) -> Option<PathBuf> {
    arguments
        .iter()
        .filter_map(|argument| argument.strip_prefix(dependency)?.strip_prefix('='))
        .find(|path| path.ends_with(".rlib"))
        .map(|rlib| Path::new(rlib).with_extension("so"))
}

#[cfg(test)]
mod tests {
    use super::find_library;

    #[test]
    fn the_library_lies_beside_the_rlib_and_a_check_has_none() {
        let arguments = ["a_b=/t/liba_b-1.rlib", "a=/t.d/liba-2.rlib", "c=/t/libc-3.rmeta"];
        let arguments = arguments.map(String::from);
        assert_eq!(find_library(&arguments, "a"), Some("/t.d/liba-2.so".into()));
        assert_eq!(find_library(&arguments, "c"), None);
    }
}

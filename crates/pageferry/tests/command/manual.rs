//! Man pages and shell completions.

use std::fs;
use std::process::Command;

use crate::support::*;

#[test]
fn a_subcommand_has_a_page_with_its_options() {
    let folder = tempfile::tempdir().unwrap();
    assert!(
        Command::new(PAGEFERRY).arg("man-pages").arg(folder.path()).status().unwrap().success()
    );
    let page = fs::read_to_string(folder.path().join("pageferry-setup-libvirt.1")).unwrap();
    assert_says(page, r"\-\-dry\-run");
}

#[test]
fn bash_completes_an_option() {
    let script = r#"source <("$0" completions bash)
        COMP_WORDS=(pageferry migrate --max-d) COMP_CWORD=2
        _pageferry pageferry --max-d migrate; echo "${COMPREPLY[@]}""#;
    let output = Command::new("bash").args(["-c", script, PAGEFERRY]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "--max-downtime\n");
}

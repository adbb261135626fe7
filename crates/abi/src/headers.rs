//! Has the C compiler compare our declarations with the system's headers.

use std::io::Write;
use std::process::{Command, Stdio};

/// The end at which later releases of rdma-core add fields.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Growth {
    None,
    Back,
    Front,
}

pub(crate) struct Layout<'a> {
    pub(crate) name: &'a str,
    pub(crate) size: usize,
    pub(crate) growth: Growth,
    /// Name, offset and size. A name that starts with `_` stands for fields that we never use.
    pub(crate) fields: &'a [(&'a str, usize, usize)],
}

impl Layout<'_> {
    pub(crate) fn facts(&self) -> Vec<String> {
        let Self { name, size, growth, .. } = *self;
        let relation = if growth == Growth::None { "==" } else { ">=" };
        let mut facts = vec![format!("sizeof({name}) {relation} {size}")];
        for (field, offset, width) in self.fields.iter().filter(|field| !field.0.starts_with('_')) {
            facts.push(format!("sizeof((({name} *)0)->{field}) == {width}"));
            facts.push(match growth {
                Growth::Front => {
                    format!("sizeof({name}) - offsetof({name}, {field}) == {}", size - offset)
                }
                _ => format!("offsetof({name}, {field}) == {offset}"),
            });
        }
        facts
    }
}

/// Returns the compiler's complaints if any of `facts` is false.
fn check(facts: &[String]) -> Result<(), String> {
    let mut source = String::from("#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n");
    source.extend(facts.iter().map(|fact| format!("_Static_assert({fact}, \"{fact}\");\n")));
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|error| format!("cannot run cc: {error}"))?;
    let mut input = compiler.stdin.take().unwrap();
    let feeder = std::thread::spawn(move || input.write_all(source.as_bytes()));
    let output = compiler.wait_with_output().unwrap();
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into_owned());
    }
    feeder.join().unwrap().map_err(|error| error.to_string())
}

#[test]
fn every_size_offset_and_constant_matches_the_system_headers() {
    if let Err(reason) = check(&[]) {
        let message = format!("needs libibverbs-dev and librdmacm-dev: {reason}");
        assert!(std::env::var_os("CI").is_none(), "{message}");
        return eprintln!("skipped: {message}");
    }
    assert!(check(&["sizeof(struct ibv_sge) == 1".into()]).is_err());

    let facts = [
        crate::cm::layout_facts(),
        crate::constants::constant_facts(),
        crate::device::layout_facts(),
        crate::objects::layout_facts(),
    ];
    check(&facts.concat()).unwrap_or_else(|complaints| panic!("{complaints}"));
}

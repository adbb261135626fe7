//! A configuration file: a format version, and options of `pageferry run` or `pageferry relay`.
//!
//! ```text
//! format = 1
//! key = /etc/pageferry/libvirt.key
//! ```

use anyhow::bail;

const FORMAT: &str = "1";

/// The file before its security has been chosen.
pub const TEMPLATE: &str = "\
# How libvirt's guests get RDMA. Read whenever a QEMU starts.
# Each setting is an option of `pageferry run`, without its dashes.
format = 1
#device = auto
#registration = auto
#stall-timeout = 10s
";

/// The name and value on a line that is neither empty nor a comment.
fn setting(line: &str) -> Option<(String, Option<&str>)> {
    let line = line.trim_start_matches('\u{feff}').trim();
    if line.is_empty() || line.starts_with('#') {
        return None;
    }
    let (name, value) =
        line.split_once('=').map_or((line, None), |(name, value)| (name, Some(value)));
    Some((name.trim().to_ascii_lowercase().replace('_', "-"), value.map(bare)))
}

/// A value without its quotes, or else without a comment.
fn bare(value: &str) -> &str {
    let value = value.trim();
    let in_quotes = |quote| Some(value.strip_prefix(quote)?.rsplit_once(quote)?.0);
    let before_comment = value.split(" #").next().unwrap_or_default().trim_end();
    in_quotes('"').or_else(|| in_quotes('\'')).unwrap_or(before_comment)
}

/// The options that `text` stands for, or what is wrong with it.
pub fn parse(text: &str) -> anyhow::Result<Vec<String>> {
    let mut settings =
        text.lines().zip(1..).filter_map(|(line, number)| Some((setting(line)?, number)));
    match settings.next() {
        Some(((name, Some(FORMAT)), _)) if name == "format" => {}
        Some(((name, Some(other)), _)) if name == "format" => {
            bail!("it has format {other:?}, and this pageferry reads format {FORMAT}");
        }
        _ => bail!("its first setting must be `format = {FORMAT}`"),
    }
    let mut options = Vec::new();
    for ((name, value), number) in settings {
        let is_name = name.starts_with(|first: char| first.is_ascii_alphabetic());
        match value.filter(|_| is_name) {
            None => bail!("line {number} is not `name = value`"),
            Some(value) if name == "insecure" => match &*value.to_ascii_lowercase() {
                "yes" | "true" | "on" | "1" => options.push("--insecure".into()),
                "no" | "false" | "off" | "0" => {}
                _ => bail!("line {number}: insecure is yes or no"),
            },
            Some(value) => options.push(format!("--{name}={value}")),
        }
    }
    Ok(options)
}

/// `text` with the key file `key`, or with none in clear text. Every other line is kept.
pub fn with_security(text: &str, key: Option<&str>) -> String {
    let line = key.map_or("insecure = yes".into(), |key| format!("key = \"{key}\""));
    with_line(text, &["key", "insecure"], line)
}

/// `text` with `line` in place of the settings called `names`, or else at its end.
pub fn with_line(text: &str, names: &[&str], line: String) -> String {
    let is_replaced = |line| setting(line).is_some_and(|(name, _)| names.contains(&&*name));
    let mut new = Some(line);
    let lines = text
        .lines()
        .filter_map(|line| if is_replaced(line) { new.take() } else { Some(line.into()) });
    let lines: Vec<String> = lines.collect();
    lines.into_iter().chain(new).map(|line| line + "\n").collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_read_as_people_save_it() {
        let text = "\u{feff}Format=1\r\n\r\n stall_timeout = 30 s # slow link\r\nkey = '/a #b'\r\ninsecure = No";
        assert_eq!(parse(text).unwrap(), ["--stall-timeout=30 s", "--key=/a #b"]);
    }

    #[test]
    fn faults_are_named() {
        for (text, words) in [
            ("", "format = 1"),
            ("format = 2\nnew syntax", "format \"2\""),
            ("format = 1\n\nlanes", "line 3"),
            ("format = 1\n= x", "line 2"),
            ("format = 1\ninsecure = maybe", "yes or no"),
        ] {
            assert!(parse(text).unwrap_err().to_string().contains(words), "{text:?}");
        }
    }

    #[test]
    fn changing_security_keeps_the_rest() {
        let clear = with_security("format = 1\nkey = /k\n# mine\nlanes = 2\n", None);
        assert_eq!(clear, "format = 1\ninsecure = yes\n# mine\nlanes = 2\n");
        assert_eq!(
            parse(&with_security(&clear, Some("/\"k"))).unwrap(),
            ["--key=/\"k", "--lanes=2"]
        );
    }
}

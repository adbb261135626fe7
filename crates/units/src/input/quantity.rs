//! Sizes, rates and durations.

use std::time::Duration;

use parse_size::Config;

use super::error::UsageError;

/// Longer spans are typing mistakes, and would overflow a deadline.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

/// Parses a size in bytes. As in QEMU, `2G`, `2 gb` and `2GiB` all mean 2 × 1024³.
pub fn size(text: &str) -> Result<u64, UsageError> {
    scaled(Config::new().with_binary(), text)
        .ok_or_else(|| UsageError(format!("{text:?} is not a size; write it like 512M or 1.5GiB")))
}

/// Parses a rate above zero into bytes a second: `10gbit`, `10 Gb/s`, `10Gbps`, `200MB/s`, `200MiB/s`.
pub fn rate(text: &str) -> Result<u64, UsageError> {
    let refuse = |why| UsageError(format!("{text:?} {why}; write it like 10Gbit or 200MiB/s"));
    let trimmed = text.trim();
    let per_second =
        ["/s", "/sec", "ps"].iter().find_map(|end| strip_suffix_of_any_case(trimmed, end));
    let amount = per_second.unwrap_or(trimmed).trim_end();
    let named =
        |units: [&str; 2]| units.iter().find_map(|unit| strip_suffix_of_any_case(amount, unit));

    let (number, units_per_byte) = if let Some(number) = named(["bit", "bits"]) {
        (number, 8)
    } else if let Some(number) = named(["byte", "bytes"]).or(amount.strip_suffix('B')) {
        (number, 1)
    } else if let Some(number) = strip_suffix_of_any_case(amount, "ib") {
        (&amount[..=number.len()], 1)
    } else if let Some(number) = amount.strip_suffix('b').filter(|_| per_second.is_some()) {
        (number, 8)
    } else if scaled(Config::new(), amount).is_some() {
        return Err(refuse("could mean bits or bytes"));
    } else {
        return Err(refuse("is not a rate"));
    };
    match scaled(Config::new(), number) {
        Some(units) if !number.contains(['b', 'B']) => Some(units / units_per_byte)
            .filter(|&bytes| bytes > 0)
            .ok_or_else(|| refuse("is too slow")),
        _ => Err(refuse("is not a rate")),
    }
}

/// Parses a duration above zero, with its unit: `500ms`, `1.5 s`, `10m`, `1h 30min`.
pub fn duration(text: &str) -> Result<Duration, UsageError> {
    let refuse = |why| UsageError(format!("{text:?} {why}; write it like 500ms, 10s or 5m"));
    match humantime::parse_duration(&text.trim().to_lowercase()) {
        Ok(Duration::ZERO) => Err(refuse("is no time at all")),
        Ok(span) if span > LONGEST => Err(refuse("is more than a year")),
        Ok(span) => Ok(span),
        Err(_) if text.trim().parse::<f64>().is_ok() => Err(refuse("has no unit")),
        Err(_) => Err(refuse("is not a duration")),
    }
}

/// A number with an optional prefix such as `G`.
fn scaled(prefixes: Config, text: &str) -> Option<u64> {
    // parse-size overflows while rounding a longer number.
    let digits = text.bytes().filter(u8::is_ascii_digit).count();
    (digits <= 19).then(|| prefixes.parse_size(text.trim()).ok()).flatten()
}

fn strip_suffix_of_any_case<'a>(text: &'a str, suffix: &str) -> Option<&'a str> {
    let (rest, end) = text.split_at_checked(text.len().checked_sub(suffix.len())?)?;
    end.eq_ignore_ascii_case(suffix).then_some(rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_however_they_are_spelt() {
        for text in ["2G", "2GiB", "2 gb", " 2048m\r\n", "2147483648"] {
            assert_eq!(size(text), Ok(2 << 30), "{text}");
        }
        assert_eq!(size("1.5 GiB"), Ok(3 << 29));
        for text in ["", "G", "-1G", "1,5G", "99999999999T"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn rates_tell_bits_from_bytes() {
        for text in
            ["10gbit", "10Gbit", "10 Gbit/s", "10Gbps", "10Gb/s", "1.25GB/s", "1250 MB", "1250MBps"]
        {
            assert_eq!(rate(text), Ok(1_250_000_000), "{text}");
        }
        for text in ["200MiB/s", "200mib"] {
            assert_eq!(rate(text), Ok(200 << 20), "{text}");
        }
        for text in ["10G", "10gb", "1000", "10M/s"] {
            assert!(rate(text).unwrap_err().0.contains("bits or bytes"), "{text}");
        }
        for text in ["", "fast", "0gbit", "1bit", "1,5gbit"] {
            assert!(rate(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_need_a_unit() {
        assert_eq!(duration("500ms"), Ok(Duration::from_millis(500)));
        assert_eq!(duration("1.5 s"), Ok(Duration::from_millis(1500)));
        assert_eq!(duration("10M"), Ok(Duration::from_secs(600)));
        assert!(duration("30").unwrap_err().0.contains("has no unit"));
        for text in ["", "0s", "-1s", "soon", "500years"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}

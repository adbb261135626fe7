//! `pageferry bench bandwidth` and `bench latency`, which fail unless the right bytes arrive.

use std::process::{Command, Output};

use serde_json::Value;

use crate::support::*;

fn bench(line: &str) -> Output {
    Command::new(PAGEFERRY)
        .arg("bench")
        .args(line.split(' '))
        .arg("--device=soft")
        .output()
        .unwrap()
}

#[test]
fn every_operation_is_measured_beside_tcp() {
    for (name, figure, ways) in
        [("bandwidth", "bytes_per_second", 7), ("latency", "median_seconds", 7)]
    {
        let output =
            bench(&format!("{name} --sizes=1,300K --lanes=3 --time=5ms --rounds=1 --json"));
        assert!(output.status.success(), "{output:?}");
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let rows = report["rows"].as_array().unwrap();
        assert_eq!(rows.len(), 2 * ways, "{report}");
        for row in rows {
            assert!(row[figure].as_f64() > Some(0.0), "{row}");
            assert!(row["ratio_to_best_tcp"].as_f64() > Some(0.0), "{row}");
        }
        assert!(rows.iter().any(|row| row["way"] == "tcp" && row["ratio_to_best_tcp"] == 1.0));
    }
}

#[test]
fn what_cannot_be_measured_is_refused() {
    for (line, words) in [
        ("bandwidth --sizes=0", "from 1 B to 256 MiB"),
        ("latency --sizes=1G", "from 1 B to 256 MiB"),
        ("latency --operations=write --wait=sleep", "--wait poll"),
    ] {
        let output = bench(line);
        assert_eq!(output.status.code(), Some(2), "{output:?}");
        assert_says(String::from_utf8_lossy(&output.stderr), words);
    }
}

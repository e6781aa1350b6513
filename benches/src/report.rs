//! Results as a table, CSV or JSON lines, printed as they come.

use serde_json::{Map, Value};

use crate::Result;

/// How results are printed.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Aligned columns
    Table,
    /// With a header
    Csv,
    /// An object on each line
    Json,
}

/// Prints rows that all have the same columns.
pub struct Report {
    format: Format,
    has_header: bool,
}

impl Report {
    /// Prints nothing yet.
    pub fn new(format: Format) -> Self {
        Self { format, has_header: false }
    }

    /// Prints one row of named cells.
    pub fn row(&mut self, cells: &[(&str, Value)]) -> Result<()> {
        if self.format == Format::Json {
            let object: Map<_, _> =
                cells.iter().map(|(name, value)| (name.to_string(), value.clone())).collect();
            println!("{}", Value::Object(object));
            return Ok(());
        }
        let text = |value: &Value| match value {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        let names = cells.iter().map(|(name, _)| name.to_string()).collect();
        let values = cells.iter().map(|(_, value)| text(value)).collect();
        let lines: [Vec<String>; 2] = [names, values];
        for line in &lines[usize::from(std::mem::replace(&mut self.has_header, true))..] {
            if self.format == Format::Csv {
                csv::Writer::from_writer(std::io::stdout()).write_record(line)?;
            } else {
                let padded = line
                    .iter()
                    .zip(cells)
                    .map(|(text, (name, _))| format!("{text:>0$}", name.len().max(8)));
                println!("{}", padded.collect::<Vec<_>>().join(" "));
            }
        }
        Ok(())
    }
}

/// `value` to this many decimal places.
pub fn rounded(value: f64, places: i32) -> Value {
    ((value * 10_f64.powi(places)).round() / 10_f64.powi(places)).into()
}

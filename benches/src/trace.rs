//! Reading an allocation trace: ours, RMM's, or either after a trip through a spreadsheet.

use std::collections::HashMap;

const COLUMNS: [&str; 4] = ["Action", "Pointer", "Size", "Stream"];

/// One step. Blocks and streams are numbered from 0 in order of appearance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The next block is allocated.
    Allocate {
        /// Its size.
        bytes: usize,
        /// Its stream.
        stream: usize,
    },
    /// A block is freed.
    Free {
        /// Which.
        block: usize,
        /// On which stream.
        stream: usize,
    },
}

/// A trace in which every free matches an earlier allocation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    /// The steps, in the file's order.
    pub steps: Vec<Step>,
    /// How many streams it uses.
    pub streams: usize,
    /// The most bytes that are live at once.
    pub peak: u128,
}

#[derive(Default)]
struct Reader {
    trace: Trace,
    streams: HashMap<u64, usize>,
    /// The number and size of each live block, by address.
    live: HashMap<u64, (usize, usize)>,
    live_bytes: u128,
    blocks: usize,
}

/// Parses a whole file. An error names the line.
pub fn parse(file: &[u8]) -> Result<Trace, String> {
    let text = decode(file).replace("\r\n", "\n").replace('\r', "\n");
    let is_header =
        |line: &str| COLUMNS.iter().all(|name| line.to_lowercase().contains(&name.to_lowercase()));
    let skipped = text
        .split('\n')
        .position(is_header)
        .ok_or("no line has the header Thread,Time,Action,Pointer,Size,Stream")?;
    let body = text.splitn(skipped + 1, '\n').last().unwrap_or_default();
    let delimiter = body.bytes().find(|byte| b",;\t|".contains(byte)).unwrap_or(b',');
    let mut csv =
        csv::ReaderBuilder::new().delimiter(delimiter).flexible(true).from_reader(body.as_bytes());

    let tidy = |field: &str| field.trim().trim_matches('"').to_lowercase();
    let header: Vec<_> =
        csv.headers().map_err(|error| error.to_string())?.iter().map(tidy).collect();
    let position = |name: &str| header.iter().position(|field| *field == tidy(name));
    let missing = |name| format!("line {}: the header has no column {name}", skipped + 1);
    let positions = COLUMNS
        .iter()
        .map(|name| position(name).ok_or_else(|| missing(name)))
        .collect::<Result<Vec<_>, _>>()?;

    let mut reader = Reader::default();
    for record in csv.records() {
        let record = record.map_err(|error| error.to_string())?;
        if record.iter().all(|field| field.trim().is_empty()) || record[0].starts_with('#') {
            continue;
        }
        let fields =
            std::array::from_fn(|i| record.get(positions[i]).map(tidy).unwrap_or_default());
        let stray = record.iter().skip(header.len()).any(|field| !field.trim().is_empty());
        let read = if stray {
            Err("there are more fields than the header has".into())
        } else {
            reader.read(&fields)
        };
        read.map_err(|problem| {
            // The CSV reader's position is that of the blank lines before a record, if there are any.
            let (line, byte) =
                record.position().map_or((0, 0), |at| (at.line() as usize, at.byte() as usize));
            let blank = body.as_bytes()[byte..].iter().take_while(|&&byte| byte == b'\n').count();
            format!("line {}: {problem}", skipped + line + blank)
        })?;
    }
    reader.trace.streams = reader.streams.len();
    Ok(reader.trace)
}

fn decode(file: &[u8]) -> String {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match file {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

/// An address or a handle, as C's `%p` and C++'s streams print them.
fn address(column: &str, text: &str) -> Result<u64, String> {
    let digits = if text == "(nil)" { "0" } else { text.strip_prefix("0x").unwrap_or(text) };
    // Twenty digits are too many for hexadecimal, but not for decimal.
    u64::from_str_radix(digits, 16)
        .or_else(|_| text.parse())
        .map_err(|_| format!("{column} is {text:?}, not a hexadecimal number"))
}

impl Reader {
    fn read(&mut self, [action, pointer, size, stream]: &[String; 4]) -> Result<(), String> {
        let allocates = match action.as_str() {
            "allocate" => true,
            "free" => false,
            "allocate failure" | "action" => return Ok(()),
            _ => {
                return Err(format!(
                    "Action is {action:?}, not allocate, free or allocate failure"
                ));
            }
        };
        let (ptr, known) = (address("Pointer", pointer)?, self.streams.len());
        let bytes: usize = size
            .strip_suffix(".0")
            .unwrap_or(size)
            .parse()
            .map_err(|_| format!("Size is {size:?}, not a whole number of bytes"))?;
        let stream = *self.streams.entry(address("Stream", stream)?).or_insert(known);
        if bytes == 0 {
            return Ok(());
        }
        let step = if allocates {
            if self.live.insert(ptr, (self.blocks, bytes)).is_some() {
                return Err(format!("{ptr:#x} is allocated again before it is freed"));
            }
            self.blocks += 1;
            self.live_bytes += bytes as u128;
            self.trace.peak = self.trace.peak.max(self.live_bytes);
            Step::Allocate { bytes, stream }
        } else {
            let (block, bytes) = self
                .live
                .remove(&ptr)
                .ok_or_else(|| format!("{ptr:#x} is freed, but is not allocated"))?;
            self.live_bytes -= bytes as u128;
            Step::Free { block, stream }
        };
        self.trace.steps.push(step);
        Ok(())
    }
}

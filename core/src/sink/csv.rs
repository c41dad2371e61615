//! CSV: operation, table, schema, optional commit ts, optional is-update, then the columns.

use std::fmt::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::format::Record;
use super::{BinaryEncoding, CsvOptions, SinkOptions};
use crate::Ts;
use crate::change::{Double, Row, RowChange, TableSchema, TableTxn, Value};

/// The shortest digits that read back, with an exponent only for very large or small numbers.
fn float(x: f64) -> String {
    let scientific = format!("{x:e}");
    match scientific.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) if !(-4..=5).contains(&exponent) => {
            format!("{digits}e{exponent:+03}")
        }
        _ => x.to_string(),
    }
}

impl CsvOptions {
    fn put_string(&self, text: &str, out: &mut String) {
        let Some(quote) = self.quote else { return self.put_escaped(text, out) };
        out.push(quote);
        for part in text.split_inclusive(quote) {
            out.push_str(part);
            out.extend(part.ends_with(quote).then_some(quote));
        }
        out.push(quote);
    }

    fn put_escaped(&self, text: &str, out: &mut String) {
        let mut delimiter_end = 0;
        for (at, c) in text.char_indices() {
            if at >= delimiter_end && text[at..].starts_with(&self.delimiter) {
                delimiter_end = at + self.delimiter.len();
            }
            match c {
                '\r' => out.push_str("\\r"),
                '\n' => out.push_str("\\n"),
                _ if c == '\\' || at < delimiter_end => out.extend(['\\', c]),
                _ => out.push(c),
            }
        }
    }

    fn put_value(&self, value: &Value, out: &mut String) {
        match value {
            Value::Null => out.push_str(&self.null),
            Value::Int(n) => _ = write!(out, "{n}"),
            Value::Unsigned(n) => _ = write!(out, "{n}"),
            Value::Double(Double(x)) => out.push_str(&float(*x)),
            Value::Text(text) => self.put_string(text, out),
            Value::Binary(bytes) => match self.binary_encoding {
                BinaryEncoding::Base64 => self.put_string(&BASE64.encode(bytes), out),
                BinaryEncoding::Hex => self.put_string(
                    &bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>(),
                    out,
                ),
            },
        }
    }

    fn binary(&self, text: &str) -> Option<Vec<u8>> {
        let byte = |pair: &[u8]| {
            u8::from_str_radix(str::from_utf8(pair).ok().filter(|_| pair.len() == 2)?, 16).ok()
        };
        match self.binary_encoding {
            BinaryEncoding::Base64 => BASE64.decode(text).ok(),
            BinaryEncoding::Hex => text.as_bytes().chunks(2).map(byte).collect(),
        }
    }
}

pub(super) fn encode(txn: &TableTxn, options: &SinkOptions, out: &mut String) {
    let csv = &options.csv;
    let mut record = |operation: &str, is_update: bool, row: &Row| {
        csv.put_string(operation, out);
        for name in [&txn.schema.name.table, &txn.schema.name.schema] {
            out.push_str(&csv.delimiter);
            csv.put_string(name, out);
        }
        if csv.include_commit_ts {
            _ = write!(out, "{}{}", csv.delimiter, txn.commit_ts);
        }
        if csv.output_old_value {
            _ = write!(out, "{}{is_update}", csv.delimiter);
        }
        for value in row {
            out.push_str(&csv.delimiter);
            csv.put_value(value, out);
        }
        out.push_str(&options.terminator);
    };
    for change in &txn.rows {
        match change {
            RowChange::Insert(new) => record("I", false, new),
            RowChange::Delete(old) => record("D", false, old),
            // Without a key, the new values alone would not say which row they replace.
            RowChange::Update(old, new) if csv.output_old_value || !txn.schema.has_key() => {
                record("D", true, old);
                record("I", true, new);
            }
            RowChange::Update(_, new) => record("U", true, new),
        }
    }
}

/// The next field's text, or `None` for NULL, and what follows it. No CSV crate reads a delimiter
/// of several bytes, or tells a quoted `\N` from a bare one.
fn field<'a>(
    input: &'a str,
    options: &SinkOptions,
) -> Result<(Option<String>, &'a str), &'static str> {
    let csv = &options.csv;
    let mut text = String::new();
    if let Some((quote, mut rest)) =
        csv.quote.and_then(|quote| Some((quote, input.strip_prefix(quote)?)))
    {
        loop {
            let (part, after) = rest.split_once(quote).ok_or("a quote is not closed")?;
            text.push_str(part);
            match after.strip_prefix(quote) {
                Some(after) => rest = after,
                None => return Ok((Some(text), after)),
            }
            text.push(quote);
        }
    }
    let ends = |rest: &str| {
        rest.is_empty() || rest.starts_with(&csv.delimiter) || rest.starts_with(&options.terminator)
    };
    if let Some(rest) = input.strip_prefix(&csv.null).filter(|rest| ends(rest)) {
        return Ok((None, rest));
    }
    let mut chars = input.chars();
    while !ends(chars.as_str()) {
        text.extend(match chars.next() {
            Some('\\') => chars.next().map(|c| match c {
                'r' => '\r',
                'n' => '\n',
                c => c,
            }),
            c => c,
        });
    }
    Ok((Some(text), chars.as_str()))
}

/// The file must have been written with commit timestamps.
pub(super) fn decode(
    mut input: &str,
    schema: &TableSchema,
    options: &SinkOptions,
) -> Result<Vec<Record>, String> {
    let mut records = Vec::new();
    while !input.is_empty() {
        let bad = |reason: &str| format!("record {}: {reason}", records.len() + 1);
        let mut fields = Vec::new();
        input = loop {
            let (text, rest) = field(input, options).map_err(bad)?;
            fields.push(text);
            match rest.strip_prefix(&options.csv.delimiter) {
                Some(rest) => input = rest,
                None => {
                    break rest
                        .strip_prefix(&options.terminator)
                        .ok_or_else(|| bad("it does not end in the terminator"))?;
                }
            }
        };
        let head = 4 + usize::from(options.csv.output_old_value);
        if fields.len() != head + schema.columns.len() {
            return Err(bad(&format!(
                "it has {} fields, not {}",
                fields.len(),
                head + schema.columns.len()
            )));
        }
        let commit_ts = fields[3]
            .as_deref()
            .and_then(|ts| ts.parse().ok())
            .ok_or_else(|| bad("it has no commit ts"))?;
        let values = schema.columns.iter().zip(&fields[head..]).map(|(column, text)| match text {
            Some(text) => column.kind.parse(text, |text| options.csv.binary(text)),
            None => Some(Value::Null),
        });
        let row = values
            .collect::<Option<Row>>()
            .ok_or_else(|| bad("a value is not of its column's type"))?;
        let change = match fields[0].as_deref() {
            Some("I" | "U") => RowChange::Insert(row),
            Some("D") => RowChange::Delete(row),
            _ => return Err(bad("its operation is not I, U or D")),
        };
        records.push((Ts(commit_ts), change));
    }
    Ok(records)
}

#[cfg(test)]
mod tests {
    #[test]
    fn floats_take_an_exponent_only_when_large_or_small() {
        let texts = [2.5e7, 999_999.5, 1e6, 0.0001, 0.000_012, -0.0, 1e300].map(super::float);
        assert_eq!(texts, ["2.5e+07", "999999.5", "1e+06", "0.0001", "1.2e-05", "-0", "1e+300"]);
    }
}

//! Data files in either protocol.

use bytes::Bytes;

use super::{Protocol, SinkOptions, canal, csv};
use crate::Ts;
use crate::change::{RowChange, TableSchema, TableTxn, Value};

/// A change as a data file has it, with its commit ts.
pub(super) type Record = (Ts, RowChange);

pub(super) fn encode(txn: &TableTxn, options: &SinkOptions, now_millis: u64) -> Bytes {
    let mut out = String::new();
    match options.protocol {
        Protocol::Csv => csv::encode(txn, options, &mut out),
        Protocol::CanalJson => canal::encode(txn, options, now_millis, &mut out),
    }
    out.into_boxed_str().into_boxed_bytes().into()
}

pub(super) fn decode(
    file: &[u8],
    schema: &TableSchema,
    options: &SinkOptions,
) -> Result<Vec<Record>, String> {
    let text = str::from_utf8(file).map_err(|error| error.to_string())?;
    match options.protocol {
        Protocol::Csv => csv::decode(text, schema, options),
        Protocol::CanalJson => canal::decode(text, schema),
    }
}

/// An upper bound of a change's encoded size. The worst escape takes six bytes for one, and the
/// longest double, without an exponent, about 330.
pub(super) fn encoded_size_max(
    schema: &TableSchema,
    change: &RowChange,
    options: &SinkOptions,
) -> usize {
    let value = |value: &Value| {
        6 * value.heap_size()
            + options.csv.null.len()
            + if let Value::Double(_) = value { 340 } else { 32 }
    };
    let names = schema.columns.iter().map(|column| 30 * column.name.len() + 48).sum::<usize>();
    let frame = 220 + 12 * (schema.name.schema.len() + schema.name.table.len());
    frame + names + change.rows().flatten().map(value).sum::<usize>()
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use proptest::prelude::*;

    use super::*;
    use crate::TableId;
    use crate::change::{Column, ColumnType, Double, Row, TableName};
    use crate::sink::BinaryEncoding;

    fn txn(columns: Vec<Column>, change: RowChange) -> TableTxn {
        let schema = TableSchema::new(TableName::new("depot", "bins"), Ts(1), columns).into();
        TableTxn {
            table: TableId(1),
            schema,
            start_ts: Ts(1),
            commit_ts: Ts(262_144_007),
            rows: vec![change],
        }
    }

    fn options(protocol: Protocol) -> SinkOptions {
        let mut options = SinkOptions::new(protocol);
        (options.csv.include_commit_ts, options.canal.tidb_extension) = (true, true);
        options
    }

    fn columns() -> Vec<Column> {
        let others = [
            ("tag", ColumnType::Varchar(40)),
            ("weight", ColumnType::Double),
            ("raw", ColumnType::Varbinary(9)),
        ];
        [Column::key("id", ColumnType::Int)]
            .into_iter()
            .chain(others.map(|(name, kind)| Column::new(name, kind)))
            .collect()
    }

    #[test]
    fn a_csv_record_byte_for_byte() {
        let row = vec![
            Value::Int(31),
            Value::Text("6\" bolt".into()),
            Value::Null,
            Value::Binary(vec![0xca, 0xfe].into()),
        ];
        let text = encode(
            &txn(columns(), RowChange::Update(row.clone(), row)),
            &options(Protocol::Csv),
            0,
        );
        assert_eq!(
            text,
            concat!(r#""U","bins","depot",262144007,31,"6"" bolt",\N,"yv4=""#, "\r\n")
        );
    }

    #[test]
    fn a_canal_record_byte_for_byte() {
        let update = RowChange::Update(
            vec![Value::Int(31), Value::Null],
            vec![Value::Int(31), Value::Text("nut".into())],
        );
        let (txn, mut options) = (txn(columns()[..2].into(), update), options(Protocol::CanalJson));
        let expected = concat!(
            r#"{"id":0,"database":"depot","table":"bins","pkNames":["id"],"isDdl":false,"type":"UPDATE","es":1000,"ts":1250,"#,
            r#""sql":"","sqlType":{"id":4,"tag":12},"mysqlType":{"id":"int","tag":"varchar"},"old":[{"id":"31","tag":null}],"#,
            r#""data":[{"id":"31","tag":"nut"}],"_tidb":{"commitTs":262144007}}"#,
            "\r\n",
        );
        assert_eq!(encode(&txn, &options, 1250), expected);
        options.canal.only_updated_columns = true;
        assert_eq!(
            encode(&txn, &options, 1250),
            expected.replace(r#""old":[{"id":"31","#, r#""old":[{"#)
        );
    }

    #[test]
    fn escapes_and_promoted_types() {
        let columns =
            vec![Column::new("n", ColumnType::IntUnsigned), Column::new("t", ColumnType::Json)];
        let txn = txn(
            columns,
            RowChange::Insert(vec![
                Value::Unsigned(1 << 31),
                Value::Text("<\u{8}\u{2028}\\\n'||".into()),
            ]),
        );
        let canal =
            String::from_utf8(encode(&txn, &options(Protocol::CanalJson), 0).into()).unwrap();
        assert!(
            canal.contains(r#""sqlType":{"n":-5,"t":12},"mysqlType":{"n":"int unsigned","#),
            "{canal}"
        );
        assert!(
            canal.contains(r#""pkNames":[],"#) && canal.contains(r#""\u003c\u0008\u2028\\\n'||""#),
            "{canal}"
        );
        let mut bare = SinkOptions::new(Protocol::Csv);
        (bare.csv.quote, bare.csv.delimiter) = (None, "||".into());
        assert_eq!(
            encode(&txn, &bare, 0),
            "I||bins||depot||2147483648||<\u{8}\u{2028}\\\\\\n'\\|\\|\r\n"
        );
    }

    fn row() -> impl Strategy<Value = (String, Vec<u8>, Row)> {
        let text = prop_oneof![r#"[",;\\N\r\nn<\x00-\x1f]{0,6}"#, any::<String>()];
        let double = any::<f64>().prop_filter("finite", |x| x.is_finite());
        (any::<i32>(), text, prop::option::of(double), any::<Vec<u8>>()).prop_map(
            |(id, text, weight, raw)| {
                let weight = weight.map_or(Value::Null, |x| Value::Double(Double(x)));
                let row = vec![
                    Value::Int(id.into()),
                    Value::Text(text.as_str().into()),
                    weight,
                    Value::Binary(raw.clone().into()),
                ];
                (text, raw, row)
            },
        )
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn other_readers_read_any_text_and_bytes_back((text, raw, row) in row()) {
            let txn = txn(columns(), RowChange::Insert(row));
            let file = encode(&txn, &SinkOptions::new(Protocol::Csv), 0);
            let mut reader = ::csv::ReaderBuilder::new().has_headers(false).from_reader(&file[..]);
            let records: Vec<_> = reader.records().map(Result::unwrap).collect();
            prop_assert_eq!((records.len(), &records[0][4]), (1, text.as_str()));
            prop_assert_eq!(&base64::engine::general_purpose::STANDARD.decode(&records[0][6]).unwrap(), &raw);

            let json: serde_json::Value = serde_json::from_slice(&encode(&txn, &SinkOptions::new(Protocol::CanalJson), 0)).unwrap();
            prop_assert_eq!(&json["data"][0]["tag"], &text);
            let points: Vec<u32> = json["data"][0]["raw"].as_str().unwrap().chars().map(u32::from).collect();
            prop_assert_eq!(points, raw.into_iter().map(u32::from).collect::<Vec<_>>());
        }

        #[test]
        fn every_dialect_reads_back_and_keeps_its_bound(
            (_, _, old) in row(), (_, _, new) in row(), [canal, quoted, hex, lean]: [bool; 4], cut: prop::sample::Index,
            delimiter in prop::sample::select(&[",", ";", "\t", "é"][..]),
        ) {
            let mut options = options(if canal { Protocol::CanalJson } else { Protocol::Csv });
            (options.csv.quote, options.csv.delimiter) = (quoted.then_some('"'), delimiter.into());
            options.csv.binary_encoding = if hex { BinaryEncoding::Hex } else { BinaryEncoding::Base64 };
            (options.csv.output_old_value, options.canal.only_updated_columns) = (!lean, lean);
            let txn = txn(columns(), RowChange::Update(old.clone(), new.clone()));
            let file = encode(&txn, &options, u64::MAX);
            prop_assert!(file.len() <= encoded_size_max(&txn.schema, &txn.rows[0], &options));

            let changes: Vec<RowChange> = decode(&file, &txn.schema, &options).unwrap().into_iter().map(|(_, c)| c).collect();
            let expected = match (canal, lean) {
                (true, _) => txn.rows.clone(),
                (false, true) => vec![RowChange::Insert(new)],
                (false, false) => vec![RowChange::Delete(old), RowChange::Insert(new)],
            };
            prop_assert_eq!(&changes, &expected);
            if let Ok(records) = decode(&file[..cut.index(file.len())], &txn.schema, &options) {
                prop_assert!(records.iter().zip(&expected).all(|((_, found), expected)| found == expected));
            }
        }
    }
}

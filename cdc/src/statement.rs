//! What one line of `write` asks for.

use crashlab_core::NodeId;
use crashlab_core::binlog::{Edit, Statement};
use crashlab_core::change::{Column, Row, TableName, Value};
use serde::Deserialize;
use serde_json::{Map, Value as Json};

use crate::values::{brief, column_type, from_json, table_name};

/// A data node reads each row's old image first, and must answer within its deadline.
const ROWS_MAX: usize = 20_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    table: String,
    put: Option<Json>,
    delete: Option<Json>,
    create: Option<Vec<Definition>>,
    nodes: Option<Vec<NodeId>>,
    add_column: Option<Definition>,
    add_node: Option<NodeId>,
    #[serde(default)]
    drop: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Definition {
    name: String,
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    key: bool,
    nullable: Option<bool>,
    default: Option<Json>,
}

impl Definition {
    fn column(self) -> Result<Column, String> {
        let make = if self.key { Column::key } else { Column::new };
        let mut column = make(self.name, column_type(&self.kind)?);
        column.nullable &= self.nullable.unwrap_or(true);
        if let Some(default) = self.default {
            column.default = from_json(&column, &default)?;
        }
        Ok(column)
    }
}

pub(crate) enum Line {
    /// A new table's list of data nodes is empty if the line names none.
    Ddl(Statement),
    Rows(TableName, Rows),
}

pub(crate) struct Rows {
    delete: Option<Json>,
    put: Option<Json>,
}

pub(crate) fn parse(text: &str) -> Result<Line, String> {
    if text.chars().take(2).any(|c| c == '\0') {
        return Err("it looks like UTF-16, which needs a byte order mark".to_owned());
    } else if !text.starts_with('{') {
        return Err("it is not a JSON object; each line holds one".to_owned());
    }
    let fields: Fields = serde_json::from_str(text).map_err(|error| {
        let reason = error.to_string();
        let reason: String = reason
            .rsplit_once(" at line ")
            .map_or(&*reason, |(reason, _)| reason)
            .chars()
            .take(300)
            .collect();
        format!("{reason}, at column {}", error.column())
    })?;
    let Fields { table, put, delete, create, nodes, add_column, add_node, drop } = fields;
    let (name, has_rows) = (table_name(&table)?, put.is_some() || delete.is_some());
    Ok(Line::Ddl(match (has_rows, create, nodes, add_column, add_node, drop) {
        (true, None, None, None, None, false) => return Ok(Line::Rows(name, Rows { delete, put })),
        (false, Some(columns), nodes, None, None, false) => {
            let columns = columns.into_iter().map(Definition::column).collect::<Result<_, _>>()?;
            Statement::CreateTable(name, columns, nodes.unwrap_or_default())
        }
        (false, None, None, Some(column), None, false) => Statement::AddColumn(name, column.column()?),
        (false, None, None, None, Some(node), false) => Statement::AddNode(name, node),
        (false, None, None, None, None, true) => Statement::DropTable(name),
        _ => return Err("it needs `put` or `delete`, or else one of `create`, `add_column`, `add_node` and `drop`".to_owned()),
    }))
}

/// One row, or a list of them.
fn objects(json: &Option<Json>) -> impl Iterator<Item = Result<&Map<String, Json>, String>> {
    let rows = json
        .iter()
        .flat_map(|json| json.as_array().map_or(std::slice::from_ref(json), |rows| rows));
    rows.map(|row| {
        row.as_object().ok_or_else(|| "a row is an object of column names and values".to_owned())
    })
}

impl Rows {
    /// The deletions, and then the puts.
    pub(crate) fn edits(&self, columns: &[Column]) -> Result<Vec<Edit>, String> {
        if objects(&self.delete).chain(objects(&self.put)).count() > ROWS_MAX {
            return Err(format!("it has more than {ROWS_MAX} rows"));
        }
        let row = |fields: &Map<String, Json>, keys_only: bool| -> Result<Row, String> {
            if let Some(name) =
                fields.keys().find(|name| columns.iter().all(|column| column.name != **name))
            {
                return Err(format!("the table has no column {}", brief(name)));
            }
            let value = |column: &Column| match fields.get(&column.name) {
                None if column.default != Value::Null => Ok(column.default.clone()),
                given => from_json(column, given.unwrap_or(&Json::Null)),
            };
            columns.iter().filter(|column| column.primary_key || !keys_only).map(value).collect()
        };
        let deletes = objects(&self.delete).map(|fields| row(fields?, true).map(Edit::Delete));
        deletes.chain(objects(&self.put).map(|fields| row(fields?, false).map(Edit::Put))).collect()
    }
}

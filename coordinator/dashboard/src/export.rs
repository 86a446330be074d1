//! Files to download.

use axum::{
    body::Body,
    http::header::{CONTENT_DISPOSITION, CONTENT_TYPE},
    response::{IntoResponse, Response},
};

pub fn attachment(name: &str, kind: &str, body: Body) -> Response {
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c), "_");
    ([(CONTENT_TYPE, kind.into()), (CONTENT_DISPOSITION, format!("attachment; filename=\"{name}\""))], body)
        .into_response()
}

/// A spreadsheet may also start a cell at a semicolon, a tab or a line break, whatever the quotes.
fn defused(cell: &str) -> String {
    let (mut safe, mut may_start_a_cell) = (String::new(), true);
    for c in cell.chars() {
        if may_start_a_cell && "=+-@＝＋－＠".contains(c) {
            safe.push('\'');
        }
        may_start_a_cell = ",;".contains(c) || c.is_control() || may_start_a_cell && (c.is_whitespace() || c == '"');
        safe.push(c);
    }
    safe
}

/// In which no cell is a formula.
pub fn csv_rows<const N: usize>(rows: impl IntoIterator<Item = [impl AsRef<str>; N]>) -> Vec<u8> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    // Rows of one length, into memory, cannot fail.
    rows.into_iter().for_each(|row| drop(writer.write_record(row.map(|cell| defused(cell.as_ref())))));
    writer.into_inner().unwrap_or_default()
}

pub fn csv_file(name: &str, body: impl Into<Body>) -> Response {
    attachment(name, "text/csv; charset=utf-8", body.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_starts_a_formula_however_the_row_is_split() {
        let row = csv_rows([["=1+1", " @SUM(A1)", "\t-2", "a;+b", "x\n\"=y", "a-b=c"]]);
        assert_eq!(str::from_utf8(&row).unwrap(), "'=1+1, '@SUM(A1),\t'-2,a;'+b,\"x\n\"\"'=y\",a-b=c\n");
    }
}

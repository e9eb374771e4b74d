//! The tables of the database, and how to read their new rows without scanning a large one.

use serde::Deserialize;

/// A table of up to this many pages, 2 MiB by default, is simply scanned.
const MAX_SCANNED_PAGES: i64 = 256;

/// Each session fills a page of its own, so this many of the last ones may have free space.
const PARTLY_FILLED_PAGES: i64 = 8;

/// Returns one JSON object for each table that the user may read. A partitioned table is one table.
pub const CATALOG_QUERY: &str = "
    SELECT jsonb_build_object(
        'name', c.oid::regclass::text,
        'is_partitioned', c.relkind = 'p',
        'page_count', (coalesce((SELECT sum(pg_relation_size(relid)) FROM pg_partition_tree(c.oid)),
            pg_relation_size(c.oid)) / current_setting('block_size')::int)::bigint,
        'columns', (
            SELECT coalesce(jsonb_agg(jsonb_build_object(
                'name', a.attname,
                'type_name', format_type(a.atttypid, -1),
                'is_indexed', EXISTS (SELECT FROM pg_index i WHERE i.indrelid = c.oid
                    AND i.indkey[0] = a.attnum AND i.indisvalid AND i.indpred IS NULL),
                'is_unique', EXISTS (SELECT FROM pg_index i WHERE i.indrelid = c.oid
                    AND i.indisunique AND a.attnum = ANY (i.indkey)),
                'is_serial', a.attidentity <> '' OR EXISTS (SELECT FROM pg_attrdef d
                    WHERE d.adrelid = c.oid AND d.adnum = a.attnum
                    AND pg_get_expr(d.adbin, d.adrelid) LIKE 'nextval(%'),
                'reference', (SELECT jsonb_build_array(k.confrelid::regclass::text, r.attname)
                    FROM pg_constraint k JOIN pg_attribute r ON r.attrelid = k.confrelid
                        AND r.attnum = k.confkey[array_position(k.conkey, a.attnum)]
                    WHERE k.conrelid = c.oid AND k.contype = 'f' LIMIT 1)
            ) ORDER BY a.attnum), '[]')
            FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped)
    )::text
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition
        AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'
        AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
    ORDER BY 1";

#[derive(Debug, Clone, Default, Deserialize)]
pub struct Table {
    /// As SQL writes it: quoted and qualified where that is necessary.
    pub name: String,
    pub is_partitioned: bool,
    pub page_count: i64,
    pub columns: Vec<Column>,
    /// For a large table, an indexed serial column and its highest value before the drill.
    #[serde(skip)]
    pub serial_start: Option<(String, i64)>,
}

#[derive(Debug, Clone, Default, Deserialize)]
pub struct Column {
    pub name: String,
    pub type_name: String,
    /// It is the first column of an index.
    pub is_indexed: bool,
    /// It is a part of a unique index.
    pub is_unique: bool,
    pub is_serial: bool,
    /// The table and the column of its foreign key.
    pub reference: Option<(String, String)>,
}

pub fn quote_identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

impl Table {
    /// Returns the name without its schema and quotes.
    pub fn get_short_name(&self) -> &str {
        self.name.rsplit('.').next().unwrap_or_default().trim_matches('"')
    }

    pub fn is_large(&self) -> bool {
        self.page_count > MAX_SCANNED_PAGES
    }

    /// Returns a condition for the rows that were inserted since the catalog was read, if an index
    /// or a range of pages can find them. The pages miss a row that reuses free space.
    pub fn format_new_row_condition(&self) -> Option<String> {
        match &self.serial_start {
            Some((column, start)) => Some(format!("{} > {start}", quote_identifier(column))),
            None if self.is_partitioned => None,
            None => Some(format!(
                "ctid >= '({},0)'::tid",
                (self.page_count - PARTLY_FILLED_PAGES).max(0)
            )),
        }
    }
}

impl Column {
    pub fn is_text(&self) -> bool {
        matches!(&*self.type_name, "text" | "character varying" | "bpchar" | "citext")
    }

    pub fn is_integer(&self) -> bool {
        matches!(&*self.type_name, "integer" | "bigint" | "numeric")
    }

    pub fn is_uuid(&self) -> bool {
        self.type_name == "uuid"
    }
}

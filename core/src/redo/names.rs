//! The names of redo files, which are those of TiCDC.

use std::fmt;

use crashlab_env::DynEnv;

use super::RedoError;
use crate::Ts;

const DEFAULT_NAMESPACE: &str = "default";

/// Refuses a field that would make a name ambiguous, or lead it out of its directory.
pub(super) fn check_field(what: &str, field: &str) -> Result<(), RedoError> {
    let bad = |c: char| c.is_control() || "_/\\".contains(c);
    if field.is_empty() || field.len() > 56 || field.starts_with('.') || field.contains(bad) {
        return Err(RedoError::Options(format!(
            "the {what} {field:?} must be 1 to 56 bytes, with no `_`, slash or leading dot"
        )));
    }
    Ok(())
}

/// A changefeed's name within its namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Changefeed {
    namespace: String,
    name: String,
}

impl Changefeed {
    /// The usual namespace is `default`. Each part is 1 to 56 bytes, with no `_`, slash or leading
    /// dot.
    pub fn new(namespace: &str, name: &str) -> Result<Self, RedoError> {
        check_field("namespace", namespace)?;
        check_field("changefeed", name)?;
        Ok(Self { namespace: namespace.to_owned(), name: name.to_owned() })
    }

    /// As it appears in the names of logs and markers.
    pub(super) fn short(&self) -> String {
        match self.namespace.as_str() {
            DEFAULT_NAMESPACE => self.name.clone(),
            namespace => format!("{namespace}_{}", self.name),
        }
    }

    pub(super) fn lock_name(&self, kind: LogKind) -> String {
        format!(".{}_{kind}.lock", self.short())
    }

    pub(super) fn deletion_marker(&self) -> String {
        format!("delete_{}", self.short())
    }

    pub(super) fn meta_name(&self, capture: &str, uuid: &str) -> String {
        format!("{capture}_{}_{}_meta_{uuid}.meta", self.namespace, self.name)
    }

    /// The changefeed that a meta file of this name belongs to.
    pub fn of_meta(file: &str) -> Option<Self> {
        match file.strip_suffix(".meta")?.split('_').collect::<Vec<_>>()[..] {
            [_, namespace, name, "meta", _] => Self::new(namespace, name).ok(),
            _ => None,
        }
    }

    /// Its name within its namespace.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its namespace.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub(super) fn owns_meta(&self, name: &str) -> bool {
        Self::of_meta(name).as_ref() == Some(self)
    }
}

/// What a log holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogKind {
    /// Rows, from every capture.
    Row,
    /// DDLs, from the owner.
    Ddl,
}

impl fmt::Display for LogKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Row => "row",
            Self::Ddl => "ddl",
        })
    }
}

/// The name of a log: `{capture}_[{namespace}_]{changefeed}_{kind}_{ts}_{uuid}.log[.tmp]`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileName {
    /// Who wrote it.
    pub capture: String,
    /// For which changefeed.
    pub changefeed: Changefeed,
    /// What it holds.
    pub kind: LogKind,
    /// The largest commit ts in a sealed file; the first in an open one.
    pub ts: Ts,
    /// Salts its checksums.
    pub uuid: String,
    /// Whether it is complete. An open file ends in `.tmp`.
    pub sealed: bool,
}

impl FileName {
    /// `None` for a name that is no log's, such as a meta's. A malformed `.log` or `.tmp` name is
    /// an error.
    pub fn parse(name: &str) -> Result<Option<Self>, RedoError> {
        let (stem, sealed) = match (name.strip_suffix(".log"), name.strip_suffix(".tmp")) {
            _ if name.contains('/') => return Ok(None),
            (Some(stem), _) => (Some(stem), true),
            (_, Some(open)) => (open.strip_suffix(".log"), false),
            (None, None) => return Ok(None),
        };
        let parsed = || {
            let (capture, namespace, changefeed, kind, ts, uuid) =
                match *stem?.splitn(7, '_').collect::<Vec<_>>() {
                    [capture, changefeed, kind, ts, uuid] => {
                        (capture, DEFAULT_NAMESPACE, changefeed, kind, ts, uuid)
                    }
                    [capture, namespace, changefeed, kind, ts, uuid] => {
                        (capture, namespace, changefeed, kind, ts, uuid)
                    }
                    _ => return None,
                };
            Some(Self {
                capture: capture.to_owned(),
                changefeed: Changefeed::new(namespace, changefeed).ok()?,
                kind: [LogKind::Row, LogKind::Ddl]
                    .into_iter()
                    .find(|known| known.to_string() == kind)?,
                ts: Ts(ts.parse().ok().filter(|_| !ts.starts_with('+'))?),
                uuid: uuid.to_owned(),
                sealed,
            })
        };
        parsed().map(Some).ok_or_else(|| RedoError::BadName(name.chars().take(300).collect()))
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { capture, changefeed, kind, ts, uuid, sealed } = self;
        let ending = if *sealed { "log" } else { "log.tmp" };
        write!(f, "{capture}_{}_{kind}_{ts}_{uuid}.{ending}", changefeed.short())
    }
}

/// A random version 4 UUID.
pub(super) fn uuid(env: &DynEnv) -> String {
    let (high, low) = (env.random() & !0xf000 | 0x4000, env.random() >> 2 | 1 << 63);
    format!(
        "{:08x}-{:04x}-{:04x}-{:04x}-{:012x}",
        high >> 32,
        high >> 16 & 0xffff,
        high & 0xffff,
        low >> 48,
        low & 0xffff_ffff_ffff
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn both_formats_parse_and_print() {
        for (name, namespace, sealed) in [
            ("c7_orders_row_7340_u.log", "default", true),
            ("c7_shop_orders_row_7340_u.log.tmp", "shop", false),
        ] {
            let parsed = FileName::parse(name).unwrap().unwrap();
            assert_eq!(parsed.changefeed, Changefeed::new(namespace, "orders").unwrap());
            assert_eq!((parsed.ts, parsed.kind, parsed.sealed), (Ts(7340), LogKind::Row, sealed));
            assert_eq!(parsed.to_string(), name);
        }
        for name in ["c7_default_orders_meta_u.meta", "delete_orders", "notes.txt"] {
            assert_eq!(FileName::parse(name).unwrap(), None);
        }
        for name in ["c7_orders_row_x_u.log", "c7_row_1_u.log", "a_b_c_d_row_1_u.log", "row_0.tmp"]
        {
            assert!(FileName::parse(name).is_err(), "{name}");
        }
        assert!(
            ["a_b", "a/b", "..", ""].iter().all(|field| Changefeed::new("default", field).is_err())
        );
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn any_name_is_refused_or_survives_printing(
            name in r"\PC{0,30}|([a-c.é]{0,2}_){1,4}(row|ddl|x)_[+-]?[0-9]{0,21}_u(\.log)?(\.tmp)?",
        ) {
            if let Ok(Some(parsed)) = FileName::parse(&name) {
                prop_assert_eq!(FileName::parse(&parsed.to_string()).unwrap(), Some(parsed));
            }
        }
    }
}

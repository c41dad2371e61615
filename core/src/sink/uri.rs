//! Settings from a sink URI, such as `s3://bucket/prefix?protocol=csv&flush-interval=10s`.

use std::time::Duration;

use super::{Atomicity, Protocol, SinkError, SinkOptions};

const URI_SIZE_MAX: usize = 8192;
const PARAMETERS: &str = "protocol, worker-count, flush-interval, file-size, transaction-atomicity, \
                          enable-tidb-extension and only-output-updated-columns";

fn choice<T: Copy>(value: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value));
    let names = || choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(" or ");
    found.map(|(_, choice)| *choice).ok_or_else(|| format!("{value:?} is not {}", names()))
}

/// A whole number, brought within `low..=high`.
fn clamped(value: &str, low: usize, high: usize) -> Result<usize, String> {
    let number: i128 = value.parse().map_err(|_| format!("{value:?} is not a whole number"))?;
    Ok(number.clamp(low as i128, high as i128) as usize)
}

impl SinkOptions {
    /// The settings that a URI gives, and its location: the part before `?`. It must name the
    /// protocol.
    pub fn from_uri(uri: &str) -> Result<(Self, String), SinkError> {
        let mut options = Self::new(Protocol::Csv);
        let (location, names) = options.read_uri(uri)?;
        match names.iter().any(|name| name == "protocol") {
            true => Ok((options, location)),
            false => Err(SinkError::setting("protocol", "it is required: csv or canal-json")),
        }
    }

    /// Overrides these settings with a URI's, and gives its location. After an error they are as
    /// they were.
    pub(crate) fn apply_uri(&mut self, uri: &str) -> Result<String, SinkError> {
        let mut options = self.clone();
        let (location, _) = options.read_uri(uri)?;
        *self = options;
        Ok(location)
    }

    fn read_uri(&mut self, uri: &str) -> Result<(String, Vec<String>), SinkError> {
        let uri = uri.trim();
        let (location, query) = uri.split_once('?').unwrap_or((uri, ""));
        if uri.len() > URI_SIZE_MAX {
            return Err(SinkError::setting(
                "uri",
                format!("it is longer than {URI_SIZE_MAX} bytes"),
            ));
        } else if location
            .split_once("://")
            .is_none_or(|(scheme, rest)| scheme.is_empty() || rest.is_empty())
        {
            return Err(SinkError::setting("uri", "it must start with SCHEME://LOCATION"));
        }
        let mut names = Vec::new();
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            let name = name.trim().to_lowercase();
            if names.contains(&name) {
                return Err(SinkError::setting(&name, "it is given twice"));
            }
            self.set(&name, value.trim()).map_err(|reason| SinkError::setting(&name, reason))?;
            names.push(name);
        }
        Ok((location.to_owned(), names))
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let flag = || choice(value, &[("true", true), ("false", false)]);
        match name {
            "protocol" => {
                self.protocol =
                    choice(value, &[("csv", Protocol::Csv), ("canal-json", Protocol::CanalJson)])?
            }
            "worker-count" => match clamped(value, 0, 512)? {
                0 => return Err("it must be at least 1".to_owned()),
                count => self.worker_count = count,
            },
            "flush-interval" => {
                let interval = humantime::parse_duration(value)
                    .map_err(|error| format!("{value:?}: {error}"))?;
                self.flush_interval =
                    interval.clamp(Duration::from_secs(2), Duration::from_secs(600));
            }
            "file-size" => self.file_size = clamped(value, 1 << 20, 512 << 20)?,
            "transaction-atomicity" => {
                self.atomicity =
                    choice(value, &[("none", Atomicity::None), ("table", Atomicity::Table)])?
            }
            "enable-tidb-extension" => self.canal.tidb_extension = flag()?,
            "only-output-updated-columns" => self.canal.only_updated_columns = flag()?,
            // The value may be a credential, so it is not repeated.
            _ => return Err(format!("there is no such parameter; there are {PARAMETERS}")),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn values_are_clamped() {
        let uri = " file:///out?Protocol=Canal-JSON&worker-count=9999&flush-interval=1ms&file-size=5&enable-tidb-extension=TRUE\r\n";
        let (options, location) = SinkOptions::from_uri(uri).unwrap();
        assert_eq!(
            (&*location, options.protocol, options.canal.tidb_extension),
            ("file:///out", Protocol::CanalJson, true)
        );
        assert_eq!(
            (options.worker_count, options.flush_interval.as_secs(), options.file_size),
            (512, 2, 1 << 20)
        );
    }

    #[test]
    fn a_bad_uri_names_the_parameter() {
        for (query, name) in [
            ("", "protocol"),
            ("protocol=avro", "protocol"),
            ("protocol=csv&protocol=csv", "protocol"),
            ("protocol=csv&worker-count=0", "worker-count"),
            ("protocol=csv&worker-count=-3", "worker-count"),
            ("protocol=csv&flush-interval=5", "flush-interval"),
            ("protocol=csv&file-size=big", "file-size"),
            ("protocol=csv&transaction-atomicity=all", "transaction-atomicity"),
            ("protocol=csv&enable-tidb-extension=", "enable-tidb-extension"),
            ("protocol=csv&secret-key=hunter2", "secret-key"),
        ] {
            let error =
                SinkOptions::from_uri(&format!("s3://b/p?{query}")).unwrap_err().to_string();
            assert!(
                error.starts_with(&format!("bad sink setting `{name}`"))
                    && !error.contains("hunter2"),
                "{error}"
            );
        }
        assert!(SinkOptions::from_uri("out?protocol=csv").is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn what_a_uri_gives_is_valid(query in "((worker-count|file-size|flush-interval|x)=(-?[0-9]{1,42}[sm]?|%ff|é)&){0,3}") {
            let mut options = SinkOptions::new(Protocol::Csv);
            let before = options.clone();
            let applied = options.apply_uri(&format!("s3://b?{query}"));
            prop_assert!(applied.is_ok() || options == before);
            prop_assert!(options.validate().is_ok());
        }
    }
}

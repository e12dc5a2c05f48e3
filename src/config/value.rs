//! A file's values, and errors that name the key and the value in any format.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::Deserialize;

use crate::policy::BuildError;

#[derive(Clone, Deserialize)]
#[serde(untagged)]
pub(crate) enum Value {
    Flag(bool),
    Whole(i64),
    Number(f64),
    Text(String),
    List(Vec<Value>),
    Table(BTreeMap<String, Value>),
    Other(serde::de::IgnoredAny),
}

impl Value {
    /// Whether its `Debug` shows any text value.
    fn has_text(&self) -> bool {
        matches!(self, Self::Text(_))
            || matches!(self, Self::List(items) if items.iter().any(Self::has_text))
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(flag) => flag.fmt(f),
            Self::Whole(whole) => whole.fmt(f),
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
            Self::List(list) => list.fmt(f),
            // A value in a table may be that of a header.
            Self::Table(table) => f.debug_set().entries(table.keys()).finish(),
            Self::Other(_) => f.write_str("null"),
        }
    }
}

/// A table whose keys are asked for one by one. Any that is left over is unknown.
pub(crate) struct Keys<'a> {
    prefix: String,
    table: &'a BTreeMap<String, Value>,
    known: Vec<&'static str>,
    is_secret: bool,
}

impl<'a> Keys<'a> {
    pub(crate) fn new(prefix: impl Into<String>, table: &'a BTreeMap<String, Value>) -> Self {
        Self {
            prefix: prefix.into(),
            table,
            known: Vec::new(),
            is_secret: false,
        }
    }

    /// Keeps the values in this table, and in those within it, out of errors.
    pub(crate) fn secret(mut self) -> Self {
        self.is_secret = true;
        self
    }

    pub(crate) fn all(self) -> impl Iterator<Item = (&'a str, Setting<'a>)> {
        (self.table.iter()).map(move |(key, value)| (key.as_str(), self.setting(key, value)))
    }

    pub(crate) fn take(&mut self, key: &'static str) -> Option<Setting<'a>> {
        self.known.push(key);
        Some(self.setting(key, self.table.get(key)?))
    }

    /// `set(target, value)` with the value that `read` finds under `key`, if the key is there.
    pub(crate) fn apply<T, V>(
        &mut self,
        key: &'static str,
        target: T,
        read: impl FnOnce(&Setting<'a>) -> Result<V, BuildError>,
        set: impl FnOnce(T, V) -> T,
    ) -> Result<T, BuildError> {
        Ok(match self.take(key) {
            Some(setting) => set(target, read(&setting)?),
            None => target,
        })
    }

    pub(crate) fn finish(self) -> Result<(), BuildError> {
        let mut entries = self.table.iter();
        match entries.find(|(key, _)| !self.known.contains(&key.as_str())) {
            Some((key, value)) => {
                let problem = format!("unknown key; expected one of {}", self.known.join(", "));
                let mut setting = self.setting(key, value);
                // It may be a header that is in the wrong place.
                setting.is_secret |=
                    value.has_text() && key != "path" && setting.duration().is_err();
                Err(setting.refuse(problem))
            }
            None => Ok(()),
        }
    }

    fn setting(&self, key: &str, value: &'a Value) -> Setting<'a> {
        let key = format!("{}{key}", self.prefix);
        Setting {
            key,
            value,
            is_secret: self.is_secret,
        }
    }
}

/// A value, and the key that it stands under.
pub(crate) struct Setting<'a> {
    key: String,
    pub value: &'a Value,
    is_secret: bool,
}

impl<'a> Setting<'a> {
    pub(crate) fn refuse(&self, problem: impl fmt::Display) -> BuildError {
        match self.is_secret {
            true => BuildError::new(&self.key, format_args!("…"), problem),
            false => BuildError::new(&self.key, self.value, problem),
        }
    }

    pub(crate) fn flag(&self) -> Result<bool, BuildError> {
        match self.value {
            Value::Flag(flag) => Ok(*flag),
            _ => Err(self.refuse("expected true or false, without quotes")),
        }
    }

    pub(crate) fn whole<T: TryFrom<i64>>(&self) -> Result<T, BuildError> {
        match self.value {
            Value::Whole(whole) => {
                T::try_from(*whole).map_err(|_| self.refuse("is negative or too large"))
            }
            _ => Err(self.refuse("expected a whole number, without quotes")),
        }
    }

    pub(crate) fn number(&self) -> Result<f64, BuildError> {
        match self.value {
            Value::Whole(whole) => Ok(*whole as f64),
            Value::Number(number) => Ok(*number),
            _ => Err(self.refuse("expected a number, without quotes")),
        }
    }

    /// Without the spaces around it.
    pub(crate) fn text(&self) -> Result<&'a str, BuildError> {
        match self.value {
            Value::Text(text) => Ok(text.trim()),
            _ => Err(self.refuse("expected text in quotes")),
        }
    }

    /// In lower case; empty if it is not text.
    pub(crate) fn word(&self) -> String {
        self.text().unwrap_or_default().to_ascii_lowercase()
    }

    /// A comma is refused, since `1,500ms` could mean two things.
    pub(crate) fn duration(&self) -> Result<Duration, BuildError> {
        let expected =
            "expected a duration with its unit, such as \"200ms\", \"1.5s\", \"2 min\" or \"24h\"";
        let word = Some(self.word()).filter(|word| !word.contains(','));
        let signed = word.and_then(|word| word.parse::<jiff::SignedDuration>().ok());
        (signed.and_then(|signed| signed.try_into().ok())).ok_or_else(|| self.refuse(expected))
    }

    pub(crate) fn size(&self) -> Result<usize, BuildError> {
        if let Value::Whole(_) = self.value {
            return self.whole();
        }
        let size = self.word().parse::<bytesize::ByteSize>().ok();
        let size = size.and_then(|size| size.as_u64().try_into().ok());
        size.ok_or_else(|| self.refuse("expected a size, such as 4096 or \"1 MiB\""))
    }

    /// `None` for `"none"`, and otherwise what `read` makes of it.
    pub(crate) fn or_none<T>(
        &self,
        read: impl FnOnce(&Self) -> Result<T, BuildError>,
    ) -> Result<Option<T>, BuildError> {
        (self.word() != "none").then(|| read(self)).transpose()
    }

    /// `None` for `"auto"`, and otherwise what `read` makes of it.
    pub(crate) fn or_auto<T>(
        &self,
        read: impl FnOnce(&Self) -> Result<T, BuildError>,
    ) -> Result<Option<T>, BuildError> {
        (self.word() != "auto").then(|| read(self)).transpose()
    }

    pub(crate) fn list(&self, fix: &str) -> Result<Vec<Self>, BuildError> {
        let Value::List(items) = self.value else {
            return Err(self.refuse(format_args!("expected a list; {fix}")));
        };
        let key = || self.key.clone();
        let item = |value| Self {
            key: key(),
            value,
            ..*self
        };
        Ok(items.iter().map(item).collect())
    }

    pub(crate) fn each<T>(
        &self,
        read: impl Fn(&Self) -> Result<T, BuildError>,
    ) -> Result<Vec<T>, BuildError> {
        let items = self.list("put it in [brackets]")?;
        items.iter().map(read).collect()
    }

    /// A table whose keys are named after this one, as in `backoff.base`.
    pub(crate) fn table(&self, fix: &str) -> Result<Keys<'a>, BuildError> {
        let mut keys = self.top_table(fix)?;
        keys.prefix = format!("{}.", self.key);
        Ok(keys)
    }

    /// A table whose keys are named by themselves.
    pub(crate) fn top_table(&self, fix: &str) -> Result<Keys<'a>, BuildError> {
        match self.value {
            Value::Table(table) => Ok(Keys {
                is_secret: self.is_secret,
                ..Keys::new("", table)
            }),
            _ => Err(self.refuse(format_args!("expected a table; {fix}"))),
        }
    }
}
